//! The command slot, and the handles and keys that commands give out.

use std::collections::HashSet;

use anyhow::Result;
use pvrdma_driver::abi::command::{Command, ResponseHeader};
use pvrdma_driver::abi::pci::{Control, Register, VECTOR_RESPONSE};
use pvrdma_driver::abi::{Access, PORT, QpType};
use pvrdma_driver::{Buffer, Context, Error, Node, Payload, Placement, QpConfig, RecvWr, SendWr};

use crate::{boot, link, loopback, loopback_in};

#[test]
fn outcome_is_in_err_and_only_an_awaited_success_interrupts() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let (ram, pd) = (node.guest.ram().clone(), node.pd.handle.to_le_bytes());
    let link = link(&mut node);
    for (command, request, fails, interrupts) in [
        (Command::QUERY_PORT, &[PORT][..], false, 1),
        (Command::QUERY_PORT, &[PORT + 1], true, 0),
        (Command::DESTROY_PD, &pd, false, 0),
        (Command::DESTROY_PD, &pd, true, 0),
        (Command::HELLO, &[], true, 0),
    ] {
        link.submit(&ram, command, request)?;
        assert_eq!(link.read_register(Register::ERROR)? != 0, fails);
        let response: ResponseHeader = ram.read(link.shared_region().resp_slot_dma)?;
        assert_eq!(response.ack == command.ack(), !fails, "{command:?}");
        assert_eq!(link.take_interrupts(VECTOR_RESPONSE), interrupts);
    }
    Ok(())
}

#[test]
fn unquiesce_cannot_turn_a_failure_into_a_success() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    node.guest.query_port()?;
    let (ram, link) = (node.guest.ram().clone(), link(&mut node));
    link.submit(&ram, Command::QUERY_PORT, &[PORT + 1])?;
    assert_eq!(link.control(Control::UNQUIESCE)?, 0);
    let response: ResponseHeader = ram.read(link.shared_region().resp_slot_dma)?;
    assert_eq!(response.ack & 1 << 31, 0, "every awaited ack has that bit");
    Ok(())
}

#[test]
fn longest_free_handle_is_reused_first() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let mut live = Vec::new();
    loop {
        match node.guest.create_context() {
            Ok(context) => live.push(context),
            // The next doorbell page lies beyond the last.
            Err(Error::Refused {
                errno: libc::EINVAL,
                ..
            }) => break,
            Err(error) => return Err(error.into()),
        }
    }
    assert!(live.iter().all(|context| context.handle != 0));
    let freed = [live[7], live[2], live[5]];
    for context in freed {
        node.guest.destroy_context(context)?;
    }
    for context in freed {
        assert_eq!(node.guest.create_context()?.handle, context.handle);
    }
    Ok(())
}

#[test]
fn handles_fit_the_drivers_tables_and_are_not_reused_at_once() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let limits = node.guest.device().capabilities;
    assert!(limits.max_qp < 65536, "the provider keeps 16 bits of it");
    let mut round = || -> Result<[u32; 3]> {
        let guest = &mut node.guest;
        let cq = guest.create_cq(node.context, 1)?;
        let srq = guest.create_srq(node.pd, 1, 1)?;
        let qp = guest.create_qp(node.pd, &QpConfig::rc(cq))?;
        assert!((1..limits.max_qp).contains(&qp.handle));
        assert!(cq.handle < limits.max_cq && srq.handle < limits.max_srq);
        guest.destroy_qp(qp)?;
        guest.destroy_srq(srq)?;
        guest.destroy_cq(cq)?;
        Ok([cq.handle, srq.handle, qp.handle])
    };
    let (first, second) = (round()?, round()?);
    assert!(first.iter().zip(&second).all(|(old, new)| old != new));
    Ok(())
}

#[test]
fn gsi_qp_is_number_1_in_every_version() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    for version in 17..=20 {
        link(&mut node).driver_version = version;
        let guest = &mut node.guest;
        guest.load_driver()?;
        let pd = guest.create_pd(Context::KERNEL)?;
        let cq = guest.create_cq(Context::KERNEL, 1)?;
        assert_ne!(guest.create_qp(pd, &QpConfig::rc(cq))?.number, 1);
        let gsi = guest.create_qp(pd, &QpConfig::new(QpType::GSI, cq))?;
        assert_eq!(gsi.number, 1);
    }
    Ok(())
}

#[test]
fn keys_are_equal_and_differ_in_their_upper_24_bits() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let (_, user) = node.registered(1, Placement::Adjacent)?;
    let pd = node.guest.create_pd(Context::KERNEL)?;
    let dma = node.guest.create_dma_mr(pd, Access::LOCAL_WRITE)?;
    let mrs = [user, dma, node.guest.create_fast_mr(pd, 1)?.mr];
    assert!(mrs.iter().all(|mr| mr.lkey == mr.rkey));
    assert_eq!(HashSet::from(mrs.map(|mr| mr.rkey >> 8)).len(), mrs.len());
    Ok(())
}

#[test]
fn destroy_succeeds_on_a_busy_object_and_ends_all_access() -> Result<()> {
    let (daemon, mut node) = boot()?;
    let cq = node.guest.create_cq(node.context, 4)?;
    let pd = node.guest.create_pd(node.context)?;
    let qp = loopback_in(&mut node, pd, QpConfig::rc(cq))?;
    // It waits for a receive, which comes only once its PD is gone.
    node.guest.post_send(qp, SendWr::send(Payload::EMPTY))?;
    let pages = [node.guest.qp_pages(qp)?, node.guest.cq_pages(cq)?];
    node.guest.destroy_pd(pd)?;
    node.guest.post_recv(qp, RecvWr::new(Payload::EMPTY))?;
    let snapshot = |node: &Node| {
        let read = |buffer: &Buffer| node.guest.read(buffer, 0, buffer.len());
        pages.iter().map(read).collect::<Result<Vec<_>, _>>()
    };
    let before = snapshot(&node)?;
    assert_eq!(daemon.status(0)?.objects.qps, 0);
    loopback(&mut node)?;
    assert!(snapshot(&node)? == before);
    assert_eq!(node.guest.poll(cq)?, None);
    Ok(())
}
