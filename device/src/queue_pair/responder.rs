//! The receiving half of a connected QP: sends, RDMA writes and reads, and atomics.
//!
//! Keys are checked afresh for each slice of a message, since an MR may be gone by the next.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use pvrdma_ring::Writable;
use pvrdma_ring::abi::{Access, Cqe, CqeFlags, CqeOpcode, EventType, QpType, Status};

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
                .connected_qp(request.to, (request.from, psn), leads_to_sender)
                .map_err(Reply::Unanswered)
                .and_then(|id| self.serve_connection(id, request, payload, next_psn, now)),
        };
        outcome.unwrap_or_else(|refusal| refusal)
    }

    /// The QP with the number `to`, if it is connected to the sender and expects its next message.
    #[inline]
    pub(super) fn connected_qp(
        &self,
        to: u32,
        (from, psn): (u32, u32),
        leads_to_sender: impl FnOnce(Destination) -> bool,
    ) -> Result<QpId, Stall> {
        if !self.is_link_up {
            return Err(Stall::UnknownAddress);
        }
        let id = self.receiving_qp(to).ok_or(Stall::PeerNotConnected)?;
        let qp = &self.qps[id];
        if qp.kind != QpType::RC
            || qp.attributes.dest_qp_num != from
            || !leads_to_sender(qp.peer())
            || self.ram.is_lost()
        {
            Err(Stall::PeerNotConnected)
        } else if qp.attributes.rq_psn != psn {
            Err(Stall::OutOfSequence)
        } else if self.is_frozen {
            Err(Stall::PeerPaused)
        } else {
            Ok(id)
        }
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
        if request.offset != 0 && request.offset != qp.responder.offset {
            return Err(Reply::Restart);
        }
        if qp.awaits_first_message() {
            qp.responder.is_established = true;
            self.raise(EventType::COMMUNICATION_ESTABLISHED, id.handle());
        }
        let mut reply = Reply::Done;
        match request.op {
            Op::Send(_)
            | Op::Write {
                immediate: Some(_), ..
            } => self.with_receive(id, request, payload, now)?,
            Op::Write { to: remote, .. } | Op::Read { from: remote } => {
                let moved = self.rdma(id, request, payload, remote);
                moved.inspect_err(|&reply| self.fail_if_refused(id, reply))?;
            }
            Op::FetchAdd { at, add } => {
                reply = self.atomic(id, at, |word| word.fetch_add(add, SeqCst))?;
            }
            Op::CompareSwap { at, old, new } => {
                let swap = |word: &AtomicU64| word.compare_exchange(old, new, SeqCst, SeqCst);
                reply = self.atomic(id, at, |word| swap(word).unwrap_or_else(|found| found))?;
            }
        }
        let qp = &mut self.qps[id];
        if request.is_last() {
            (qp.responder.offset, qp.attributes.rq_psn) = (0, next_psn);
            self.count_received(request.total);
        } else {
            qp.responder.offset = request.offset + request.len;
        }
        Ok(reply)
    }

    /// Fails the QP if `reply` refuses a request for which it owes no completion.
    #[cold]
    fn fail_if_refused(&mut self, id: QpId, reply: Reply) {
        let event = match reply {
            Reply::Refused(Status::REMOTE_ACCESS) => EventType::QP_ACCESS_ERROR,
            Reply::Refused(Status::REMOTE_INVALID_REQUEST) => EventType::QP_REQUEST_ERROR,
            _ => return,
        };
        self.fail_qp(id, Some(event));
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
    fn rdma(&self, id: QpId, request: &Request, payload: Payload<'_>, remote: Remote) -> Outcome {
        let is_read = matches!(request.op, Op::Read { .. });
        let access = if is_read {
            Access::REMOTE_READ
        } else {
            Access::REMOTE_WRITE
        };
        self.check_qp_allows(id, access)?;
        let (sges, offset) = ([remote.sge(request.total)], request.offset);
        let own = self.buffer(self.qps[id].pd, &sges, access);
        let (source, target, own_end) = match is_read {
            true => (own.at(offset), payload.target(self, offset), Fault::Source),
            false => (payload.source(self, offset), own.at(offset), Fault::Target),
        };
        let copied = copy(source, target, request.len, request.is_last());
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
        operation: impl FnOnce(&AtomicU64) -> u64,
    ) -> Outcome<Reply> {
        let sges = [remote.sge(8)];
        let original = self
            .check_qp_allows(id, Access::REMOTE_ATOMIC)
            .and_then(|()| {
                if !remote.addr.is_multiple_of(8) {
                    return Err(Reply::Refused(Status::REMOTE_INVALID_REQUEST));
                }
                let buffer = self.buffer(self.qps[id].pd, &sges, Access::REMOTE_ATOMIC);
                let word = (buffer.at::<Writable>(0).next_span(8))
                    .and_then(|mut span| span.double_word(0).ok());
                let original = operation(word.ok_or(Reply::Refused(Status::REMOTE_ACCESS))?);
                self.check_intact(Payload::Bytes(&[])).map(|()| original)
            });
        (original.map(Reply::Original)).inspect_err(|&reply| self.fail_if_refused(id, reply))
    }

    /// A send, or a write with immediate data.
    #[inline]
    fn with_receive(
        &mut self,
        id: QpId,
        request: &Request,
        payload: Payload<'_>,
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
                Err(Reply::Refused(Status::REMOTE_ACCESS)) => {
                    Err(Unfilled::BadReceive(Status::LOCAL_ACCESS))
                }
                moved => moved.map_err(Unfilled::BadRequest),
            },
            _ => self.fill_and_invalidate(id, &receive, request, payload),
        };
        match filled {
            Ok(()) if request.is_last() => {
                let cqe = receive_cqe(receive.wr_id, request.op, request.from, request.total);
                self.complete_receive(id, cqe, request.is_solicited);
                Ok(())
            }
            Ok(()) => {
                self.qps[id].responder.hold(&receive);
                Ok(())
            }
            Err(Unfilled::BadRequest(reply)) => {
                self.qps[id].responder.hold(&receive);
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
            invalidated = Some(self.invalidatable(self.qps[id].pd, key).ok_or(refusal)?);
        }
        self.fill(id, receive, &[], request, payload)?;
        if let Some(mr) = invalidated.filter(|_| request.is_last()) {
            self.mrs[mr].is_valid = false;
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
        let copied = copy(source, target, request.len, request.is_last());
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
