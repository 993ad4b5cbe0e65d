//! Reliable connections: sends, RDMA writes and reads, and atomics.

use std::sync::atomic::Ordering::SeqCst;

use pvrdma_ring::Span;
use pvrdma_ring::abi::{
    Access, AtomicOperands, EventType, Opcode, QpType, RdmaOperands, Sge, Status,
};

use super::copy::{Buffer, Fault, copy};
use super::ends::Ends;
use super::requester::{Requester, Step};
use super::routes::Routes;
use super::{express, responder};
use crate::objects::Stall;
use crate::work::{Checked, RecvWork, carries_payload};
use crate::{Limits, Objects, Progress, Turn};

pub(super) fn send(
    requester: &mut Requester,
    objects: &mut Objects,
    routes: &mut Routes,
    receive: &mut RecvWork,
    turn: &mut Turn,
) -> Progress {
    routes.look_up((&objects.qps[requester.qp].attributes.path).into());
    let progress = Ends::with(objects, routes.route(), |ends| {
        let responder = find_responder(ends, routes, requester.qp);
        loop {
            if let (Ok(responder), Some((local, remote))) = (responder, ends.apart()) {
                express::send(requester, local, remote, responder, turn);
            }
            if let Some(progress) = requester.load(ends.local, turn) {
                return progress;
            }
            let step = attempt(requester, ends, responder, receive, turn);
            if let Some(progress) = requester.settle(ends.local, step, turn) {
                return progress;
            }
        }
    });
    progress.unwrap_or(Progress::Busy)
}

/// The handle of the QP at the other end, which must in turn be connected to this one.
#[inline]
fn find_responder(ends: &Ends<'_>, routes: &Routes, qp: u32) -> Result<u32, Stall> {
    let qp = &ends.local.qps[qp];
    if !ends.local.is_link_up {
        return Err(Stall::LinkDown);
    }
    if !ends.is_reachable() {
        return Err(Stall::UnknownAddress(qp.attributes.path.dgid));
    }
    let (handle, peer) = responder::find(ends.remote(), qp.attributes.dest_qp_num)
        .filter(|(_, peer)| {
            peer.kind == QpType::RC
                && peer.attributes.dest_qp_num == qp.number
                && routes.leads_here((&peer.attributes.path).into())
        })
        .ok_or(Stall::PeerNotConnected)?;
    // Each message moves both numbers on together, so they need comparing only once a turn.
    if peer.attributes.rq_psn != qp.attributes.sq_psn {
        return Err(Stall::OutOfSequence);
    }
    if ends.remote().frozen {
        return Err(Stall::PeerPaused);
    }
    Ok(handle)
}

#[inline]
fn attempt(
    requester: &mut Requester,
    ends: &mut Ends<'_>,
    responder: Result<u32, Stall>,
    receive: &mut RecvWork,
    turn: &mut Turn,
) -> Checked<Step> {
    let header = &requester.work.header;
    let pd = ends.local.qps[requester.qp].pd;
    match header.opcode {
        Opcode::FAST_REGISTER => {
            ends.local.fast_register(pd, &header.operands.get())?;
            return Ok(Step::Complete);
        }
        Opcode::LOCAL_INV => {
            ends.local.invalidate(pd, header.immediate)?;
            return Ok(Step::Complete);
        }
        _ => {}
    }
    let has_bad_result_key = match requester.check(ends.local, Limits::DEVICE.message_bytes) {
        Err(Status::LOCAL_PROTECTION) if !carries_payload(header.opcode) => true,
        checked => checked.map(|()| false)?,
    };
    // An earlier request of this turn may have overrun the responder's CQ, or found its RAM gone.
    let remote = ends.remote();
    let ready = |qp: u32| (remote.qps[qp].can_receive() && !remote.ram.is_lost()).then_some(qp);
    match responder.and_then(|qp| ready(qp).ok_or(Stall::PeerNotConnected)) {
        Ok(responder) => Exchange {
            requester,
            ends,
            responder,
            has_bad_result_key,
            receive,
            turn,
        }
        .run(),
        Err(cause) => {
            let attributes = &ends.local.qps[requester.qp].attributes;
            let paused = cause == Stall::PeerPaused;
            let until = requester.retries.unanswered(turn.now, attributes, paused);
            Ok(requester.stall(cause, until.ok_or(Status::RETRIES_EXCEEDED)?))
        }
    }
}

/// One slice of one request, between two QPs that are connected to each other.
///
/// Keys are checked afresh for each slice, since an MR may be gone by the next.
struct Exchange<'a, 'e> {
    requester: &'a mut Requester,
    ends: &'a mut Ends<'e>,
    responder: u32,
    /// An adapter meets this fault of a read or an atomic only after the responder has answered.
    has_bad_result_key: bool,
    receive: &'a mut RecvWork,
    turn: &'a mut Turn,
}

impl Exchange<'_, '_> {
    #[inline(always)]
    fn run(mut self) -> Checked<Step> {
        self.greet_responder();
        let step = match self.requester.work.header.opcode {
            Opcode::WRITE => self.one_sided(Access::REMOTE_WRITE),
            Opcode::READ => self.one_sided(Access::REMOTE_READ),
            Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => self.atomic(),
            _ => self.with_receive(),
        }?;
        if let Step::Complete = step {
            let bytes = self.requester.work.bytes();
            let attributes = &mut self.ends.local.qps[self.requester.qp].attributes;
            let psn = responder::next_psn(attributes, bytes);
            attributes.sq_psn = psn;
            let remote = self.ends.remote_mut();
            remote.qps[self.responder].attributes.rq_psn = psn;
            remote.counters.count_received(bytes);
        }
        Ok(step)
    }

    #[inline]
    fn greet_responder(&mut self) {
        let remote = self.ends.remote_mut();
        let qp = &mut remote.qps[self.responder];
        if self.requester.responder != qp.incarnation {
            (self.requester.responder, self.requester.done) = (qp.incarnation, 0);
        }
        if qp.awaits_first_message() {
            qp.established = true;
            remote.raise(EventType::COMMUNICATION_ESTABLISHED, self.responder);
        }
    }

    /// Fails the responder over a request for which it owes no completion.
    #[cold]
    fn refuse(&mut self, status: Status) -> Status {
        let event = match status {
            Status::REMOTE_ACCESS => EventType::QP_ACCESS_ERROR,
            _ => EventType::QP_REQUEST_ERROR,
        };
        self.ends.remote_mut().fail_qp(self.responder, Some(event));
        status
    }

    #[inline]
    fn remote_buffer<'b>(&'b self, sges: &'b [Sge], access: Access) -> Buffer<'b> {
        let objects = self.ends.remote();
        Buffer {
            objects,
            pd: objects.qps[self.responder].pd,
            access,
            sges,
        }
    }

    #[inline]
    fn check_qp_allows(&mut self, access: Access) -> Checked<()> {
        let allowed = self.ends.remote().qps[self.responder]
            .attributes
            .qp_access_flags;
        if allowed.contains(access) {
            Ok(())
        } else {
            Err(self.refuse(Status::REMOTE_INVALID_REQUEST))
        }
    }

    /// How many bytes to move now, and whether they are the last.
    #[inline]
    fn slice(&self) -> (u64, bool) {
        let left = self.requester.work.bytes() - self.requester.done;
        let allowance = self.turn.slice();
        (left.min(allowance), left <= allowance)
    }

    #[inline]
    fn account(&mut self, bytes: u64, last: bool) -> Step {
        self.turn.spend(bytes);
        if last {
            return Step::Complete;
        }
        self.requester.done += bytes;
        self.requester.retries = Default::default();
        Step::Again
    }

    /// What becomes of the request if either guest's RAM has been replaced with blank pages. The
    /// next attempt then finds a responder that does not answer.
    #[inline]
    fn after_lost_memory(&self) -> Option<Checked<Step>> {
        if self.ends.local.ram.is_lost() {
            Some(Err(Status::LOCAL_PROTECTION))
        } else {
            self.ends.remote().ram.is_lost().then_some(Ok(Step::Again))
        }
    }

    #[inline(always)]
    fn one_sided(&mut self, access: Access) -> Checked<Step> {
        match self.rdma(access) {
            Err(Status::REMOTE_ACCESS) => Err(self.refuse(Status::REMOTE_ACCESS)),
            step => step,
        }
    }

    /// After a remote access error, the responder has yet to be failed.
    #[inline(always)]
    fn rdma(&mut self, access: Access) -> Checked<Step> {
        self.check_qp_allows(access)?;
        let operands: RdmaOperands = self.requester.work.header.operands.get();
        let sges = [Sge {
            addr: operands.remote_addr,
            length: self.requester.work.bytes() as u32,
            lkey: operands.rkey,
        }];
        let remote = self.remote_buffer(&sges, access);
        if self.has_bad_result_key {
            return Err(match remote.permits(self.requester.work.bytes()) {
                true => Status::LOCAL_PROTECTION,
                false => Status::REMOTE_ACCESS,
            });
        }
        let (bytes, last) = self.slice();
        let (own, remote) = (
            self.requester.cursor(self.ends.local),
            remote.at(self.requester.done),
        );
        let (copied, own_fault) = if access == Access::REMOTE_READ {
            (copy(remote, own, bytes, last), Fault::Target)
        } else {
            (copy(own, remote, bytes, last), Fault::Source)
        };
        if let Some(step) = self.after_lost_memory() {
            return step;
        }
        match copied {
            Ok(()) => Ok(self.account(bytes, last)),
            Err(fault) if fault == own_fault => Err(Status::LOCAL_PROTECTION),
            Err(_) => Err(Status::REMOTE_ACCESS),
        }
    }

    #[inline(never)]
    fn atomic(&mut self) -> Checked<Step> {
        if self.requester.work.bytes() != 8 {
            return Err(Status::LOCAL_LENGTH);
        }
        self.check_qp_allows(Access::REMOTE_ATOMIC)?;
        let header = &self.requester.work.header;
        let operands: AtomicOperands = header.operands.get();
        if !operands.remote_addr.is_multiple_of(8) {
            return Err(self.refuse(Status::REMOTE_INVALID_REQUEST));
        }
        let sges = [Sge {
            addr: operands.remote_addr,
            length: 8,
            lkey: operands.rkey,
        }];
        let target = self
            .remote_buffer(&sges, Access::REMOTE_ATOMIC)
            .at(0)
            .next_span(8);
        let Some(word) = target.and_then(|span| span.double_word(0).ok()) else {
            return Err(self.refuse(Status::REMOTE_ACCESS));
        };
        if self.has_bad_result_key {
            return Err(Status::LOCAL_PROTECTION);
        }
        let mut original = if header.opcode == Opcode::FETCH_ADD {
            word.fetch_add(operands.compare_add, SeqCst)
        } else {
            word.compare_exchange(operands.compare_add, operands.swap, SeqCst, SeqCst)
                .unwrap_or_else(|unchanged| unchanged)
        }
        .to_ne_bytes();
        if let Some(step) = self.after_lost_memory() {
            return step;
        }
        let own = self.requester.cursor(self.ends.local);
        copy(Span::from(&mut original[..]).into(), own, 8, true)
            .map_err(|_| Status::LOCAL_PROTECTION)?;
        self.after_lost_memory().unwrap_or(Ok(Step::Complete))
    }

    /// A send, or a write with immediate data.
    #[inline]
    fn with_receive(&mut self) -> Checked<Step> {
        let (qp, remote) = (self.requester.qp, self.ends.remote_mut());
        if !remote.takes_its_turn(self.responder, self.turn.now)
            || !responder::take_receive(remote, self.responder, self.receive)?
        {
            return self.receiver_not_ready();
        }
        let step = if self.requester.work.header.opcode == Opcode::WRITE_WITH_IMM {
            self.write_with_receive()?
        } else {
            self.fill_receive()?
        };
        if let Ok(Step::Complete) = step {
            let work = &self.requester.work;
            let number = self.ends.local.qps[qp].number;
            let cqe = responder::completion(self.receive.wr_id, &work.header, number, work.bytes());
            self.ends
                .remote_mut()
                .complete_receive(self.responder, cqe, work.is_solicited());
        } else {
            // For the next slice, the next message, or the flush.
            self.ends.remote_mut().qps[self.responder]
                .held_receive
                .hold(self.receive);
        }
        step
    }

    /// An outer error has used the receive up. After an inner one it is still owed a completion.
    #[inline]
    fn write_with_receive(&mut self) -> Checked<Checked<Step>> {
        match self.rdma(Access::REMOTE_WRITE) {
            Err(Status::REMOTE_ACCESS) => {
                let (remote, status) = (self.ends.remote_mut(), Status::LOCAL_ACCESS);
                Err(responder::fail_receive(
                    remote,
                    self.responder,
                    self.receive,
                    status,
                ))
            }
            step => Ok(step),
        }
    }

    /// Its errors are as those of [`Self::write_with_receive`].
    #[inline]
    fn fill_receive(&mut self) -> Checked<Checked<Step>> {
        let (work, qp) = (&self.requester.work, self.responder);
        let invalidates =
            (work.header.opcode == Opcode::SEND_WITH_INV).then_some(work.header.immediate);
        let remote = self.ends.remote_mut();
        responder::check_room(remote, qp, self.receive, work.bytes())?;
        let pd = remote.qps[qp].pd;
        if invalidates.is_some_and(|key| remote.invalidatable(pd, key).is_none()) {
            return Ok(Err(self.refuse(Status::REMOTE_ACCESS)));
        }
        let (bytes, last) = self.slice();
        let own = self.requester.cursor(self.ends.local);
        let target =
            responder::buffer(self.ends.remote(), qp, self.receive).at(self.requester.done);
        let copied = copy(own, target, bytes, last);
        if let Some(step) = self.after_lost_memory() {
            return Ok(step);
        }
        let remote = self.ends.remote_mut();
        match copied {
            Ok(()) => {}
            Err(Fault::Source) => return Ok(Err(Status::LOCAL_PROTECTION)),
            Err(Fault::Target) => {
                return Err(responder::fail_receive(
                    remote,
                    qp,
                    self.receive,
                    Status::LOCAL_PROTECTION,
                ));
            }
        }
        let invalidated = match invalidates {
            Some(key) if last => remote.invalidate(pd, key),
            _ => Ok(()),
        };
        Ok(invalidated.map(|()| self.account(bytes, last)))
    }

    #[cold]
    fn receiver_not_ready(&mut self) -> Checked<Step> {
        let limit = self.ends.local.qps[self.requester.qp].attributes.rnr_retry;
        let timer = self.ends.remote().qps[self.responder]
            .attributes
            .min_rnr_timer;
        let until = self
            .requester
            .retries
            .receiver_not_ready(self.turn.now, limit, timer)
            .ok_or(Status::RNR_RETRIES_EXCEEDED)?;
        let sender = (self.ends.local.mailbox.clone(), self.requester.qp);
        (self.ends.remote_mut()).await_receive_for(
            self.responder,
            sender,
            until,
            self.turn.last_look,
        );
        Ok(self.requester.stall(Stall::NoReceive, until))
    }
}
