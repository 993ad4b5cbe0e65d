//! Doorbells, and what the stock provider leaves to the device.

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use anyhow::Result;
use pvrdma_driver::abi::pci::{self, doorbell};
use pvrdma_driver::abi::{
    Cqe, CqeFlags, Opcode, PAGE_SIZE, QpState, QpType, RecvHeader, SendFlags, Status,
};
use pvrdma_driver::{
    FULL_ACCESS, Node, Payload, Placement, Qp, QpConfig, RecvWr, SendWr, datagram_transitions,
    wait_for,
};

use crate::{boot, link, loopback, run};

const PAGE: usize = PAGE_SIZE as usize;
const SEND_STRIDE: usize = 128;

/// Puts `count` sends without data on a new QP's ring, and rings nothing.
fn publish_sends(node: &mut Node, qp: Qp, count: u32) -> Result<()> {
    let (pages, ram) = (node.guest.qp_pages(qp)?, node.guest.ram());
    for index in 0..count as usize {
        let header = SendWr::send(Payload::EMPTY).header;
        ram.write(pages.physical(PAGE + index * SEND_STRIDE), &header)?;
    }
    Ok(ram.write(pages.physical(0), &count)?)
}

/// The same for receives.
fn publish_receives(node: &mut Node, qp: Qp, count: u32) -> Result<()> {
    // Zeroed entries are receives without a buffer.
    assert_eq!(RecvWr::new(Payload::EMPTY).header, RecvHeader::default());
    let state = node.guest.qp_pages(qp)?.physical(0);
    Ok(node.guest.ram().write(state + 8, &count)?)
}

fn ring(node: &mut Node, page: u32, offset: u64, value: u32) -> Result<()> {
    let offset = u64::from(page) * PAGE_SIZE + offset;
    Ok(link(node).client.write(pci::BAR_DOORBELLS, offset, value)?)
}

#[test]
fn one_doorbell_runs_up_to_the_tail_and_receives_need_none() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let (qp, page) = (loopback(&mut node)?, node.context.doorbell_page);
    publish_receives(&mut node, qp, 5)?;
    publish_sends(&mut node, qp, 5)?;
    ring(&mut node, page, doorbell::QP, doorbell::QP_SEND | qp.handle)?;
    for _ in 0..10 {
        assert_eq!(node.guest.wait_completion(node.cq)?.status, Status::SUCCESS);
    }
    Ok(())
}

#[test]
fn doorbells_for_another_contexts_objects_are_ignored() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let (qp, cq) = (loopback(&mut node)?, node.cq);
    let stranger = node.guest.create_context()?.doorbell_page;
    publish_receives(&mut node, qp, 1)?;
    publish_sends(&mut node, qp, 1)?;
    let send = doorbell::QP_SEND | qp.handle;
    for page in [0, stranger, stranger + 1] {
        ring(&mut node, page, doorbell::CQ, doorbell::CQ_ARM | cq.handle)?;
        ring(&mut node, page, doorbell::QP, send)?;
    }
    assert_eq!(node.guest.poll(cq)?, None);
    let owner = node.context.doorbell_page;
    ring(&mut node, owner, doorbell::QP, send)?;
    node.guest.wait_completion(cq)?;
    assert_eq!(node.guest.next_notification(Duration::ZERO)?, None);
    Ok(())
}

#[test]
fn slot_is_handed_back_before_its_completion_shows() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let qp = loopback(&mut node)?;
    let (_, mr) = node.registered(8, Placement::Adjacent)?;
    let ram = node.guest.ram().clone();
    let send_head = ram.word(node.guest.qp_pages(qp)?.physical(4))?;
    let cq_tail = ram.word(node.guest.cq_pages(node.cq)?.physical(8))?;
    // The guest does not wait, so it watches both counters while the device moves them.
    link(&mut node).client.posts_writes = true;
    for round in 0..2000 {
        let write = SendWr::write(mr.sge(0, 4), mr.remote(4));
        node.guest.post_send(qp, write)?;
        wait_for("a completion", || {
            Ok((0..1000).find(|_| cq_tail.load(Acquire) != round))
        })?;
        assert_eq!(send_head.load(Acquire), (round + 1) % 256);
        node.guest.wait_completion(node.cq)?;
    }
    Ok(())
}

#[test]
fn wqe_is_copied_before_it_is_checked() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let qp = loopback(&mut node)?;
    // This write lands on its own WQE, and fills that with nonsense.
    let pages = node.guest.qp_pages(qp)?;
    let target = node.guest.register(node.pd, &pages, FULL_ACCESS)?;
    let (buffer, source) = node.registered(SEND_STRIDE, Placement::Adjacent)?;
    node.guest.write(&buffer, 0, &[0xff; SEND_STRIDE])?;
    let write = SendWr::write(source.sge(0, SEND_STRIDE), target.remote(PAGE));
    let cqe = run(&mut node, qp, write.id(7))?;
    assert_eq!((cqe.wr_id, cqe.status), (7, Status::SUCCESS));
    assert_eq!(node.guest.read(&pages, PAGE, 8)?, [0xff; 8]);
    Ok(())
}

#[test]
fn user_cq_gets_only_flags_that_libibverbs_shares() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let (_, mr) = node.registered(PAGE, Placement::Adjacent)?;
    let guest = &mut node.guest;
    let receives = guest.create_cq(node.context, 1)?;
    let qp = guest.create_qp(node.pd, &QpConfig::ud(node.cq).receiving_on(receives))?;
    guest.apply(qp, &datagram_transitions(QpType::UD, 1))?;
    guest.post_recv(qp, RecvWr::new(mr.sge(0, PAGE)))?;
    let send = SendWr::send(Payload::EMPTY).with_immediate(1);
    guest.post_send(qp, send.to(node.pd.address_of(node.gid), qp.number, 1))?;
    guest.wait_completion(receives)?;
    let slot = guest.cq_pages(receives)?.physical(PAGE);
    let cqe: Cqe = guest.ram().read(slot)?;
    assert_eq!(cqe.wc_flags, CqeFlags::GRH | CqeFlags::IMMEDIATE);
    // The provider looks the QP up by all 64 bits.
    assert_eq!((cqe.qp_handle, cqe.qp_number), (qp.handle, 0));
    Ok(())
}

#[test]
fn opcodes_of_the_kernel_fail_on_a_user_qp() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    for opcode in (7..=16).filter(|&opcode| Opcode(opcode) != Opcode::STOCK_USER_SEND_WITH_INV) {
        let qp = loopback(&mut node)?;
        let mut request = SendWr::send(Payload::EMPTY);
        request.header.opcode = Opcode(opcode);
        let status = run(&mut node, qp, request)?.status;
        assert_eq!(status, Status::LOCAL_QP_OPERATION, "opcode {opcode}");
        assert_eq!(node.guest.query_qp(qp)?.qp_state, QpState::ERR);
    }
    Ok(())
}

#[test]
fn inline_flag_is_ignored() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let qp = loopback(&mut node)?;
    let (buffer, mr) = node.registered(8, Placement::Adjacent)?;
    node.guest.write(&buffer, 0, b"ping")?;
    let mut write = SendWr::write(mr.sge(0, 4), mr.remote(4));
    write.header.send_flags |= SendFlags::INLINE;
    assert_eq!(run(&mut node, qp, write)?.status, Status::SUCCESS);
    assert_eq!(node.guest.read(&buffer, 0, 8)?, b"pingping");
    Ok(())
}

#[test]
fn watchdog_counts_the_poll_doorbell() -> Result<()> {
    let (daemon, mut node) = boot()?;
    for (polls, warnings) in [(2047, 0), (1, 1)] {
        for _ in 0..polls {
            assert_eq!(node.guest.poll(node.cq)?, None);
        }
        assert_eq!(daemon.status(0)?.counters.watchdog_warnings, warnings);
    }
    let line = format!("CQ {}: 2048 consecutive empty polls", node.cq.handle);
    assert!(daemon.log().contains(&line));
    Ok(())
}
