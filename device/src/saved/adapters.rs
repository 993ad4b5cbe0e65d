//! Saving receive queues that an adapter consumes, which it need not complete in order.

use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::EventType;

use super::format::progress;
use super::journal::store;
use super::queues::head;
use crate::objects::{Object, Objects, Receives, RecvQueue};

impl Objects {
    /// That of an SRQ, or a QP's own.
    fn queue_of(&mut self, owner: Object) -> Option<(&mut RecvQueue, &GuestRam)> {
        match owner {
            Object::Srq(id) => Some((&mut self.srqs[id].queue, &self.ram)),
            Object::Qp(id) if let Receives::Own(queue) = &mut self.qps[id].receives => {
                Some((queue, &self.ram))
            }
            _ => None,
        }
    }

    /// Comes before a completion that passes an older receive, and after the one that closes the gap.
    #[cold]
    pub fn set_out_of_order(&mut self, owner: Object, is_out_of_order: bool) {
        let record = self.record_of(owner);
        if let Some((queue, ram)) = self.queue_of(owner) {
            queue.is_out_of_order = is_out_of_order;
            if let Some(record) = record {
                let address = progress!(record, is_out_of_order);
                store(ram, address, is_out_of_order.into());
            }
        }
    }

    /// Comes before so many slots go back with no completion.
    pub(crate) fn save_discarded_receives(&mut self, owner: Object, count: u32) {
        if let (Some(record), Some((queue, ram))) = (self.record_of(owner), self.queue_of(owner)) {
            let head = head(&queue.ring).wrapping_add(count.min(queue.ring.in_flight()));
            // The head is the lower half of the cursor.
            store(ram, progress!(record, receive), head);
        }
    }

    /// Some of a restored queue's receives have completed, and nobody knows which. To use or flush
    /// those would be to give the guest a buffer twice.
    pub(super) fn drop_unordered_receives(&mut self, owner: Object) {
        let Some((queue, ram)) = self.queue_of(owner) else {
            return;
        };
        // A broken ring is reported when it is next read.
        let count = queue.ring.waiting(ram).unwrap_or(0);
        (0..count).for_each(|_| queue.ring.take());
        self.save_discarded_receives(owner, count);
        if let Some((queue, ram)) = self.queue_of(owner) {
            let _ = queue.ring.retire(ram, count);
        }
        if let Object::Srq(id) = owner {
            self.raise(EventType::SRQ_ERROR, id.handle());
        }
        self.set_out_of_order(owner, false);
    }
}
