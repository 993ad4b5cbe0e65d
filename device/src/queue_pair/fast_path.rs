//! The common messages of a connection between two devices, in a fraction of the instructions.
//!
//! These are writes and sends that lie in one piece at both ends, and that succeed. Any other
//! request is left as it was found, for [`Requester::next_request`].

use pvrdma_ring::abi::{Access, Opcode, QpState, RecvHeader, SendFlags, SendHeader, Sge, Status};
use pvrdma_ring::{Span, SpanKind, Stores};
use zerocopy::{FromZeros, IntoBytes};

use super::Turn;
use super::message::{Op, SendExtra};
use super::requester::{Requester, next_psn, rdma_target};
use super::responder::receive_cqe;
use super::work::{SentRequest, is_inline};
use super::write_ahead::{finish_writes, plan_writes};
use crate::address::Destination;
use crate::objects::{Objects, Pace, PdId, QpId};

/// Of a header, these requests use no more than this, which lies in its first cache line.
type HeaderStart = [u8; 48];

impl Requester<'_> {
    /// Carries out requests for as long as they are of that kind. The arguments are as for
    /// [`Objects::respond`].
    #[inline]
    pub fn run_fast_path(
        &mut self,
        remote: &mut Objects,
        leads_to_sender: impl FnOnce(Destination) -> bool,
        turn: &mut Turn,
    ) {
        let qp = self.qp();
        let (attributes, state) = (&qp.attributes, &qp.requester);
        let is_fresh =
            (state.offset, state.begun, state.stall) == (0, 0, None) && !state.may_be_behind;
        if (qp.state() == QpState::RTS && is_fresh || state.written_ahead > 0 && qp.can_send())
            && let sender = (qp.kind, qp.number)
            && let Ok(responder) =
                remote.connected_qp(attributes.dest_qp_num, sender, leads_to_sender)
            && remote.qps[responder].attributes.rq_psn == attributes.sq_psn
            && !remote.is_frozen
        {
            send_all((self.objects, self.id), (remote, responder), turn);
        }
    }
}

#[inline(never)]
fn send_all(
    (local, id): (&mut Objects, QpId),
    (remote, responder): (&mut Objects, QpId),
    turn: &mut Turn,
) {
    if local.qps[id].requester.written_ahead > 0 {
        finish_writes((local, id), (remote, responder), turn);
        if local.qps[id].state() != QpState::RTS {
            return;
        }
    }
    while turn.budget > 0 && send_one((local, id), (remote, responder), turn).is_some() {}
    if local.copies.unlocked_from.is_some() && local.qps[id].state() == QpState::RTS {
        plan_writes((local, id), (remote, responder), turn);
    }
}

#[inline(always)]
fn send_one(
    (local, id): (&mut Objects, QpId),
    (remote, responder): (&mut Objects, QpId),
    turn: &mut Turn,
) -> Option<()> {
    let qp = &mut local.qps[id];
    if qp.requester.pace.rests(&qp.send, &local.ram, turn.now) {
        return None;
    }
    let slot = qp.send.peek(&local.ram).ok()??;
    let mut header = SendHeader::new_zeroed();
    let start: HeaderStart = slot.read(0).ok()?;
    header.as_mut_bytes()[..start.len()].copy_from_slice(&start);

    let (qp, peer) = (&local.qps[id], &remote.qps[responder]);
    let send = match header.opcode {
        Opcode::WRITE if (peer.attributes.qp_access_flags).contains(Access::REMOTE_WRITE) => None,
        Opcode::SEND => Some(SendExtra::None),
        Opcode::SEND_WITH_IMM => Some(SendExtra::Immediate(header.immediate)),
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
        if u64::from(sge.length) > turn.slice() || local.copies.would_plan(sge.length) {
            return None;
        }
        Pace::look_ahead(&qp.send, &local.ram, sge.length);
        one_piece(local, qp.pd, &sge, Access::empty(), sge.length)?
    } else {
        return None;
    };
    let bytes = source.len() as u32;
    let psn = next_psn(&qp.attributes, bytes);
    local.save_begun(id, 1);

    if let Some(extra) = send {
        let (wr_id, sge) = peek_plain_receive(remote, responder)?;
        let pd = remote.recv_pd(responder);
        stays_cached(remote, &sge, bytes)?;
        let mut target = one_piece(remote, pd, &sge, Access::LOCAL_WRITE, bytes)?;
        // Its line travels while the payload's do.
        target.prefetch_for_write(0);
        target.copy_last_byte_last(source);
        both_are_intact(local, remote)?;
        remote.recv_queue(responder).0.ring.take();
        remote.qps[responder].attributes.rq_psn = psn;
        let cqe = receive_cqe(wr_id, Op::Send(extra), qp.number, bytes);
        remote.complete_receive(
            responder,
            cqe,
            header.send_flags.contains(SendFlags::SOLICITED),
        );
    } else {
        let sge = rdma_target(&header).sge(bytes);
        stays_cached(remote, &sge, bytes)?;
        one_piece(remote, peer.pd, &sge, Access::REMOTE_WRITE, bytes)?.copy_last_byte_last(source);
        both_are_intact(local, remote)?;
        remote.qps[responder].attributes.rq_psn = psn;
        remote.save_accepted(responder);
    }
    let qp = &mut local.qps[id];
    qp.attributes.sq_psn = psn;
    remote.count_received(bytes);
    turn.spend(u64::from(bytes) + Turn::WQE_COST);
    qp.send.take();
    qp.requester.pace.note_message(bytes.into());
    local.complete_send(id, SentRequest::new(&header, bytes), Status::SUCCESS);
    Some(())
}

/// The id and the only SGE of a QP's next receive, if no other message has a claim on it.
#[inline(always)]
fn peek_plain_receive(objects: &mut Objects, id: QpId) -> Option<(u64, Sge)> {
    let qp = &objects.qps[id];
    if qp.responder.holds_receive()
        || qp
            .srq()
            .is_some_and(|srq| !objects.srqs[srq].line.is_empty())
    {
        return None;
    }
    let (queue, ram) = objects.recv_queue(id);
    let slot = queue.ring.peek(ram).ok()??;
    let header: RecvHeader = slot.read(0).ok()?;
    let sge = slot.read(size_of::<RecvHeader>()).ok()?;
    (header.num_sge == 1 && queue.max_sge > 0).then_some((header.wr_id, sge))
}

/// None if a message is so long, and its target so stale, that it may be better streamed.
#[inline(always)]
fn stays_cached(remote: &Objects, target: &Sge, bytes: u32) -> Option<()> {
    (remote.stores_for(target, bytes) == Stores::Cached).then(|| remote.note_written(target, bytes))
}

/// None if a copy that was just made may have met blank pages in place of a guest's.
#[inline(always)]
fn both_are_intact(local: &Objects, remote: &Objects) -> Option<()> {
    (!local.ram.is_lost() && !remote.ram.is_lost()).then_some(())
}

/// The first `bytes` of what `sge` names, if they are there, permitted and adjacent.
#[inline(always)]
fn one_piece<'a, K: SpanKind>(
    objects: &'a Objects,
    pd: PdId,
    sge: &Sge,
    access: Access,
    bytes: u32,
) -> Option<Span<'a, K>> {
    let mut region = objects.region(pd, sge, access)?;
    let span = region.next_span(&objects.ram, bytes.into())?;
    (span.len() == bytes as usize).then_some(span)
}
