//! The command line.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use clap_complete::Shell;
use pvrdmad::config::ServeArgs;

use crate::arguments::ChangeArgs;

/// A paravirtual RDMA device for KVM guests.
#[derive(Parser)]
#[command(
    version,
    args_conflicts_with_subcommands = true,
    arg_required_else_help = true
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub serve: ServeArgs,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Setup(crate::setup::Command),
    #[command(flatten)]
    Monitor(crate::monitor::Command),
    /// Add a device to a running daemon for good, or change one, and print the path of its socket
    Add {
        /// The device's name, which makes its socket NAME.sock in the daemon's --socket-folder; and
        /// any keys of --device. For a device that exists, other keys stay, and KEY= resets one
        #[arg(required = true, value_name = "NAME|KEY=VALUE")]
        settings: Vec<String>,
        #[command(flatten)]
        daemon: ChangeArgs,
    },
    /// Remove a device from a running daemon
    Remove {
        name: String,
        /// Even if a VMM is attached, whose guest then loses the device
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        daemon: ChangeArgs,
    },
    /// Have a running daemon read its configuration file again, as SIGHUP does, and print the changes
    Reload(ChangeArgs),
    /// Check a configuration file, and print its devices; no daemon needs to run
    Check {
        #[arg(default_value = "/etc/pvrdmad/pvrdmad.toml")]
        file: PathBuf,
    },
    /// Print a shell's completions for this program
    Completions { shell: Shell },
    /// Print the manual page
    #[command(hide = true)]
    Manual,
}
