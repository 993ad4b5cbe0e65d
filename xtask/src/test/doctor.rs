//! `pvrdmad doctor` on the real QEMU of the lab.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};
use xshell::cmd;

use super::{PREFIX, Selection, Tally};
use crate::lab::{self, Lab, Qemu};
use crate::workspace;

pub fn run(selection: &Selection, lab: &Lab, tally: &mut Tally) {
    let name = format!("{PREFIX}host/doctor/qemu");
    if selection.includes(&name) {
        tally.record(name, finds_both_devices(lab));
    }
}

fn finds_both_devices(lab: &Lab) -> Result<()> {
    let daemon = lab
        .daemon
        .clone()
        .map_or_else(workspace::release_daemon, Ok)?;
    let qemu = lab::qemu(&Qemu::V11_1.tree()?);
    let words = [qemu.get_program()].into_iter().chain(qemu.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    let line = shlex::try_join(words.iter().map(AsRef::as_ref))?;

    let folder = tempfile::tempdir()?;
    let [wrapper, control] = ["qemu", "control"].map(|name| folder.path().join(name));
    fs::write(&wrapper, format!("#!/bin/sh\nexec {line} \"$@\"\n"))?;
    fs::set_permissions(&wrapper, Permissions::from_mode(0o755))?;
    let sh = workspace::shell()?;
    let doctor = cmd!(sh, "{daemon} doctor --vmm {wrapper} --control {control}");
    let variables = qemu
        .get_envs()
        .filter_map(|(name, value)| Some((name, value?)));
    let report = doctor.envs(variables).ignore_status().read()?;
    let first = report.lines().next().unwrap_or_default();
    let is_right = first.starts_with("ok") && first.ends_with("with vhost-user and vfio-user");
    ensure!(is_right, "it printed:\n{report}");
    Ok(())
}
