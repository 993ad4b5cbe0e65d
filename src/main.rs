//! The `pvrdmad` program.

mod cli;
mod reference;
mod report;
mod setup;

use std::io::Write;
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
        Some(Command::Status { daemon, json }) => {
            let status = control::request_status(&daemon.control)?;
            if json {
                serde_json::to_string_pretty(&status)?
            } else {
                report::status_table(&status)
            }
        }
        Some(Command::Completions { shell }) => reference::completions(shell)?,
        Some(Command::Manual) => reference::manual()?,
        Some(Command::Setup(command)) => return setup::run(command),
        None if cli.serve.print_capabilities => serde_json::json!({ "type": "rdma" }).to_string(),
        None => {
            logging::start(cli.serve.log_level)?;
            exit_on_panic();
            return daemon::run(&cli.serve.into_config()?);
        }
    };
    Ok(writeln!(std::io::stdout(), "{output}")?)
}

/// A daemon that lost a thread would leave guests waiting for ever. One that is gone is noticed.
fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}
