//! The attempts of which a request has failed. Their requesters count on all later ones being passed
//! over, even if other QPs' requests come between.

use std::collections::HashSet;

use pvrdma_device::Lane;

use super::frame::{Addressee, max_owed};

/// A requester sends no more of an attempt once it hears of the failure, and has only so much credit
/// until then. So an attempt is forgotten after that much, which bounds these.
#[derive(Default)]
pub struct Refusals {
    recent: HashSet<Addressee>,
    earlier: HashSet<Addressee>,
    /// What has been credited since `recent` was begun.
    credited: u64,
}

impl Refusals {
    pub fn add(&mut self, attempt: Addressee) {
        self.recent.insert(attempt);
    }

    #[inline]
    pub fn contains(&self, attempt: &Addressee) -> bool {
        self.recent.contains(attempt) || self.earlier.contains(attempt)
    }

    #[inline]
    pub fn note_credit(&mut self, cost: u64, lane: Lane) {
        self.credited += cost;
        if self.credited >= 2 * max_owed(lane) {
            (self.earlier, self.credited) = (std::mem::take(&mut self.recent), 0);
        }
    }
}
