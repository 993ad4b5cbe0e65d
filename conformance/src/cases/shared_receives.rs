//! SRQs.

use std::ops::Range;

use anyhow::Result;
use pvrdma_driver::abi::{EventType, QpState, Status};
use pvrdma_driver::{FULL_ACCESS, Payload, Qp, QpConfig, RecvWr, SendWr, Srq};

use super::datagrams::expect_datagram;
use crate::end::{End, QKEY, join, usual};
use crate::expect_errno;

cases! {
    qps_take_receives_in_order,
    sixteen_thousand_deep,
    senders_wait_for_a_receive,
    limit_event_comes_once,
    error_brings_the_last_wqe_event_and_no_flush,
    keys_are_checked_in_the_pd_of_the_srq,
    datagrams_arrive_too,
}

/// A connection whose end at `b` receives from `srq`.
fn pair_on(a: &mut End, b: &mut End, srq: Srq) -> Result<(Qp, Qp)> {
    let (qa, qb) = (a.qp(usual)?, b.qp(|config| config.sharing(srq))?);
    join((a, qa), (b, qb), usual)?;
    Ok((qa, qb))
}

/// An SRQ that holds empty receives with these ids.
fn srq_with(end: &mut End, depth: u32, ids: Range<u64>) -> Result<Srq> {
    let pd = end.pd;
    let srq = end.create_srq(pd, depth, 1)?;
    refill(end, srq, ids)?;
    Ok(srq)
}

fn refill(end: &mut End, srq: Srq, mut ids: Range<u64>) -> Result<()> {
    ids.try_for_each(|id| end.post_srq_recvs(srq, &[RecvWr::new(Payload::EMPTY).id(id)]))
}

/// Sends empty messages, which must take the receives with these ids.
#[track_caller]
fn consume(a: &mut End, qa: Qp, b: &mut End, ids: Range<u64>) {
    for id in ids {
        a.run(qa, SendWr::send(Payload::EMPTY), Status::SUCCESS);
        b.succeeds(id);
    }
}

fn qps_take_receives_in_order(a: &mut End, b: &mut End) -> Result<()> {
    let pd = b.pd;
    let srq = b.create_srq(pd, 4, 2)?;
    let pairs = [
        pair_on(a, b, srq)?,
        pair_on(a, b, srq)?,
        pair_on(a, b, srq)?,
    ];
    let ((from, bytes), into) = (a.source(2000)?, b.area(2000)?);
    for (n, (qa, qb)) in pairs.into_iter().cycle().take(20).enumerate() {
        let halves = [into.sge(100 * n, 30), into.sge(100 * n + 30, 70)];
        b.post_srq_recvs(srq, &[RecvWr::new(&halves[..]).id(n as u64)])?;
        a.run(qa, SendWr::send(from.sge(100 * n, 100)), Status::SUCCESS);
        assert_eq!(b.succeeds(n as u64).qp_number, qb.number);
    }
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

fn sixteen_thousand_deep(a: &mut End, b: &mut End) -> Result<()> {
    let srq = srq_with(b, 16384, 0..16384)?;
    assert!(b.query_srq(srq)?.max_wr >= 16384);
    let (qa, _) = pair_on(a, b, srq)?;
    for first in (0..16384).step_by(128) {
        a.post_sends(qa, &[SendWr::send(Payload::EMPTY); 128])?;
        for id in first..first + 128 {
            a.succeeds(0);
            b.succeeds(id);
        }
    }
    Ok(())
}

fn senders_wait_for_a_receive(a: &mut End, b: &mut End) -> Result<()> {
    let srq = srq_with(b, 4, 0..0)?;
    for _ in 0..3 {
        let (qa, _) = pair_on(a, b, srq)?;
        a.post(qa, SendWr::send(Payload::EMPTY))?;
    }
    for id in 0..3 {
        a.expect_no_completion();
        refill(b, srq, id..id + 1)?;
        a.succeeds(0);
        b.succeeds(id);
    }
    Ok(())
}

fn limit_event_comes_once(a: &mut End, b: &mut End) -> Result<()> {
    let srq = srq_with(b, 16, 0..8)?;
    let (qa, _) = pair_on(a, b, srq)?;
    b.set_srq_limit(srq, 5)?;
    assert_eq!(b.query_srq(srq)?.srq_limit, 5);
    consume(a, qa, b, 0..3);
    b.expect_no_event();
    consume(a, qa, b, 3..4);
    b.expect_event(EventType::SRQ_LIMIT_REACHED, srq.handle);
    assert_eq!(b.query_srq(srq)?.srq_limit, 0);
    consume(a, qa, b, 4..6);
    b.expect_no_event();

    b.set_srq_limit(srq, 1)?;
    consume(a, qa, b, 6..8);
    b.expect_event(EventType::SRQ_LIMIT_REACHED, srq.handle);
    expect_errno(b.set_srq_limit(srq, 1000), libc::EINVAL);
    Ok(())
}

fn error_brings_the_last_wqe_event_and_no_flush(a: &mut End, b: &mut End) -> Result<()> {
    let srq = srq_with(b, 4, 0..4)?;
    let (failing, healthy) = (pair_on(a, b, srq)?, pair_on(a, b, srq)?);
    consume(a, failing.0, b, 0..1);
    b.set_state(failing.1, QpState::ERR)?;
    b.expect_event(EventType::LAST_WQE_REACHED, failing.1.handle);
    b.expect_no_completion();
    b.destroy_qp(failing.1)?;
    consume(a, healthy.0, b, 1..4);
    Ok(())
}

fn keys_are_checked_in_the_pd_of_the_srq(a: &mut End, b: &mut End) -> Result<()> {
    let other_pd = b.create_pd()?;
    let srq = b.create_srq(other_pd, 4, 1)?;
    let (qa, _) = pair_on(a, b, srq)?;
    let (right, wrong) = (b.area_in(other_pd, 0, 8, FULL_ACCESS)?, b.area(8)?);
    let receives = [right, wrong].map(|area| RecvWr::new(area.sge(0, 8)));
    b.post_srq_recvs(srq, &receives)?;
    let send = SendWr::send(a.source(8)?.0.sge(0, 8));
    a.run(qa, send, Status::SUCCESS);
    b.succeeds(0);
    a.run(qa, send, Status::REMOTE_OPERATION);
    b.expect(0, Status::LOCAL_PROTECTION);
    b.expect_untouched(wrong);
    Ok(())
}

fn datagrams_arrive_too(a: &mut End, b: &mut End) -> Result<()> {
    let srq = srq_with(b, 4, 0..0)?;
    let (qa, qb) = (
        a.ud()?,
        b.datagram_qp(QpConfig::ud(b.cq).sharing(srq), QKEY)?,
    );
    let ((from, bytes), into) = (a.source(100)?, b.area(200)?);
    b.post_srq_recvs(srq, &[RecvWr::new(into.sge(0, 200))])?;
    let address = a.address_handle(b.address());
    a.post(
        qa,
        SendWr::send(from.sge(0, 100)).to(address, qb.number, QKEY),
    )?;
    let cqe = b.succeeds(0);
    expect_datagram(b, into, cqe, [a.address(), b.address()], &bytes);
    Ok(())
}
