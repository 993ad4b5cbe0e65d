//! The receiving half of a connected QP: sends, RDMA writes and reads, atomics and flushes.
//!
//! Keys are checked afresh for each slice of a message, since an MR may be gone by the next.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};
use std::time::Instant;

use pvrdma_ring::Writable;
use pvrdma_ring::abi::{Access, Cqe, CqeFlags, CqeOpcode, EventType, FlushFlags, QpType, Status};

use super::copy::{Fault, Payload, copy};
use super::message::{Op, Remote, Reply, Request, SendExtra, Service};
use crate::address::Destination;
use crate::objects::{Objects, QpId, RecvWork, Stall};

/// `Err` holds the reply to a request that was not carried out.
pub(super) type Outcome<T = ()> = Result<T, Reply>;

pub(super) const BAD_PAYLOAD: Reply = Reply::Refused(Status::LOCAL_PROTECTION);

impl Objects {
    /// Carries out a request from any device, this one included. `leads_to_sender` says whether what
    /// this guest sends to a destination would reach the guest that made the request.
    #[inline]
    pub fn respond(
        &mut self,
        request: &Request,
        payload: Payload<'_>,
        leads_to_sender: impl FnOnce(Destination) -> bool,
        now: Instant,
    ) -> Reply {
        let outcome = match &request.service {
            Service::Datagram(envelope) => self.receive_datagram(request, envelope, payload),
            &Service::Connected { psn, next_psn } => self
                .connected_qp(request.to, (QpType::RC, request.from), leads_to_sender)
                .map_err(|cause| self.unanswered(cause))
                .and_then(|id| match self.check_ready(id, psn) {
                    Ok(()) => self.serve_connection(id, request, payload, next_psn, now),
                    Err(_) if self.is_duplicate(id, request, psn) => {
                        self.respond_again(id, request, payload, psn)
                    }
                    Err(cause) => Err(self.unanswered(cause)),
                }),
            &Service::Unreliable { psn, next_psn } => self
                .connected_qp(request.to, (QpType::UC, request.from), leads_to_sender)
                .map_err(Reply::Unanswered)
                .and_then(|id| self.serve_unreliable(id, request, payload, [psn, next_psn], now)),
        };
        outcome.unwrap_or_else(|refusal| refusal)
    }

    /// A frozen device may be one that its guest has left, and then knows nothing of how far a
    /// connection has got. It has the guest's address again while the newer device is away.
    #[cold]
    fn unanswered(&self, cause: Stall) -> Reply {
        Reply::Unanswered(if self.is_frozen {
            Stall::PeerPaused
        } else {
            cause
        })
    }

    /// The QP with the number `to`, if it is connected to a sender of this kind and number.
    #[inline]
    pub(super) fn connected_qp(
        &self,
        to: u32,
        (kind, from): (QpType, u32),
        leads_to_sender: impl FnOnce(Destination) -> bool,
    ) -> Result<QpId, Stall> {
        if !self.is_link_up {
            return Err(Stall::UnknownAddress);
        }
        let id = self.receiving_qp(to).ok_or(Stall::PeerNotConnected)?;
        let qp = &self.qps[id];
        if qp.kind != kind
            || qp.attributes.dest_qp_num != from
            || !leads_to_sender(qp.peer())
            || self.ram.is_lost()
        {
            Err(Stall::PeerNotConnected)
        } else {
            Ok(id)
        }
    }

    /// Whether the QP can take the message with this sequence number now.
    #[inline]
    fn check_ready(&self, id: QpId, psn: u32) -> Result<(), Stall> {
        if self.qps[id].attributes.rq_psn != psn {
            Err(Stall::OutOfSequence)
        } else if self.is_frozen {
            Err(Stall::PeerPaused)
        } else {
            Ok(())
        }
    }

    /// A UC QP follows its peer's sequence numbers, and drops what an RC QP would refuse.
    #[inline(never)]
    fn serve_unreliable(
        &mut self,
        id: QpId,
        request: &Request,
        payload: Payload<'_>,
        [psn, next_psn]: [u32; 2],
        now: Instant,
    ) -> Outcome<Reply> {
        let is_possible = matches!(
            request.op,
            Op::Write { .. } | Op::Send(SendExtra::None | SendExtra::Immediate(_))
        );
        if !is_possible {
            return Err(Reply::LOST);
        } else if self.is_duplicate(id, request, psn) || self.is_late_copy(id, psn, now) {
            return Ok(Reply::Done);
        } else if request.offset == 0 {
            self.qps[id].attributes.rq_psn = psn;
        }
        self.check_ready(id, psn).map_err(Reply::Unanswered)?;
        let served = self.serve_connection(id, request, payload, next_psn, now);
        if served.is_ok() && request.is_repeat {
            self.note_repeat(id, now);
        }
        served.map_err(|refusal| {
            self.qps[id].responder.offset = 0;
            match refusal {
                BAD_PAYLOAD => BAD_PAYLOAD,
                _ => Reply::LOST,
            }
        })
    }

    #[inline(always)]
    fn serve_connection(
        &mut self,
        id: QpId,
        request: &Request,
        payload: Payload<'_>,
        next_psn: u32,
        now: Instant,
    ) -> Outcome<Reply> {
        let qp = &mut self.qps[id];
        // A slice comes again if its reply was lost.
        if request.offset > qp.responder.offset {
            return Err(Reply::Restart);
        }
        if qp.awaits_first_message() {
            qp.responder.is_established = true;
            self.raise(EventType::COMMUNICATION_ESTABLISHED, id.handle());
            self.save_status(id);
        }
        let mut reply = Reply::Done;
        if request.op.returns_original() {
            self.save_start_of_atomic(id);
        }
        match request.op {
            Op::Send(_)
            | Op::Write {
                immediate: Some(_), ..
            } => self.with_receive(id, request, payload, next_psn, now)?,
            Op::Write { to: remote, .. } | Op::Read { from: remote } => {
                let moved = self.rdma(id, request, payload, remote);
                moved.inspect_err(|&reply| self.fail_if_refused(id, reply))?;
            }
            Op::FetchAdd { at, add } => {
                reply = self.atomic(id, at, Access::REMOTE_ATOMIC, |word| {
                    word.fetch_add(add, SeqCst)
                })?;
            }
            Op::CompareSwap { at, old, new } => {
                let swap = |word: &AtomicU64| word.compare_exchange(old, new, SeqCst, SeqCst);
                reply = self.atomic(id, at, Access::REMOTE_ATOMIC, |word| {
                    swap(word).unwrap_or_else(|found| found)
                })?;
            }
            Op::AtomicWrite { at, value } => {
                self.atomic(id, at, Access::REMOTE_WRITE, |word| {
                    word.swap(value, SeqCst)
                })?;
            }
            Op::Flush { at, length, flags } => {
                let flushed = self.flush_to_visibility(id, at, length, flags);
                flushed.inspect_err(|&reply| self.fail_if_refused(id, reply))?;
            }
        }
        if let Reply::Original(word) = reply {
            self.remember_original(id, word);
        }
        let qp = &mut self.qps[id];
        if request.is_last() {
            (qp.responder.offset, qp.attributes.rq_psn) = (0, next_psn);
            self.save_accepted(id);
            self.count_received(request.total);
        } else {
            qp.responder.offset = request.offset + request.len;
        }
        Ok(reply)
    }

    /// Fails an RC QP if `reply` refuses a request for which it owes no completion.
    #[cold]
    pub(super) fn fail_if_refused(&mut self, id: QpId, reply: Reply) {
        let event = match reply {
            Reply::Refused(Status::REMOTE_ACCESS) => EventType::QP_ACCESS_ERROR,
            Reply::Refused(Status::REMOTE_INVALID_REQUEST) => EventType::QP_REQUEST_ERROR,
            _ => return,
        };
        if self.qps[id].kind == QpType::RC {
            self.fail_qp(id, Some(event));
        }
    }

    #[inline]
    fn check_qp_allows(&self, id: QpId, access: Access) -> Outcome {
        let is_allowed = self.qps[id].attributes.qp_access_flags.contains(access);
        (is_allowed.then_some(())).ok_or(Reply::Refused(Status::REMOTE_INVALID_REQUEST))
    }

    /// Fails if a copy that was just made may have met blank pages in place of either guest's.
    #[inline]
    pub(super) fn check_intact(&self, payload: Payload<'_>) -> Outcome {
        match (payload.is_lost(), self.ram.is_lost()) {
            (true, _) => Err(BAD_PAYLOAD),
            (_, true) => Err(Reply::Unanswered(Stall::PeerNotConnected)),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn rdma(
        &self,
        id: QpId,
        request: &Request,
        payload: Payload<'_>,
        remote: Remote,
    ) -> Outcome {
        let is_read = matches!(request.op, Op::Read { .. });
        let access = if is_read {
            Access::REMOTE_READ
        } else {
            Access::REMOTE_WRITE
        };
        self.check_qp_allows(id, access)?;
        let (sge, access) = self.through_window(&self.qps[id], remote.sge(request.total), access);
        let (sges, offset) = ([sge], request.offset);
        let own = self.buffer(self.qps[id].pd, &sges, access);
        let (source, target, own_end) = match is_read {
            true => (own.at(offset), payload.target(self, offset), Fault::Source),
            false => (payload.source(self, offset), own.at(offset), Fault::Target),
        };
        let copied = self.transfer(request, payload, source, target);
        self.check_intact(payload)?;
        copied.map_err(|fault| match fault == own_end {
            true => Reply::Refused(Status::REMOTE_ACCESS),
            false => BAD_PAYLOAD,
        })
    }

    #[inline(never)]
    fn atomic(
        &mut self,
        id: QpId,
        remote: Remote,
        access: Access,
        operation: impl FnOnce(&AtomicU64) -> u64,
    ) -> Outcome<Reply> {
        let (sge, needed) = self.through_window(&self.qps[id], remote.sge(8), access);
        let sges = [sge];
        let original = self.check_qp_allows(id, access).and_then(|()| {
            if !remote.addr.is_multiple_of(8) {
                return Err(Reply::Refused(Status::REMOTE_INVALID_REQUEST));
            }
            let buffer = self.buffer(self.qps[id].pd, &sges, needed);
            let word = (buffer.at::<Writable>(0).next_span(8))
                .and_then(|mut span| span.double_word(0).ok());
            let original = operation(word.ok_or(Reply::Refused(Status::REMOTE_ACCESS))?);
            self.check_intact(Payload::Bytes(&[])).map(|()| original)
        });
        (original.map(Reply::Original)).inspect_err(|&reply| self.fail_if_refused(id, reply))
    }

    /// Earlier writes of the QP have been stored, so making them visible takes only a fence. No MR
    /// has the right to a flush to persistence.
    #[inline(never)]
    fn flush_to_visibility(&self, id: QpId, at: Remote, length: u32, flags: FlushFlags) -> Outcome {
        let mut access = Access::empty();
        access.set(Access::FLUSH_GLOBAL, flags.contains(FlushFlags::GLOBAL));
        access.set(
            Access::FLUSH_PERSISTENT,
            flags.contains(FlushFlags::PERSISTENT),
        );
        if access.is_empty() || !FlushFlags::all().contains(flags) {
            return Err(Reply::Refused(Status::REMOTE_INVALID_REQUEST));
        }
        self.check_qp_allows(id, access)?;
        let sge = match self.mr_with_key(at.rkey) {
            Some(mr) if flags.contains(FlushFlags::WHOLE_MR) => Remote {
                addr: mr.start,
                ..at
            }
            .sge(0),
            _ => at.sge(length),
        };
        let region = self.region(self.qps[id].pd, &sge, access);
        region.ok_or(Reply::Refused(Status::REMOTE_ACCESS))?;
        fence(SeqCst);
        Ok(())
    }

    /// A send, or a write with immediate data.
    #[inline]
    fn with_receive(
        &mut self,
        id: QpId,
        request: &Request,
        payload: Payload<'_>,
        next_psn: u32,
        now: Instant,
    ) -> Outcome {
        let mut receive = RecvWork::default();
        if !self.takes_its_turn(id, now) || !self.take_receive(id, &mut receive) {
            let qp = &self.qps[id];
            return Err(match qp.can_receive() {
                true => Reply::NotReady(qp.attributes.min_rnr_timer),
                false => Reply::Refused(Status::REMOTE_OPERATION),
            });
        }
        let filled = match (receive.fault, request.op) {
            (Some(status), _) => Err(Unfilled::BadReceive(status)),
            (_, Op::Write { to, .. }) => match self.rdma(id, request, payload, to) {
                Err(Reply::Refused(Status::REMOTE_ACCESS)) if self.qps[id].kind == QpType::RC => {
                    Err(Unfilled::BadReceive(Status::LOCAL_ACCESS))
                }
                moved => moved.map_err(Unfilled::BadRequest),
            },
            _ => self.fill_and_invalidate(id, &receive, request, payload),
        };
        match filled {
            Ok(()) if request.is_last() => {
                // Saved together with the completion.
                self.qps[id].attributes.rq_psn = next_psn;
                let cqe = receive_cqe(receive.wr_id, request.op, request.from, request.total);
                self.complete_receive(id, cqe, request.is_solicited);
                Ok(())
            }
            Ok(()) => {
                self.hold_receive(id, &receive);
                Ok(())
            }
            Err(Unfilled::BadRequest(reply)) => {
                self.hold_receive(id, &receive);
                self.fail_if_refused(id, reply);
                Err(reply)
            }
            Err(Unfilled::BadReceive(status)) => {
                self.fail_receive(id, receive.wr_id, status);
                Err(Reply::Refused(match status {
                    Status::LOCAL_LENGTH => Status::REMOTE_INVALID_REQUEST,
                    Status::LOCAL_ACCESS => Status::REMOTE_ACCESS,
                    _ => Status::REMOTE_OPERATION,
                }))
            }
        }
    }

    #[inline]
    fn fill_and_invalidate(
        &mut self,
        id: QpId,
        receive: &RecvWork,
        request: &Request,
        payload: Payload<'_>,
    ) -> Result<(), Unfilled> {
        let mut invalidated = None;
        if let Op::Send(SendExtra::Invalidate(key)) = request.op {
            let refusal = Unfilled::BadRequest(Reply::Refused(Status::REMOTE_ACCESS));
            let qp = &self.qps[id];
            let mr = self
                .invalidatable(qp, key)
                .filter(|&mr| self.mrs[mr].answers_on(qp));
            invalidated = Some(mr.ok_or(refusal)?);
        }
        self.fill(id, receive, &[], request, payload)?;
        if let Some(mr) = invalidated.filter(|_| request.is_last()) {
            self.invalidate(mr);
            self.save_invalidation(mr);
        }
        Ok(())
    }

    /// Copies a slice of a send into `receive`, which starts with `header`.
    #[inline]
    pub(super) fn fill(
        &self,
        id: QpId,
        receive: &RecvWork,
        header: &[u8],
        request: &Request,
        payload: Payload<'_>,
    ) -> Result<(), Unfilled> {
        const BAD_KEY: Unfilled = Unfilled::BadReceive(Status::LOCAL_PROTECTION);
        let start = header.len() as u32;
        let needed = request.total.saturating_add(start);
        let buffer = self.buffer(self.recv_pd(id), receive.sges(), Access::LOCAL_WRITE);
        if u64::from(needed) > receive.sges.bytes() {
            return Err(Unfilled::BadReceive(Status::LOCAL_LENGTH));
        } else if !buffer.permits(needed) {
            return Err(BAD_KEY);
        }
        if !header.is_empty() {
            let source = Payload::Bytes(header).source(self, 0);
            copy(source, buffer.at(0), start, false).map_err(|_| BAD_KEY)?;
        }
        let source = payload.source(self, request.offset);
        let target = buffer.at(start + request.offset);
        let copied = self.transfer(request, payload, source, target);
        self.check_intact(payload).map_err(Unfilled::BadRequest)?;
        copied.map_err(|fault| match fault {
            Fault::Source => Unfilled::BadRequest(BAD_PAYLOAD),
            Fault::Target => BAD_KEY,
        })
    }
}

/// Why a message did not get into the receive that it met.
pub(super) enum Unfilled {
    /// The receive is good for the next message.
    BadRequest(Reply),
    /// The receive ends with this status.
    BadReceive(Status),
}

/// The completion of the receive `wr_id`, for a message of `byte_len` from QP number `src_qp`.
#[inline]
pub(super) fn receive_cqe(wr_id: u64, op: Op, src_qp: u32, byte_len: u32) -> Cqe {
    let (opcode, wc_flags, immediate) = match op {
        Op::Write {
            immediate: Some(data),
            ..
        } => (CqeOpcode::RECV_WRITE_WITH_IMM, CqeFlags::IMMEDIATE, data),
        Op::Send(SendExtra::Immediate(data)) => (CqeOpcode::RECV, CqeFlags::IMMEDIATE, data),
        Op::Send(SendExtra::Invalidate(key)) => (CqeOpcode::RECV, CqeFlags::INVALIDATE, key),
        _ => (CqeOpcode::RECV, CqeFlags::empty(), 0),
    };
    Cqe {
        wr_id,
        opcode,
        byte_len,
        immediate,
        src_qp,
        wc_flags,
        ..Cqe::default()
    }
}
