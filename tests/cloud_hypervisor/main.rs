//! The daemon under a model of cloud-hypervisor, for hosts that cannot run the real one.

mod vmm;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use nix::sys::signal::Signal;
use pvrdma_driver::abi::Status;
use pvrdma_driver::abi::command::{Command as DeviceCommand, RequestHeader, ResponseHeader};
use pvrdma_driver::{
    DaemonProcess, Guest, Memory, Node, Payload, Placement, RecvWr, SendWr, TIMEOUT, numbered_gid,
};
use pvrdma_testkit::{Daemon, Objects, RAM_SIZE, binary, send_between};
use vhost::vhost_user::VhostUserProtocolFeatures;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_RO};
use zerocopy::{FromBytes, IntoBytes};

use crate::vmm::{CloudHypervisor, FEATURE_MASK, MODELLED};

fn boot(socket: &Path, number: usize) -> Result<Node> {
    let mut memory = Memory::new(RAM_SIZE)?;
    let vmm = CloudHypervisor::create(socket, &mut memory)?;
    Ok(Node::new(Guest::new(memory, vmm)?, numbered_gid(number))?)
}

fn pair() -> Result<(Daemon, Node, Node)> {
    let daemon = Daemon::start(2, &[])?;
    let (first, second) = (boot(&daemon.socket(0), 0)?, boot(&daemon.socket(1), 1)?);
    Ok((daemon, first, second))
}

fn vmm_of(node: &mut Node) -> &mut CloudHypervisor {
    node.guest.link().expect("it was booted so")
}

/// A message arrives, and so does the interrupt for it.
fn send_with_event(from: &mut Node, to: &mut Node) -> Result<()> {
    to.guest.arm(to.cq, false)?;
    send_between(from, to)?;
    assert_eq!(to.guest.wait_notification()?, to.cq);
    Ok(())
}

fn load_driver(node: &mut Node) -> Result<()> {
    node.guest.load_driver()?;
    Ok(node.reopen()?)
}

#[test]
fn the_device_needs_no_feature_that_is_masked() -> Result<()> {
    let daemon = Daemon::start(1, &[])?;
    let vmm = CloudHypervisor::create(&daemon.socket(0), &mut Memory::new(RAM_SIZE)?)?;
    let for_block_drivers = 1 << VIRTIO_BLK_F_BLK_SIZE | 1 << VIRTIO_BLK_F_RO;
    assert_eq!(vmm.offered_features & !FEATURE_MASK, for_block_drivers);
    // The log is of use only in a migration, which the model does not play.
    assert_eq!(
        vmm.protocol,
        MODELLED | VhostUserProtocolFeatures::LOG_SHMFD
    );
    Ok(())
}

#[test]
fn no_access_to_config_space_fails() -> Result<()> {
    let daemon = Daemon::with_devices(&["mac=52:54:00:00:00:07"], &[])?;
    let mut vmm = CloudHypervisor::create(&daemon.socket(0), &mut Memory::new(RAM_SIZE)?)?;
    let mut window = b"PVRD\x01\0\0\0\x52\x54\0\0\0\x07".to_vec();
    window.resize(4096, 0);
    for size in [1, 2, 4, 8] {
        for offset in (0..=20).chain([255, 256, 4096 - size]) {
            vmm.write_config(offset as u32, &[0xff; 8][..size])?;
            assert_eq!(
                vmm.read_config(offset as u32, size)?,
                window[offset..][..size]
            );
        }
    }
    Ok(())
}

#[test]
fn event_buffers_that_were_offered_before_the_start_are_used() -> Result<()> {
    let (_daemon, mut first, mut second) = pair()?;
    send_with_event(&mut first, &mut second)?;
    send_with_event(&mut second, &mut first)
}

#[test]
fn a_pause_loses_nothing() -> Result<()> {
    let (daemon, mut first, mut second) = pair()?;
    let (sender, receiver) = first.pair_with(&mut second, |config| config)?;
    let (_, source) = first.registered(8, Placement::Adjacent)?;
    let (_, target) = second.registered(8, Placement::Adjacent)?;
    second
        .guest
        .post_recv(receiver, RecvWr::new(target.sge(0, 8)))?;

    first.guest.pause()?;
    assert_eq!(daemon.status(0)?.state, "stopped");
    first
        .guest
        .post_send(sender, SendWr::send(source.sge(0, 8)))?;
    assert_eq!(daemon.status(0)?.counters.messages_sent, 0);
    first.guest.resume()?;
    for node in [&mut first, &mut second] {
        assert_eq!(node.guest.wait_completion(node.cq)?.status, Status::SUCCESS);
    }
    send_with_event(&mut second, &mut first)
}

#[test]
fn a_reset_frees_all_whether_paused_or_not() -> Result<()> {
    let (daemon, mut first, mut second) = pair()?;
    for is_paused in [false, true] {
        send_with_event(&mut second, &mut first)?;
        if is_paused {
            first.guest.pause()?;
        }
        first.guest.reset()?;
        assert_eq!(daemon.status(0)?.objects, Objects::default());
        first.reopen()?;
    }
    first.guest.unload_driver()?;
    load_driver(&mut first)?;
    send_with_event(&mut second, &mut first)
}

#[test]
fn plugged_memory_carries_data() -> Result<()> {
    let (_daemon, mut first, mut second) = pair()?;
    let (sender, _) = first.pair_with(&mut second, |config| config)?;
    let region = first.guest.plug(128 << 20)?;
    let source = (first.guest.memory()).alloc_in(region, 5, Placement::Adjacent)?;
    first.guest.write(&source, 0, b"fresh")?;
    let source = (first.guest).register(first.pd, &source, pvrdma_driver::FULL_ACCESS)?;
    let (target, target_mr) = second.registered(5, Placement::Adjacent)?;
    let write = SendWr::write(source.sge(0, 5), target_mr.remote(0));
    first.guest.post_send(sender, write)?;
    first.guest.wait_completion(first.cq)?;
    assert_eq!(second.guest.read(&target, 0, 5)?, b"fresh");
    Ok(())
}

#[test]
fn after_a_reconnect_a_connection_goes_on() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let sockets = ["a", "b"].map(|name| folder.path().join(name));
    let start = || {
        let mut command = Command::new(binary());
        command.current_dir(&folder).arg("--log-level=off");
        command.args(["--device=socket=a", "--device=socket=b"]);
        DaemonProcess::start(&mut command, &sockets)
    };
    let mut daemon = start()?;
    let (mut first, mut second) = (boot(&sockets[0], 0)?, boot(&sockets[1], 1)?);
    let (sender, receiver) = first.pair_with(&mut second, |config| config)?;
    daemon.stop(Signal::SIGTERM)?;

    // The module sends no other heartbeat until this one is answered.
    let heartbeat = RequestHeader {
        response: 0,
        command: DeviceCommand::HEARTBEAT,
        reserved: 0,
    };
    let ram = first.guest.ram().clone();
    let vmm = vmm_of(&mut first);
    vmm.driver.submit(&ram, heartbeat.as_bytes())?;
    let _daemon = start()?;
    vmm.reconnect(&ram)?;
    let answer = vmm.driver.next_response(&ram, TIMEOUT)?;
    let answer = answer.expect("the heartbeat is answered");
    let (header, _) = ResponseHeader::read_from_prefix(&answer).expect("it is whole");
    assert_eq!(header.err, 0);

    let ram = second.guest.ram().clone();
    vmm_of(&mut second).reconnect(&ram)?;
    second
        .guest
        .post_recv(receiver, RecvWr::new(Payload::EMPTY))?;
    first
        .guest
        .post_send(sender, SendWr::send(Payload::EMPTY))?;
    for node in [&mut first, &mut second] {
        assert_eq!(node.guest.wait_completion(node.cq)?.status, Status::SUCCESS);
    }
    send_with_event(&mut first, &mut second)
}
