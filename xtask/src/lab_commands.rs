//! `cargo xtask lab` and `cargo xtask demo`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};

use crate::lab::{self, Backend, Job, Lab, Qemu, Rxe, Transport, Vmm};
use crate::tree::Release;
use crate::workspace;

#[derive(Args)]
pub struct DaemonArgument {
    /// Run this pvrdmad instead of building the checkout's
    #[arg(long, value_name = "PATH", env = "PVRDMAD")]
    daemon: Option<PathBuf>,
}

impl DaemonArgument {
    pub fn lab(self) -> Lab {
        Lab {
            daemon: self.daemon,
            ..Lab::default()
        }
    }
}

#[derive(Args)]
pub struct LabArguments {
    /// Run this with sh, as root, in every guest at once; its folder is at /share
    #[arg(long, value_name = "SCRIPT")]
    run: Option<PathBuf>,
    /// How many guests to boot
    #[arg(long, value_name = "N", default_value_t = Lab::default().guests)]
    #[arg(value_parser = value_parser!(u8).range(1..=i64::from(lab::MAX_GUESTS)))]
    guests: u8,
    /// Deal the guests in turn to this many linked daemons
    #[arg(long, value_name = "N", default_value_t = Lab::default().hosts)]
    #[arg(value_parser = value_parser!(u8).range(1..=i64::from(lab::MAX_GUESTS)))]
    hosts: u8,
    /// Let lab-migrate work with one host too
    #[arg(long)]
    migration: bool,
    /// What runs them
    #[arg(long, default_value = "qemu")]
    vmm: Vmm,
    /// Which QEMU [default: 10.0, or 11.1 for vfio-user]
    #[arg(long, value_name = "VERSION")]
    qemu: Option<Qemu>,
    /// Whose kernel and programs the guests run
    #[arg(long, default_value = "debian13")]
    release: Release,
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

pub fn run_lab(arguments: LabArguments) -> Result<()> {
    let lab = Lab {
        guests: arguments.guests,
        hosts: arguments.hosts,
        migration: arguments.migration,
        vmm: arguments.vmm,
        qemu: arguments.qemu,
        release: arguments.release,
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

pub fn run_demo(mut lab: Lab) -> Result<()> {
    lab.qemu = Some(Qemu::V10_0);
    lab.timeout = Some(Duration::from_secs(600));
    let job = Job::Script(workspace::path("tests/guest/demo.sh"));
    lab.run(&job, &mut lab::print)?;
    Lab { hosts: 2, ..lab }.run(&job, &mut lab::print)
}
