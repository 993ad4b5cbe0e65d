//! The `pvrdmad` program.

mod cli;
mod output;
mod reference;
mod setup;
mod watch;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::process::ExitCode;

use clap::Parser;
use pvrdmad::{control, daemon, logging};

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    let failure = run(Cli::parse()).err().map(|error| format!("{error:#}"));
    let code = ExitCode::from(u8::from(failure.is_some()));
    logging::finish(failure);
    code
}

fn run(cli: Cli) -> anyhow::Result<()> {
    let output = match cli.command {
        Some(Command::Watch(command)) => return watch::run(command),
        Some(Command::Add { settings, daemon }) => {
            let socket = control::request_add(&daemon.socket.control, &settings, daemon.timeout)?;
            socket.display().to_string()
        }
        Some(Command::Remove {
            name,
            force,
            daemon,
        }) => {
            return control::request_remove(&daemon.socket.control, name, force, daemon.timeout);
        }
        Some(Command::Completions { shell }) => reference::completions(shell)?,
        Some(Command::Manual) => reference::manual()?,
        Some(Command::Setup(command)) => return setup::run(command),
        None if cli.serve.print_capabilities => serde_json::json!({ "type": "rdma" }).to_string(),
        None => {
            let (config, log_level) = cli.serve.resolve()?;
            logging::set_level(log_level);
            exit_on_panic();
            return daemon::run(&config);
        }
    };
    output::print(&output).map(drop)
}

/// A daemon that lost a thread would leave guests waiting for ever. One that is gone is noticed.
fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let (thread, trace) = (std::thread::current(), Backtrace::capture());
        let mut report = format!("thread {} {panic}", thread.name().unwrap_or_default());
        if trace.status() == BacktraceStatus::Captured {
            report += &format!("\n{trace}");
        }
        logging::finish(Some(report));
        std::process::abort();
    }));
}
