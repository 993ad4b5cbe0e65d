//! The common messages of a reliable connection, in a fraction of the instructions.
//!
//! These are writes and sends that lie in one piece at both ends, and that succeed. Any other
//! request is left as it was found, and [`super::connected`] reads it afresh.

use pvrdma_ring::Span;
use pvrdma_ring::abi::{Access, Opcode, QpState, RdmaOperands, SendFlags, SendHeader, Sge};
use zerocopy::{FromZeros, IntoBytes};

use super::requester::Requester;
use super::{pace, responder};
use crate::work::is_inline;
use crate::{Objects, Turn};

/// Of a header, these requests use no more than this, which lies in its first cache line.
type HeaderStart = [u8; 48];

/// Carries out requests for as long as they are of that kind.
#[inline(never)]
pub(super) fn send(
    requester: &mut Requester,
    local: &mut Objects,
    remote: &mut Objects,
    responder: u32,
    turn: &mut Turn,
) {
    if requester.is_under_way() || local.qps[requester.qp].state() != QpState::RTS {
        return;
    }
    while turn.budget > 0 && send_one(requester, local, remote, responder, turn).is_some() {}
}

#[inline(always)]
fn send_one(
    requester: &mut Requester,
    local: &mut Objects,
    remote: &mut Objects,
    responder: u32,
    turn: &mut Turn,
) -> Option<()> {
    let qp = &mut local.qps[requester.qp];
    if requester.pace.rests(&qp.send, &local.ram, turn.now) {
        return None;
    }
    let slot = qp.send.peek(&local.ram).ok()??;
    let mut header = SendHeader::new_zeroed();
    let start: HeaderStart = slot.read(0).ok()?;
    header.as_mut_bytes()[..start.len()].copy_from_slice(&start);

    let (qp, peer) = (&local.qps[requester.qp], &remote.qps[responder]);
    let is_write = match header.opcode {
        Opcode::WRITE if (peer.attributes.qp_access_flags).contains(Access::REMOTE_WRITE) => true,
        Opcode::SEND | Opcode::SEND_WITH_IMM => false,
        _ => return None,
    };
    if !peer.can_receive() || peer.awaits_first_message() {
        return None;
    }
    let body = size_of::<SendHeader>();
    let source = if is_inline(&header, qp) {
        slot.part(body, header.num_sge as usize).ok()?
    } else if header.num_sge == 1 && qp.attributes.sizes.max_send_sge > 0 {
        let sge: Sge = slot.read(body).ok()?;
        if u64::from(sge.length) > turn.slice() {
            return None;
        }
        pace::look_ahead(&qp.send, &local.ram, sge.length);
        one_piece(local, qp.pd, &sge, Access::empty(), sge.length)?
    } else {
        return None;
    };
    let bytes = source.len() as u32;

    if is_write {
        let operands: RdmaOperands = header.operands.get();
        let sge = Sge {
            addr: operands.remote_addr,
            length: bytes,
            lkey: operands.rkey,
        };
        one_piece(remote, peer.pd, &sge, Access::REMOTE_WRITE, bytes)?.copy_last_byte_last(source);
        both_are_intact(local, remote)?;
    } else {
        let (wr_id, sge) = remote.peek_plain_receive(responder)?;
        let pd = remote.recv_pd(responder);
        one_piece(remote, pd, &sge, Access::LOCAL_WRITE, bytes)?.copy_last_byte_last(source);
        both_are_intact(local, remote)?;
        remote.recv_queue(responder).0.ring.take();
        let cqe = responder::completion(wr_id, &header, qp.number, bytes.into());
        let solicited = header.send_flags.contains(SendFlags::SOLICITED);
        remote.complete_receive(responder, cqe, solicited);
    }
    let attributes = &mut local.qps[requester.qp].attributes;
    attributes.sq_psn = responder::next_psn(attributes, bytes.into());
    remote.qps[responder].attributes.rq_psn = attributes.sq_psn;
    remote.counters.count_received(bytes.into());
    turn.spend(bytes.into());
    Requester::succeed(
        requester.qp,
        &mut requester.pace,
        local,
        &header,
        bytes.into(),
        turn,
    );
    Some(())
}

/// None if a copy that was just made may have met blank pages in place of a guest's.
#[inline(always)]
fn both_are_intact(local: &Objects, remote: &Objects) -> Option<()> {
    (!local.ram.is_lost() && !remote.ram.is_lost()).then_some(())
}

/// The first `bytes` of what `sge` names, if they are there, permitted and adjacent.
#[inline(always)]
fn one_piece<'a>(
    objects: &'a Objects,
    pd: u32,
    sge: &Sge,
    access: Access,
    bytes: u32,
) -> Option<Span<'a>> {
    let mut region = objects.region(pd, sge, access)?;
    let span = region.next_span(&objects.ram, bytes.into())?;
    (span.len() == bytes as usize).then_some(span)
}
