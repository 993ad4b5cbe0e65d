//! The daemon under the messages of QEMU's devices, and under a guest that takes it for a disk.

use std::os::unix::net::UnixStream;

use anyhow::Result;
use pvrdma_driver::abi::command::{Command, RequestHeader};
use pvrdma_driver::abi::extension::{COMMAND_QUEUE, EVENT_QUEUE, QUEUE_COUNT, WAKE_QUEUE};
use pvrdma_driver::link::{Link, VhostUser, Virtqueue};
use pvrdma_driver::{Memory, Node, wait_for};
use pvrdma_testkit::{Daemon, RAM_SIZE, send_between};
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserConfigFlags;
use virtio_bindings::virtio_blk::VIRTIO_BLK_S_IOERR;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};

fn link_of(node: &mut Node) -> &mut VhostUser {
    node.guest.link().expect("the guest is on vhost-user")
}

#[test]
fn each_carrier_reads_its_own_config_space() -> Result<()> {
    let daemon = Daemon::with_devices(&["mac=52:54:00:00:00:07"], &[])?;
    let mut node = daemon.node(0)?;
    let mut read = |size: usize| {
        let (frontend, flags) = (link_of(&mut node).frontend(), VhostUserConfigFlags::empty());
        let read = frontend.get_config(0, size as u32, flags, &vec![0; size]);
        read.map(|(_, space)| space)
    };
    let ours = b"PVRD\x01\0\0\0\x52\x54\0\0\0\x07\0\0";
    assert_eq!(read(16)?, ours);

    let mut disk = [0; 57];
    disk[20..22].copy_from_slice(&513u16.to_le_bytes());
    disk[36..52].copy_from_slice(ours);
    assert_eq!(read(57)?, disk);
    Ok(())
}

#[test]
fn block_requests_fail_and_are_not_taken_for_commands() -> Result<()> {
    // A block driver starts one queue, unless it is told of more.
    for started in [1, QUEUE_COUNT] {
        let daemon = Daemon::start(1, &[])?;
        let mut memory = Memory::new(RAM_SIZE)?;
        let mut link = VhostUser::new(UnixStream::connect(daemon.socket(0))?, &mut memory)?;
        let mut queue = Virtqueue::new(&mut memory, 1024)?;
        let (ram, frontend) = (memory.ram(), link.frontend());
        for index in (started..QUEUE_COUNT).chain([COMMAND_QUEUE]) {
            frontend.get_vring_base(index)?;
        }
        frontend.set_vring_addr(COMMAND_QUEUE, &queue.addresses(ram)?)?;
        frontend.set_vring_kick(COMMAND_QUEUE, &queue.kick)?;

        // A flush, a read, one whose status follows its data, and a write of many pieces
        let (out, into) = (0, VRING_DESC_F_WRITE);
        let write = [&[(512, out); 20][..], &[(1, into)]].concat();
        for parts in [
            &[(1, into)][..],
            &[(512, into), (1, into)],
            &[(513, into)],
            &write,
        ] {
            // The sector is where a command has its number.
            let header = RequestHeader {
                response: 0,
                command: Command::HELLO,
                reserved: 0,
            };
            ram.write(queue.buffer(0), &header)?;
            queue.describe(ram, 0, size_of_val(&header), VRING_DESC_F_NEXT)?;
            let mut status = 0;
            for (id, &(len, direction)) in (1..).zip(parts) {
                let is_last = usize::from(id) == parts.len();
                let next = if is_last { 0 } else { VRING_DESC_F_NEXT };
                queue.describe(ram, id, len, direction | next)?;
                status = queue.buffer(id) + len as u64 - 1;
            }
            ram.write(status, &0u32)?;
            queue.offer(ram, 0)?;
            queue.notify(ram)?;
            wait_for("the request's end", || queue.collect(ram))?;
            assert_eq!(ram.read::<u32>(status)?, VIRTIO_BLK_S_IOERR);
        }
        assert_eq!(daemon.status(0)?.counters.commands, 0);
    }
    Ok(())
}

#[test]
fn a_vmm_that_skips_the_handshake_is_dropped_with_the_cause() -> Result<()> {
    let daemon = Daemon::start(1, &[])?;
    let mut memory = Memory::new(RAM_SIZE)?;
    let mut link = VhostUser::silent(UnixStream::connect(daemon.socket(0))?, &mut memory)?;
    // Such a QEMU starts the queues without sending the memory, and must not be left waiting.
    let features = link.frontend().get_features()?;
    link.frontend().set_features(features)?;
    let _ = link.reset(memory.ram());
    daemon.await_log("skipped its handshake")?;
    daemon.await_log("dropped the VMM")
}

#[test]
fn a_resumed_device_runs_without_a_kick() -> Result<()> {
    let daemon = Daemon::start(2, &[])?;
    let (mut first, mut second) = (daemon.node(0)?, daemon.node(1)?);
    first.guest.pause()?;
    assert_eq!(daemon.status(0)?.state, "stopped");
    first.guest.resume()?;
    assert_eq!(daemon.status(0)?.state, "running");

    // vhost-user-backend makes up a kick for a queue that it starts to listen to. It does not if
    // the VMM has sent the descriptor anew, and so left the old registration standing.
    let link = link_of(&mut first);
    let (_, kick) = link.virtqueue(EVENT_QUEUE)?;
    let frontend = link.frontend();
    frontend.set_vring_kick(EVENT_QUEUE, &kick)?;
    for index in 0..QUEUE_COUNT {
        frontend.set_vring_enable(index, false)?;
    }
    frontend.set_vring_kick(EVENT_QUEUE, &kick)?;
    for index in [COMMAND_QUEUE, WAKE_QUEUE] {
        frontend.set_vring_enable(index, true)?;
        assert_eq!(daemon.status(0)?.state, "stopped");
    }
    frontend.set_vring_enable(EVENT_QUEUE, true)?;
    assert_eq!(daemon.status(0)?.state, "running");
    send_between(&mut second, &mut first)
}
