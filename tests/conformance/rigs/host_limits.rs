//! What the verbs backend needs of its host, and what it says where that is lacking.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use pvrdma_driver::{Node, Placement};

use crate::support::{self, Daemon, verbs_args};

type Check = fn(&str) -> Result<()>;

pub const CHECKS: &[(&str, Check)] = &[
    ("too_little_locked_memory", too_little_locked_memory),
    ("too_few_mappings", too_few_mappings),
    ("bad_choices", bad_choices),
    ("devices_come_and_go", devices_come_and_go),
];

fn start(command: Command, device: &str) -> Result<(Daemon, Node)> {
    let args = verbs_args(device);
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    let daemon = Daemon::launch(command, &[""], &args)?;
    let node = daemon.node(0)?;
    Ok((daemon, node))
}

/// Expects that `len` scattered bytes are refused with `advice`, and that fewer are not.
fn expect_refusal((daemon, mut node): (Daemon, Node), len: usize, advice: &str) -> Result<()> {
    assert!(node.registered(len, Placement::Scattered).is_err());
    let log = daemon.log();
    ensure!(log.contains(advice), "no word of {advice} in:\n{log}");
    node.registered(len / 16, Placement::Scattered)?;
    Ok(())
}

fn too_little_locked_memory(device: &str) -> Result<()> {
    let mut command = Command::new("prlimit");
    command.args(["--memlock=1048576", "setpriv", "--bounding-set=-ipc_lock"]);
    command.arg(support::binary());
    expect_refusal(start(command, device)?, 2 << 20, "RLIMIT_MEMLOCK")
}

/// It lowers a limit of the whole host for a moment, as only a lab guest should allow.
fn too_few_mappings(device: &str) -> Result<()> {
    const SETTING: &str = "/proc/sys/vm/max_map_count";
    let started = start(Command::new(support::binary()), device)?;
    let usual = fs::read(SETTING)?;
    fs::write(SETTING, "1000")?;
    let refused = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        expect_refusal(started, 8 << 20, "vm.max_map_count")
    }));
    fs::write(SETTING, usual)?;
    refused.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn devices_come_and_go(device: &str) -> Result<()> {
    let args = verbs_args(device);
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    support::changes::devices_come_and_go_beside_traffic(&args)
}

fn bad_choices(device: &str) -> Result<()> {
    let chosen = format!("--ib-device={device}");
    for (options, args, advice) in [
        ("", ["--ib-device=absent", "--ib-port=1"], device),
        ("", [&chosen, "--ib-port=9"], "--ib-port, counting from 1"),
        ("", [&chosen, "--ib-gid-index=200"], "no RoCE v2 GID at"),
        ("host-gid=198.18.9.9", [&chosen, "--ib-port=1"], "add that"),
    ] {
        let started = Daemon::with_devices(&[options], &["--backend=verbs", args[0], args[1]]);
        let complaint = started.err().map(|error| format!("{error:#}"));
        let complaint = complaint.unwrap_or_default();
        ensure!(complaint.contains(advice), "{args:?}: {complaint}");
    }
    Ok(())
}
