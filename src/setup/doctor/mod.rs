//! `pvrdmad doctor`: is this host ready, and if not, what has to change?

mod access;
mod rdma;
mod vmm;

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::User;
use pvrdmad::config::BackendArgs;
use pvrdmad::control::{Status, request_status};

use crate::arguments::ControlArgs;

#[derive(Args)]
pub struct Arguments {
    /// A QEMU or cloud-hypervisor to check; repeat for more [default: those in PATH]
    #[arg(long, value_name = "PROGRAM")]
    vmm: Vec<PathBuf>,
    /// Who runs the VMM [default: libvirt's user if there is one, or else you]
    #[arg(long, value_name = "NAME", value_parser = access::parse_user)]
    user: Option<User>,
    #[command(flatten)]
    daemon: ControlArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Ok,
    /// Something prevents some uses, but not the one that was asked about.
    Note,
    Problem,
}

struct Finding {
    level: Level,
    subject: &'static str,
    /// What is the case, and on a second line what to change.
    text: String,
}

impl Finding {
    fn ok(subject: &'static str, text: String) -> Self {
        let level = Level::Ok;
        Self {
            level,
            subject,
            text,
        }
    }

    fn new(level: Level, subject: &'static str, fact: &str, fix: &str) -> Self {
        Self {
            level,
            ..Self::ok(subject, format!("{fact}\n{fix}"))
        }
    }

    /// For a message of the daemon's, which has its advice after a semicolon.
    fn of_error(level: Level, subject: &'static str, error: &anyhow::Error) -> Self {
        Self {
            level,
            ..Self::ok(subject, format!("{error:#}").replacen("; ", "\n", 1))
        }
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let backend = arguments.backend.into_config(false)?;
    let control = &arguments.daemon.control;
    let user = arguments.user.or_else(access::libvirt_user);

    let mut findings = vmm::check(&arguments.vmm);
    findings.push(access::check_kvm(user.as_ref()));
    findings.push(rdma::check_device(&backend));
    findings.push(rdma::check_memlock(&backend, daemon_process(control)));
    match request_status(control) {
        Ok(status) => findings.extend(check_daemon(control, &status, user.as_ref())),
        Err(error) => {
            // A host can be ready before its daemon has started.
            let level = match control.try_exists() {
                Ok(false) => Level::Note,
                _ => Level::Problem,
            };
            findings.push(Finding::of_error(level, "daemon", &error));
        }
    }
    print(&findings)?;
    let problems = findings.iter().filter(|f| f.level == Level::Problem);
    let problems = problems.count();
    ensure!(problems == 0, "found {problems} problem(s)");
    Ok(())
}

fn check_daemon(control: &Path, status: &Status, user: Option<&User>) -> Vec<Finding> {
    let count = status.devices.len();
    let fact = format!("serves {count} device(s), at {control:?}");
    let daemon = Finding::ok("daemon", fact);
    let sockets = status.devices.iter().flat_map(|device| &device.socket);
    let sockets = sockets.map(|socket| access::check_socket(socket, user));
    [daemon].into_iter().chain(sockets).collect()
}

fn daemon_process(control: &Path) -> Option<i32> {
    let daemon = UnixStream::connect(control).ok()?;
    Some(getsockopt(&daemon, PeerCredentials).ok()?.pid())
}

fn print(findings: &[Finding]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for finding in findings {
        let level = match finding.level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::Problem => "PROBLEM",
        };
        let mut lines = finding.text.lines();
        let fact = lines.next().unwrap_or_default();
        writeln!(out, "{level:<8}{:<8}{fact}", finding.subject)?;
        for fix in lines {
            writeln!(out, "{:<16}-> {fix}", "")?;
        }
    }
    Ok(())
}
