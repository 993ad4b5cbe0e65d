//! What the receiving QP does for any message that needs a receive.

use pvrdma_ring::abi::{
    Access, Cqe, CqeFlags, CqeOpcode, Opcode, QpAttributes, SendHeader, Status,
};

use super::copy::Buffer;
use crate::Objects;
use crate::objects::Qp;
use crate::work::{Checked, RecvWork};

/// The QP that answers to `number`, with its handle, if it can receive.
#[inline]
pub(super) fn find(objects: &Objects, number: u32) -> Option<(u32, &Qp)> {
    let handle = objects.qp_handle(number)?;
    let qp = objects.qps.get(handle)?;
    qp.can_receive().then_some((handle, qp))
}

/// Takes the next receive of `qp` into `receive`. False if there is none. After an error `qp` is
/// in ERR.
#[inline]
pub(super) fn take_receive(
    objects: &mut Objects,
    qp: u32,
    receive: &mut RecvWork,
) -> Checked<bool> {
    match objects.take_receive(qp, receive) {
        Ok(None) => Ok(false),
        Ok(Some(Ok(()))) => Ok(true),
        Ok(Some(Err(status))) => Err(fail_receive(objects, qp, receive, status)),
        Err(error) => {
            objects.break_qp(qp, error);
            Err(Status::REMOTE_OPERATION)
        }
    }
}

#[inline]
pub(super) fn buffer<'a>(objects: &'a Objects, qp: u32, receive: &'a RecvWork) -> Buffer<'a> {
    Buffer {
        objects,
        pd: objects.recv_pd(qp),
        access: Access::LOCAL_WRITE,
        sges: receive.sges.as_slice(),
    }
}

/// Fails `receive` unless it can hold `bytes`.
#[inline]
pub(super) fn check_room(
    objects: &mut Objects,
    qp: u32,
    receive: &RecvWork,
    bytes: u64,
) -> Checked<()> {
    if bytes > receive.sges.bytes() {
        Err(fail_receive(objects, qp, receive, Status::LOCAL_LENGTH))
    } else if !buffer(objects, qp, receive).permits(bytes) {
        Err(fail_receive(objects, qp, receive, Status::LOCAL_PROTECTION))
    } else {
        Ok(())
    }
}

/// See [`Objects::fail_receive`]. Returns what the sender is told.
#[cold]
pub(super) fn fail_receive(
    objects: &mut Objects,
    qp: u32,
    receive: &RecvWork,
    status: Status,
) -> Status {
    objects.fail_receive(qp, receive.wr_id, status);
    match status {
        Status::LOCAL_LENGTH => Status::REMOTE_INVALID_REQUEST,
        Status::LOCAL_ACCESS => Status::REMOTE_ACCESS,
        _ => Status::REMOTE_OPERATION,
    }
}

/// The completion of the receive `wr_id` for a message of `bytes` from QP number `src_qp`.
#[inline]
pub(super) fn completion(wr_id: u64, send: &SendHeader, src_qp: u32, bytes: u64) -> Cqe {
    let (opcode, wc_flags) = match send.opcode {
        Opcode::WRITE_WITH_IMM => (CqeOpcode::RECV_WRITE_WITH_IMM, CqeFlags::IMMEDIATE),
        Opcode::SEND_WITH_IMM => (CqeOpcode::RECV, CqeFlags::IMMEDIATE),
        Opcode::SEND_WITH_INV => (CqeOpcode::RECV, CqeFlags::INVALIDATE),
        _ => (CqeOpcode::RECV, CqeFlags::empty()),
    };
    Cqe {
        wr_id,
        opcode,
        byte_len: bytes as u32,
        immediate: if wc_flags.is_empty() {
            0
        } else {
            send.immediate
        },
        src_qp,
        wc_flags,
        ..Cqe::default()
    }
}

/// The packet sequence number that follows a message of `bytes` from a requester with these
/// attributes. Nothing is cut into packets, but they are counted as an adapter would.
#[inline(always)]
pub(super) fn next_psn(attributes: &QpAttributes, bytes: u64) -> u32 {
    // The MTU was checked when it was set, and its code is its logarithm less 7.
    let packets = (bytes.saturating_sub(1) >> (attributes.path_mtu.0 + 7)) + 1;
    attributes.sq_psn.wrapping_add(packets as u32) & 0xff_ffff
}
