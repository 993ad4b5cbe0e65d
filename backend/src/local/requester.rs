//! A QP's oldest send, from when it is copied until it completes.
//!
//! It stays untaken in the ring all that time, so a flush finds it there.

use std::time::Instant;

use pvrdma_ring::abi::{Access, QpState, SendHeader, Status};

use super::copy::{Buffer, Cursor};
use super::pace::Pace;
use super::retry::Retries;
use crate::objects::Stall;
use crate::work::{Checked, SendWork, carries_payload};
use crate::{Objects, Progress, Turn};

/// What one attempt at a request came to.
pub(super) enum Step {
    Complete,
    /// Part of it is done, or a lock was busy.
    Again,
    /// See [`Requester::stall`].
    Stalled,
}

#[derive(Default)]
pub(super) struct Requester {
    pub qp: u32,
    pub work: SendWork,
    loaded: bool,
    pub pace: Pace,
    /// Bytes moved so far, and the incarnation of the QP at the other end of them.
    pub done: u64,
    pub responder: u64,
    pub retries: Retries,
    stalled: Option<(Stall, Instant)>,
}

impl Requester {
    pub fn new(qp: u32) -> Box<Self> {
        Box::new(Self {
            qp,
            ..Self::default()
        })
    }

    /// Makes sure that `work` is the oldest send. Returns how the turn ends if there is none.
    #[inline]
    pub fn load(&mut self, objects: &mut Objects, turn: &mut Turn) -> Option<Progress> {
        let qp = &mut objects.qps[self.qp];
        // In any other state the QP needs a different kind of turn.
        let may_go_on = qp.state() == QpState::RTS || (qp.state() == QpState::SQD && self.done > 0);
        if turn.budget == 0 || !may_go_on {
            return Some(Progress::Busy);
        }
        if self.loaded {
            return None;
        }
        if self.pace.rests(&qp.send, &objects.ram, turn.now) {
            return Some(Progress::Busy);
        }
        let checked = match qp.send.peek(&objects.ram) {
            Ok(Some(slot)) => self.work.load(slot, qp),
            Ok(None) => {
                self.pace.note_empty();
                return Some(Progress::Idle);
            }
            Err(error) => {
                objects.break_qp(self.qp, error);
                return Some(Progress::Busy);
            }
        };
        self.loaded = true;
        checked
            .err()
            .and_then(|status| self.settle(objects, Err(status), turn))
    }

    /// The details stay here, so that the step of a request that succeeds fits in a register.
    pub fn stall(&mut self, cause: Stall, until: Instant) -> Step {
        self.stalled = Some((cause, until));
        Step::Stalled
    }

    /// Acts on an attempt. Returns how the turn ends, unless the next request can follow.
    #[inline(always)]
    pub fn settle(
        &mut self,
        objects: &mut Objects,
        step: Checked<Step>,
        turn: &mut Turn,
    ) -> Option<Progress> {
        let qp = &mut objects.qps[self.qp];
        qp.stall = None;
        let status = match step {
            Ok(Step::Complete) => Status::SUCCESS,
            Ok(Step::Again) => return Some(Progress::Busy),
            Ok(Step::Stalled) => {
                let (cause, until) = self.stalled.take()?;
                qp.stall = Some(cause);
                return Some(Progress::Stalled(until));
            }
            Err(status) => status,
        };
        (self.loaded, self.done, self.retries) = (false, 0, Retries::default());
        let (header, bytes) = (&self.work.header, self.work.bytes());
        if status == Status::SUCCESS {
            Self::succeed(self.qp, &mut self.pace, objects, header, bytes, turn);
            return None;
        }
        turn.spend(Turn::WQE_COST);
        qp.send.take();
        objects.fail_send_queue(self.qp);
        objects.complete_send(self.qp, header, status, 0);
        Some(Progress::Busy)
    }

    /// Completes the oldest send of `qp`, whose bytes are all across.
    #[inline(always)]
    pub fn succeed(
        qp: u32,
        pace: &mut Pace,
        objects: &mut Objects,
        header: &SendHeader,
        bytes: u64,
        turn: &mut Turn,
    ) {
        turn.spend(Turn::WQE_COST);
        objects.qps[qp].send.take();
        pace.note_message(bytes);
        objects.counters.messages_sent += 1;
        objects.counters.bytes_sent += bytes;
        objects.complete_send_in_batch(qp, header, Status::SUCCESS, bytes as u32);
    }

    /// Whether the oldest send has been copied out of its ring.
    #[inline]
    pub fn is_under_way(&self) -> bool {
        self.loaded
    }

    #[inline]
    fn buffer<'a>(&'a self, objects: &'a Objects) -> Buffer<'a> {
        Buffer {
            objects,
            pd: objects.qps[self.qp].pd,
            access: if carries_payload(self.work.header.opcode) {
                Access::empty()
            } else {
                Access::LOCAL_WRITE
            },
            sges: self.work.sges.as_slice(),
        }
    }

    /// Checks the request's own length and keys, and that its guest's memory is still there.
    #[inline]
    pub fn check(&self, objects: &Objects, max_bytes: u32) -> Checked<()> {
        if self.work.bytes() > max_bytes.into() {
            Err(Status::LOCAL_LENGTH)
        } else if objects.ram.is_lost() || !self.buffer(objects).permits(self.work.bytes()) {
            Err(Status::LOCAL_PROTECTION)
        } else {
            Ok(())
        }
    }

    /// The request's own bytes, from the first that is not done.
    #[inline(always)]
    pub fn cursor<'a>(&'a self, objects: &'a Objects) -> Cursor<'a> {
        if self.work.inline_bytes.is_none() {
            return self.buffer(objects).at(self.done);
        }
        let send = &objects.qps[self.qp].send;
        let slot = send.ring().slot(&objects.ram, send.position()).ok();
        Cursor::Plain(slot.map(|slot| slot.after(size_of::<SendHeader>() + self.done as usize)))
    }
}
