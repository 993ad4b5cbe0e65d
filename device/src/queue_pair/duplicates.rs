//! What a responder does with a request that it has carried out before, and whose reply was lost.

use std::time::{Duration, Instant};

use super::copy::Payload;
use super::message::{Op, Reply, Request};
use super::requester::PSN_MASK;
use super::responder::Outcome;
use crate::objects::{Objects, QpId, Stall};

/// Half of all sequence numbers, which is also the most that one message takes.
const MAX_BEHIND: u32 = 1 << 23;
/// Longer than a stream lives that cannot deliver.
const LATE_COPY_TIME: Duration = Duration::from_secs(15);

impl Objects {
    /// Only a requester that has lost its replies repeats itself. Any other that is behind belongs
    /// to an earlier connection, and must not be told that its message has arrived.
    #[inline]
    pub(super) fn is_duplicate(&self, id: QpId, request: &Request, psn: u32) -> bool {
        request.is_repeat && self.is_behind(id, psn)
    }

    /// A UC QP follows any sequence number. But a message's first copy, which is not marked as a
    /// repeat, can come after one that took another path because either guest had moved.
    pub(super) fn is_late_copy(&self, id: QpId, psn: u32, now: Instant) -> bool {
        let last_repeat = self.qps[id].responder.last_repeat;
        last_repeat.is_some_and(|time| now < time + LATE_COPY_TIME) && self.is_behind(id, psn)
    }

    /// A UC QP has carried out a repeat.
    #[cold]
    pub(super) fn note_repeat(&mut self, id: QpId, now: Instant) {
        let state = &mut self.qps[id].responder;
        state.last_repeat = Some(now);
        if !std::mem::replace(&mut state.is_established, true) {
            self.save_status(id);
        }
    }

    #[inline]
    fn is_behind(&self, id: QpId, psn: u32) -> bool {
        (1..=MAX_BEHIND).contains(&(self.qps[id].attributes.rq_psn.wrapping_sub(psn) & PSN_MASK))
    }

    /// Only a read is carried out again.
    #[cold]
    pub(super) fn respond_again(
        &mut self,
        id: QpId,
        request: &Request,
        payload: Payload<'_>,
        psn: u32,
    ) -> Outcome<Reply> {
        match request.op {
            Op::Read { .. } if self.is_frozen => Err(Reply::Unanswered(Stall::PeerPaused)),
            Op::Read { from } => {
                let moved = self.rdma(id, request, payload, from);
                moved.inspect_err(|&reply| self.fail_if_refused(id, reply))?;
                Ok(Reply::Done)
            }
            op if op.returns_original() => {
                let latest_first = self.qps[id]
                    .responder
                    .originals
                    .iter()
                    .flat_map(|all| all.iter().rev());
                let original = latest_first.flatten().find(|&&(of, _)| of == psn);
                (original.map(|&(_, word)| Reply::Original(word)))
                    .ok_or(Reply::Unanswered(Stall::OutOfSequence))
            }
            _ => Ok(Reply::Done),
        }
    }

    pub(super) fn remember_original(&mut self, id: QpId, original: u64) {
        let psn = self.qps[id].attributes.rq_psn;
        self.qps[id].responder.remember_original(psn, original);
        self.save_original(id, psn, original);
    }
}
