//! The sending half of a QP: from the oldest WQE to a request, and from its reply to a completion.

use std::mem::offset_of;
use std::time::{Duration, Instant};

use pvrdma_ring::abi::{
    Access, AtomicOperands, FlushOperands, Opcode, QpAttributes, QpType, RdmaOperands, SendFlags,
    SendHeader, Status,
};

use super::copy::Payload;
use super::message::{Op, Remote, Reply, Request, SendExtra, Service};
use super::work::{SendWork, SentRequest, is_local};
use super::{Progress, Turn};
use crate::objects::{Checked, Objects, Qp, QpId, Stall, Waker};

/// The part of a send slot that a small message uses, inline data included.
const HOT_BYTES: usize = 192;
/// For so long after a restore, a peer's host may not know where this guest is now.
const NEWS_TIME: Duration = Duration::from_secs(3);
pub(super) const PSN_MASK: u32 = 0xff_ffff;

/// One QP's sends, for the length of its turn. The guest sees their completions when this is dropped.
#[derive(derive_more::Deref, derive_more::DerefMut)]
pub struct Requester<'a> {
    #[deref(forward)]
    #[deref_mut(forward)]
    pub(super) objects: &'a mut Objects,
    pub(super) id: QpId,
}

impl Objects {
    /// The requester of a QP that has something to send now. Otherwise, how its turn ends.
    #[inline]
    pub fn requester(&mut self, id: QpId, now: Instant) -> Result<Requester<'_>, Progress> {
        let qp = &mut self.qps[id];
        if !qp.can_send() {
            return Err(Progress::Idle);
        } else if qp.requester.pace.is_resting(now) {
            return Err(Progress::Busy);
        } else if let Ok(None) = qp.send.peek(&self.ram) {
            return Err(Progress::Idle);
        }
        qp.send.prefetch(&self.ram, 0, HOT_BYTES);
        self.save_start_of_sending(id);
        Ok(Requester { objects: self, id })
    }

    /// Completes the oldest of the sends that were [handed over](Requester::hand_over).
    #[inline]
    pub fn complete_handed_over(&mut self, id: QpId, sent: SentRequest, status: Status) {
        self.qps[id].requester.handed_over -= 1;
        self.complete_send(id, sent, status);
        self.publish_sends(id);
    }
}

impl Drop for Requester<'_> {
    #[inline]
    fn drop(&mut self) {
        self.objects.publish_sends(self.id);
        self.objects.save_end_of_sending(self.id);
    }
}

impl Requester<'_> {
    #[inline]
    pub fn qp(&self) -> &Qp {
        &self.objects.qps[self.id]
    }

    pub fn id(&self) -> QpId {
        self.id
    }

    /// What gives this QP another turn.
    pub fn waker(&self) -> Waker {
        Waker::new(self.wake_list.clone(), self.id.handle().into())
    }

    /// A hint, since the guest can change its WQE: false if the oldest one needs no responder.
    #[inline]
    pub fn needs_responder(&self) -> bool {
        let qp = self.qp();
        // Kernels post such work with every transfer. A process that binds a window can wait.
        qp.context.is_some() || {
            let slot = qp.send.ring().slot(&self.ram, qp.send.position());
            !(slot.and_then(|slot| slot.read(offset_of!(SendHeader, opcode)))).is_ok_and(is_local)
        }
    }

    /// Copies the oldest WQE into `work`, checks it, and returns its next slice. Otherwise the turn
    /// ends: nothing is left, or the WQE has ended here, with no responder.
    #[inline]
    pub fn next_request(
        &mut self,
        work: &mut SendWork,
        turn: &mut Turn,
    ) -> Result<Request, Progress> {
        let Objects {
            qps,
            ram,
            limits,
            features,
            ..
        } = &mut *self.objects;
        let qp = &mut qps[self.id];
        if turn.budget == 0 || !qp.can_send() || qp.requester.pace.rests(&qp.send, ram, turn.now) {
            return Err(Progress::Busy);
        }
        let loaded = match qp.send.peek(ram) {
            Ok(Some(slot)) => work.load(slot, qp, limits, *features),
            Ok(None) => {
                qp.requester.pace.note_empty();
                return Err(Progress::Idle);
            }
            Err(error) => {
                self.objects.break_qp(self.id, error);
                return Err(Progress::Busy);
            }
        };
        let status = match loaded.and_then(|total| self.request_for(work, total, turn)) {
            Ok(Some(request)) => return Ok(request),
            Ok(None) => Status::SUCCESS,
            Err(status) => status,
        };
        let ended = self.finish(&work.header, loaded.unwrap_or(0), status, turn);
        Err(ended.unwrap_or(Progress::Busy))
    }

    /// None if the WQE has succeeded with no request.
    #[inline]
    fn request_for(
        &mut self,
        work: &SendWork,
        total: u32,
        turn: &Turn,
    ) -> Checked<Option<Request>> {
        let (header, qp) = (&work.header, self.qp());
        if is_local(header.opcode) {
            // The adapter has its part to do, for which the backend gets an empty request.
            let request = (qp.is_on_adapter).then(|| self.connected_request(work, 0, 0, 0));
            return self.run_local(header, 0).map(|()| request);
        }
        if qp.has_finished_oldest() {
            if qp.kind.is_connected() {
                let psn = next_psn(&qp.attributes, total);
                self.objects.qps[self.id].attributes.sq_psn = psn;
            }
            return Ok(None);
        }
        if !self.permits_payload(work, total) {
            return Err(Status::LOCAL_PROTECTION);
        }
        // The guest may have shortened the WQE since its last slice.
        let offset = qp.requester.offset.min(total);
        let mut request = self.connected_request(work, total, qp.attributes.sq_psn, offset);
        request.len = u64::from(request.len).min(turn.slice()) as u32;
        if qp.requester.may_be_behind && qp.requester.begun == 0 && !qp.is_on_adapter {
            return Ok(Some(request.probe()));
        } else if qp.kind.is_connected() {
            self.save_begun(self.id, 1);
        } else {
            let Some((to, envelope)) = self.address_datagram(qp, header) else {
                let is_oldest = qp.requester.handed_over == 0;
                self.counters.dropped_datagrams += u64::from(is_oldest);
                return Ok(None);
            };
            (request.to, request.service) = (to, Service::Datagram(envelope));
            // A crash may lose a datagram, and must not repeat it.
            self.save_finished(self.id);
        }
        Ok(Some(request))
    }

    /// An adapter meets a bad key for the result of a read or an atomic after the responder's, so
    /// this passes those.
    #[inline]
    pub(super) fn permits_payload(&self, work: &SendWork, total: u32) -> bool {
        let own = self.buffer(self.qp().pd, work.sges(), Access::empty());
        !self.ram.is_lost() && (!work.carries_payload() || own.permits(total))
    }

    /// All of the message in `work` from `offset` on, for the QP's own peer.
    #[inline(always)]
    pub(super) fn connected_request(
        &self,
        work: &SendWork,
        total: u32,
        psn: u32,
        offset: u32,
    ) -> Request {
        let (header, qp) = (&work.header, self.qp());
        let next_psn = psn_after(psn, &qp.attributes, total);
        Request {
            to: qp.attributes.dest_qp_num,
            from: qp.number,
            service: match qp.kind {
                QpType::UC => Service::Unreliable { psn, next_psn },
                _ => Service::Connected { psn, next_psn },
            },
            op: op_of(header),
            is_solicited: header.send_flags.contains(SendFlags::SOLICITED),
            is_repeat: qp.requester.begun > 0,
            total,
            offset,
            len: total - offset,
        }
    }

    /// Changes a key as the WQE `ahead` places past the oldest asks, unless that has been done.
    #[cold]
    pub(super) fn run_local(&mut self, header: &SendHeader, ahead: u32) -> Checked<()> {
        match header.opcode {
            _ if self.qp().has_changed_keys(ahead) => return Ok(()),
            Opcode::FAST_REGISTER => self
                .objects
                .fast_register(self.id, &header.operands.get())?,
            Opcode::BIND_WINDOW => self.objects.bind_window(self.id, &header.operands.get())?,
            _ => {
                let mr = self.invalidatable(self.qp(), header.immediate);
                self.invalidate(mr.ok_or(Status::MEMORY_BIND)?);
            }
        }
        self.objects.save_key_change(self.id, ahead, header);
        Ok(())
    }

    /// For a multicast that takes more than one turn. It is 0 for each new WQE.
    pub fn next_member(&mut self) -> &mut u32 {
        &mut self.objects.qps[self.id].requester.next_member
    }

    /// The bytes of the request in `work`, for a responder on another device.
    #[inline]
    pub fn payload<'w>(&'w self, work: &'w SendWork) -> Payload<'w> {
        work.payload(Some(self.objects), self.qp().pd)
    }

    /// The same, for a responder on this device.
    #[inline]
    pub fn own_payload<'w>(&self, work: &'w SendWork) -> Payload<'w> {
        work.payload(None, self.qp().pd)
    }

    /// Acts on the reply to `request`. Returns how the turn ends, unless the next request can follow.
    #[inline]
    pub fn on_reply(
        &mut self,
        work: &SendWork,
        request: &Request,
        reply: Reply,
        turn: &mut Turn,
    ) -> Option<Progress> {
        let pause_limit = match reply {
            Reply::Unanswered(cause) => self.pause_limit_for(cause, turn.now),
            _ => None,
        };
        let (is_link_up, qp) = (self.objects.is_link_up, &mut self.objects.qps[self.id]);
        let (state, attributes) = (&mut qp.requester, &qp.attributes);
        let status = match (reply, request.service) {
            (Reply::Done, _) if !request.is_last() => {
                turn.spend(request.len.into());
                state.offset = request.offset + request.len;
                (state.stall, state.retries) = Default::default();
                return Some(Progress::Busy);
            }
            (Reply::Done, _) => {
                turn.spend(request.len.into());
                Status::SUCCESS
            }
            (Reply::Original(word), _) => {
                match self.write_payload(self.own_payload(work), &word.to_ne_bytes()) {
                    true => Status::SUCCESS,
                    false => Status::LOCAL_PROTECTION,
                }
            }
            (Reply::Refused(status), _) => status,
            // Such a sender never learns whether its message arrived.
            (_, Service::Datagram(_) | Service::Unreliable { .. }) => {
                self.objects.counters.dropped_datagrams += u64::from(state.handed_over == 0);
                Status::SUCCESS
            }
            (Reply::Restart, _) => {
                (state.offset, state.may_be_behind) = (0, false);
                (state.stall, state.retries) = Default::default();
                return Some(Progress::Busy);
            }
            (Reply::NotReady(timer), _) => {
                state.stall = Some(Stall::NoReceive);
                match (state.retries).receiver_not_ready(turn.now, attributes.rnr_retry, timer) {
                    Some(next_try) => return Some(Progress::Stalled(next_try)),
                    None => Status::RNR_RETRIES_EXCEEDED,
                }
            }
            (Reply::Unanswered(cause), _) => {
                state.stall = Some(if is_link_up { cause } else { Stall::LinkDown });
                match (state.retries).unanswered(turn.now, attributes, pause_limit) {
                    Some(next_try) => return Some(Progress::Stalled(next_try)),
                    None => Status::RETRIES_EXCEEDED,
                }
            }
        };
        if let (Status::SUCCESS, Some((_, next_psn))) = (status, request.service.sequence_numbers())
        {
            self.objects.qps[self.id].attributes.sq_psn = next_psn;
        }
        self.finish(&work.header, request.total, status, turn)
    }

    /// Some, if a peer that does not answer for this `cause` counts as paused. After a restart, one
    /// that is nowhere to be found may only be waiting for its VMM to reconnect.
    #[cold]
    fn pause_limit_for(&self, cause: Stall, now: Instant) -> Option<Duration> {
        let is_patient = (self.qp().requester.patient_until).is_some_and(|until| now < until);
        match cause {
            Stall::PeerPaused => Some(self.pause_limit),
            Stall::UnknownAddress | Stall::HostSilent if is_patient => Some(self.pause_limit),
            Stall::PeerNotConnected if is_patient => Some(self.pause_limit.min(NEWS_TIME)),
            _ => None,
        }
    }

    /// `hung_up` is when the daemon of the QP's peer has ended, if the peer may come back from that.
    pub fn await_restart(&mut self, hung_up: Option<Instant>, now: Instant) {
        let until = hung_up.map(|time| time + self.pause_limit);
        let patient_until = &mut self.objects.qps[self.id].requester.patient_until;
        *patient_until = (*patient_until).max(until).filter(|&until| now < until);
    }

    /// After [`Reply::NotReady`], has this QP served in its turn once a receive is posted.
    /// `responder` is the other device, if it is another.
    #[cold]
    pub fn await_receive(
        &mut self,
        responder: Option<&mut Objects>,
        next_try: Instant,
        turn: &Turn,
    ) {
        let number = self.qp().attributes.dest_qp_num;
        let waker = self.waker();
        let responder = responder.unwrap_or(self.objects);
        if let Some(qp) = responder.receiving_qp(number) {
            responder.add_waiting_peer(qp, waker, next_try, turn.before_sleep);
        }
    }

    /// Leaves the whole of `request` to the backend, which completes it later, in order, with
    /// [`Objects::complete_handed_over`].
    #[inline]
    pub fn hand_over(
        &mut self,
        work: &SendWork,
        request: &Request,
        turn: &mut Turn,
    ) -> SentRequest {
        self.take_wqe(turn);
        self.objects.qps[self.id].requester.handed_over += 1;
        SentRequest::new(&work.header, request.total)
    }

    #[inline(always)]
    pub(super) fn take_wqe(&mut self, turn: &mut Turn) {
        turn.spend(Turn::WQE_COST);
        let qp = &mut self.objects.qps[self.id];
        qp.send.take();
        let state = &mut qp.requester;
        (state.offset, state.next_member, state.stall, state.retries) = Default::default();
        state.begun = state.begun.saturating_sub(1);
        state.written_ahead = 0;
    }

    /// Ends the oldest WQE. Returns how the turn ends, unless the next request can follow.
    #[inline]
    pub(super) fn finish(
        &mut self,
        header: &SendHeader,
        bytes: u32,
        status: Status,
        turn: &mut Turn,
    ) -> Option<Progress> {
        // Completions come in order, and those of the earlier sends bring the next turn.
        if self.qp().requester.handed_over > 0 {
            return Some(Progress::Idle);
        }
        if status == Status::SUCCESS {
            self.save_finished(self.id);
        }
        self.take_wqe(turn);
        let id = self.id;
        self.qps[id].requester.pace.note_message(bytes.into());
        self.complete_send(id, SentRequest::new(header, bytes), status);
        (status != Status::SUCCESS).then_some(Progress::Busy)
    }
}

/// The packet sequence number that follows a message of `bytes`. Nothing is cut into packets, but
/// they are counted as an adapter would.
#[inline(always)]
pub(super) fn next_psn(attributes: &QpAttributes, bytes: u32) -> u32 {
    psn_after(attributes.sq_psn, attributes, bytes)
}

#[inline(always)]
fn psn_after(psn: u32, attributes: &QpAttributes, bytes: u32) -> u32 {
    // The MTU was checked when it was set, and its code is its logarithm less 7.
    let packets = (bytes.saturating_sub(1) >> (attributes.path_mtu.0 + 7)) + 1;
    (psn + packets) & PSN_MASK
}

/// Where a write or a read goes.
#[inline(always)]
pub(super) fn rdma_target(header: &SendHeader) -> Remote {
    let operands: RdmaOperands = header.operands.get();
    let (addr, rkey) = (operands.remote_addr, operands.rkey);
    Remote { addr, rkey }
}

#[inline]
fn op_of(header: &SendHeader) -> Op {
    let (to, atomic) = (rdma_target(header), header.operands.get::<AtomicOperands>());
    let (rkey, old, new) = (atomic.rkey, atomic.compare_add, atomic.swap);
    let at = Remote { rkey, ..to };
    match header.opcode {
        Opcode::WRITE | Opcode::WRITE_WITH_IMM => {
            let immediate = (header.opcode == Opcode::WRITE_WITH_IMM).then_some(header.immediate);
            Op::Write { to, immediate }
        }
        Opcode::READ => Op::Read { from: to },
        Opcode::FETCH_ADD => Op::FetchAdd { at, add: old },
        Opcode::COMPARE_SWAP => Op::CompareSwap { at, old, new },
        Opcode::ATOMIC_WRITE => Op::AtomicWrite { at, value: new },
        Opcode::FLUSH => {
            let FlushOperands { length, flags, .. } = header.operands.get();
            Op::Flush {
                at: to,
                length,
                flags,
            }
        }
        Opcode::SEND_WITH_IMM => Op::Send(SendExtra::Immediate(header.immediate)),
        Opcode::SEND_WITH_INV => Op::Send(SendExtra::Invalidate(header.immediate)),
        _ => Op::Send(SendExtra::None),
    }
}
