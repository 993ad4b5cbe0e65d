//! Builds and runs the lab, the tests and the benchmarks.

mod bench;
mod cache;
mod host;
mod lab;
mod parts;
mod programs;
mod test;
mod tree;
mod workspace;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, value_parser};

use crate::lab::{Backend, Interrupted, Job, Lab, Rxe, Transport};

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
}

#[derive(Args)]
struct DaemonArgument {
    /// Run this pvrdmad instead of building the checkout's
    #[arg(long, value_name = "PATH", env = "PVRDMAD")]
    daemon: Option<PathBuf>,
}

impl DaemonArgument {
    fn lab(self) -> Lab {
        Lab {
            daemon: self.daemon,
            ..Lab::default()
        }
    }
}

#[derive(Args)]
struct LabArguments {
    /// Run this with sh, as root, in every guest at once; its folder is at /share
    #[arg(long, value_name = "SCRIPT")]
    run: Option<PathBuf>,
    /// How many guests to boot
    #[arg(long, value_name = "N", default_value_t = Lab::default().guests)]
    #[arg(value_parser = value_parser!(u8).range(1..=i64::from(lab::MAX_GUESTS)))]
    guests: u8,
    /// How guests reach the device; a list is dealt to them in turn
    #[arg(long, value_delimiter = ',', default_value = "vhost-user")]
    transport: Vec<Transport>,
    /// What carries out the guests' work requests
    #[arg(long, default_value = "local")]
    backend: Backend,
    /// Give the guests Soft-RoCE instead of our device, for comparison
    #[arg(long, conflicts_with = "backend")]
    rxe: bool,
    #[command(flatten)]
    daemon: DaemonArgument,
    /// More Debian packages for the guests
    #[arg(long, value_name = "PKG", value_delimiter = ',')]
    with: Vec<String>,
    /// Each guest's RAM, such as 512M or 2G
    #[arg(long, value_name = "SIZE", default_value_t = Lab::default().memory)]
    memory: String,
    /// Fail if the guests are still running this long after their boot began
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u64>,
}

fn run_lab(arguments: LabArguments) -> Result<()> {
    let lab = Lab {
        guests: arguments.guests,
        transports: arguments.transport,
        backend: arguments.backend,
        rxe: if arguments.rxe {
            Rxe::Instead
        } else {
            Rxe::Off
        },
        packages: arguments.with,
        memory: arguments.memory,
        timeout: arguments.timeout.map(Duration::from_secs),
        ..arguments.daemon.lab()
    };
    let scratch;
    let job = match arguments.run {
        Some(script) => Job::Script(script),
        None if io::stdin().is_terminal() => Job::Shell,
        // As with any shell, piped input is a script.
        None => {
            scratch = tempfile::tempdir()?;
            let script = scratch.path().join("stdin");
            io::copy(&mut io::stdin(), &mut File::create(&script)?)?;
            Job::ScriptInFirst(script)
        }
    };
    lab.run(&job, &mut lab::print)
}

fn run_demo(mut lab: Lab) -> Result<()> {
    lab.timeout = Some(Duration::from_secs(600));
    let job = Job::Script(workspace::path("tests/guest/demo.sh"));
    lab.run(&job, &mut lab::print)
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Lab(arguments) => run_lab(arguments),
        Command::InnerLab { description } => lab::nested::run_inside(&description),
        Command::Setup => host::install(&[host::RUST_BUILD, host::LAB, host::LINT].concat()),
        Command::Demo(daemon) => run_demo(daemon.lab()),
        Command::Test { selection, daemon } => test::run(&selection, &daemon.lab()),
        Command::Bench { selection, daemon } => bench::run(&selection, &daemon.lab()),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    eprintln!("xtask: {error:#}");
    ExitCode::from(if error.is::<Interrupted>() { 130 } else { 1 })
}
