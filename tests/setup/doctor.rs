//! `pvrdmad doctor`, with scripts in place of VMMs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use nix::unistd::Uid;
use pvrdma_testkit::{Daemon, binary};
use tempfile::TempDir;

use crate::{Outcome, run};

const VHOST_USER: &str = r#"name "vhost-user-blk-pci", bus PCI"#;
const VFIO_USER: &str = r#"name "vfio-user-pci", bus PCI"#;

/// A folder that is the whole of the doctor's PATH.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self(TempDir::new().expect("there is room"))
    }

    fn with(self, program: &str, banner: &str, help: &str) -> Self {
        let body = format!("[ $1 = --version ] && echo '{banner}' || echo '{help}'");
        // A file that this process writes is busy while another test forks.
        let install = r#"printf '#!/bin/sh\n%s\n' "$1" >"$2" && chmod +x "$2""#;
        let mut sh = Command::new("sh");
        sh.current_dir(&self.0);
        run(sh.args(["-c", install, "sh", &body, program]));
        self
    }

    fn with_qemu(self, version: &str, devices: &[&str]) -> Self {
        let banner = format!("QEMU emulator version {version} (Debian)");
        self.with("qemu-system-x86_64", &banner, &devices.join("\n"))
    }

    fn with_cloud_hypervisor(self, version: &str, help: &str) -> Self {
        self.with(
            "cloud-hypervisor",
            &format!("cloud-hypervisor v{version}"),
            help,
        )
    }

    fn ready() -> Self {
        Self::new().with_qemu("11.1.0", &[VHOST_USER, VFIO_USER])
    }

    fn doctor(&self, arguments: &[&str]) -> Outcome {
        self.doctor_at(&self.0.path().join("control"), arguments)
    }

    fn doctor_at(&self, control: &Path, arguments: &[&str]) -> Outcome {
        let mut command = Command::new(binary());
        command.env("PATH", self.0.path());
        run(command
            .args(["doctor", "--control"])
            .arg(control)
            .args(arguments))
    }
}

/// Some finding has this level, and says each of `phrases` in its line or its advice.
#[track_caller]
fn assert_finding(outcome: &Outcome, level: &str, phrases: &[&str]) {
    let report = outcome.output.replace("\n ", " ");
    let mut findings = report.lines().filter(|line| line.starts_with(level));
    let found = findings.any(|line| phrases.iter().all(|phrase| line.contains(phrase)));
    assert!(found, "{}{}", outcome.output, outcome.complaint);
    let has_problem = report.lines().any(|line| line.starts_with("PROBLEM"));
    assert_eq!(outcome.status, Some(has_problem.into()));
}

#[test]
fn a_host_with_a_recent_vmm_passes_before_its_daemon_starts() {
    let outcome = Host::ready().doctor(&[]);
    assert_finding(
        &outcome,
        "ok",
        &["QEMU 11.1.0, with vhost-user and vfio-user"],
    );
    assert_finding(&outcome, "note", &["cannot reach a daemon", "-> start one"]);
    assert_eq!(outcome.status, Some(0));
}

#[test]
fn each_vmm_is_judged_by_its_devices() {
    let qemu = |version, devices| Host::new().with_qemu(version, devices);
    let cloud = |version, help| Host::new().with_cloud_hypervisor(version, help);
    for (host, level, phrases) in [
        (
            qemu("10.0.3", &[]),
            "PROBLEM",
            ["10.0.3", "vhost-user-blk-pci"],
        ),
        (
            qemu("10.1.0", &[VFIO_USER]),
            "note",
            ["vfio-user only", "vhost-user-blk-pci"],
        ),
        (
            qemu("7.2.22", &[VHOST_USER]),
            "note",
            ["vhost-user only", "vfio-user-pci"],
        ),
        (cloud("51.0", "--fs"), "PROBLEM", ["51.0", "version 52"]),
        (
            cloud("53.0", "--generic-vhost-user"),
            "ok",
            ["53.0", "with vhost-user"],
        ),
        (Host::new(), "PROBLEM", ["PATH has none", "--vmm"]),
    ] {
        assert_finding(&host.doctor(&[]), level, &phrases);
    }
}

#[test]
fn an_old_vmm_beside_a_good_one_is_a_problem_only_if_it_is_named() {
    let host = Host::ready().with_cloud_hypervisor("51.0", "");
    assert_finding(&host.doctor(&[]), "note", &["cloud-hypervisor 51.0"]);
    let named = host.doctor(&["--vmm", "cloud-hypervisor"]);
    assert_finding(&named, "PROBLEM", &["cloud-hypervisor 51.0"]);
}

#[test]
fn a_program_that_is_no_vmm_is_a_problem() {
    let host = Host::new().with("other", "\x1b[2J", "");
    let host = host.with("failing", "'; exit 3 #", "");
    for (program, cause) in [
        ("other", "neither QEMU nor"),
        ("failing", "--version ended with"),
        ("missing\x1b", "No such file"),
    ] {
        let outcome = host.doctor(&["--vmm", program]);
        assert_finding(&outcome, "PROBLEM", &[cause]);
        assert!(!outcome.output.contains('\x1b'));
    }
}

#[test]
fn the_verbs_backend_needs_its_device() {
    let outcome = Host::ready().doctor(&["--backend=verbs", "--ib-device=absent"]);
    assert_finding(&outcome, "PROBLEM", &["RDMA", "->"]);
}

#[test]
fn the_running_daemon_is_the_one_whose_memlock_counts() -> Result<()> {
    let mut limited = Command::new("prlimit");
    limited.arg("--memlock=4096:65536").arg(binary());
    // On the local backend it gives up the capability that lifts the limit.
    let daemon = Daemon::launch(limited, &[""], &[])?;
    let (host, control) = (Host::ready(), daemon.control_socket());
    let fact = "the daemon may lock 64.0 KiB";
    assert_finding(
        &host.doctor_at(&control, &[]),
        "note",
        &[fact, "only an RDMA adapter"],
    );
    let verbs = host.doctor_at(&control, &["--backend=verbs"]);
    assert_finding(&verbs, "PROBLEM", &[fact, "LimitMEMLOCK="]);
    Ok(())
}

#[test]
fn it_names_what_keeps_a_user_from_a_socket() -> Result<()> {
    let daemon = Daemon::start(1, &[])?;
    let (host, socket) = (Host::ready(), daemon.socket(0));
    let folder = socket.parent().expect("it is absolute");
    let check = |user: &str| host.doctor_at(&daemon.control_socket(), &["--user", user]);
    let set_mode = |path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    let owner = nix::unistd::User::from_uid(Uid::effective())?.expect("we have a name");

    assert_finding(&check(&owner.name), "ok", &["socket", "can open"]);
    set_mode(folder, 0o700)?;
    assert_finding(&check("nobody"), "PROBLEM", &["through the folder"]);
    set_mode(folder, 0o711)?;
    assert_finding(&check("nobody"), "PROBLEM", &["--socket-group"]);
    set_mode(&socket, 0o660)?;
    assert_finding(&check("nobody"), "PROBLEM", &["add that user to the group"]);
    set_mode(&socket, 0o666)?;
    assert_finding(&check("nobody"), "ok", &["socket", "can open"]);
    fs::remove_file(&socket)?;
    assert_finding(&check("nobody"), "PROBLEM", &["it is gone"]);
    Ok(())
}

#[test]
fn a_socket_that_a_dead_daemon_left_is_a_problem() -> Result<()> {
    let mut daemon = Daemon::start(1, &[])?;
    daemon.process.stop(nix::sys::signal::Signal::SIGKILL)?;
    let outcome = Host::ready().doctor_at(&daemon.control_socket(), &[]);
    assert_finding(&outcome, "PROBLEM", &["cannot reach a daemon"]);
    Ok(())
}
