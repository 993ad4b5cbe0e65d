//! Saving SRQs that an adapter consumes, whose receives it need not complete in order.

use pvrdma_ring::abi::EventType;

use super::format::progress;
use super::journal::store;
use super::queues::head;
use crate::objects::{Object, Objects, SrqId};

impl Objects {
    /// Comes before a completion that passes an older receive, and after the one that closes the gap.
    #[cold]
    pub fn save_out_of_order(&self, id: SrqId, is_out_of_order: bool) {
        if let Some(record) = self.record_of(Object::Srq(id)) {
            store(
                &self.ram,
                progress!(record, is_out_of_order),
                is_out_of_order.into(),
            );
        }
    }

    /// Frees the slots of so many receives that were taken, and will get no completion.
    pub fn discard_shared_receives(&mut self, id: SrqId, count: u32) {
        let record = self.record_of(Object::Srq(id));
        let ring = &mut self.srqs[id].queue.ring;
        if let Some(record) = record {
            // The head is the lower half of the cursor.
            let head = head(ring).wrapping_add(count.min(ring.in_flight()));
            store(&self.ram, progress!(record, receive), head);
        }
        // A broken ring is reported when it is next read.
        let _ = ring.retire(&self.ram, count);
    }

    /// Some of a restored SRQ's receives have completed, and nobody knows which. To use those would be
    /// to give the guest a buffer twice.
    pub(super) fn drop_unordered_receives(&mut self, id: SrqId) {
        let ring = &mut self.srqs[id].queue.ring;
        let count = ring.waiting(&self.ram).unwrap_or(0);
        (0..count).for_each(|_| ring.take());
        self.discard_shared_receives(id, count);
        self.raise(EventType::SRQ_ERROR, id.handle());
        self.save_out_of_order(id, false);
    }
}
