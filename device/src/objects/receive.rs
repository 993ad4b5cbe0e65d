//! Receive queues, a QP's own or shared, and the senders that wait on them.

use std::collections::HashSet;
use std::sync::atomic::AtomicU32;
use std::time::Instant;

use getset::CopyGetters;
use pvrdma_ring::abi::extension::word;
use pvrdma_ring::abi::{EventType, RecvHeader, Sge, Status};
use pvrdma_ring::handshake::WakeRequest;
use pvrdma_ring::{Consumer, GuestRam, Layout, Result, Ring, Span};

use super::retry::SLOW_PROBE;
use super::srq_line::SrqLine;
use super::{Checked, ContextId, Objects, PdId, QpId, Receives, SrqId};
use crate::limits::MAX_SGES;
use crate::wake_list::Waker;

/// A private copy of a WQE's scatter list.
#[derive(Clone, Debug, Default, CopyGetters)]
pub(crate) struct SgeList {
    sges: [Sge; MAX_SGES],
    count: usize,
    /// The sum of the lengths.
    #[getset(get_copy = "pub")]
    bytes: u64,
}

impl SgeList {
    /// Copies `count` SGEs from offset `at` of a WQE whose queue allows `limit`.
    #[inline]
    pub fn load(&mut self, slot: Span<'_>, at: usize, count: u32, limit: u32) -> Checked<()> {
        (self.count, self.bytes) = (0, 0);
        let sges = self
            .sges
            .get_mut(..count as usize)
            .filter(|_| count <= limit);
        for (index, sge) in sges
            .ok_or(Status::LOCAL_QP_OPERATION)?
            .iter_mut()
            .enumerate()
        {
            let read = slot.read(at + index * size_of::<Sge>());
            *sge = read.map_err(|_| Status::LOCAL_QP_OPERATION)?;
            self.bytes += u64::from(sge.length);
        }
        self.count = count as usize;
        Ok(())
    }

    #[inline]
    pub fn as_slice(&self) -> &[Sge] {
        &self.sges[..self.count]
    }
}

/// It takes as many as it has room for.
impl From<&[Sge]> for SgeList {
    fn from(sges: &[Sge]) -> Self {
        let mut list = Self::default();
        for (place, sge) in list.sges.iter_mut().zip(sges) {
            *place = *sge;
            list.count += 1;
            list.bytes += u64::from(sge.length);
        }
        list
    }
}

/// A private copy of a receive WQE.
#[derive(Clone, Debug, Default, CopyGetters)]
pub struct RecvWork {
    #[getset(get_copy = "pub")]
    pub(crate) wr_id: u64,
    pub(crate) sges: SgeList,
    /// What is wrong with the WQE, to be reported when a message meets it.
    #[getset(get_copy = "pub")]
    pub(crate) fault: Option<Status>,
}

impl RecvWork {
    pub fn sges(&self) -> &[Sge] {
        self.sges.as_slice()
    }
}

pub(crate) struct RecvQueue {
    pub ring: Consumer<RecvHeader>,
    pub max_sge: u32,
    wake: WakeRequest,
}

impl RecvQueue {
    pub fn new(ring: Ring<RecvHeader>, max_sge: u32) -> Self {
        Self {
            ring: Consumer::new(ring),
            max_sge,
            wake: WakeRequest::default(),
        }
    }

    /// See [`WakeRequest::continue_from`] for `token`.
    pub fn resume_at(&mut self, head: u32, token: u32) {
        self.ring.resume_at(head);
        self.wake.continue_from(token);
    }

    fn wake_word<'a>(&self, ram: &'a GuestRam) -> Result<&'a AtomicU32> {
        ram.word(self.ring.ring().state_page() + word::RECV_WAKE)
    }

    /// Asks the guest to ring on its next post. The caller must then look once more.
    pub fn ask_for_doorbell(&mut self, ram: &GuestRam) -> Result<()> {
        if self.ring.ring().layout() == Layout::Stamped && !self.wake.is_asking() {
            self.wake.ask(self.wake_word(ram)?);
        }
        Ok(())
    }

    pub fn doorbell_rang(&mut self, ram: &GuestRam) {
        if let Ok(word) = self.wake_word(ram) {
            self.wake.withdraw(word);
        }
    }

    /// Receives that are posted and not taken. A broken ring is reported when one is next taken.
    fn waiting(&self, ram: &GuestRam) -> u32 {
        self.ring.waiting(ram).unwrap_or(0)
    }
}

pub(crate) struct Srq {
    pub context: Option<ContextId>,
    pub pd: PdId,
    pub queue: RecvQueue,
    /// While not 0, an event is due when fewer receives than this are left.
    pub limit: u32,
    pub dependents: u32,
    pub line: SrqLine,
    /// Those of its own QPs that want a turn at its next doorbell.
    pub sleeping_qps: HashSet<QpId>,
}

impl Srq {
    pub fn forget(&mut self, qp: QpId) {
        self.line.leave(qp);
        self.sleeping_qps.remove(&qp);
    }

    pub fn doorbell_rang(&mut self, ram: &GuestRam, wake_qp: impl FnMut(QpId)) {
        self.queue.doorbell_rang(ram);
        self.sleeping_qps.drain().for_each(wake_qp);
        if !self.line.is_empty() {
            // Those for whom there is no receive yet sleep on, and need the next doorbell too.
            let _ = self.queue.ask_for_doorbell(ram);
            self.line.wake(self.queue.waiting(ram));
        }
    }
}

impl Objects {
    /// The queue that a QP receives from.
    #[inline]
    pub(crate) fn recv_queue(&mut self, qp: QpId) -> (&mut RecvQueue, &GuestRam) {
        let queue = match &mut self.qps[qp].receives {
            Receives::Own(queue) => queue,
            Receives::Shared(srq) => &mut self.srqs[*srq].queue,
        };
        (queue, &self.ram)
    }

    /// The PD in which the keys of a QP's receives must lie.
    #[inline]
    pub fn recv_pd(&self, qp: QpId) -> PdId {
        let qp = &self.qps[qp];
        qp.srq().map_or(qp.pd, |srq| self.srqs[srq].pd)
    }

    /// The PD of an SRQ, its depth, and the most SGEs in one of its receives.
    pub fn srq_shape(&self, srq: SrqId) -> (PdId, u32, u32) {
        let Srq { pd, queue, .. } = &self.srqs[srq];
        (*pd, queue.ring.ring().entries(), queue.max_sge)
    }

    /// Takes a QP's next receive into `work`. False if there is none, or the QP has just failed.
    #[inline]
    pub fn take_receive(&mut self, qp: QpId, work: &mut RecvWork) -> bool {
        if let Some(held) = self.qps[qp].responder.take_held() {
            work.clone_from(held);
            return true;
        }
        let (queue, ram) = self.recv_queue(qp);
        let peeked = queue.ring.peek(ram).and_then(|slot| {
            let Some(slot) = slot else {
                return Ok(false);
            };
            let RecvHeader { wr_id, num_sge, .. } = slot.read(0)?;
            let loaded = (work.sges).load(slot, size_of::<RecvHeader>(), num_sge, queue.max_sge);
            (work.wr_id, work.fault) = (wr_id, loaded.err());
            queue.ring.take();
            Ok(true)
        });
        peeked.inspect_err(|&error| self.break_qp(qp, error)) == Ok(true)
    }

    /// The number of a QP's next receive in its ring, if that is posted.
    pub fn next_receive_number(&mut self, qp: QpId) -> Option<u32> {
        let (queue, ram) = self.recv_queue(qp);
        queue.ring.peek(ram).ok()??;
        Some(queue.ring.position())
    }

    /// Has a QP get a turn when the guest next posts a receive for it. The caller must look again.
    pub fn await_receives(&mut self, qp: QpId) {
        if let Some(srq) = self.qps[qp].srq() {
            self.srqs[srq].sleeping_qps.insert(qp);
        }
        self.ask_for_recv_doorbell(qp);
    }

    fn ask_for_recv_doorbell(&mut self, qp: QpId) {
        let (queue, ram) = self.recv_queue(qp);
        if let Err(error) = queue.ask_for_doorbell(ram) {
            self.break_qp(qp, error);
        }
    }

    /// A requester on another host has been told that the QP with this number has no receive.
    #[cold]
    pub fn await_receive_for(&mut self, number: u32, peer: Waker, now: Instant) {
        if let Some(qp) = self.receiving_qp(number) {
            self.add_waiting_peer(qp, peer, now + SLOW_PROBE, true);
        }
    }

    /// The peer of `qp` has found no receive, and will try again by `next_try`. With `sleeps` it is
    /// woken as soon as there is one for it.
    #[cold]
    pub(crate) fn add_waiting_peer(
        &mut self,
        qp: QpId,
        peer: Waker,
        next_try: Instant,
        sleeps: bool,
    ) {
        if sleeps {
            self.ask_for_recv_doorbell(qp);
        }
        // A receive that was posted since the peer looked has rung no doorbell.
        match self.qps[qp].srq() {
            Some(srq) => {
                let srq = &mut self.srqs[srq];
                srq.line.wait(qp, peer, next_try);
                srq.line.wake(srq.queue.waiting(&self.ram));
            }
            None if !sleeps => {}
            None if self.next_receive_number(qp).is_some() => peer.wake(),
            None => self.qps[qp].responder.waiting_peer = Some(peer),
        }
    }

    /// Whether a connected QP may take its next receive now, or must leave it to those of its SRQ
    /// that have waited longer. If it may, it has left their line.
    #[inline]
    pub(crate) fn takes_its_turn(&mut self, id: QpId, now: Instant) -> bool {
        let qp = &self.qps[id];
        let Some(srq) = qp.srq().map(|srq| &mut self.srqs[srq]) else {
            return true;
        };
        if srq.line.is_empty() || qp.responder.holds_receive() {
            return true;
        }
        srq.line.expire(now);
        // A broken ring is reported by the attempt to take from it.
        let Ok(posted) = srq.queue.ring.waiting(&self.ram) else {
            return true;
        };
        let is_admitted = posted > 0 && srq.line.admits(id, posted);
        if is_admitted {
            srq.line.leave(id);
            srq.line.wake(posted - 1);
        }
        is_admitted
    }

    /// Receives that a backend has taken ahead of their messages count as left.
    #[inline]
    pub(crate) fn check_srq_limit(&mut self, id: SrqId) {
        let srq = &mut self.srqs[id];
        let taken = srq.queue.ring.in_flight();
        if taken < srq.limit && taken + srq.queue.waiting(&self.ram) < srq.limit {
            srq.limit = 0;
            self.raise(EventType::SRQ_LIMIT_REACHED, id.handle());
            self.save_srq_limit(id);
        }
    }
}
