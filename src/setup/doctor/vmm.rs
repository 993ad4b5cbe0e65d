//! Asking each VMM for its version and devices.

use std::io::{self, ErrorKind, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use wait_timeout::ChildExt;

use super::{Finding, Level};
use crate::setup::attach::{
    CLOUD_HYPERVISOR_OPTION, QEMU_VFIO_USER_DEVICE, QEMU_VHOST_USER_DEVICE,
};

const SUBJECT: &str = "VMM";
const USUAL: [&str; 3] = ["qemu-system-x86_64", "qemu-kvm", "cloud-hypervisor"];
const PATIENCE: Duration = Duration::from_secs(20);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// Each of `named` must do. Without any, one of the usual programs must.
pub fn check(named: &[PathBuf]) -> Vec<Finding> {
    let fix = "install QEMU 10.2 or cloud-hypervisor 52, or later; name yours with --vmm";
    let problem = |fact: &str| Finding::new(Level::Problem, SUBJECT, fact, fix);
    let judge = |program: &Path, examined: io::Result<Finding>| {
        examined.unwrap_or_else(|error| problem(&format!("cannot use {program:?}: {error}")))
    };
    if !named.is_empty() {
        let named = named.iter();
        return named.map(|path| judge(path, examine(path))).collect();
    }
    let mut findings = Vec::new();
    for program in USUAL.map(Path::new) {
        match examine(program) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            examined => findings.push(judge(program, examined)),
        }
    }
    if findings.is_empty() {
        findings.push(problem(&format!("PATH has none of {}", USUAL.join(", "))));
    } else if findings.iter().any(|found| found.level != Level::Problem) {
        let spare = findings.iter_mut().filter(|f| f.level == Level::Problem);
        spare.for_each(|finding| finding.level = Level::Note);
    }
    findings
}

fn examine(program: &Path) -> io::Result<Finding> {
    let banner = ask(program, &["--version"])?;
    if let Some(version) = version_after("QEMU emulator version ", &banner) {
        let devices = ask(program, &["-device", "help"])?;
        Ok(judge_qemu(
            &format!("{program:?} is QEMU {version}"),
            &devices,
        ))
    } else if let Some(version) = version_after("cloud-hypervisor v", &banner) {
        let what = format!("{program:?} is cloud-hypervisor {version}");
        if ask(program, &["--help"])?.contains(CLOUD_HYPERVISOR_OPTION) {
            return Ok(Finding::ok(SUBJECT, format!("{what}, with vhost-user")));
        }
        let fact = format!("{what}, without {CLOUD_HYPERVISOR_OPTION}");
        let fix = "install version 52 or later";
        Ok(Finding::new(Level::Problem, SUBJECT, &fact, fix))
    } else {
        Err(io::Error::other("it is neither QEMU nor cloud-hypervisor"))
    }
}

/// Builds leave devices out and distributions add them, so the version alone decides nothing.
fn judge_qemu(what: &str, devices: &str) -> Finding {
    let has = |device| devices.contains(&format!("name \"{device}\""));
    let (level, fact, fix) = match (has(QEMU_VHOST_USER_DEVICE), has(QEMU_VFIO_USER_DEVICE)) {
        (true, true) => {
            return Finding::ok(SUBJECT, format!("{what}, with vhost-user and vfio-user"));
        }
        (true, false) => (
            Level::Note,
            "with vhost-user only",
            format!("for vfio-user, install a build that has {QEMU_VFIO_USER_DEVICE}"),
        ),
        (false, true) => (
            Level::Note,
            "with vfio-user only",
            format!("for vhost-user, install 10.2 or later, with {QEMU_VHOST_USER_DEVICE}"),
        ),
        (false, false) => (
            Level::Problem,
            "with neither vhost-user's device nor vfio-user's",
            "install 10.2 or later; Debian 13 has it in trixie-backports".into(),
        ),
    };
    Finding::new(level, SUBJECT, &format!("{what}, {fact}"), &fix)
}

/// Only digits and dots, so that nothing else of a program's reaches the terminal.
fn version_after<'a>(prefix: &str, banner: &'a str) -> Option<&'a str> {
    let rest = banner.strip_prefix(prefix)?;
    rest.split(|c: char| !c.is_ascii_digit() && c != '.').next()
}

fn ask(program: &Path, arguments: &[&str]) -> io::Result<String> {
    // A pipe would fill up while we wait.
    let mut output = tempfile::tempfile().map_err(io::Error::other)?;
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(Stdio::null())
        .spawn()?;
    let failure = |how| Err(io::Error::other(format!("{} {how}", arguments.join(" "))));
    match child.wait_timeout(PATIENCE)? {
        Some(status) if status.success() => {}
        Some(status) => return failure(format!("ended with {status}")),
        None => {
            child.kill()?;
            child.wait()?;
            return failure(format!("did not end in {PATIENCE:?}"));
        }
    }
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
