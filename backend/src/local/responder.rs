//! What the receiving QP does for any message that needs a receive.

use std::sync::Arc;

use pvrdma_ring::abi::{Access, Cqe, CqeFlags, CqeOpcode, Opcode, SendHeader, Status};

use super::copy::Buffer;
use crate::objects::Qp;
use crate::work::{Checked, RecvWork};
use crate::{Mailbox, Objects};

/// The QP that answers to `number`, with its handle, if it can receive.
#[inline]
pub(super) fn find(objects: &Objects, number: u32) -> Option<(u32, &Qp)> {
    let handle = Qp::handle_of(number);
    let qp = objects.qps.get(handle)?;
    (qp.number == number && qp.can_receive()).then_some((handle, qp))
}

/// Takes the next receive of `qp` into `receive`. False if there is none; then `waiter`, a
/// sending QP and its mailbox, is woken when the guest posts one. After an error `qp` is in ERR.
#[inline]
pub(super) fn take_receive(
    objects: &mut Objects,
    qp: u32,
    receive: &mut RecvWork,
    waiter: Option<(Arc<Mailbox>, u32)>,
) -> Checked<bool> {
    let mut taken = objects.take_receive(qp, receive);
    if let (Ok(None), Some((mailbox, sender))) = (&taken, waiter) {
        objects.add_waiter(qp, &mailbox, sender);
        let (queue, ram) = objects.recv_queue(qp);
        taken = queue
            .ask_for_doorbell(ram)
            .and_then(|()| objects.take_receive(qp, receive));
    }
    match taken {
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

/// Completes `receive` with `status` and moves `qp` to ERR. Returns what the sender is told.
#[cold]
pub(super) fn fail_receive(
    objects: &mut Objects,
    qp: u32,
    receive: &RecvWork,
    status: Status,
) -> Status {
    objects.fail_qp(qp, None);
    objects.complete_receive_in_error(qp, receive.wr_id, status);
    match status {
        Status::LOCAL_LENGTH => Status::REMOTE_INVALID_REQUEST,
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
