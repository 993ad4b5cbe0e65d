//! What cannot be handed over ends cleanly, and leaves nothing in the store.

use std::fs;
use std::io::{Read, Write};

use anyhow::Result;
use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use pvrdma_driver::abi::EventType;
use pvrdma_driver::abi::vfio_user::{DeviceInfo, Header, Request};
use pvrdma_driver::{Error, Node};
use pvrdma_testkit::{Daemon, expect_error};
use zerocopy::IntoBytes;

use super::{Message, boot, config, stop};
use crate::{expect_health, link, node_on};

#[track_caller]
fn expect_hang_up(node: &mut Node) {
    let outcome = node.guest.query_port();
    assert!(matches!(outcome, Err(Error::Disconnected)), "{outcome:?}");
}

/// It serves the next VMM, and has nothing of the last for its own successor.
fn expect_fresh_device(daemon: &mut Daemon) -> Result<()> {
    expect_health(&mut node_on(daemon, 0)?)?;
    daemon.await_log("the VMM has left")?;
    stop(daemon)?;
    assert!(Message::take(daemon)?.is_none());
    Ok(())
}

#[test]
fn a_vmm_whose_device_has_gone_or_moved_is_hung_up_on() -> Result<()> {
    let same_socket =
        "[[device]]\nname = 'other'\ntransport = 'vfio-user'\nsocket = 'device0.sock'";
    let other_transport = "[[device]]\nname = 'device0'";
    for text in [
        "",
        same_socket,
        other_transport,
        &config("socket = 'other.sock'"),
    ] {
        let (mut daemon, mut node) = boot("")?;
        let folder = format!("socket = '{}", daemon.file("").display());
        fs::write(daemon.file("a.toml"), text.replace("socket = '", &folder))?;
        daemon.restart(SIGTERM)?;
        expect_hang_up(&mut node);
        daemon.await_log("no vfio-user device has this name and its socket")?;
    }
    Ok(())
}

#[test]
fn a_device_that_is_removed_by_force_hands_nothing_over() -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    daemon.ask(&["remove", "--force", "device0"])?;
    expect_hang_up(&mut node);
    assert!(Message::take(&mut daemon)?.is_none());
    Ok(())
}

#[test]
fn a_guest_whose_objects_no_longer_fit_is_told_and_can_load_its_driver_again() -> Result<()> {
    for (keys, reason) in [
        ("network = 'blue'", "the guest comes from another network"),
        ("max-mrs = 1", "max-mrs= is reached"),
    ] {
        let (mut daemon, mut node) = boot("")?;
        expect_health(&mut node).and_then(|_| expect_health(&mut node))?;
        fs::write(daemon.file("a.toml"), config(keys))?;
        daemon.restart(SIGTERM)?;
        assert_eq!(node.guest.wait_event()?.kind, EventType::DEVICE_FATAL);
        daemon.await_log(reason)?;
        daemon.restart(SIGTERM)?;
        assert!(matches!(
            node.guest.query_port(),
            Err(Error::Refused { .. })
        ));
        assert_eq!(daemon.status(0)?.objects, Default::default());
        node.guest.load_driver()?;
        node.reopen()?;
        expect_health(&mut node)?;
    }
    Ok(())
}

#[test]
fn a_crash_leaves_nothing_stale_of_an_earlier_handover() -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    daemon.restart(SIGTERM)?;
    expect_health(&mut node)?;
    daemon.process.stop(SIGKILL)?;
    expect_hang_up(&mut node);
    daemon.start_again()?;
    expect_fresh_device(&mut daemon)
}

#[test]
fn a_service_that_stays_stopped_hangs_up() -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    stop(&mut daemon)?;
    daemon.store = None;
    expect_hang_up(&mut node);
    Ok(())
}

#[test]
fn a_start_that_fails_keeps_a_vmm_only_while_that_is_there() -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    let fail_to_start = |daemon: &mut Daemon| {
        fs::write(daemon.file("a.toml"), "no-such-key = 1")?;
        expect_error(daemon.start_again(), "no-such-key");
        fs::write(daemon.file("a.toml"), config(""))
    };
    stop(&mut daemon)?;
    fail_to_start(&mut daemon)?;
    daemon.start_again()?;
    expect_health(&mut node)?;

    stop(&mut daemon)?;
    drop(node);
    // A process that another test has just forked can hold the socket for a moment.
    for _ in 0..100 {
        fail_to_start(&mut daemon)?;
        match Message::take(&mut daemon)? {
            Some(message) => message.put(&mut daemon)?,
            None => return Ok(()),
        }
    }
    panic!("the store keeps the RAM of a guest that has gone");
}

#[test]
fn a_long_absence_costs_only_a_vmm_that_has_given_up_on_a_request() -> Result<()> {
    let request = Header {
        request: Request::GET_INFO,
        size: size_of::<Header>() as u32,
        ..Header::default()
    };
    let (mut daemon, mut node) = boot("")?;
    let mut return_late = |daemon: &mut Daemon, waiting: usize| {
        let mut message = Message::left_by(daemon)?;
        message.description["stopped_at_ms"] = 0.into();
        message.put(daemon)?;
        let mut socket = link(&mut node).client.socket();
        socket.write_all(&request.as_bytes().repeat(waiting))?;
        daemon.start_again()?;
        let reply = &mut [0; size_of::<Header>() + size_of::<DeviceInfo>()];
        anyhow::Ok(socket.read_exact(reply).is_ok())
    };
    assert!(return_late(&mut daemon, 1)?);
    assert!(!return_late(&mut daemon, 2)?);
    daemon.await_log("it has given up on a request")?;
    expect_fresh_device(&mut daemon)
}

#[test]
fn a_newer_format_is_named() -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    let mut message = Message::left_by(&mut daemon)?;
    message.description = serde_json::json!({ "version": 2, "device": "device0" });
    message.put(&mut daemon)?;
    daemon.start_again()?;
    expect_hang_up(&mut node);
    daemon.await_log("that of device0 comes in format 2, which needs a newer pvrdmad")?;
    expect_fresh_device(&mut daemon)
}
