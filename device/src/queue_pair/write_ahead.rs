//! Several writes in one copy with no lock held, which spares all but one of them the cost of it.
//!
//! Only their bytes move ahead. Both QPs learn of them in the next turn, under both locks, so a
//! crash in between only has them repeated. They are unsignalled: the completion of any other
//! must be visible before its receiver can answer it.

use pvrdma_ring::Stores;
use pvrdma_ring::abi::{Access, Opcode, SendHeader, Sge, Status};

use super::Turn;
use super::copy::for_each_piece;
use super::large_copy::TAIL_BYTES;
use super::requester::{next_psn, rdma_target};
use super::work::{SentRequest, is_inline};
use crate::objects::{Objects, QpId};

/// A longer write has a copy of its own, which several workers can share.
const LONGEST: u32 = 256 << 10;

/// Plans the copies of the QP's next writes, and spends the turn if there are any.
#[inline(never)]
pub(super) fn plan_writes(
    (local, id): (&mut Objects, QpId),
    (remote, responder): (&Objects, QpId),
    turn: &mut Turn,
) {
    let peer = &remote.qps[responder];
    if !(peer.attributes.qp_access_flags).contains(Access::REMOTE_WRITE)
        || peer.awaits_first_message()
        || local.copies.is_stopping
        || !remote.takes_unlocked_stores()
    {
        return;
    }
    let mut count = 0;
    while turn.budget > 0
        && let Some(bytes) = plan_write((local, id), (remote, responder), count)
    {
        turn.spend(bytes.into());
        count += 1;
    }
    local.qps[id].requester.written_ahead = count;
    if local.copies.is_planned() {
        turn.budget = 0;
    }
}

/// Ends the writes that were planned, whatever is left of the turn: none must be copied again.
#[inline(never)]
pub(super) fn finish_writes(
    (local, id): (&mut Objects, QpId),
    (remote, responder): (&mut Objects, QpId),
    turn: &mut Turn,
) {
    let state = &mut local.qps[id].requester;
    let count = std::mem::take(&mut state.written_ahead);
    (state.stall, state.retries) = Default::default();
    if local.ram.is_lost() || remote.ram.is_lost() {
        return;
    }
    local.save_begun(id, count);
    for _ in 0..count {
        let Some((header, sge)) = plain_write(local, id, 0) else {
            break;
        };
        let qp = &mut local.qps[id];
        qp.attributes.sq_psn = next_psn(&qp.attributes, sge.length);
        remote.qps[responder].attributes.rq_psn = qp.attributes.sq_psn;
        remote.save_accepted(responder);
        remote.count_received(sge.length);
        qp.send.take();
        local.complete_send(id, SentRequest::new(&header, sge.length), Status::SUCCESS);
        turn.spend(Turn::WQE_COST);
    }
}

/// The send that is `ahead` places past the oldest, if it is of that kind.
#[inline(always)]
fn plain_write(local: &Objects, id: QpId, ahead: u32) -> Option<(SendHeader, Sge)> {
    let qp = &local.qps[id];
    let ring = (qp.send.is_published(&local.ram, ahead)).then_some(qp.send.ring())?;
    let slot = (ring.slot(&local.ram, qp.send.position().wrapping_add(ahead))).ok()?;
    let header: SendHeader = slot.read(0).ok()?;
    let sge: Sge = slot.read(size_of::<SendHeader>()).ok()?;
    let is_plain = header.opcode == Opcode::WRITE
        && !qp.signals(header.send_flags)
        && !is_inline(&header, qp)
        && header.num_sge == 1
        && qp.attributes.sizes.max_send_sge > 0
        && sge.length <= LONGEST;
    (is_plain && qp.send.in_flight() + ahead < ring.entries()).then_some((header, sge))
}

/// For the send that is `ahead` places past the oldest. Returns its length.
#[inline(always)]
fn plan_write(
    (local, id): (&Objects, QpId),
    (remote, responder): (&Objects, QpId),
    ahead: u32,
) -> Option<u32> {
    let (header, sge) = plain_write(local, id, ahead)?;
    let (qp, from, bytes) = (&local.qps[id], [sge], sge.length);
    if !local.copies.would_plan(bytes) {
        return None;
    }
    let to = [rdma_target(&header).sge(bytes)];
    let source = local.buffer(qp.pd, &from, Access::empty());
    let target = remote.buffer(remote.qps[responder].pd, &to, Access::REMOTE_WRITE);
    if !source.permits(bytes) || !target.permits(bytes) {
        return None;
    }
    let mut plan = local.copies.plan.borrow_mut();
    if !plan.is_begun() {
        plan.begin(&local.copies.ram, &remote.copies.ram);
    }
    let (mut source, mut target) = (source.at(0), target.at(0));
    let bulk = (bytes - TAIL_BYTES, remote.stores_for(&to[0], bytes));
    for (len, stores) in [bulk, (TAIL_BYTES, Stores::LastByteLast)] {
        let push = |from, to| plan.push(from, &to, stores);
        if for_each_piece(&mut source, &mut target, len, push).is_err() {
            // Its memory is gone. A plan would spend every turn, and the write could never fail.
            if ahead == 0 {
                plan.clear();
            }
            return None;
        }
    }
    remote.note_written(&to[0], bytes);
    Some(bytes)
}
