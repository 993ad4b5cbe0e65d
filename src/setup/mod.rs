//! The subcommands that help to set a host up, and need no running daemon.

mod selftest;

use clap::Subcommand;

use crate::cli::BackendArgs;

#[derive(Subcommand)]
pub enum Command {
    /// Check and time the device between two built-in guests, with no VM
    Selftest(BackendArgs),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Selftest(backend) => selftest::run(&backend.to_arguments()),
    }
}
