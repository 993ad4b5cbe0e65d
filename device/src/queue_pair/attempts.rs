//! A responder on another host can meet its requester's attempts out of order, since they may take
//! different streams.
//!
//! An older attempt usually holds the same messages as a newer one. But if the requester has gone
//! back to a snapshot in between, it holds others under the same sequence numbers.

use std::time::{Duration, Instant};

use crate::objects::Objects;

/// Longer than a stream can hold a request back, and too short for the numbers to come round.
const REMEMBERED_FOR: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    /// The backend's numbers for the requester's host, guest and QP.
    pub requester: [u32; 3],
    /// As in its [`Ticket`](super::Ticket).
    pub number: u32,
}

impl Objects {
    /// Whether the QP with the number `to` has answered a later attempt of the same requester.
    pub fn is_superseded(&self, to: u32, attempt: Attempt, now: Instant) -> bool {
        let latest = (self.receiving_qp(to)).and_then(|id| self.qps[id].responder.latest_attempt);
        latest.is_some_and(|(latest, answered)| {
            latest.requester == attempt.requester
                && latest.number.wrapping_sub(attempt.number).cast_signed() > 0
                && now < answered + REMEMBERED_FOR
        })
    }

    /// The QP with the number `to` has answered this attempt.
    pub fn note_attempt(&mut self, to: u32, attempt: Attempt, now: Instant) {
        if let Some(id) = self.receiving_qp(to) {
            self.qps[id].responder.latest_attempt = Some((attempt, now));
        }
    }
}
