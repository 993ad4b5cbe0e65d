//! Post, poll and arm. On fast rings none of them allocates, locks or calls the kernel unless the
//! device asks for a doorbell.

use std::sync::atomic::Ordering::Relaxed;

use pvrdma_ring::abi::extension::{Doorbell, DoorbellKind, word};
use pvrdma_ring::abi::{Cqe, CqeFlags};
use pvrdma_ring::{GuestRam, Layout};

use super::Guest;
use super::queues::{CqQueue, DISCARDED};
use crate::{Cq, Error, Qp, RecvWr, Result, SendWr, Srq};

impl Guest {
    #[inline]
    pub fn post_send(&mut self, qp: Qp, request: SendWr<'_>) -> Result<()> {
        self.post_sends(qp, [request])
    }

    /// Posts a list. After [`Error::QueueFull`] the requests that fitted stay posted.
    #[inline]
    pub fn post_sends<'a>(
        &mut self,
        qp: Qp,
        requests: impl IntoIterator<Item = SendWr<'a>>,
    ) -> Result<()> {
        let entries = requests.into_iter().map(|wr| (wr.header, wr.payload));
        let queue = &mut self.qps.get(qp.handle)?.send;
        queue.post(self.memory.ram(), self.link.as_mut(), entries)
    }

    #[inline]
    pub fn post_recv(&mut self, qp: Qp, request: RecvWr<'_>) -> Result<()> {
        self.post_recvs(qp, [request])
    }

    #[inline]
    pub fn post_recvs<'a>(
        &mut self,
        qp: Qp,
        requests: impl IntoIterator<Item = RecvWr<'a>>,
    ) -> Result<()> {
        let entries = requests.into_iter().map(|wr| (wr.header, wr.payload));
        let Some(queue) = &mut self.qps.get(qp.handle)?.recv else {
            return Err(Error::NoSuchObject("receive queue", qp.handle));
        };
        queue.post(self.memory.ram(), self.link.as_mut(), entries)
    }

    #[inline]
    pub fn post_srq_recvs<'a>(
        &mut self,
        srq: Srq,
        requests: impl IntoIterator<Item = RecvWr<'a>>,
    ) -> Result<()> {
        let entries = requests.into_iter().map(|wr| (wr.header, wr.payload));
        let queue = self.srqs.get(srq.handle)?;
        queue.post(self.memory.ram(), self.link.as_mut(), entries)
    }

    #[inline]
    pub fn poll(&mut self, cq: Cq) -> Result<Option<Cqe>> {
        let mut polled = None;
        self.poll_each(cq, 1, |cqe| polled = Some(cqe))?;
        Ok(polled)
    }

    /// One poll for up to `limit` CQEs, which look the same on both layouts. Returns their number.
    #[inline]
    pub fn poll_each(&mut self, cq: Cq, limit: usize, mut each: impl FnMut(Cqe)) -> Result<usize> {
        let ram = self.memory.ram();
        let queue = self.cqs.get(cq.handle)?;
        let doorbell_page = queue.context.doorbell_page;
        let doorbell = Doorbell {
            kind: DoorbellKind::CQ,
            handle: cq.handle,
        };
        if self.device.layout == Layout::Stamped {
            let count = queue.consume(ram, limit, each)?;
            if queue.count_poll(ram, count)? {
                self.link.ring(ram, doorbell_page, doorbell)?;
            }
            return Ok(count);
        }
        let mut translated = |mut cqe: Cqe| {
            cqe.qp_number = self.qps.get(cqe.qp_handle).map_or(0, |qp| qp.number);
            if doorbell_page != 0 {
                let invalidated = cqe.wc_flags.contains(CqeFlags::STOCK_USER_INVALIDATE);
                cqe.wc_flags.remove(CqeFlags::STOCK_USER_INVALIDATE);
                cqe.wc_flags.set(CqeFlags::INVALIDATE, invalidated);
            }
            each(cqe);
        };
        let mut count = queue.consume(ram, limit, &mut translated)?;
        if count < limit {
            self.link.ring(ram, doorbell_page, doorbell)?;
            count += queue.consume(ram, limit - count, translated)?;
        }
        Ok(count)
    }

    /// Asks for one notification. The caller must then poll the CQ once more.
    #[inline]
    pub fn arm(&mut self, cq: Cq, solicited_only: bool) -> Result<()> {
        let queue = self.cqs.get(cq.handle)?;
        if self.device.layout == Layout::Stock {
            let doorbell_page = queue.context.doorbell_page;
            return self.link.arm(doorbell_page, cq.handle, solicited_only);
        }
        let (ram, page) = (self.memory.ram(), queue.consumer.ring().state_page());
        let arm = ram.word(page + word::CQ_ARM)?;
        let fired = ram.word(page + word::CQ_FIRED)?;
        queue.armer.arm(arm, fired, solicited_only);
        Ok(())
    }
}

impl CqQueue {
    #[inline]
    fn consume(
        &mut self,
        ram: &GuestRam,
        limit: usize,
        mut each: impl FnMut(Cqe),
    ) -> Result<usize> {
        let mut count = 0;
        while count < limit
            && let Some(slot) = self.consumer.peek(ram)?
        {
            let cqe: Cqe = slot.read(0)?;
            self.consumer.take();
            if cqe.qp_handle != DISCARDED {
                each(cqe);
                count += 1;
            }
        }
        if self.consumer.in_flight() > 0 {
            self.consumer.retire(ram, self.consumer.in_flight())?;
        }
        Ok(count)
    }

    /// Keeps the count of empty polls. True if the device wants a doorbell about it.
    #[inline]
    fn count_poll(&mut self, ram: &GuestRam, polled: usize) -> Result<bool> {
        let page = self.consumer.ring().state_page();
        self.empty_polls = match polled {
            0 => self.empty_polls.saturating_add(1),
            _ => 0,
        };
        ram.word(page + word::CQ_EMPTY_POLLS)?
            .store(self.empty_polls, Relaxed);
        if polled > 0 {
            return Ok(false);
        }
        let threshold = ram.word(page + word::CQ_POLL_THRESHOLD)?.load(Relaxed);
        Ok((1..=self.empty_polls).contains(&threshold)
            && self.ringer.claim(ram.word(page + word::CQ_POLL_WAKE)?))
    }
}
