//! The `pvrdmad` program.

mod cli;
mod output;
mod reference;
mod setup;
mod watch;

use std::process::ExitCode;

use clap::Parser;
use pvrdmad::{control, daemon, logging};

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("pvrdmad: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> anyhow::Result<()> {
    let output = match cli.command {
        Some(Command::Watch(command)) => return watch::run(command),
        Some(Command::Add { settings, daemon }) => {
            let socket = control::request_add(&daemon.control, &settings)?;
            socket.display().to_string()
        }
        Some(Command::Remove {
            name,
            force,
            daemon,
        }) => {
            return control::request_remove(&daemon.control, name, force);
        }
        Some(Command::Completions { shell }) => reference::completions(shell)?,
        Some(Command::Manual) => reference::manual()?,
        Some(Command::Setup(command)) => return setup::run(command),
        None if cli.serve.print_capabilities => serde_json::json!({ "type": "rdma" }).to_string(),
        None => {
            let (config, log_level) = cli.serve.resolve()?;
            logging::start(log_level)?;
            exit_on_panic();
            return daemon::run(&config);
        }
    };
    output::print(&output).map(drop)
}

/// A daemon that lost a thread would leave guests waiting for ever. One that is gone is noticed.
fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}
