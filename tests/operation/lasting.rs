//! Devices from `pvrdmad add` outlast the daemon, and files of earlier releases still open.
//!
//! The samples in `stored` are never edited. A new format adds one.

use std::fs;
use std::process::Command;

use anyhow::Result;
use nix::sys::signal::Signal;
use pvrdma_driver::{DaemonProcess, Guest};
use pvrdma_testkit::{Daemon, RAM_SIZE, binary, send_between};
use pvrdmad::control::request_status;
use serde_json::{Value, json};
use tempfile::TempDir;

const STATE_FILE: &str = "control.devices";
const VERSION_1: &str = include_str!("stored/devices-1.json");

#[test]
fn added_devices_come_back_after_a_stop_or_a_crash_until_removed() -> Result<()> {
    let mut daemon = Daemon::extensible(0, &[])?;
    for name in ["device0", "device1", "device2"] {
        daemon.ask(&["add", name, "network=red"])?;
    }
    daemon.ask(&["add", "device1", "max-qps=7"])?;
    daemon.ask(&["remove", "device2"])?;
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        daemon.restart(signal)?;
        send_between(&mut daemon.node(0)?, &mut daemon.node(1)?)?;
        let devices = &daemon.status_json()?["devices"];
        assert_eq!(
            devices[1]["settings"],
            json!({"network": "red", "max-qps": "7"})
        );
        assert_eq!(
            (&devices[1]["origin"], &devices[2]),
            (&json!("add"), &Value::Null)
        );
    }
    Ok(())
}

#[test]
fn version_1_opens_whole_and_is_what_is_written() -> Result<()> {
    let mut daemon = Daemon::extensible(0, &["--workers=2"])?;
    fs::write(daemon.file(STATE_FILE), VERSION_1)?;
    daemon.restart(Signal::SIGTERM)?;
    Guest::connect(daemon.file("vm1.sock"), RAM_SIZE)?.query_port()?;
    Guest::connect_stock(daemon.file("other.socket"), RAM_SIZE)?.query_port()?;
    let device = daemon.status_json()?["devices"][1].take();
    let mut keys = device["settings"].clone();
    (keys["name"], keys["socket"]) = (device["name"].clone(), json!("other.socket"));
    assert_eq!(
        keys,
        serde_json::from_str::<Value>(VERSION_1)?["devices"][1]
    );
    assert_eq!(
        (&device["network"], &device["worker"]),
        (&json!("storage"), &json!(1))
    );

    daemon.ask(&["add", "passing"])?;
    daemon.ask(&["remove", "passing"])?;
    assert_eq!(fs::read_to_string(daemon.file(STATE_FILE))?, VERSION_1);
    Ok(())
}

#[test]
fn the_file_is_replaced_whole_and_a_change_that_cannot_be_kept_is_not_made() -> Result<()> {
    let folder = TempDir::new()?;
    let state = folder.path().join("state/devices.json");
    let daemon = Daemon::extensible(0, &[&format!("--state-file={}", state.display())])?;
    daemon.expect_refusal(&["add", "device0"], "cannot keep the added devices");
    assert!(!daemon.socket(0).exists() && daemon.device_names()?.is_empty());

    fs::create_dir(folder.path().join("state"))?;
    daemon.ask(&["add", "device0"])?;
    let (old, old_text) = (fs::File::open(&state)?, fs::read_to_string(&state)?);
    daemon.ask(&["add", "device1"])?;
    assert_eq!(std::io::read_to_string(old)?, old_text);
    assert!(fs::read_to_string(&state)?.contains("device1"));
    assert_eq!(fs::read_dir(folder.path().join("state"))?.count(), 1);
    Ok(())
}

#[test]
fn a_file_that_is_damaged_or_newer_stops_the_daemon_and_stays() -> Result<()> {
    let mut daemon = Daemon::extensible(0, &[])?;
    for (text, cause) in [
        (
            VERSION_1.replace("\"version\": 1", "\"version\": 999"),
            "has version 999",
        ),
        (VERSION_1[..100].into(), "EOF while parsing"),
        (
            VERSION_1.replace("vm1.sock", "../vm1.sock"),
            "not a file's name",
        ),
    ] {
        fs::write(daemon.file(STATE_FILE), &text)?;
        // It may end before or after its control socket is seen to listen.
        let error = format!("{:#}", daemon.restart(Signal::SIGTERM).unwrap_err());
        if !error.ends_with("the daemon ended: exit status: 1") {
            assert_eq!(daemon.process.wait()?.code(), Some(1), "{error}");
        }
        daemon.await_log(cause)?;
        assert_eq!(fs::read_to_string(daemon.file(STATE_FILE))?, text);
    }
    Ok(())
}

#[test]
fn an_added_device_that_cannot_start_waits_and_holds_up_no_other() -> Result<()> {
    let mut daemon = Daemon::extensible(0, &[])?;
    fs::write(daemon.file(STATE_FILE), VERSION_1)?;
    daemon.restart(Signal::SIGTERM)?;
    assert_eq!(daemon.status(0)?.name, "vm1");
    assert!(daemon.ask(&["status"])?.contains("there is no worker 1"));
    assert!(!daemon.file("other.socket").exists());
    daemon.ask(&["add", "another"])?;
    daemon.ask(&["add", "db1", "worker="])?;
    assert_eq!(daemon.status(1)?.network, "storage");
    assert_eq!(daemon.status_json()?["waiting"], json!([]));
    Ok(())
}

/// The first release's manual advised to put an added device in the file too.
#[test]
fn the_configuration_takes_over_an_added_device_of_its_name() -> Result<()> {
    for is_reloaded in [true, false] {
        let mut daemon = Daemon::with_config("")?;
        daemon.ask(&["add", "device0", "max-qps=7"])?;
        let mut guest = daemon.guest(0)?;
        fs::write(
            daemon.file("a.toml"),
            "[[device]]\nname = 'device0'\nmax-qps = 8",
        )?;
        if is_reloaded {
            daemon.ask(&["reload"])?;
            guest.query_port()?;
        } else {
            daemon.restart(Signal::SIGTERM)?;
        }
        daemon.await_log("replaces the settings of `pvrdmad add`")?;
        let device = daemon.status_json()?["devices"][0].take();
        assert_eq!(device["settings"], json!({"max-qps": "8"}));
        assert_eq!(device["origin"], "config");
        assert!(!daemon.file(STATE_FILE).exists());
    }
    Ok(())
}

#[test]
fn a_configuration_of_the_first_release_starts_with_a_warning_for_its_mistakes() -> Result<()> {
    let folder = TempDir::new()?;
    let file = |name| folder.path().join(name);
    fs::write(file("a.toml"), include_str!("stored/pvrdmad-0.1.toml"))?;
    let mut command = Command::new(binary());
    command.arg("--config").arg(file("a.toml"));
    command.stderr(fs::File::create(file("log"))?);
    let mut daemon = DaemonProcess::start(&mut command, &[file("control.sock")])?;
    let devices = request_status(&file("control.sock"))?.devices;
    let names: Vec<_> = devices.iter().map(|device| &device.status.name).collect();
    assert_eq!(names, ["vm1", "database", "vm2"]);
    Guest::connect(file("vm2.sock"), RAM_SIZE)?.query_port()?;
    daemon.stop(Signal::SIGTERM)?;
    assert!(fs::read_to_string(file("log"))?.contains("a.toml:27: max-qps=100000 is more"));
    Ok(())
}
