//! `pvrdmad selftest` and `doctor` on the host's device.

use std::process::Command;

use anyhow::{Result, ensure};
use pvrdma_testkit::{binary, verbs_args};

use super::host_limits::Check;

#[rustfmt::skip]
pub const CHECKS: &[(&str, Check)] = &[
    ("report_has_the_device_its_speed_and_the_cases", report_has_the_device_its_speed_and_the_cases),
    ("failed_case_is_named", failed_case_is_named),
    ("every_case_passes", every_case_passes),
    ("doctor_finds_the_device", doctor_finds_the_device),
];

fn expect_report(command: &mut Command, passes: bool, parts: &[&str]) -> Result<()> {
    let output = command.output()?;
    let [report, complaint] = [output.stdout, output.stderr].map(String::from_utf8);
    let report = report? + &complaint?;
    let is_whole = parts.iter().all(|part| report.contains(part));
    ensure!(output.status.success() == passes && is_whole, "{report}");
    Ok(())
}

fn selftest(device: &str) -> Command {
    let mut command = Command::new(binary());
    command.arg("selftest").args(verbs_args(device));
    command
}

fn report_has_the_device_its_speed_and_the_cases(device: &str) -> Result<()> {
    let parts = [
        "firmware",
        "every byte arrived",
        "times the bandwidth",
        "1 skipped: host QPs cannot be frozen",
        "cases: 3 passed, 1 skipped, 0 failed",
    ];
    let names = ["paused_sender", "plugged_memory", "unloading_the_driver"];
    let only = names.map(|name| format!("--only={name}"));
    expect_report(selftest(device).args(only), true, &parts)
}

/// The layer opens every QP, under rxe's name, of which the program expects no such thing.
fn failed_case_is_named(device: &str) -> Result<()> {
    let mut command = selftest(device);
    command.env("LD_PRELOAD", std::env::var("ADAPTER_LAYER")?);
    command.env("ADAPTER", "irdma");
    command.args(["--only=qp_lacks_the_right", "--only=shared_receives::"]);
    let parts = [
        "FAILED errors::qp_lacks_the_right",
        "skipped: it has no SRQs",
        "1 failed",
    ];
    expect_report(&mut command, false, &parts)
}

fn every_case_passes(device: &str) -> Result<()> {
    expect_report(&mut selftest(device), true, &[" 0 failed"])
}

/// Its status also depends on the host's VMMs.
fn doctor_finds_the_device(device: &str) -> Result<()> {
    let (mut doctor, folder) = (Command::new(binary()), tempfile::tempdir()?);
    doctor.env("PVRDMAD_CONTROL", folder.path().join("control"));
    let output = doctor.arg("doctor").args(verbs_args(device)).output()?;
    let report = String::from_utf8_lossy(&output.stdout);
    ensure!(report.contains("the host's port is active"), "{output:?}");
    Ok(())
}
