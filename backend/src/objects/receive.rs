//! Receive queues, a QP's own or shared, and the senders that wait on them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use pvrdma_ring::abi::extension::word;
use pvrdma_ring::abi::{EventType, RecvHeader, Sge};
use pvrdma_ring::handshake::WakeRequest;
use pvrdma_ring::{Consumer, GuestRam, Layout, Result, Ring};

use super::{Objects, Receives, SrqLine};
use crate::Mailbox;
use crate::work::{Checked, RecvWork};

/// A waiter stays listed after it has given up, so every so many, all are woken and forgotten.
const WAITERS_PER_SWEEP: u32 = 1 << 18;

pub struct RecvQueue {
    pub ring: Consumer<RecvHeader>,
    pub max_sge: u32,
    wake: WakeRequest,
    /// Sending QPs that found it empty, by the address of their mailbox and their handle.
    waiters: HashMap<(usize, u32), Arc<Mailbox>>,
}

impl std::fmt::Debug for RecvQueue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.ring.fmt(f)
    }
}

impl RecvQueue {
    pub fn new(ring: Ring<RecvHeader>, max_sge: u32) -> Self {
        Self {
            ring: Consumer::new(ring),
            max_sge,
            wake: WakeRequest::default(),
            waiters: HashMap::new(),
        }
    }

    fn wake_word<'a>(&self, ram: &'a GuestRam) -> Result<&'a std::sync::atomic::AtomicU32> {
        ram.word(self.ring.ring().state_page() + word::RECV_WAKE)
    }

    /// Asks the guest to ring on its next post. The caller must then look once more.
    pub fn ask_for_doorbell(&mut self, ram: &GuestRam) -> Result<()> {
        if self.ring.ring().layout() == Layout::Fast && !self.wake.is_asking() {
            self.wake.ask(self.wake_word(ram)?);
        }
        Ok(())
    }

    /// False if it waits already.
    fn add_waiter(&mut self, mailbox: &Arc<Mailbox>, qp: u32) -> bool {
        let key = (Arc::as_ptr(mailbox).addr(), qp);
        self.waiters.insert(key, mailbox.clone()).is_none()
    }

    pub fn doorbell_rang(&mut self, ram: &GuestRam) {
        if let Ok(word) = self.wake_word(ram) {
            self.wake.withdraw(word);
        }
        self.wake_waiters();
    }

    fn wake_waiters(&mut self) {
        for ((_, qp), mailbox) in self.waiters.drain() {
            mailbox.post(qp);
        }
    }
}

#[derive(Debug)]
pub struct Srq {
    pub context: u32,
    pub pd: u32,
    pub queue: RecvQueue,
    /// While not 0, an event is due when fewer receives than this are left.
    pub limit: u32,
    pub dependents: u32,
    pub line: SrqLine,
}

impl Srq {
    /// A broken ring has none, and is reported when a receive is next taken.
    fn posted(&self, ram: &GuestRam) -> u32 {
        self.queue.ring.waiting(ram).unwrap_or(0)
    }

    pub fn doorbell_rang(&mut self, ram: &GuestRam) {
        self.queue.doorbell_rang(ram);
        if !self.line.is_empty() {
            // Those for whom there is no receive yet sleep on, and need the next doorbell too.
            let _ = self.queue.ask_for_doorbell(ram);
            self.line.wake(self.posted(ram));
        }
    }
}

impl Objects {
    /// The queue that a QP receives from.
    #[inline]
    pub fn recv_queue(&mut self, qp: u32) -> (&mut RecvQueue, &GuestRam) {
        let queue = match &mut self.qps[qp].receives {
            Receives::Own(queue) => queue,
            Receives::Shared(srq) => &mut self.srqs[*srq].queue,
        };
        (queue, &self.ram)
    }

    /// Has a QP get a turn when the guest next posts a receive for it. The caller must look again.
    pub fn await_receives(&mut self, qp: u32) {
        if let Receives::Shared(srq) = self.qps[qp].receives
            && self.srqs[srq].queue.add_waiter(&self.mailbox, qp)
        {
            self.count_waiter();
        }
        let (queue, ram) = self.recv_queue(qp);
        if let Err(error) = queue.ask_for_doorbell(ram) {
            self.break_qp(qp, error);
        }
    }

    /// `sender`, a QP and the mailbox of its device, has found no receive at `qp`, and will try
    /// again by `next_try`. With `sleeps` it is woken as soon as there is one for it.
    #[cold]
    pub(crate) fn await_receive_for(
        &mut self,
        qp: u32,
        (mailbox, sender): (Arc<Mailbox>, u32),
        next_try: Instant,
        sleeps: bool,
    ) {
        let (queue, ram) = self.recv_queue(qp);
        if sleeps && let Err(error) = queue.ask_for_doorbell(ram) {
            return self.break_qp(qp, error);
        }
        // A receive that was posted since the sender looked has rung no doorbell.
        match &mut self.qps[qp].receives {
            Receives::Shared(srq) => {
                let srq = &mut self.srqs[*srq];
                srq.line.wait(qp, (mailbox, sender), next_try);
                srq.line.wake(srq.posted(&self.ram));
            }
            Receives::Own(_) if !sleeps => {}
            Receives::Own(queue) => {
                if !matches!(queue.ring.peek(&self.ram), Ok(None)) {
                    mailbox.post(sender);
                } else if queue.add_waiter(&mailbox, sender) {
                    self.count_waiter();
                }
            }
        }
    }

    /// Whether a connected QP may take its next receive now, or must leave it to those of its SRQ
    /// that have waited longer. If it may, it has left their line.
    #[inline]
    pub(crate) fn takes_its_turn(&mut self, handle: u32, now: Instant) -> bool {
        let qp = &self.qps[handle];
        let Receives::Shared(srq) = qp.receives else {
            return true;
        };
        let srq = &mut self.srqs[srq];
        if srq.line.is_empty() || qp.held_receive.is_held() {
            return true;
        }
        srq.line.expire(now);
        // A broken ring is reported by the attempt to take from it.
        let Ok(posted) = srq.queue.ring.waiting(&self.ram) else {
            return true;
        };
        let is_admitted = posted > 0 && srq.line.admits(handle, posted);
        if is_admitted {
            srq.line.leave(handle);
            srq.line.wake(posted - 1);
        }
        is_admitted
    }

    fn count_waiter(&mut self) {
        self.waiters_since_sweep = (self.waiters_since_sweep + 1) % WAITERS_PER_SWEEP;
        if self.waiters_since_sweep != 0 {
            return;
        }
        let own = self
            .qps
            .values_mut()
            .filter_map(|qp| match &mut qp.receives {
                Receives::Own(queue) => Some(queue),
                Receives::Shared(_) => None,
            });
        for queue in own.chain(self.srqs.values_mut().map(|srq| &mut srq.queue)) {
            queue.wake_waiters();
            queue.waiters.shrink_to_fit();
        }
    }

    /// The PD in which the keys of a QP's receives must lie.
    #[inline]
    pub fn recv_pd(&self, qp: u32) -> u32 {
        let qp = &self.qps[qp];
        match qp.receives {
            Receives::Own(_) => qp.pd,
            Receives::Shared(srq) => self.srqs[srq].pd,
        }
    }

    /// Takes a QP's next receive into `work`, if there is one. The inner result is its check.
    #[inline]
    pub fn take_receive(&mut self, qp: u32, work: &mut RecvWork) -> Result<Option<Checked<()>>> {
        if let Some(held) = self.qps[qp].held_receive.take() {
            work.clone_from(held);
            return Ok(Some(Ok(())));
        }
        let (queue, ram) = self.recv_queue(qp);
        let Some(slot) = queue.ring.peek(ram)? else {
            return Ok(None);
        };
        let checked = work.load(slot, queue.max_sge);
        queue.ring.take();
        if let Receives::Shared(srq) = self.qps[qp].receives {
            self.check_srq_limit(srq)?;
        }
        Ok(Some(checked))
    }

    /// The id and the only SGE of a QP's next receive, if taking it means no more than that.
    #[inline(always)]
    pub(crate) fn peek_plain_receive(&mut self, handle: u32) -> Option<(u64, Sge)> {
        let qp = &self.qps[handle];
        let needs_more = |srq: &Srq| srq.limit != 0 || !srq.line.is_empty();
        if matches!(qp.receives, Receives::Shared(srq) if needs_more(&self.srqs[srq]))
            || qp.held_receive.is_held()
        {
            return None;
        }
        let (queue, ram) = self.recv_queue(handle);
        let slot = queue.ring.peek(ram).ok()??;
        let header: RecvHeader = slot.read(0).ok()?;
        let sge = slot.read(size_of::<RecvHeader>()).ok()?;
        (header.num_sge == 1 && queue.max_sge > 0).then_some((header.wr_id, sge))
    }

    fn check_srq_limit(&mut self, handle: u32) -> Result<()> {
        let srq = &mut self.srqs[handle];
        if srq.limit != 0 && srq.queue.ring.waiting(&self.ram)? < srq.limit {
            srq.limit = 0;
            self.raise(EventType::SRQ_LIMIT_REACHED, handle);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Limits;

    #[test]
    fn waiters_that_no_doorbell_wakes_do_not_pile_up() {
        let mailbox = Arc::new(Mailbox::new(|| {}));
        let mut objects = Objects::new("a".into(), mailbox.clone());
        objects.make_tables(&Limits::DEVICE, false);
        let ring = Ring::new(Layout::Fast, 0, &[0], 1, 16).unwrap();
        let srq = Srq {
            context: 0,
            pd: 1,
            queue: RecvQueue::new(ring, 0),
            limit: 0,
            dependents: 0,
            line: SrqLine::default(),
        };
        let srq = objects.srqs.insert(srq).unwrap();
        for sender in 0..WAITERS_PER_SWEEP {
            assert!(objects.srqs[srq].queue.add_waiter(&mailbox, sender));
            objects.count_waiter();
        }
        assert_eq!(objects.srqs[srq].queue.waiters.capacity(), 0);
        let mut woken = 0;
        mailbox.drain(|_| woken += 1);
        assert_eq!(woken, WAITERS_PER_SWEEP);
    }
}
