//! The sends that the host holds, and which of them it must signal.
//!
//! A send's place in both queues is freed only by its own completion or a later one's. So the host
//! signals more than the guest asks for, and the extra completions go no further than here.

use std::collections::VecDeque;

/// At least one in so many sends is signalled.
const SIGNAL_INTERVAL: u32 = 10;

pub(super) struct PostedSends<T> {
    sends: VecDeque<T>,
    /// The id of the oldest. Ids are never reused, so a stale completion shows.
    first_id: u64,
    interval: u32,
    unsignalled: u32,
}

impl<T> PostedSends<T> {
    pub fn new(depth: u32) -> Self {
        Self {
            sends: VecDeque::new(),
            first_id: 0,
            // A shallow queue must get room back before it is full.
            interval: (depth / 2).clamp(1, SIGNAL_INTERVAL),
            unsignalled: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }

    /// Returns the send's id, and whether the host is to signal it.
    #[inline]
    pub fn push(&mut self, send: T, guest_signals: bool) -> (u64, bool) {
        let id = self.first_id + self.sends.len() as u64;
        self.sends.push_back(send);
        self.unsignalled += 1;
        let signal = guest_signals || self.unsignalled >= self.interval;
        if signal {
            self.unsignalled = 0;
        }
        (id, signal)
    }

    /// The latest send was signalled after all.
    #[inline]
    pub fn note_signal(&mut self) {
        self.unsignalled = 0;
    }

    /// How many sends a completion with this id finishes, unless it is stale.
    #[inline]
    pub fn finished_by(&self, id: u64) -> Option<u64> {
        let before = id.checked_sub(self.first_id)?;
        (before < self.sends.len() as u64).then(|| before + 1)
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.sends.pop_front().inspect(|_| self.first_id += 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signalled(depth: u32, by_guest: &[u64]) -> Vec<u64> {
        let mut posted = PostedSends::new(depth);
        let all = (0..24).map(|n| posted.push((), by_guest.contains(&n)));
        all.filter_map(|(id, signal)| signal.then_some(id))
            .collect()
    }

    #[test]
    fn every_tenth_send_is_signalled_and_more_on_a_shallow_queue() {
        assert_eq!(signalled(128, &[]), [9, 19]);
        assert_eq!(signalled(128, &[3]), [3, 13, 23]);
        assert_eq!(signalled(16, &[]), [7, 15, 23]);
        assert_eq!(signalled(1, &[]).len(), 24);
    }

    #[test]
    fn a_completion_finishes_all_before_it_and_only_once() {
        let mut posted = PostedSends::new(8);
        let ids = ['a', 'b', 'c'].map(|send| posted.push(send, false).0);
        assert_eq!(posted.finished_by(ids[1]), Some(2));
        assert_eq!([posted.pop(), posted.pop()], [Some('a'), Some('b')]);
        assert_eq!(ids.map(|id| posted.finished_by(id)), [None, None, Some(1)]);
        assert_eq!(posted.finished_by(ids[2] + 1), None);
    }
}
