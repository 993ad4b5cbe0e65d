//! `pvrdmad add` and `pvrdmad remove`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;

use anyhow::Result;
use nix::sys::signal::Signal;
use nix::unistd::getgid;
use pvrdma_driver::{Guest, QpConfig, wait_for};
use pvrdma_testkit::{Daemon, RAM_SIZE, expect_errno};
use serde_json::json;
use tempfile::TempDir;

#[test]
fn devices_come_and_go_beside_traffic() -> Result<()> {
    pvrdma_testkit::changes::devices_come_and_go_beside_traffic(&["--workers=2"])
}

#[test]
fn a_daemon_starts_empty_and_leaves_no_socket_or_child() -> Result<()> {
    let mut daemon = Daemon::extensible(0, &[&format!("--socket-group={}", getgid())])?;
    daemon.ask(&[
        "add",
        "device0",
        "network=red,max-qps=3",
        "mac=52:54:00:00:00:0A",
    ])?;
    let socket = format!("socket={}", daemon.socket(1).display());
    daemon.ask(&["add", &socket, "transport=vfio-user"])?;
    daemon.guest(0)?.query_port()?;
    Guest::connect_stock(daemon.socket(1), RAM_SIZE)?.query_port()?;
    assert_eq!(daemon.status(0)?.network, "red");
    assert_eq!(daemon.status(1)?.name, "device1");
    assert_eq!(daemon.socket(0).metadata()?.mode() & 0o777, 0o660);

    let children = format!("task/{}/children", daemon.process.pid());
    let child: u32 = fs::read_to_string(daemon.proc_path(&children))?
        .trim()
        .parse()?;
    assert!(daemon.process.stop(Signal::SIGTERM)?.success());
    assert!(!daemon.socket(0).exists() && !daemon.socket(1).exists());
    Ok(wait_for("the child's end", || {
        let state = fs::read_to_string(format!("/proc/{child}/stat")).ok();
        Ok(state
            .is_none_or(|state| state.contains(") Z "))
            .then_some(()))
    })?)
}

#[test]
fn only_a_stale_socket_is_replaced() -> Result<()> {
    let daemon = Daemon::extensible(0, &[])?;
    drop(UnixListener::bind(daemon.socket(0))?);
    let _live = UnixListener::bind(daemon.socket(1))?;
    fs::write(daemon.socket(2), "precious")?;
    daemon.ask(&["add", "device0"])?;
    daemon.guest(0)?.query_port()?;
    daemon.expect_refusal(&["add", "device1"], "is in use");
    daemon.expect_refusal(&["add", "device2"], "is not a socket");
    assert!(daemon.socket(1).exists());
    assert_eq!(fs::read(daemon.socket(2))?, b"precious");
    Ok(())
}

#[test]
fn a_refusal_says_why_and_changes_nothing() -> Result<()> {
    let (daemon, elsewhere) = (Daemon::extensible(1, &[])?, TempDir::new()?);
    let folder = daemon.control_socket().with_file_name("");
    symlink(&elsewhere, folder.join("link"))?;
    let outside = "is not directly in the daemon's socket folder";
    for (socket, reason) in [
        (elsewhere.path().join("a"), outside),
        (folder.join("link/a"), outside),
        (folder.join("link/.."), outside),
        (folder.join("x".repeat(120)), "cannot listen"),
        (daemon.socket(0), "device0 has that socket"),
        (daemon.control_socket(), "is in use"),
    ] {
        let socket = format!("socket={}", socket.display());
        daemon.expect_refusal(&["add", "new", &socket], reason);
    }
    daemon.expect_refusal(&["add", "device0", "max-qps=1"], "change it there");
    for (setting, reason) in [
        ("max-qps=100000", "more than a device can have; use at most"),
        ("max-registered=16", "16 bytes, too few"),
        ("addresses=", "bad addresses"),
        ("worker=1", "there is no worker 1"),
        ("socket-group=no-such-group", "there is no such group"),
    ] {
        daemon.expect_refusal(&["add", "a", setting], reason);
    }
    assert!(!daemon.file("a.sock").exists() && !daemon.file("control.devices").exists());
    daemon.expect_refusal(&["add", "../a"], "bad name");
    daemon.expect_refusal(&["add", "a", "netwrok=b"], "did you mean network?");
    daemon.expect_refusal(&["add", "a", "host-gid=::1"], "needs --backend verbs");
    daemon.expect_refusal(&["remove", "a"], "there is no device \"a\"");
    assert_eq!(daemon.device_names()?, ["device0"]);
    assert_eq!(fs::read_dir(&elsewhere)?.count(), 0);
    daemon.guest(0)?.query_port()?;
    Ok(())
}

#[test]
fn without_a_socket_folder_devices_can_only_go() -> Result<()> {
    let daemon = Daemon::start(1, &[])?;
    daemon.expect_refusal(&["add", "a"], "start it with --socket-folder");
    daemon.ask(&["remove", "device0"])?;
    assert!(!daemon.socket(0).exists() && daemon.device_names()?.is_empty());
    daemon.ask(&["status"]).map(drop)
}

#[test]
fn one_mac_is_refused_twice_in_a_network_only() -> Result<()> {
    let daemon = Daemon::extensible(0, &[])?;
    daemon.ask(&["add", "a", "mac=52:54:00:00:00:0a"])?;
    daemon.expect_refusal(&["add", "b", "mac=52:54:00:00:00:0A"], "a has that mac");
    daemon.ask(&["add", "b", "mac=52:54:00:00:00:0a", "network=red"])?;
    daemon.expect_refusal(&["add", "b", "network="], "a has that mac");
    assert_eq!(daemon.status(1)?.network, "red");
    Ok(())
}

#[test]
fn adding_again_changes_only_the_keys_that_it_names() -> Result<()> {
    let daemon = Daemon::extensible(0, &[])?;
    let first = ["add", "device0", "max-qps=1", "max-pds=9"];
    let socket = daemon.ask(&first)?;
    let mut node = daemon.node(0)?;
    let mut create = || node.guest.create_qp(node.pd, &QpConfig::rc(node.cq));
    let device = || -> Result<_> { Ok(daemon.status_json()?["devices"][0].take()) };
    for again in [&first[..], &first[..2]] {
        assert_eq!(daemon.ask(again)?, socket);
    }
    create()?;
    expect_errno(create(), libc::ENOMEM);

    daemon.ask(&["add", "device0", "max-qps=2"])?;
    create()?;
    expect_errno(create(), libc::ENOMEM);
    assert_eq!(
        device()?["settings"],
        json!({"max-qps": "2", "max-pds": "9"})
    );

    daemon.ask(&["add", "device0", "max-qps=", "network=red"])?;
    create()?;
    assert_eq!(device()?["settings"], json!({"max-pds": "9"}));
    assert_eq!(device()?["pending"]["keys"], json!(["network"]));
    // The next VMM is as quick as can be, and still finds the new device.
    drop(node);
    let _next = daemon.guest(0)?;
    assert_eq!(
        device()?["settings"],
        json!({"max-pds": "9", "network": "red"})
    );
    assert_eq!(device()?["state"], "running");
    Ok(())
}
