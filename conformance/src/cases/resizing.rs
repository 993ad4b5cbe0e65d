//! CQs and SRQs that change their size, with entries in them and under traffic.

use anyhow::Result;
use libc::EINVAL;
use pvrdma_driver::abi::{EventType, Status};
use pvrdma_driver::{Payload, Qp, RecvWr, SendWr, Srq};

use crate::end::{End, join, pair, usual};
use crate::expect_errno;

cases! {
    cq_keeps_its_completions_and_its_arming [Device, AllVerbs],
    shrunk_cq_overruns_at_its_new_size [Device, AllVerbs],
    srq_keeps_its_receives_and_its_limit [Device, AllVerbs],
    waiting_sender_outlives_a_resize [Device, AllVerbs],
    nothing_is_lost_under_traffic [Device, AllVerbs],
}

fn sends(end: &mut End, qp: Qp, ids: std::ops::Range<u64>) -> Result<()> {
    let requests = ids.map(|id| SendWr::send(Payload::EMPTY).id(id));
    end.post_sends(qp, &Vec::from_iter(requests))
}

fn receives(end: &mut End, srq: Srq, ids: std::ops::Range<u64>) -> Result<()> {
    let requests = ids.map(|id| RecvWr::new(Payload::EMPTY).id(id));
    end.post_srq_recvs(srq, &Vec::from_iter(requests))
}

#[track_caller]
fn all_succeed(end: &mut End, ids: std::ops::Range<u64>) {
    for id in ids {
        end.succeeds(id);
    }
}

/// A sender at `a`, whose peer has an SRQ and a CQ of `depth`.
fn into_srq(a: &mut End, b: &mut End, depth: u32) -> Result<(Qp, Srq)> {
    let pd = b.pd;
    let srq = b.create_srq(pd, depth, 1)?;
    b.cq = b.create_cq(depth)?;
    let (qa, qb) = (
        a.qp(|config| config.depth(512))?,
        b.qp(|config| config.sharing(srq))?,
    );
    join((a, qa), (b, qb), usual)?;
    Ok((qa, srq))
}

fn cq_keeps_its_completions_and_its_arming(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, srq), cq) = (into_srq(a, b, 8)?, b.cq);
    let deliver = |a: &mut End, b: &mut End, ids: std::ops::Range<u64>| -> Result<()> {
        receives(b, srq, ids.clone())?;
        sends(a, qa, ids.clone())?;
        all_succeed(a, ids);
        Ok(())
    };
    deliver(a, b, 0..6)?;
    all_succeed(b, 0..5);
    deliver(a, b, 6..13)?;
    expect_errno(b.guest().resize_cq(cq, 4), EINVAL);
    let too_many = b.guest().device().capabilities.max_cqe + 1;
    expect_errno(b.guest().resize_cq(cq, too_many), EINVAL);
    b.arm(cq, false)?;
    b.guest().resize_cq(cq, 16)?;
    b.expect_no_notification();
    deliver(a, b, 13..21)?;
    assert_eq!(b.expect_notification(), cq);
    all_succeed(b, 5..19);
    b.guest().resize_cq(cq, 2)?;
    all_succeed(b, 19..21);
    b.expect_no_completion();
    b.expect_no_event();
    Ok(())
}

fn shrunk_cq_overruns_at_its_new_size(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, _), target, cq) = (pair(a, b)?, b.area(8)?, a.cq);
    a.guest().resize_cq(cq, 2)?;
    a.post_sends(qa, &[SendWr::write(Payload::EMPTY, target.remote(0)); 3])?;
    a.expect_event(EventType::CQ_ERROR, cq.handle);
    Ok(())
}

fn srq_keeps_its_receives_and_its_limit(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, srq), cq) = (into_srq(a, b, 4)?, b.cq);
    b.guest().resize_cq(cq, 64)?;
    receives(b, srq, 0..3)?;
    sends(a, qa, 0..3)?;
    all_succeed(b, 0..3);
    receives(b, srq, 3..7)?;
    b.set_srq_limit(srq, 2)?;
    expect_errno(b.guest().resize_srq(srq, 2), EINVAL);
    let too_many = b.guest().device().capabilities.max_srq_wr + 1;
    expect_errno(b.guest().resize_srq(srq, too_many), EINVAL);
    b.guest().resize_srq(srq, 16)?;
    let attributes = b.query_srq(srq)?;
    assert_eq!((attributes.max_wr, attributes.srq_limit), (16, 2));
    receives(b, srq, 7..19)?;
    assert!(receives(b, srq, 19..20).is_err());
    sends(a, qa, 3..19)?;
    all_succeed(b, 3..19);
    b.expect_event(EventType::SRQ_LIMIT_REACHED, srq.handle);

    b.set_srq_limit(srq, 8)?;
    expect_errno(b.guest().resize_srq(srq, 4), EINVAL);
    Ok(b.guest().resize_srq(srq, 8)?)
}

fn waiting_sender_outlives_a_resize(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, srq) = into_srq(a, b, 4)?;
    sends(a, qa, 0..1)?;
    a.expect_no_completion();
    b.guest().resize_srq(srq, 1)?;
    receives(b, srq, 0..1)?;
    a.expect(0, Status::SUCCESS);
    b.succeeds(0);
    Ok(())
}

fn nothing_is_lost_under_traffic(a: &mut End, b: &mut End) -> Result<()> {
    const BURST: u64 = 201;
    let (qa, srq) = into_srq(a, b, 256)?;
    for round in 0..40 {
        let ids = round * BURST..(round + 1) * BURST;
        receives(b, srq, ids.clone())?;
        for (part, start) in ids.clone().step_by(67).enumerate() {
            let (size, cq_a, cq_b) = (256 << ((round as usize + part) % 3), a.cq, b.cq);
            sends(a, qa, start..start + 67)?;
            match round % 3 {
                0 => b.guest().resize_cq(cq_b, size)?,
                1 => b.guest().resize_srq(srq, size)?,
                _ => a.guest().resize_cq(cq_a, size)?,
            }
        }
        all_succeed(a, ids.clone());
        all_succeed(b, ids);
    }
    b.expect_no_completion();
    Ok(())
}
