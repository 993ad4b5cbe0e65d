//! Asking each VMM for its version and devices.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{Finding, Level};
use crate::setup::attach::{
    CLOUD_HYPERVISOR_OPTION, QEMU_VFIO_USER_DEVICE, QEMU_VHOST_USER_DEVICE,
};
use crate::setup::vmm_program::{QEMU_BANNER, QEMU_PROGRAMS, ask, version_after};

const SUBJECT: &str = "VMM";
const USUAL: [&str; 3] = [QEMU_PROGRAMS[0], QEMU_PROGRAMS[1], "cloud-hypervisor"];

/// Each of `named` must do. Without any, one of the usual programs must.
pub fn check(named: &[PathBuf]) -> Vec<Finding> {
    let fix = "install QEMU 7.2 or cloud-hypervisor 52, or later; name yours with --vmm";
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
    if let Some(version) = version_after(QEMU_BANNER, &banner) {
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
            format!("for vhost-user, install a build that has {QEMU_VHOST_USER_DEVICE}"),
        ),
        (false, false) => (
            Level::Problem,
            "with neither vhost-user's device nor vfio-user's",
            format!("install a build that has {QEMU_VHOST_USER_DEVICE}"),
        ),
    };
    Finding::new(level, SUBJECT, &format!("{what}, {fact}"), &fix)
}
