//! Handing a guest's receives to the host, and their completions back.

use pvrdma_ring::abi::{Access, Cqe, EventType, GRH_SIZE, QpState, QpType, Sge, Status};

use super::Common;
use super::host;
use super::slots::Slots;
use crate::local::packet_type;
use crate::objects::{Direction, Receives};
use crate::{Objects, Turn};

/// The most receives in one post.
const LIST_LENGTH: usize = 64;

#[derive(Default)]
struct Posted {
    wr_id: u64,
    /// Under the guest's keys.
    sges: Vec<Sge>,
    /// What is wrong with the WQE, to be reported when a message meets it.
    fault: Option<Status>,
}

/// The receives of a QP or an SRQ that the host holds.
pub(super) struct Receiver(Slots<Posted>);

impl Receiver {
    pub fn new(depth: u32) -> Self {
        Self(Slots::new(depth))
    }

    pub fn is_empty(&self) -> bool {
        self.0.in_use() == 0
    }

    /// Posts what the guest has added to the queue that QP `handle` receives from.
    #[inline]
    pub fn forward(
        &mut self,
        common: &mut Common,
        objects: &mut Objects,
        (handle, qp): (u32, &host::Qp),
        turn: &mut Turn,
    ) {
        while turn.budget > 0 && !self.0.is_full() {
            let (queue, ram) = objects.recv_queue(handle);
            let checked = match queue.ring.peek(ram) {
                Ok(Some(slot)) => common.receive.load(slot, queue.max_sge),
                Ok(None) => break,
                Err(error) => {
                    objects.break_qp(handle, error);
                    break;
                }
            };
            queue.ring.take();
            turn.spend(Turn::WQE_COST / 4);
            let (id, posted) = self.0.claim();
            (posted.wr_id, posted.fault) = (common.receive.wr_id, checked.err());
            posted.sges.clear();
            posted.sges.extend(common.receive.sges.as_slice());
            enlist(common, objects, handle, id, posted);
            if common.recv_list.len() == LIST_LENGTH {
                post(common, objects, handle, qp);
            }
        }
        post(common, objects, handle, qp);
    }

    /// Passes on a completion of the host's QP `qp`, which the guest knows as `handle`.
    #[inline]
    pub fn complete(
        &mut self,
        common: &mut Common,
        objects: &mut Objects,
        (handle, qp): (u32, &host::Qp),
        mut cqe: Cqe,
    ) {
        let Some(posted) = self.0.release(cqe.wr_id) else {
            objects.counters.stale_completions += 1;
            return;
        };
        cqe.wr_id = posted.wr_id;
        // Anybody can send a datagram that is too long, so that must not end the QP.
        let was_too_long = cqe.status == Status::LOCAL_LENGTH
            && qp.made_from.kind == QpType::UD
            && qp.state().is_ok_and(|state| state != QpState::ERR);
        if cqe.status != Status::SUCCESS && !was_too_long {
            objects.fail_qp(handle, None);
        }
        if let Some(fault) = posted.fault.filter(|_| cqe.status != Status::FLUSHED) {
            objects.fail_qp(handle, None);
            cqe.status = fault;
        }
        if cqe.status == Status::SUCCESS {
            let mut bytes = cqe.byte_len;
            if qp.made_from.kind == QpType::UD {
                bytes = bytes.saturating_sub(GRH_SIZE as u32);
                if !restore_header(common, objects, handle, posted, &mut cqe) {
                    objects.counters.dropped_datagrams += 1;
                    let unused = std::mem::take(posted);
                    let (id, posted) = self.0.claim();
                    *posted = unused;
                    enlist(common, objects, handle, id, posted);
                    return post(common, objects, handle, qp);
                }
            } else {
                cqe.src_qp = objects.qps[handle].attributes.dest_qp_num;
            }
            objects.counters.messages_received += 1;
            objects.counters.bytes_received += u64::from(bytes);
        }
        // A host completion does not say whether it was solicited, and no wake-up may be lost.
        objects.complete_receive(handle, cqe, true);
        if let Receives::Shared(srq) = objects.qps[handle].receives {
            check_limit(objects, srq);
        }
    }

    /// Frees the place of an SRQ's receive whose QP is no longer there to complete it.
    pub fn discard(&mut self, objects: &mut Objects, srq: u32, id: u64) {
        objects.counters.stale_completions += 1;
        if self.0.release(id).is_some() {
            // A broken ring is reported when it is next read.
            let _ = objects.srqs[srq].queue.ring.retire(&objects.ram, 1);
        }
    }

    /// Gives up on the host. The receives are flushed, unless the QP is being reset.
    pub fn abandon(&mut self, objects: &mut Objects, handle: u32, to: QpState) {
        for id in self.0.outstanding() {
            if let Some(posted) = self.0.release(id).filter(|_| to != QpState::RESET) {
                objects.complete_receive_in_error(handle, posted.wr_id, Status::FLUSHED);
            }
        }
    }
}

/// A bad key must fail the receive only when a message meets it, so the host gets a bad one too.
#[inline]
fn enlist(common: &mut Common, objects: &Objects, handle: u32, id: u64, posted: &Posted) {
    let (memory, pd) = (&common.memory, objects.recv_pd(handle));
    if posted.fault.is_some() {
        return (common.recv_list).push(id, std::iter::once(memory.forbidden(1)));
    }
    let translate = |sge: &Sge| {
        let translated = memory.translate(objects, pd, sge, Access::LOCAL_WRITE);
        translated.unwrap_or_else(|| memory.forbidden(sge.length))
    };
    // To some adapters a length of 0 means 2 GiB.
    let sges = posted.sges.iter().filter(|sge| sge.length > 0);
    common.recv_list.push(id, sges.map(translate));
}

#[inline]
fn post(common: &mut Common, objects: &mut Objects, handle: u32, qp: &host::Qp) {
    if let Err(error) = common.recv_list.post(qp, qp.made_from.srq.as_deref()) {
        super::host_failed(objects, handle, "post receives", &error);
    }
}

/// False if the datagram is not for this guest.
fn restore_header(
    common: &mut Common,
    objects: &Objects,
    handle: u32,
    posted: &Posted,
    cqe: &mut Cqe,
) -> bool {
    let (buffer, mut header) = ((objects.recv_pd(handle), &posted.sges[..]), [0; GRH_SIZE]);
    // A guest that has deregistered the buffer since goes without.
    if objects
        .copy(buffer, &mut header, Direction::FromGuest)
        .is_none()
    {
        return true;
    }
    let qps = (cqe.src_qp, objects.qps[handle].number);
    let payload = (cqe.byte_len as u16).saturating_sub(GRH_SIZE as u16);
    let is_ours = (common.addresses).restore(objects, &mut header, qps, payload);
    cqe.sl = packet_type(&header);
    objects.copy(buffer, &mut header, Direction::ToGuest);
    is_ours
}

/// The host's own limit would miss the receives that are still in the guest's ring.
fn check_limit(objects: &mut Objects, handle: u32) {
    let srq = &mut objects.srqs[handle];
    let ring = &srq.queue.ring;
    if ring.in_flight() < srq.limit
        && ring.in_flight() + ring.waiting(&objects.ram).unwrap_or(0) < srq.limit
    {
        srq.limit = 0;
        objects.raise(EventType::SRQ_LIMIT_REACHED, handle);
    }
}
