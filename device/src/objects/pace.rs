//! Keeps a distance behind a guest that streams small messages.
//!
//! A worker that reads each WQE as it is written makes both sides wait for every cache line.
//! From a few entries back, it fetches them in bulk, and the guest writes undisturbed.

use std::time::{Duration, Instant};

use pvrdma_ring::abi::SendHeader;
use pvrdma_ring::{Consumer, GuestRam, Layout};

/// A larger copy takes long enough for the guest to get ahead.
const SMALL_BYTES: u64 = 1024;
/// This many small messages in a row make a stream, which is then fetched in such groups.
const GROUP: u32 = 8;
/// About what a guest needs to post two groups.
const REST: Duration = Duration::from_nanos(600);

#[derive(Default)]
pub(crate) struct Pace {
    streak: u32,
    /// At the last test the guest was two groups ahead, and both were fetched.
    is_behind: bool,
    rest_until: Option<Instant>,
}

impl Pace {
    /// Has the next request fetched while the `bytes` of this one are copied.
    #[inline]
    pub fn look_ahead(queue: &Consumer<SendHeader>, ram: &GuestRam, bytes: u32) {
        if u64::from(bytes) > SMALL_BYTES {
            queue.prefetch(ram, 1, 128);
        }
    }

    /// Whether to leave the queue alone for now.
    #[inline]
    pub fn rests(&mut self, queue: &Consumer<SendHeader>, ram: &GuestRam, now: Instant) -> bool {
        if self.streak >= GROUP {
            self.streak = 0;
            let fetched = if self.is_behind { GROUP } else { 0 };
            self.is_behind = queue.is_published(ram, 2 * GROUP - 1);
            if self.is_behind {
                (fetched..2 * GROUP).for_each(|ahead| queue.prefetch(ram, ahead, 128));
                // The next test of a stamp would otherwise wait for its line.
                queue.prefetch(ram, 3 * GROUP - 1, 64);
            } else if queue.ring().layout() == Layout::Stamped {
                self.rest_until = Some(now + REST);
            }
        }
        self.is_resting(now)
    }

    #[inline]
    pub fn is_resting(&mut self, now: Instant) -> bool {
        self.rest_until.take_if(|until| now >= *until);
        self.rest_until.is_some()
    }

    #[inline]
    pub fn note_message(&mut self, bytes: u64) {
        self.streak = if bytes <= SMALL_BYTES {
            self.streak + 1
        } else {
            0
        };
    }

    #[inline]
    pub fn note_empty(&mut self) {
        self.streak = 0;
    }
}
