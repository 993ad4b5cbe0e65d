//! What QPs do with their work: RDMA's semantics, for every backend.
//!
//! The protocol is cut at a message. A [`Requester`] turns its QP's oldest WQE into a [`Request`],
//! [`Objects::respond`](crate::Objects::respond) carries that out at the other end, and the
//! requester acts on the [`Reply`].

mod attempts;
mod complete;
mod copy;
mod datagram;
mod duplicates;
mod fast_path;
mod flush;
mod header;
mod large_copy;
mod message;
mod pipeline;
mod requester;
mod responder;
mod work;
mod write_ahead;

use std::time::Instant;

pub use self::attempts::Attempt;
pub use self::copy::Payload;
pub use self::header::network_header;
pub(crate) use self::large_copy::LargeCopies;
pub use self::message::{Envelope, Op, Remote, Reply, Request, SendExtra, Service};
pub(crate) use self::pipeline::Pipeline;
pub use self::pipeline::{Answer, Halt, Lane, Ticket};
pub use self::requester::Requester;
pub(crate) use self::work::key_in;
pub use self::work::{SendWork, SentRequest};
pub use crate::objects::RecvWork;

/// One queue's share of a worker.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub now: Instant,
    /// What is left to spend, in bytes copied.
    pub budget: u64,
    /// Unless this turn does work, the QP is parked: the backend must arrange its wake-ups now.
    pub before_sleep: bool,
}

impl Turn {
    /// What handling one WQE counts as, besides its payload.
    pub const WQE_COST: u64 = 1024;

    /// For work that something other than a budget bounds.
    pub fn unlimited(now: Instant) -> Self {
        Self {
            now,
            budget: u64::MAX / 2,
            before_sleep: false,
        }
    }

    /// The most bytes of one message to copy now. It is rounded up, so that the end of a budget
    /// does not cut small messages in two.
    #[inline]
    fn slice(&self) -> u64 {
        self.budget.next_multiple_of(32 << 10)
    }

    #[inline]
    pub fn spend(&mut self, cost: u64) {
        self.budget = self.budget.saturating_sub(cost);
    }
}

/// Why a QP's turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// There is nothing to do until the guest posts or something wakes this QP.
    Idle,
    /// The same, until this time at the latest.
    Awaiting(Instant),
    /// There is more to do right away.
    Busy,
    /// The oldest request is held up. Try again at this time, at the latest.
    Stalled(Instant),
}
