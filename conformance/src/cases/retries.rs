//! A peer that is not ready, or not there.

use anyhow::Result;
use pvrdma_driver::abi::{QpState, Status};
use pvrdma_driver::{Connection, Payload, Qp, SendWr};

use super::errors::expect_failure;
use super::operation::Operation;
use crate::end::{End, impatient, pair, pair_with, usual};

cases! {
    old_connection_does_not_reach_a_new_one,
    sequence_numbers_count_packets [Device, LocalOrdering],
    sender_waits_for_a_receive,
    rnr_retries_run_out,
    waiting_send_holds_up_later_work,
    sender_waits_for_a_late_peer,
    peer_qp_is_absent,
    peer_qp_is_not_ready,
    peer_qp_was_destroyed,
    peer_qp_is_in_error,
    peer_qp_is_connected_elsewhere [Device],
    nobody_has_the_address [Device],
}

const NEED_A_RECEIVE: [Operation; 2] = [Operation::Send, Operation::WriteWithImmediate];

fn sender_waits_for_a_receive(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    for operation in NEED_A_RECEIVE {
        let ((from, bytes), into) = (a.source(100)?, b.area(100)?);
        a.post(qa, operation.request(from.sge(0, 100), into.remote(0)))?;
        a.expect_no_completion();
        b.receive(qb, into, 1)?;
        a.succeeds(0);
        b.succeeds(1);
        b.expect_bytes(into, &[(0, &bytes)]);
    }
    Ok(())
}

fn rnr_retries_run_out(a: &mut End, b: &mut End) -> Result<()> {
    let (from, into) = (a.area(8)?, b.area(8)?);
    for (operation, rnr_retry) in NEED_A_RECEIVE.into_iter().zip([0, 6]) {
        let limited = |connection| Connection {
            rnr_retry,
            ..connection
        };
        let (qa, qb) = pair_with(a, b, usual, limited)?;
        let request = operation.request(from.sge(0, 8), into.remote(0));
        expect_failure(a, qa, request, Status::RNR_RETRIES_EXCEEDED)?;
        b.expect_state(qb, QpState::RTS);
    }
    Ok(())
}

fn waiting_send_holds_up_later_work(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let ((from, bytes), into) = (a.source(8)?, b.area(8)?);
    let write = SendWr::write(from.sge(0, 8), into.remote(0));
    a.post_sends(qa, &[SendWr::send(Payload::EMPTY).id(1), write.id(2)])?;
    a.expect_no_completion();
    b.expect_untouched(into);
    b.receive(qb, into, 3)?;
    a.succeeds(1);
    a.succeeds(2);
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

fn sender_waits_for_a_late_peer(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    let ((from, bytes), into) = (a.source(8)?, b.area(8)?);
    a.connect(qa, a.route(b.address(), qb))?;
    a.post(qa, SendWr::write(from.sge(0, 8), into.remote(0)))?;
    a.expect_no_completion();
    b.connect(qb, b.route(a.address(), qa))?;
    a.succeeds(0);
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

/// Expects that a write from `qp` to memory of `b` gets no answer, and changes nothing.
#[track_caller]
pub fn expect_silence(a: &mut End, qp: Qp, b: &mut End) -> Result<()> {
    let ((from, _), into) = (a.source(8)?, b.area(8)?);
    let write = SendWr::write(from.sge(0, 8), into.remote(0));
    expect_failure(a, qp, write, Status::RETRIES_EXCEEDED)?;
    b.expect_untouched(into);
    Ok(())
}

fn old_connection_does_not_reach_a_new_one(a: &mut End, b: &mut End) -> Result<()> {
    let starting_at = |psn| {
        move |connection| Connection {
            psn,
            ..impatient(connection)
        }
    };
    let ((qa, qb), (from, _), into) = (
        pair_with(a, b, usual, starting_at(5000))?,
        a.source(8)?,
        b.area(8)?,
    );
    a.post(qa, SendWr::send(from.sge(0, 8)).id(1))?;
    a.expect_no_completion();
    b.set_state(qb, QpState::RESET)?;
    b.connect(qb, starting_at(1000)(b.route(a.address(), qa)))?;
    b.receive(qb, into, 2)?;
    a.expect(1, Status::RETRIES_EXCEEDED);
    b.expect_no_completion();
    b.expect_untouched(into);
    Ok(())
}

fn sequence_numbers_count_packets(a: &mut End, b: &mut End) -> Result<()> {
    let near_the_end = |connection| Connection {
        psn: 0xff_fffe,
        ..connection
    };
    let ((qa, qb), local, remote) = (
        pair_with(a, b, usual, near_the_end)?,
        a.area(3000)?,
        b.area(3000)?,
    );
    // The MTU is 1024 bytes.
    for (len, psn) in [(0, 0xff_ffff), (1024, 0), (1025, 2)] {
        a.run(
            qa,
            SendWr::write(local.sge(0, len), remote.remote(0)),
            Status::SUCCESS,
        );
        assert_eq!([a.query_qp(qa)?.sq_psn, b.query_qp(qb)?.rq_psn], [psn; 2]);
    }
    a.run(
        qa,
        SendWr::read(local.sge(0, 3000), remote.remote(0)),
        Status::SUCCESS,
    );
    assert_eq!([a.query_qp(qa)?.sq_psn, b.query_qp(qb)?.rq_psn], [5; 2]);
    Ok(())
}

fn peer_qp_is_absent(a: &mut End, b: &mut End) -> Result<()> {
    let qa = a.qp(usual)?;
    let absent = Qp {
        handle: 0,
        number: 0xab_cdef,
    };
    a.connect(qa, impatient(a.route(b.address(), absent)))?;
    expect_silence(a, qa, b)
}

fn peer_qp_is_not_ready(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    a.connect(qa, impatient(a.route(b.address(), qb)))?;
    let [init, ..] = b.route(a.address(), qa).transitions();
    b.modify_qp(qb, &init)?;
    expect_silence(a, qa, b)
}

fn peer_qp_was_destroyed(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair_with(a, b, usual, impatient)?;
    b.destroy_qp(qb)?;
    expect_silence(a, qa, b)
}

fn peer_qp_is_in_error(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair_with(a, b, usual, impatient)?;
    // A sender that waits for a receive without limit must notice too.
    a.post(qa, SendWr::send(Payload::EMPTY))?;
    b.set_state(qb, QpState::ERR)?;
    a.expect(0, Status::RETRIES_EXCEEDED);
    Ok(())
}

fn peer_qp_is_connected_elsewhere(a: &mut End, b: &mut End) -> Result<()> {
    let ((_, taken), intruder) = (pair(a, b)?, a.qp(usual)?);
    a.connect(intruder, impatient(a.route(b.address(), taken)))?;
    expect_silence(a, intruder, b)
}

fn nobody_has_the_address(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    a.connect(
        qa,
        impatient(a.route(pvrdma_driver::numbered_gid(60_000), qb)),
    )?;
    b.connect(qb, b.route(a.address(), qa))?;
    expect_silence(a, qa, b)
}
