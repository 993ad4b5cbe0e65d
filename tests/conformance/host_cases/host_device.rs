//! What only the verbs backend does, between two guests of one daemon.

use anyhow::Result;
use pvrdma_conformance::cases;
use pvrdma_conformance::cases::operation::Operation;
use pvrdma_conformance::end::{End, expect_health, impatient, join, pair, pair_with, usual};
use pvrdma_driver::abi::{EventType, QpState, Status};
use pvrdma_driver::{Payload, RecvWr, SendWr};

cases! {
    pause_ends_connections_and_spares_memory,
    unsignalled_work_alone_never_fills_the_queue,
    srq_keeps_its_depth_as_qps_come_and_go,
    misaligned_atomic_spares_the_work_before_it,
    number_of_a_destroyed_peer_is_not_reused,
}

fn pause_ends_connections_and_spares_memory(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair_with(a, b, usual, impatient)?;
    let ((from, _), into) = (a.source(8)?, b.area(8)?);
    b.receive(qb, into, 1)?;
    b.guest().pause()?;
    let write = SendWr::write(from.sge(0, 8), into.remote(0));
    a.run(qa, write, Status::RETRIES_EXCEEDED);
    b.expect_no_completion();
    b.guest().resume()?;
    b.expect_event(EventType::QP_FATAL, qb.handle);
    b.expect(1, Status::FLUSHED);
    b.expect_state(qb, QpState::ERR);
    b.expect_untouched(into);
    expect_health(a, b)
}

fn unsignalled_work_alone_never_fills_the_queue(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let depth = a.query_qp(qa)?.sizes.max_send_wr as usize;
    let quarter = vec![SendWr::send(Payload::EMPTY).unsignalled(); depth / 4];
    for _ in 0..12 {
        b.post_recvs(qb, &vec![RecvWr::new(Payload::EMPTY); quarter.len()])?;
        a.post_sends(qa, &quarter)?;
        quarter.iter().for_each(|_| _ = b.succeeds(0));
    }
    a.expect_no_completion();
    Ok(())
}

pub fn srq_keeps_its_depth_as_qps_come_and_go(a: &mut End, b: &mut End) -> Result<()> {
    let pd = b.pd;
    let srq = b.create_srq(pd, 2, 1)?;
    for round in 0..8 {
        let (qa, qb) = (a.qp(usual)?, b.qp(|config| config.sharing(srq))?);
        join((a, qa), (b, qb), usual)?;
        b.post_srq_recvs(srq, &[RecvWr::new(Payload::EMPTY).id(round); 2])?;
        for _ in 0..2 {
            a.run(qa, SendWr::send(Payload::EMPTY), Status::SUCCESS);
        }
        // Its completions may not have left the host yet.
        match round % 2 {
            0 => b.destroy_qp(qb)?,
            _ => b.set_state(qb, QpState::RESET)?,
        }
        let cq = b.cq;
        while b.poll(cq)?.is_some() {}
    }
    Ok(())
}

fn misaligned_atomic_spares_the_work_before_it(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, _), (from, bytes), into) = (pair(a, b)?, a.source(8)?, b.area(16)?);
    let write = SendWr::write(from.sge(0, 8), into.remote(0));
    let atomic = Operation::FetchAdd.request(from.sge(0, 8), into.remote(4));
    a.post_sends(qa, &[write.id(1), atomic.id(2), write.id(3)])?;
    a.succeeds(1);
    a.expect(2, Status::REMOTE_INVALID_REQUEST);
    a.expect(3, Status::FLUSHED);
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

/// rxe is slow to reuse a number anyway, so this looks at whether the host still has the QP.
fn number_of_a_destroyed_peer_is_not_reused(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let number = qb.number.to_string();
    let is_taken = || -> Result<bool> {
        let list = crate::host::run(&["rdma", "resource", "show", "qp", "lqpn", &number])?;
        Ok(list.contains(&format!("lqpn {number} ")))
    };
    b.destroy_qp(qb)?;
    assert!(is_taken()?);
    a.destroy_qp(qa)?;
    assert!(!is_taken()?);
    Ok(())
}
