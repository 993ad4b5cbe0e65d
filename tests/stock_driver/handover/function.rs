//! The PCI function and the socket's stream are as the last daemon has left them.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal::SIGTERM;
use pvrdma_driver::abi::command::Command;
use pvrdma_driver::abi::pci::{Register, VECTOR_RESPONSE};
use pvrdma_driver::abi::vfio_user::{
    DeviceInfo, DmaMap, Header, Permissions, REGION_CONFIG, Request,
};
use pvrdma_driver::abi::{PAGE_SIZE, PORT, Status};
use pvrdma_driver::{Payload, QpConfig, RecvWr, SendWr};
use pvrdma_testkit::expect_errno;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use super::{Message, boot, config};
use crate::interrupts::notify_new_cq;
use crate::{expect_health, link, loopback, run};

#[test]
fn registers_and_a_masked_interrupt_stay() -> Result<()> {
    const BAR_1: u64 = 0x14;
    let (mut daemon, mut node) = boot("")?;
    let (ram, link) = (node.guest.ram().clone(), link(&mut node));
    link.client.write(REGION_CONFIG, BAR_1, 0xfebf_1000)?;
    link.write_register(Register::INTERRUPT_MASK, !0)?;
    link.submit(&ram, Command::QUERY_PORT, &[PORT])?;
    link.submit(&ram, Command::QUERY_PORT, &[PORT + 1])?;
    daemon.restart(SIGTERM)?;
    assert_eq!(link.client.read(REGION_CONFIG, BAR_1)?, 0xfebf_1000);
    assert_eq!(link.read_register(Register::ERROR)?, libc::EINVAL as u32);
    assert_eq!(link.take_interrupts(VECTOR_RESPONSE), 0);
    link.write_register(Register::INTERRUPT_MASK, 0)?;
    assert_eq!(link.take_interrupts(VECTOR_RESPONSE), 1);
    let pid = &daemon.status_json()?["devices"][0]["vmm_pid"];
    assert_eq!(pid, std::process::id());
    Ok(())
}

#[test]
fn notifications_that_found_no_room_follow_in_order() -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    let cqs = (0..1100).map(|_| notify_new_cq(&mut node));
    let cqs = cqs.collect::<Result<Vec<_>>>()?;
    daemon.restart(SIGTERM)?;
    for cq in cqs {
        assert_eq!(node.guest.wait_notification()?, cq);
    }
    assert_eq!(node.guest.next_notification(Duration::ZERO)?, None);
    Ok(())
}

#[test]
fn a_cq_stays_armed_for_solicited_completions_only() -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    let (qp, cq) = (loopback(&mut node)?, node.cq);
    node.guest.arm(cq, true)?;
    daemon.restart(SIGTERM)?;
    let send = SendWr::send(Payload::EMPTY).unsignalled();
    for (send, notification) in [(send, None), (send.solicited(), Some(cq))] {
        node.guest.post_recv(qp, RecvWr::new(Payload::EMPTY))?;
        assert_eq!(run(&mut node, qp, send)?.status, Status::SUCCESS);
        assert_eq!(node.guest.next_notification(Duration::ZERO)?, notification);
    }
    Ok(())
}

#[test]
fn half_a_message_is_finished_by_the_next_daemon() -> Result<()> {
    const HEADER: usize = size_of::<Header>();
    let (mut daemon, mut node) = boot("")?;
    let message = |request, body: &[u8]| {
        let header = Header {
            request,
            size: (HEADER + body.len()) as u32,
            ..Header::default()
        };
        [header.as_bytes(), body].concat()
    };
    let range = DmaMap {
        permissions: Permissions::all(),
        size: PAGE_SIZE,
        ..DmaMap::default()
    };
    let (map, file) = (
        message(Request::DMA_MAP, range.as_bytes()),
        tempfile::tempfile()?,
    );
    file.set_len(PAGE_SIZE)?;
    let client = &mut link(&mut node).client;
    let (mut socket, (start, rest)) = (client.socket(), map.split_at(HEADER + 5));
    // The reply to the first request shows that the start of the second was read.
    socket.send_with_fd(
        &[&message(Request::GET_INFO, &[]), start].concat()[..],
        file.as_raw_fd(),
    )?;
    socket.read_exact(&mut [0; HEADER + size_of::<DeviceInfo>()])?;

    let left = Message::left_by(&mut daemon)?;
    assert_eq!(left.description["input"]["bytes"], serde_json::json!(start));
    left.put(&mut daemon)?;
    daemon.start_again()?;
    socket.write_all(rest)?;
    let mut reply = Header::default();
    socket.read_exact(reply.as_mut_bytes())?;
    assert_eq!((reply.request, reply.errno), (Request::DMA_MAP, 0));
    // Without its file, the range would have been left out.
    let again = client.call::<()>(Request::DMA_MAP, &range, &[file.as_raw_fd()]);
    expect_errno(again, libc::EINVAL);
    daemon.await_log("it overlaps another")
}

#[test]
fn every_abi_version_goes_on_with_or_without_bus_mastering() -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    for (version, is_bus_master) in [(17, true), (19, false), (20, false)] {
        link(&mut node).driver_version = version;
        node.guest.load_driver()?;
        node.reopen()?;
        let qp = expect_health(&mut node)?;
        link(&mut node).set_bus_master(is_bus_master)?;
        node.guest.post_recv(qp, RecvWr::new(Payload::EMPTY))?;
        daemon.restart(SIGTERM)?;
        node.guest.post_send(qp, SendWr::send(Payload::EMPTY))?;
        if !is_bus_master {
            assert_eq!(node.guest.poll(node.cq)?, None);
            link(&mut node).set_bus_master(true)?;
        }
        for _ in 0..2 {
            assert_eq!(node.guest.wait_completion(node.cq)?.status, Status::SUCCESS);
        }
        assert_ne!(expect_health(&mut node)?.handle, qp.handle);
    }
    Ok(())
}

#[test]
fn a_function_without_a_driver_takes_one_later() -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    node.guest.reset_machine()?;
    daemon.restart(SIGTERM)?;
    node.guest.load_driver()?;
    node.reopen()?;
    daemon.restart(SIGTERM)?;
    expect_health(&mut node).map(drop)
}

/// The driver has arrays of the size that it was told, and clears an entry only after a destroy.
#[test]
fn handles_stay_within_the_old_quota_and_are_not_reused_at_once() -> Result<()> {
    let (mut daemon, mut node) = boot("max-qps = 3")?;
    let (pd, qp) = (node.pd, QpConfig::rc(node.cq));
    let most = node.guest.device().capabilities.max_qp;
    let destroyed = node.guest.create_qp(pd, &qp)?;
    node.guest.destroy_qp(destroyed)?;
    std::fs::write(daemon.file("a.toml"), config("max-qps = 100"))?;
    daemon.restart(SIGTERM)?;
    let created = std::iter::from_fn(|| node.guest.create_qp(pd, &qp).ok());
    let handles = Vec::from_iter(created.map(|qp| qp.handle));
    assert_eq!(
        handles,
        Vec::from_iter((destroyed.handle + 1..most).chain([destroyed.handle]))
    );
    Ok(())
}
