//! Builds and runs the lab, the tests and the benchmarks.

mod bench;
mod cache;
mod host;
mod kernel;
mod lab;
mod lab_commands;
mod package;
mod parts;
mod programs;
mod simulate;
mod test;
mod tree;
mod workspace;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use crate::lab::Interrupted;
use crate::lab_commands::{DaemonArgument, LabArguments, run_demo, run_lab};

/// Builds and runs the lab, the tests and the benchmarks of pvrdmad
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Install the host packages that building, linting and the lab need
    Setup,
    /// Boot guests, and run a script in all of them or a shell in the first
    Lab(LabArguments),
    #[command(hide = true)]
    InnerLab { description: PathBuf },
    /// Boot two guests and show ping-pong, bandwidth and a watchdog warning
    Demo(DaemonArgument),
    /// Run the tests, those in real guests included
    Test {
        #[command(flatten)]
        selection: test::Selection,
        #[command(flatten)]
        daemon: DaemonArgument,
    },
    /// Run the benchmarks, each beside its reference
    Bench {
        #[command(flatten)]
        selection: bench::Selection,
        #[command(flatten)]
        daemon: DaemonArgument,
    },
    /// Run daemons and guests under seeded faults, on a simulated clock and network
    Simulate(simulate::Arguments),
    /// Build the Debian packages, for a host and for a guest
    Package {
        #[command(flatten)]
        arguments: package::Arguments,
        #[command(flatten)]
        daemon: DaemonArgument,
    },
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Lab(arguments) => run_lab(arguments),
        Command::InnerLab { description } => lab::nested::run_inside(&description),
        Command::Setup => host::set_up(),
        Command::Demo(daemon) => run_demo(daemon.lab()),
        Command::Test { selection, daemon } => test::run(&selection, &daemon.lab()),
        Command::Bench { selection, daemon } => bench::run(&selection, &daemon.lab()),
        Command::Simulate(arguments) => simulate::run(&arguments),
        Command::Package { arguments, daemon } => {
            package::run(arguments, daemon.lab().daemon.as_deref())
        }
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    eprintln!("xtask: {error:#}");
    ExitCode::from(if error.is::<Interrupted>() { 130 } else { 1 })
}
