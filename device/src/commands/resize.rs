//! Moving a CQ or an SRQ to a ring of another size.
//!
//! Entries keep their numbers, and the guest copies those that wait. So the device only changes
//! where it looks, which takes the same time however full the queue is.

use pvrdma_ring::abi::PAGE_SIZE;
use pvrdma_ring::abi::extension::ResizeQueue;
use pvrdma_ring::{CqShape, Entry, Layout, PageList, Ring, SrqShape};

use crate::device::Device;
use crate::error::{Result, require};
use crate::objects::Srq;

impl Device {
    pub(super) fn resize_cq(&mut self, request: ResizeQueue, pages: &PageList) -> Result<()> {
        let (id, entries) = (self.objects.cqs.find(request.handle)?, request.entries);
        let is_possible = entries <= self.objects.limits.cq_depth;
        require(is_possible, "the CQ is too deep")?;
        let ring = CqShape { entries }.ring(Layout::Stamped, pages.addresses())?;
        let producer = &self.objects.cqs[id].ring;
        let unpolled = producer.unconsumed(&self.objects.ram)?;
        require(unpolled <= entries, "the CQ holds more completions")?;
        self.listed_pages = self.prepare_move(producer.ring(), &ring)?;
        self.objects.cqs[id].ring.move_to(ring, unpolled);
        Ok(())
    }

    pub(super) fn resize_srq(&mut self, request: ResizeQueue, pages: &PageList) -> Result<()> {
        let (id, max_wr) = (self.objects.srqs.find(request.handle)?, request.entries);
        let is_possible = max_wr <= self.objects.limits.srq_depth;
        require(is_possible, "the SRQ is too deep")?;
        let Srq { queue, limit, .. } = &self.objects.srqs[id];
        require(*limit <= max_wr, "the SRQ's limit would be above its depth")?;
        let max_sge = queue.max_sge;
        let ring = SrqShape { max_wr, max_sge }.ring(Layout::Stamped, pages.addresses())?;
        let posted = queue.ring.in_flight() + queue.ring.waiting(&self.objects.ram)?;
        require(posted <= max_wr, "the SRQ holds more receives")?;
        self.listed_pages = self.prepare_move(queue.ring.ring(), &ring)?;
        self.objects.srqs[id].queue.ring.move_to(ring);
        Ok(())
    }

    /// Checks the quota and copies page 0. Returns how many pages are listed after the move.
    fn prepare_move<T: Entry>(&self, old: &Ring<T>, new: &Ring<T>) -> Result<u64> {
        if new.page_count() > old.page_count() {
            self.check_room_for(new.page_count() - old.page_count())?;
        }
        let ram = &self.objects.ram;
        let words = ram.span(old.state_page(), PAGE_SIZE)?;
        ram.span_mut(new.state_page(), PAGE_SIZE)?.copy_from(words);
        Ok(self.listed_pages + new.page_count() - old.page_count())
    }
}
