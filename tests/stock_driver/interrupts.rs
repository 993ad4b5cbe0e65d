//! The two device rings, and the interrupt mask.

use std::time::Duration;

use anyhow::Result;
use pvrdma_driver::abi::command::Command;
use pvrdma_driver::abi::pci::{DeviceRingInfo, Register, VECTOR_CQ, VECTOR_RESPONSE};
use pvrdma_driver::abi::{Event, EventType, PORT, QpState};
use pvrdma_driver::{Connection, Cq, GuestRam, Node, Payload, Qp, QpConfig, RecvWr, transition_to};

use crate::{boot, link};

/// A device ring's tail, found as the driver lays it out.
fn tail(ram: &GuestRam, ring: DeviceRingInfo) -> Result<u32> {
    let table: u64 = ram.read(ring.pdir_dma)?;
    let state: u64 = ram.read(table)?;
    Ok(ram.read(state + 8)?)
}

/// A QP in the error state, so that each receive completes at once.
fn flushing_qp(node: &mut Node, config: QpConfig) -> Result<Qp> {
    let qp = node.guest.create_qp(node.pd, &config.depth(1))?;
    let [init, ..] = Connection::to(node.gid, qp.number).transitions();
    node.guest.apply(qp, &[init, transition_to(QpState::ERR)])?;
    Ok(qp)
}

pub fn notify_new_cq(node: &mut Node) -> Result<Cq> {
    let cq = node.guest.create_cq(node.context, 1)?;
    let qp = flushing_qp(node, QpConfig::rc(cq))?;
    node.guest.arm(cq, false)?;
    node.guest.post_recv(qp, RecvWr::new(Payload::EMPTY))?;
    Ok(cq)
}

#[test]
fn notification_ring_holds_1024_and_the_rest_follow_unasked() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let ring = link(&mut node).shared_region().notification_ring;
    for (full, drained) in [(1024, 1100), (76, 152)] {
        let cqs = (0..1100).map(|_| notify_new_cq(&mut node));
        let cqs = cqs.collect::<Result<Vec<_>>>()?;
        assert_eq!(tail(node.guest.ram(), ring)?, full);
        for cq in cqs {
            assert_eq!(node.guest.wait_notification()?, cq);
        }
        assert_eq!(tail(node.guest.ram(), ring)?, drained);
    }
    Ok(())
}

#[test]
fn event_ring_holds_512_and_the_rest_follow_unasked() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let ring = link(&mut node).shared_region().event_ring;
    let config = QpConfig::rc(node.cq).sharing(node.guest.create_srq(node.pd, 1, 1)?);
    for (full, drained) in [(512, 600), (88, 176)] {
        let qps = (0..600).map(|_| flushing_qp(&mut node, config));
        let qps = qps.collect::<Result<Vec<_>>>()?;
        assert_eq!(tail(node.guest.ram(), ring)?, full);
        // A full event ring holds up no notification.
        let cq = notify_new_cq(&mut node)?;
        assert_eq!(link(&mut node).take_interrupts(VECTOR_CQ), 1, "{cq:?}");
        for Qp { handle: info, .. } in qps {
            let kind = EventType::LAST_WQE_REACHED;
            assert_eq!(node.guest.wait_event()?, Event { kind, info });
        }
        assert_eq!(tail(node.guest.ram(), ring)?, drained);
    }
    Ok(())
}

#[test]
fn arming_is_done_before_its_write_retires() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let cq = node.cq;
    let qp = flushing_qp(&mut node, QpConfig::rc(cq))?;
    for _ in 0..100 {
        node.guest.arm(cq, false)?;
        node.guest.post_recv(qp, RecvWr::new(Payload::EMPTY))?;
        assert_eq!(node.guest.wait_notification()?, cq);
        node.guest.wait_completion(cq)?;
    }
    assert_eq!(node.guest.next_notification(Duration::ZERO)?, None);
    Ok(())
}

#[test]
fn masked_interrupt_waits_until_it_is_unmasked_or_the_device_is_reset() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let ram = node.guest.ram().clone();
    for resets in [false, true] {
        link(&mut node).write_register(Register::INTERRUPT_MASK, !0)?;
        link(&mut node).submit(&ram, Command::QUERY_PORT, &[PORT])?;
        assert_eq!(link(&mut node).take_interrupts(VECTOR_RESPONSE), 0);
        assert_eq!(link(&mut node).read_register(Register::INTERRUPT_CAUSE)?, 1);
        if resets {
            node.guest.load_driver()?;
        }
        link(&mut node).write_register(Register::INTERRUPT_MASK, 0)?;
        let interrupts = link(&mut node).take_interrupts(VECTOR_RESPONSE);
        assert_eq!(interrupts, u64::from(!resets));
    }
    Ok(())
}
