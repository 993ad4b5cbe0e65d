//! Handing the receives of RC QPs to the host, and their completions back.

use pvrdma_device::{Objects, QpId, SrqId, Turn};
use pvrdma_ring::abi::{Access, Cqe, CqeFlags, QpState, Sge, Status};

use super::SharedByQueues;
use super::host;
use super::physical::log_filled;
use super::slots::Slots;

/// The most receives in one post.
const LIST_LENGTH: usize = 64;

#[derive(Default)]
struct Posted {
    /// How many the guest has posted before it.
    number: u64,
    wr_id: u64,
    /// Under the guest's keys.
    sges: Vec<Sge>,
    /// What is wrong with the WQE, to be reported when a message meets it.
    fault: Option<Status>,
}

/// The receives of a QP or an SRQ that the host holds.
pub(super) struct Receiver {
    slots: Slots<Posted>,
    order: Order,
}

/// Follows whether the receives that have ended are the oldest, as saved state takes them to be.
struct Order {
    /// None for a QP's own receives, which end in order.
    srq: Option<SrqId>,
    taken: u64,
    ended: u64,
    /// One past the latest that has ended.
    end: u64,
}

impl Order {
    /// Has `finish` end the receive with this number.
    #[inline]
    fn end(&mut self, objects: &mut Objects, number: u64, finish: impl FnOnce(&mut Objects)) {
        let had_gap = self.ended != self.end;
        (self.ended, self.end) = (self.ended + 1, self.end.max(number + 1));
        let has_gap = self.ended != self.end;
        if let Some(srq) = self.srq.filter(|_| has_gap && !had_gap) {
            objects.save_out_of_order(srq, true);
        }
        finish(objects);
        if let Some(srq) = self.srq.filter(|_| had_gap && !has_gap) {
            objects.save_out_of_order(srq, false);
        }
    }
}

impl Receiver {
    pub fn new(srq: Option<SrqId>, depth: u32) -> Self {
        Self {
            slots: Slots::new(depth),
            order: Order {
                srq,
                taken: 0,
                ended: 0,
                end: 0,
            },
        }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.in_use() == 0
    }

    /// Posts what the guest has added to the queue that QP `id` receives from.
    #[inline]
    pub fn forward(
        &mut self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        (id, qp): (QpId, &host::Qp),
        turn: &mut Turn,
    ) {
        while turn.budget > 0
            && !self.slots.is_full()
            && objects.take_receive(id, &mut shared.receive)
        {
            turn.spend(Turn::WQE_COST / 4);
            let (wr_id, posted) = self.slots.claim();
            (posted.wr_id, posted.fault) = (shared.receive.wr_id(), shared.receive.fault());
            posted.number = self.order.taken;
            self.order.taken += 1;
            posted.sges.clear();
            posted.sges.extend(shared.receive.sges());
            add_to_post_list(shared, objects, id, wr_id, posted);
            if shared.recv_list.len() == LIST_LENGTH {
                post(shared, objects, id, qp);
            }
        }
        post(shared, objects, id, qp);
    }

    #[inline]
    pub fn complete(
        &mut self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        id: QpId,
        mut cqe: Cqe,
    ) {
        let Some(posted) = self.slots.release(cqe.wr_id) else {
            objects.counters_mut().stale_completions += 1;
            return;
        };
        cqe.wr_id = posted.wr_id;
        let fault = posted.fault.filter(|_| cqe.status != Status::FLUSHED);
        if let Some(status) = fault.or(Some(cqe.status).filter(|&status| status != Status::SUCCESS))
        {
            let fail = |objects: &mut Objects| objects.fail_receive(id, cqe.wr_id, status);
            return self.order.end(objects, posted.number, fail);
        }
        cqe.src_qp = objects.qps()[id].attributes().dest_qp_num;
        if cqe.wc_flags.contains(CqeFlags::INVALIDATE) {
            (shared.memory.windows).invalidated_by_peer(objects, cqe.immediate);
            if !objects.invalidate_for_peer(id, cqe.immediate) {
                let status = Status::REMOTE_INVALID_REQUEST;
                let fail = |objects: &mut Objects| objects.fail_receive(id, cqe.wr_id, status);
                return self.order.end(objects, posted.number, fail);
            }
        }
        if objects.ram().store_log().is_some() && objects.is_kernel_pd(objects.recv_pd(id)) {
            log_filled(objects, &posted.sges, cqe.byte_len);
        }
        objects.count_received(cqe.byte_len);
        // A host completion does not say whether it was solicited, and no wake-up may be lost.
        let complete = |objects: &mut Objects| objects.complete_receive(id, cqe, true);
        self.order.end(objects, posted.number, complete);
    }

    /// Frees the place of an SRQ's receive whose QP is no longer there to complete it.
    pub fn discard(&mut self, objects: &mut Objects, srq: SrqId, wr_id: u64) {
        objects.counters_mut().stale_completions += 1;
        if let Some(posted) = self.slots.release(wr_id) {
            let discard = |objects: &mut Objects| objects.discard_shared_receives(srq, 1);
            self.order.end(objects, posted.number, discard);
        }
    }

    /// Gives up on the host. The receives are flushed, unless the QP is being reset.
    pub fn abandon(&mut self, objects: &mut Objects, id: QpId, to: QpState) {
        for wr_id in self.slots.outstanding() {
            if let Some(posted) = self.slots.release(wr_id) {
                self.order.end(objects, posted.number, |objects| {
                    if to != QpState::RESET {
                        objects.fail_receive(id, posted.wr_id, Status::FLUSHED);
                    }
                });
            }
        }
    }
}

/// A bad key must fail the receive only when a message meets it, so the host gets a bad one too.
#[inline]
fn add_to_post_list(
    shared: &mut SharedByQueues,
    objects: &Objects,
    id: QpId,
    wr_id: u64,
    posted: &Posted,
) {
    let (memory, pd) = (&shared.memory, objects.recv_pd(id));
    if posted.fault.is_some() {
        return (shared.recv_list).push(wr_id, std::iter::once(memory.forbidden(1)));
    }
    let translate = |sge: &Sge| {
        let translated = memory.translate(objects, pd, sge, Access::LOCAL_WRITE);
        translated.unwrap_or_else(|| memory.forbidden(sge.length))
    };
    // To some adapters a length of 0 means 2 GiB.
    let sges = posted.sges.iter().filter(|sge| sge.length > 0);
    shared.recv_list.push(wr_id, sges.map(translate));
}

#[inline]
fn post(shared: &mut SharedByQueues, objects: &mut Objects, id: QpId, qp: &host::Qp) {
    if let Err(error) = shared.recv_list.post(qp, qp.made_from.srq.as_deref()) {
        super::host_failed(objects, id, "post receives", &error);
    }
}
