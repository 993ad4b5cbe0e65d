//! Handing a guest's receives to the host, and their completions back.

use pvrdma_device::{Object, Objects, Payload, QpId, SrqId, Turn, packet_type};
use pvrdma_ring::abi::{Access, Cqe, CqeFlags, GRH_SIZE, QpState, QpType, Sge, Status};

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
    owner: Object,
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
        if has_gap && !had_gap {
            objects.set_out_of_order(self.owner, true);
        }
        finish(objects);
        if had_gap && !has_gap {
            objects.set_out_of_order(self.owner, false);
        }
    }
}

impl Receiver {
    pub fn new(owner: Object, depth: u32) -> Self {
        Self {
            slots: Slots::new(depth),
            order: Order {
                owner,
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

    /// Passes on a completion of the host's QP `qp`, which the guest knows as `id`.
    #[inline]
    pub fn complete(
        &mut self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        (id, qp): (QpId, &host::Qp),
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
            // The device lets a UD QP outlive a datagram that is too long, but the host may not.
            if status == Status::LOCAL_LENGTH
                && qp.made_from.kind == QpType::UD
                && !qp.state().is_ok_and(|state| state != QpState::ERR)
            {
                objects.fail_qp(id, None);
            }
            let fail = |objects: &mut Objects| objects.fail_receive(id, cqe.wr_id, status);
            return self.order.end(objects, posted.number, fail);
        }
        let mut bytes = cqe.byte_len;
        if qp.made_from.kind == QpType::UD {
            bytes = bytes.saturating_sub(GRH_SIZE as u32);
            cqe.wc_flags -= CqeFlags::INVALIDATE;
            if !restore_header(shared, objects, id, posted, &mut cqe) {
                objects.counters_mut().dropped_datagrams += 1;
                let unused = std::mem::take(posted);
                let (wr_id, posted) = self.slots.claim();
                *posted = unused;
                add_to_post_list(shared, objects, id, wr_id, posted);
                return post(shared, objects, id, qp);
            }
        } else {
            cqe.src_qp = objects.qps()[id].attributes().dest_qp_num;
        }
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
        objects.count_received(bytes);
        // A host completion does not say whether it was solicited, and no wake-up may be lost.
        let complete = |objects: &mut Objects| objects.complete_receive(id, cqe, true);
        self.order.end(objects, posted.number, complete);
    }

    /// Frees the place of an SRQ's receive whose QP is no longer there to complete it.
    pub fn discard(&mut self, objects: &mut Objects, srq: SrqId, wr_id: u64) {
        objects.counters_mut().stale_completions += 1;
        if let Some(posted) = self.slots.release(wr_id) {
            let discard = |objects: &mut Objects| objects.discard_shared_receive(srq);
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

/// False if the datagram is not for this guest.
fn restore_header(
    shared: &mut SharedByQueues,
    objects: &Objects,
    id: QpId,
    posted: &Posted,
    cqe: &mut Cqe,
) -> bool {
    let (pd, sges, mut header) = (objects.recv_pd(id), &posted.sges[..], [0; GRH_SIZE]);
    let buffer = Payload::Registered {
        owner: None,
        pd,
        sges,
    };
    // A guest that has deregistered the buffer since goes without.
    if !objects.read_payload(buffer, &mut header) {
        return true;
    }
    let qps = (cqe.src_qp, objects.qps()[id].number());
    let payload = (cqe.byte_len as u16).saturating_sub(GRH_SIZE as u16);
    let is_ours = (shared.addresses).restore(objects, &mut header, qps, payload);
    cqe.sl = packet_type(&header);
    objects.write_payload(buffer, &header);
    is_ours
}
