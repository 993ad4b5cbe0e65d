//! The `pvrdmad` program.

mod arguments;
mod cli;
mod manage;
mod monitor;
mod output;
mod reference;
mod setup;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::process::ExitCode;

use clap::Parser;
use pvrdma_backend::verbs::keep_payload_out_of_cqes;
use pvrdmad::config::read_config;
use pvrdmad::transport::Handover;
use pvrdmad::{daemon, limits, logging};

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    // Not only the daemon opens an adapter: so do `doctor` and `selftest`.
    #[allow(unsafe_code)]
    // SAFETY: the program has started no thread.
    unsafe {
        keep_payload_out_of_cqes();
    }
    let failure = run(Cli::parse()).err().map(|error| format!("{error:#}"));
    let code = ExitCode::from(u8::from(failure.is_some()));
    logging::finish(failure);
    code
}

fn run(cli: Cli) -> anyhow::Result<()> {
    let output = match cli.command {
        Some(Command::Monitor(command)) => return monitor::run(command),
        Some(Command::Add { settings, daemon }) => manage::add(&daemon, &settings)?,
        Some(Command::Remove {
            name,
            force,
            daemon,
        }) => return manage::remove(&daemon, name, force),
        Some(Command::Reload(daemon)) => manage::reload(&daemon)?,
        Some(Command::Check { file }) => manage::check(&file)?,
        Some(Command::Completions { shell }) => reference::completions(shell)?,
        Some(Command::Manual) => reference::manual()?,
        Some(Command::Setup(command)) => return setup::run(command),
        None if cli.serve.print_capabilities => serde_json::json!({ "type": "rdma" }).to_string(),
        None => return serve(&cli).inspect_err(|_| Handover::drop_hopeless()),
    };
    output::print(&output).map(drop)
}

fn serve(cli: &Cli) -> anyhow::Result<()> {
    let read = || read_config(std::env::args_os().collect());
    let config = read()?;
    logging::set_level(config.log_level);
    exit_on_panic();
    let reread = || cli.serve.check_rereadable().and_then(|()| read());
    #[allow(unsafe_code)]
    // SAFETY: so far the program has started no thread, and has closed the file that it read.
    unsafe { daemon::run(config, &reread) }.map_err(limits::explain)
}

/// A daemon that lost a thread would leave guests waiting for ever. One that is gone is noticed.
fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let (thread, trace) = (std::thread::current(), Backtrace::capture());
        let mut report = format!("thread {} {panic}", thread.name().unwrap_or_default());
        if trace.status() == BacktraceStatus::Captured {
            report += &format!("\n{trace}");
        }
        pvrdmad::transport::blame_served_guest();
        logging::finish(Some(report));
        std::process::abort();
    }));
}
