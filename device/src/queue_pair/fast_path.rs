//! The common messages of a connection between two devices, in a fraction of the instructions.
//!
//! These are writes and sends that lie in one piece at both ends, and that succeed. Any other
//! request is left as it was found, for [`Requester::next_request`].

use pvrdma_ring::Span;
use pvrdma_ring::abi::{Access, Opcode, QpState, RecvHeader, SendFlags, SendHeader, Sge, Status};
use zerocopy::{FromZeros, IntoBytes};

use super::Turn;
use super::message::{Op, SendExtra};
use super::requester::{Requester, next_psn, rdma_target};
use super::responder::receive_cqe;
use super::work::{SentRequest, is_inline};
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
        if qp.state() == QpState::RTS
            && (state.offset, state.stall) == (0, None)
            && let sender = (qp.number, attributes.sq_psn)
            && let Ok(responder) =
                remote.connected_qp(attributes.dest_qp_num, sender, leads_to_sender)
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
    while turn.budget > 0 && send_one((local, id), (remote, responder), turn).is_some() {}
    remote.qps[responder].attributes.rq_psn = local.qps[id].attributes.sq_psn;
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
        if u64::from(sge.length) > turn.slice() {
            return None;
        }
        Pace::look_ahead(&qp.send, &local.ram, sge.length);
        one_piece(local, qp.pd, &sge, Access::empty(), sge.length)?
    } else {
        return None;
    };
    let bytes = source.len() as u32;

    if let Some(extra) = send {
        let (wr_id, sge) = peek_plain_receive(remote, responder)?;
        let pd = remote.recv_pd(responder);
        one_piece(remote, pd, &sge, Access::LOCAL_WRITE, bytes)?.copy_last_byte_last(source);
        both_are_intact(local, remote)?;
        remote.recv_queue(responder).0.ring.take();
        let cqe = receive_cqe(wr_id, Op::Send(extra), qp.number, bytes);
        remote.complete_receive(
            responder,
            cqe,
            header.send_flags.contains(SendFlags::SOLICITED),
        );
    } else {
        let sge = rdma_target(&header).sge(bytes);
        one_piece(remote, peer.pd, &sge, Access::REMOTE_WRITE, bytes)?.copy_last_byte_last(source);
        both_are_intact(local, remote)?;
    }
    let qp = &mut local.qps[id];
    qp.attributes.sq_psn = next_psn(&qp.attributes, bytes);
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

/// None if a copy that was just made may have met blank pages in place of a guest's.
#[inline(always)]
fn both_are_intact(local: &Objects, remote: &Objects) -> Option<()> {
    (!local.ram.is_lost() && !remote.ram.is_lost()).then_some(())
}

/// The first `bytes` of what `sge` names, if they are there, permitted and adjacent.
#[inline(always)]
fn one_piece<'a, K>(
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
