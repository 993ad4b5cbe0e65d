//! UC QPs, which drop what an RC QP would refuse or wait for.

use anyhow::Result;
use libc::EINVAL;
use pvrdma_driver::abi::{CqeOpcode, QpState, QpType, Status};
use pvrdma_driver::{Connection, Payload, Qp, QpConfig, Remote, SendWr};

use crate::end::{End, expect_delivery, impatient};
use crate::expect_errno;

cases! {
    sends_and_writes_arrive [Device, AllVerbs],
    what_cannot_be_carried_out_is_dropped [Device, AllVerbs],
    short_receive_costs_only_itself [Device, AllVerbs],
    nothing_is_read_or_acknowledged [Device, AllVerbs],
    only_its_own_peer_is_heard [Device, AllVerbs],
}

fn uc(end: &mut End) -> Result<Qp> {
    end.qp(|config| QpConfig {
        kind: QpType::UC,
        ..config
    })
}

fn connect(end: &mut End, qp: Qp, connection: Connection) -> Result<()> {
    end.apply(qp, &connection.unreliable_transitions())
}

/// The two ends disagree on their sequence numbers, which does not matter to them.
fn uc_pair(a: &mut End, b: &mut End) -> Result<(Qp, Qp)> {
    let (qa, qb) = (uc(a)?, uc(b)?);
    connect(
        a,
        qa,
        Connection {
            psn: 77,
            ..a.route(b.address(), qb)
        },
    )?;
    connect(b, qb, b.route(a.address(), qa))?;
    Ok((qa, qb))
}

/// Returns once `b` has dealt with all that `a` sent before, and fails if that took a receive.
fn catch_up(a: &mut End, qa: Qp, b: &mut End) -> Result<()> {
    let ((from, bytes), mark) = (a.source(8)?, b.area(8)?);
    a.run(
        qa,
        SendWr::write(from.sge(0, 8), mark.remote(0)),
        Status::SUCCESS,
    );
    pvrdma_driver::wait_for("the write", || {
        Ok((b.bytes(mark.address, 8) == bytes).then_some(()))
    })?;
    b.expect_no_completion();
    Ok(())
}

fn sends_and_writes_arrive(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = uc_pair(a, b)?;
    for len in [1, 5000, 3 << 20] {
        let ((from, bytes), into, target) = (a.source(len)?, b.area(len)?, b.area(len)?);
        b.receive(qb, into, 1)?;
        b.receive(qb, into, 2)?;
        a.run(qa, SendWr::send(from.sge(0, len)), Status::SUCCESS);
        let write = SendWr::write(from.sge(0, len), target.remote(0));
        a.run(qa, write.with_immediate(9), Status::SUCCESS);
        assert_eq!(b.succeeds(1).byte_len as usize, len);
        let cqe = b.succeeds(2);
        assert_eq!(
            (cqe.opcode, cqe.immediate),
            (CqeOpcode::RECV_WRITE_WITH_IMM, 9)
        );
        b.expect_bytes(into, &[(0, &bytes)]);
        b.expect_bytes(target, &[(0, &bytes)]);
    }
    expect_delivery((b, qb), (a, qa))
}

fn what_cannot_be_carried_out_is_dropped(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, qb), (from, _), target) = (uc_pair(a, b)?, a.source(3 << 20)?, b.area(8)?);
    a.run(qa, SendWr::send(from.sge(0, 8)), Status::SUCCESS);
    a.run(qa, SendWr::send(from.sge(0, 3 << 20)), Status::SUCCESS);
    catch_up(a, qa, b)?;

    b.receive(qb, target, 1)?;
    let wrong_key = Remote {
        rkey: !target.rkey,
        ..target.remote(0)
    };
    for to in [wrong_key, target.remote(1)] {
        let write = SendWr::write(from.sge(0, 8), to);
        a.run(qa, write, Status::SUCCESS);
        a.run(qa, write.with_immediate(1), Status::SUCCESS);
    }
    catch_up(a, qa, b)?;
    b.expect_untouched(target);
    b.expect_no_event();
    a.run(qa, SendWr::send(Payload::EMPTY), Status::SUCCESS);
    assert_eq!(b.succeeds(1).opcode, CqeOpcode::RECV);
    Ok(())
}

fn short_receive_costs_only_itself(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, qb), from, into) = (uc_pair(a, b)?, a.area(9)?, b.area(8)?);
    b.receive(qb, into, 1)?;
    a.run(qa, SendWr::send(from.sge(0, 9)), Status::SUCCESS);
    b.expect(1, Status::LOCAL_LENGTH);
    expect_delivery((a, qa), (b, qb))
}

fn nothing_is_read_or_acknowledged(a: &mut End, b: &mut End) -> Result<()> {
    let (own, target) = (a.area(8)?.sge(0, 8), b.area(8)?.remote(0));
    for request in [
        SendWr::read(own, target),
        SendWr::fetch_add(own, target, 1),
        SendWr::atomic_write(target, 1),
        SendWr::send(own).invalidating(target.rkey),
    ] {
        let (qa, qb) = uc_pair(a, b)?;
        a.run(qa, request, Status::LOCAL_QP_OPERATION);
        a.expect_state(qa, QpState::SQE);
        expect_delivery((b, qb), (a, qa))?;
        a.set_state(qa, QpState::RTS)?;
        expect_delivery((a, qa), (b, qb))?;
    }
    let qp = uc(a)?;
    let with_timers = a.route(a.address(), qp);
    expect_errno(a.connect(qp, with_timers), EINVAL);
    Ok(())
}

fn only_its_own_peer_is_heard(a: &mut End, b: &mut End) -> Result<()> {
    let ((_, qb), (from, _), target) = (uc_pair(a, b)?, a.source(8)?, b.area(8)?);
    let write = SendWr::write(from.sge(0, 8), target.remote(0));
    let intruder = uc(a)?;
    connect(a, intruder, a.route(b.address(), qb))?;
    a.run(intruder, write, Status::SUCCESS);

    let (reliable, unreliable) = (a.qp(|config| config)?, uc(b)?);
    a.connect(reliable, impatient(a.route(b.address(), unreliable)))?;
    connect(b, unreliable, b.route(a.address(), reliable))?;
    a.run(reliable, write, Status::RETRIES_EXCEEDED);
    b.expect_untouched(target);
    Ok(())
}
