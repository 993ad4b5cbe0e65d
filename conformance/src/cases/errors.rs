//! Bad work requests: the status at each end, the states afterwards, and the flush.

use anyhow::Result;
use pvrdma_driver::abi::{Access, EventType, Opcode, QpState, Status};
use pvrdma_driver::{Connection, FULL_ACCESS, Mr, Payload, Qp, RecvWr, SendWr};

use super::operation::Operation;
use crate::end::{Area, End, PAGE, expect_health, pair, pair_with, usual};

cases! {
    bad_local_key_or_range,
    result_buffer_is_not_writable,
    bad_remote_key_or_range,
    region_lacks_the_right,
    write_with_immediate_to_a_bad_key,
    remote_key_of_a_read_is_met_first,
    qp_lacks_the_right,
    misaligned_atomic,
    receive_buffer_is_too_short,
    bad_receive_key_or_range,
    receive_buffer_is_not_writable,
    work_before_an_error_succeeds,
    error_spares_other_qps,
    cq_overrun,
    unknown_opcode [Device],
    too_many_sges [Device],
}

/// Ways for the first 8 bytes of a region to be out of reach.
#[derive(Clone, Copy, Debug)]
enum Fault {
    UnknownKey,
    WrongKeyVariant,
    Deregistered,
    OtherPd,
    BeforeStart,
    PastEnd,
    WrapsAround,
}

impl Fault {
    const ALL: [Self; 7] = [
        Self::UnknownKey,
        Self::WrongKeyVariant,
        Self::Deregistered,
        Self::OtherPd,
        Self::BeforeStart,
        Self::PastEnd,
        Self::WrapsAround,
    ];

    /// An area, and a region to use in its place.
    fn prepare(self, end: &mut End) -> Result<(Area, Mr)> {
        let pd = match self {
            Self::OtherPd => end.create_pd()?,
            _ => end.pd,
        };
        // Both of its ends lie inside a page, and only by one byte does the last word not fit.
        let area = end.area_in(pd, 64, 103, FULL_ACCESS)?;
        let mut mr = area.mr;
        match self {
            Self::UnknownKey => (mr.lkey, mr.rkey) = (mr.lkey ^ 0x5a << 24, mr.rkey ^ 0x5a << 24),
            Self::WrongKeyVariant => (mr.lkey, mr.rkey) = (mr.lkey ^ 1, mr.rkey ^ 1),
            Self::Deregistered => end.deregister(mr)?,
            Self::OtherPd => {}
            Self::BeforeStart => mr.address -= 8,
            Self::PastEnd => mr.address += 96,
            Self::WrapsAround => mr.address = u64::MAX - 7,
        }
        Ok((area, mr))
    }
}

/// Posts `request` unsignalled, and expects `status`, then ERR and the flush of all other work.
#[track_caller]
pub fn expect_failure(end: &mut End, qp: Qp, request: SendWr<'_>, status: Status) -> Result<()> {
    let later = SendWr::send(Payload::EMPTY);
    let id = request.header.wr_id;
    end.post_sends(
        qp,
        &[
            request.unsignalled(),
            later.id(0xf1).unsignalled(),
            later.id(0xf2),
        ],
    )?;
    assert_eq!(end.expect(id, status).qp_number, qp.number);
    end.expect(0xf1, Status::FLUSHED);
    end.expect(0xf2, Status::FLUSHED);
    end.expect_state(qp, QpState::ERR);
    Ok(())
}

/// Runs a one-sided `request` that the responder must refuse with `event`.
#[track_caller]
fn expect_refusal(
    (a, qa): (&mut End, Qp),
    (b, qb): (&mut End, Qp),
    request: SendWr<'_>,
    event: EventType,
) -> Result<()> {
    let status = match event {
        EventType::QP_ACCESS_ERROR => Status::REMOTE_ACCESS,
        _ => Status::REMOTE_INVALID_REQUEST,
    };
    b.post_recvs(qb, &[RecvWr::new(Payload::EMPTY).id(0xf3)])?;
    expect_failure(a, qa, request, status)?;
    if !b.on_rxe {
        b.expect_event(event, qb.handle);
    }
    b.expect(0xf3, Status::FLUSHED);
    b.expect_state(qb, QpState::ERR);
    Ok(())
}

/// A request's id, which tells in a failure what was tried.
fn tag(fault: Fault, operation: Operation) -> u64 {
    1000 + 10 * fault as u64 + operation as u64
}

fn bad_local_key_or_range(a: &mut End, b: &mut End) -> Result<()> {
    let remote = b.area(8)?;
    for fault in Fault::ALL {
        let (local, bad) = fault.prepare(a)?;
        for operation in [Operation::Send, Operation::Write, Operation::Read] {
            let (qa, qb) = pair(a, b)?;
            b.receive(qb, remote, 1)?;
            let request = operation.request(bad.sge(0, 8), remote.remote(0));
            expect_failure(
                a,
                qa,
                request.id(tag(fault, operation)),
                Status::LOCAL_PROTECTION,
            )?;
            b.expect_state(qb, QpState::RTS);
        }
        a.expect_untouched(local);
    }
    b.expect_untouched(remote);
    Ok(())
}

fn result_buffer_is_not_writable(a: &mut End, b: &mut End) -> Result<()> {
    let (read_only, (remote, _)) = (a.area_in(a.pd, 0, 8, Access::empty())?, b.source(8)?);
    for operation in [Operation::Read, Operation::CompareSwap, Operation::FetchAdd] {
        let (qa, _) = pair(a, b)?;
        let request = operation.request(read_only.sge(0, 8), remote.remote(0));
        expect_failure(a, qa, request, Status::LOCAL_PROTECTION)?;
    }
    a.expect_untouched(read_only);
    let (qa, _) = pair(a, b)?;
    let write = SendWr::write(read_only.sge(0, 8), remote.remote(0));
    a.run(qa, write, Status::SUCCESS);
    Ok(())
}

fn bad_remote_key_or_range(a: &mut End, b: &mut End) -> Result<()> {
    let (local, bytes) = a.source(8)?;
    for fault in Fault::ALL {
        let (remote, bad) = fault.prepare(b)?;
        for operation in Operation::ONE_SIDED {
            let (qa, qb) = pair(a, b)?;
            let request = operation.request(local.sge(0, 8), bad.remote(0));
            let request = request.id(tag(fault, operation));
            expect_refusal((a, qa), (b, qb), request, EventType::QP_ACCESS_ERROR)?;
        }
        b.expect_untouched(remote);
    }
    a.expect_bytes(local, &[(0, &bytes)]);
    Ok(())
}

fn region_lacks_the_right(a: &mut End, b: &mut End) -> Result<()> {
    let (local, bytes) = a.source(8)?;
    for operation in Operation::ONE_SIDED {
        let (qa, qb) = pair(a, b)?;
        let remote = b.area_in(b.pd, 0, 8, FULL_ACCESS - operation.right())?;
        let request = operation.request(local.sge(0, 8), remote.remote(0));
        expect_refusal((a, qa), (b, qb), request, EventType::QP_ACCESS_ERROR)?;
        b.expect_untouched(remote);
    }
    a.expect_bytes(local, &[(0, &bytes)]);
    Ok(())
}

fn write_with_immediate_to_a_bad_key(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let ((local, _), (remote, bad)) = (a.source(8)?, Fault::UnknownKey.prepare(b)?);
    b.receive(qb, remote, 1)?;
    let request = Operation::WriteWithImmediate.request(local.sge(0, 8), bad.remote(0));
    expect_failure(a, qa, request, Status::REMOTE_ACCESS)?;
    let status = match b.on_rxe {
        true => Status::REMOTE_ACCESS,
        false => Status::LOCAL_ACCESS,
    };
    b.expect(1, status);
    b.expect_state(qb, QpState::ERR);
    b.expect_untouched(remote);
    Ok(())
}

fn remote_key_of_a_read_is_met_first(a: &mut End, b: &mut End) -> Result<()> {
    let ((_, local), (_, remote)) = (Fault::UnknownKey.prepare(a)?, Fault::UnknownKey.prepare(b)?);
    for operation in [Operation::Read, Operation::CompareSwap, Operation::FetchAdd] {
        let (qa, qb) = pair(a, b)?;
        let request = operation.request(local.sge(0, 8), remote.remote(0));
        expect_refusal((a, qa), (b, qb), request, EventType::QP_ACCESS_ERROR)?;
    }
    Ok(())
}

fn qp_lacks_the_right(a: &mut End, b: &mut End) -> Result<()> {
    let ((local, _), remote) = (a.source(8)?, b.area(8)?);
    for operation in Operation::ONE_SIDED {
        let forbid = |connection| Connection {
            access: FULL_ACCESS - operation.right(),
            ..connection
        };
        let (qa, qb) = pair_with(a, b, usual, forbid)?;
        let request = operation.request(local.sge(0, 8), remote.remote(0));
        expect_refusal((a, qa), (b, qb), request, EventType::QP_REQUEST_ERROR)?;
    }
    b.expect_untouched(remote);
    Ok(())
}

fn misaligned_atomic(a: &mut End, b: &mut End) -> Result<()> {
    let (local, remote) = (a.area(8)?, b.area(16)?);
    for operation in [Operation::CompareSwap, Operation::FetchAdd] {
        let (qa, qb) = pair(a, b)?;
        let request = operation.request(local.sge(0, 8), remote.remote(4));
        expect_refusal((a, qa), (b, qb), request, EventType::QP_REQUEST_ERROR)?;
    }
    b.expect_untouched(remote);
    Ok(())
}

/// Sends `len` bytes to a receive that cannot take them, and expects `statuses` at the two ends.
#[track_caller]
fn expect_bad_receive(
    a: &mut End,
    b: &mut End,
    len: usize,
    receive: RecvWr<'_>,
    (sender, receiver): (Status, Status),
) -> Result<()> {
    let (sender, receiver) = match b.on_rxe {
        true => (Status::REMOTE_OPERATION, Status::LOCAL_QP_OPERATION),
        false => (sender, receiver),
    };
    let (qa, qb) = pair(a, b)?;
    let (from, _) = a.source(len)?;
    b.post_recvs(qb, &[receive, RecvWr::new(Payload::EMPTY).id(0xf3)])?;
    let id = receive.header.wr_id;
    expect_failure(a, qa, SendWr::send(from.sge(0, len)).id(id), sender)?;
    b.expect(id, receiver);
    b.expect(0xf3, Status::FLUSHED);
    b.expect_state(qb, QpState::ERR);
    Ok(())
}

const UNREACHABLE_RECEIVE: (Status, Status) = (Status::REMOTE_OPERATION, Status::LOCAL_PROTECTION);

fn receive_buffer_is_too_short(a: &mut End, b: &mut End) -> Result<()> {
    let statuses = (Status::REMOTE_INVALID_REQUEST, Status::LOCAL_LENGTH);
    for room in [1, PAGE] {
        let into = b.area(2 * PAGE)?;
        expect_bad_receive(a, b, room + 1, RecvWr::new(into.sge(0, room)), statuses)?;
        // What the buffer itself holds is undefined.
        let inside = b.bytes(into.address, room);
        b.expect_bytes(into, &[(0, &inside)]);
    }
    expect_bad_receive(a, b, 1, RecvWr::new(Payload::EMPTY), statuses)
}

fn bad_receive_key_or_range(a: &mut End, b: &mut End) -> Result<()> {
    for fault in Fault::ALL {
        let (into, bad) = fault.prepare(b)?;
        let receive = RecvWr::new(bad.sge(0, 8)).id(tag(fault, Operation::Send));
        expect_bad_receive(a, b, 8, receive, UNREACHABLE_RECEIVE)?;
        b.expect_untouched(into);
    }
    Ok(())
}

fn receive_buffer_is_not_writable(a: &mut End, b: &mut End) -> Result<()> {
    let into = b.area_in(b.pd, 0, 8, Access::REMOTE_READ)?;
    expect_bad_receive(a, b, 8, RecvWr::new(into.sge(0, 8)), UNREACHABLE_RECEIVE)?;
    b.expect_untouched(into);
    Ok(())
}

fn work_before_an_error_succeeds(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, _) = pair(a, b)?;
    let ((from, bytes), into) = (a.source(8)?, b.area(16)?);
    let write = |id, offset| SendWr::write(from.sge(0, 8), into.remote(offset)).id(id);
    a.receive(qa, from, 4)?;
    a.post_sends(qa, &[write(1, 0), write(2, 16), write(3, 8)])?;
    a.succeeds(1);
    a.expect(2, Status::REMOTE_ACCESS);
    a.expect_all(&[(3, Status::FLUSHED), (4, Status::FLUSHED)]);
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

fn error_spares_other_qps(a: &mut End, b: &mut End) -> Result<()> {
    let (broken, healthy) = (pair(a, b)?, pair(a, b)?);
    let (local, remote) = (a.area(8)?, b.area(8)?);
    let write = |offset| SendWr::write(local.sge(0, 8), remote.remote(offset));
    expect_failure(a, broken.0, write(1), Status::REMOTE_ACCESS)?;
    a.run(healthy.0, write(0), Status::SUCCESS);
    b.expect_state(healthy.1, QpState::RTS);
    Ok(())
}

fn cq_overrun(a: &mut End, b: &mut End) -> Result<()> {
    let small = a.create_cq(4)?;
    let roomy = std::mem::replace(&mut a.cq, small);
    let (qa, _) = pair(a, b)?;
    let write = SendWr::write(a.area(8)?.sge(0, 8), b.area(8)?.remote(0));
    a.post_sends(qa, &(0..64).map(|id| write.id(id)).collect::<Vec<_>>())?;
    a.expect_event(EventType::CQ_ERROR, small.handle);
    a.cq = roomy;
    expect_health(a, b)
}

fn unknown_opcode(a: &mut End, b: &mut End) -> Result<()> {
    for opcode in [7, 12, 15, u32::MAX] {
        let (qa, _) = pair(a, b)?;
        let request = SendWr::new(Opcode(opcode), Payload::EMPTY, Default::default());
        expect_failure(a, qa, request.id(opcode.into()), Status::LOCAL_QP_OPERATION)?;
    }
    Ok(())
}

fn too_many_sges(a: &mut End, b: &mut End) -> Result<()> {
    let (from, into) = (a.area(8)?, b.area(8)?);
    for count in [17, u32::MAX] {
        let mut send = SendWr::send(from.sge(0, 8));
        send.header.num_sge = count;
        let (qa, _) = pair(a, b)?;
        expect_failure(a, qa, send, Status::LOCAL_QP_OPERATION)?;

        let mut receive = RecvWr::new(into.sge(0, 8));
        receive.header.num_sge = count;
        let (qa, qb) = pair_with(a, b, usual, crate::end::impatient)?;
        b.post_recvs(qb, &[receive])?;
        a.post(qa, SendWr::send(from.sge(0, 8)))?;
        b.expect(0, Status::LOCAL_QP_OPERATION);
        assert_ne!(a.next_completion(a.cq).status, Status::SUCCESS);
    }
    Ok(())
}
