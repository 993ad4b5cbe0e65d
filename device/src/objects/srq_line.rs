//! The QPs of an SRQ whose senders found it empty, so that they are served in turn.
//!
//! A sender that gives up says nothing, so each says when it will try again, and loses its place
//! if it does not.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::{QpId, Waker};

/// How late a sender may be, on a busy host, and still keep its place.
const GRACE: Duration = Duration::from_millis(100);

struct Waiter {
    /// The SRQ's own QP.
    responder: QpId,
    sender: Waker,
    expires: Instant,
}

#[derive(Default)]
pub(crate) struct SrqLine {
    /// By ticket. Tickets count up, so two of them bound how many wait in between.
    waiters: BTreeMap<u64, Waiter>,
    /// By responder.
    tickets: HashMap<QpId, u64>,
    next_ticket: u64,
    /// The senders with lower tickets have been woken.
    first_asleep: u64,
}

impl SrqLine {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Joins the line or stays in it, until shortly after `next_try`.
    pub fn wait(&mut self, responder: QpId, sender: Waker, next_try: Instant) {
        let ticket = *self.tickets.entry(responder).or_insert_with(|| {
            self.next_ticket += 1;
            self.next_ticket
        });
        let waiter = Waiter {
            responder,
            sender,
            expires: next_try + GRACE,
        };
        self.waiters.insert(ticket, waiter);
        self.first_asleep = self.first_asleep.min(ticket);
    }

    pub fn leave(&mut self, responder: QpId) {
        if let Some(ticket) = self.tickets.remove(&responder) {
            self.waiters.remove(&ticket);
        }
    }

    /// Drops from the front those that have not come back.
    pub fn expire(&mut self, now: Instant) {
        while let Some((_, first)) = self.waiters.first_key_value()
            && first.expires <= now
        {
            self.leave(first.responder);
        }
    }

    /// The tickets below this one are sure of one of the `posted` receives.
    fn first_unserved(&self, posted: u32) -> u64 {
        match self.waiters.first_key_value() {
            Some((first, _)) if self.waiters.len() > posted as usize => first + u64::from(posted),
            _ => u64::MAX,
        }
    }

    /// Whether `responder` can have one of the `posted` receives with none ahead of it going without.
    pub fn admits(&self, responder: QpId, posted: u32) -> bool {
        match self.tickets.get(&responder) {
            Some(&ticket) => ticket < self.first_unserved(posted),
            None => posted as usize > self.waiters.len(),
        }
    }

    /// Wakes the senders that the `posted` receives are for.
    pub fn wake(&mut self, posted: u32) {
        let served = self.first_asleep..self.first_unserved(posted).max(self.first_asleep);
        for (ticket, waiter) in self.waiters.range(served) {
            waiter.sender.wake();
            self.first_asleep = ticket + 1;
        }
    }
}
