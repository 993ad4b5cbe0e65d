//! Handing a guest's sends to the host, and their completions back.

use std::sync::Arc;

use pvrdma_device::{
    Objects, Op, Progress, QpId, Reply, Request, Requester, SentRequest, Service, Turn,
};
use pvrdma_ring::abi::{Access, Cqe, Opcode, QpState, Sge, Status};

use super::SharedByQueues;
use super::host::{self, Ah, BounceBuffer, Target};
use super::physical::log_filled;
use super::posted_sends::PostedSends;
use super::receives::Receiver;
use super::send_route::{NotNow, SendRoute};
use super::windows::{KeyChange, Windows};

/// The most sends in one post.
const LIST_LENGTH: usize = 32;

/// What goes with a send until it completes.
enum Extra {
    None,
    /// It must outlive the send.
    Ah {
        _held: Arc<Ah>,
    },
    KeyChange(KeyChange),
    /// Those of a kernel's read or atomic, for the dirty log.
    Results(Box<[Sge]>),
}

pub(super) struct Sender {
    posted: PostedSends<(SentRequest, Extra)>,
    pub route: SendRoute,
    /// For inline data, if the host QP has no room for it.
    bounce: Option<BounceBuffer>,
    /// The host has failed a send, so none after it has succeeded.
    pub has_failed: bool,
}

impl Sender {
    pub fn new(qp: &host::Qp, bounce: Option<BounceBuffer>) -> Self {
        Self {
            posted: PostedSends::new(qp.made_from.sizes.max_send_wr),
            route: SendRoute::default(),
            bounce,
            has_failed: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    /// Posts what the guest has added to its send queue.
    #[inline]
    pub fn forward(
        &mut self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        (id, qp): (QpId, &host::Qp),
        mut receiver: Option<&mut Receiver>,
        turn: &mut Turn,
    ) -> Progress {
        let mut requester = match objects.requester(id, turn.now) {
            Ok(requester) => requester,
            Err(progress) => return progress,
        };
        self.route.begin_turn();
        let progress = loop {
            let request = match requester.next_request(&mut shared.send, turn) {
                Ok(request) => request,
                Err(progress) => break progress,
            };
            let added = match shared.send.changed_key() {
                None => self.add_to_post_list(shared, &mut requester, qp, &request, turn),
                Some(key) => {
                    // A bind is posted at once, and what is in the list goes as any list does.
                    if shared.send_list.len() > 0 {
                        self.post(
                            shared,
                            &mut requester,
                            (id, qp),
                            receiver.as_deref_mut(),
                            turn,
                        );
                    }
                    self.change_key(shared, &mut requester, qp, (&request, key), turn)
                }
            };
            match added {
                Ok(()) if shared.send_list.len() == LIST_LENGTH => self.post(
                    shared,
                    &mut requester,
                    (id, qp),
                    receiver.as_deref_mut(),
                    turn,
                ),
                Ok(()) => {}
                Err(NotNow::Answered(reply)) => {
                    if let Some(progress) = requester.on_reply(&shared.send, &request, reply, turn)
                    {
                        break progress;
                    }
                }
                Err(NotNow::Later(progress)) => break progress,
            }
        };
        if shared.send_list.len() > 0 {
            self.post(shared, &mut requester, (id, qp), receiver, turn);
        }
        progress
    }

    /// The last of a list is always signalled, so the host never holds a send that ends unseen.
    fn post(
        &mut self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        (id, qp): (QpId, &host::Qp),
        receiver: Option<&mut Receiver>,
        turn: &Turn,
    ) {
        // A send may tell the peer of a receive that was posted just before it.
        if let Some(receiver) = receiver.filter(|_| objects.qps()[id].state() != QpState::ERR) {
            receiver.forward(
                shared,
                objects,
                (id, qp),
                &mut super::unlimited_turn(turn.now),
            );
        }
        shared.send_list.signal();
        self.posted.note_signal();
        if let Err(error) = shared.send_list.post(qp) {
            super::host_failed(objects, id, "post sends", &error);
        }
    }

    /// The device has registered or invalidated the fast MR with `key`, and its window is to follow.
    fn change_key(
        &mut self,
        shared: &mut SharedByQueues,
        requester: &mut Requester<'_>,
        qp: &host::Qp,
        (request, key): (&Request, u32),
        turn: &mut Turn,
    ) -> Result<(), NotNow> {
        let (work, id, pd) = (&shared.send, requester.id(), requester.qp().pd());
        let mr = (requester.named_by(key)).filter(|&mr| requester.mrs()[mr].pd() == pd);
        let mr = mr.ok_or(NotNow::Answered(Reply::Refused(Status::MEMORY_BIND)))?;
        let (windows, physical) = shared.memory.windows_and_physical(pd);
        // rxe checks a window's key, and not its bounds.
        let physical = physical.filter(|_| !shared.addresses.adapter.is_rxe());
        let registers = work.header().opcode == Opcode::FAST_REGISTER;
        let step = windows.plan(requester, (mr, registers), physical, turn.now)?;
        let step = step.ok_or(NotNow::Answered(Reply::Done))?;
        let change = Extra::KeyChange(windows.change_of(mr, &step));
        let (wr_id, _) =
            (self.posted).push((requester.hand_over(work, request, turn), change), true);
        let (list, send) = (&mut shared.send_list, (wr_id, work.header().send_flags));
        if let Err(error) = windows.post((requester, id), (mr, step), (list, qp), send) {
            super::host_failed(requester, id, "bind a window", &error);
        }
        list.signal();
        Ok(())
    }

    /// Checks all that the host could refuse at once, since providers differ in how they do.
    #[inline]
    fn add_to_post_list(
        &mut self,
        shared: &mut SharedByQueues,
        requester: &mut Requester<'_>,
        qp: &host::Qp,
        request: &Request,
        turn: &mut Turn,
    ) -> Result<(), NotNow> {
        let SharedByQueues {
            memory,
            addresses,
            background,
            send: work,
            send_list: list,
            ..
        } = shared;
        let refused = |status| NotNow::Answered(Reply::Refused(status));
        // The responder would say so, but some providers fail the whole list instead.
        if let Op::FetchAdd { at, .. } | Op::CompareSwap { at, .. } = request.op
            && !at.addr.is_multiple_of(8)
        {
            return Err(refused(Status::REMOTE_INVALID_REQUEST));
        }
        let (mut sges, mut count) = ([Sge::default(); pvrdma_device::MAX_SGES], 0);
        let mut access = Access::empty();
        access.set(Access::LOCAL_WRITE, !work.carries_payload());
        // To some adapters a length of 0 means 2 GiB.
        for sge in work.sges().iter().filter(|sge| sge.length > 0) {
            let translated = memory.translate(requester, requester.qp().pd(), sge, access);
            // The host is left to refuse a result's buffer, which it does after the remote key.
            let deferred = (!access.is_empty()).then(|| memory.forbidden(sge.length));
            sges[count] = translated
                .or(deferred)
                .ok_or(refused(Status::LOCAL_PROTECTION))?;
            count += 1;
        }
        let target = match &request.service {
            Service::Connected { .. } => self
                .route
                .connected(addresses, requester, turn.now)
                .map(|()| None)?,
            Service::Unreliable { .. } => return Err(refused(Status::LOCAL_QP_OPERATION)),
            Service::Datagram(envelope) => Some((self.route).datagram(
                (addresses, background),
                requester,
                qp,
                (request.to, envelope),
                turn.now,
            )?),
        };
        let is_signalled = requester.qp().signals(work.header().send_flags);
        let extra = match &target {
            Some(Target { ah, .. }) => Extra::Ah { _held: ah.clone() },
            None if !work.carries_payload() && requester.is_kernel_pd(requester.qp().pd()) => {
                Extra::Results(work.sges().into())
            }
            None => Extra::None,
        };
        let (id, signal) = (self.posted).push(
            (requester.hand_over(work, request, turn), extra),
            is_signalled,
        );
        list.push(id, work.header(), target.as_ref());
        match (work.inline_data(), &mut self.bounce) {
            (Some(bytes), None) => list.set_inline(bytes),
            (Some(bytes), Some(bounce)) => list.set_sges(bounce.store(id, bytes).as_slice()),
            (None, _) => list.set_sges(&sges[..count]),
        }
        if signal {
            list.signal();
        }
        Ok(())
    }

    /// Passes on the host's completion of a send, which also stands for all before it.
    #[inline]
    pub fn complete(&mut self, windows: &mut Windows, objects: &mut Objects, id: QpId, cqe: &Cqe) {
        let Some(count) = self.posted.finished_by(cqe.wr_id) else {
            objects.counters_mut().stale_completions += 1;
            return;
        };
        let earlier = if self.has_failed {
            Status::FLUSHED
        } else {
            Status::SUCCESS
        };
        for _ in 1..count {
            self.complete_oldest(windows, objects, id, earlier);
        }
        self.has_failed |= cqe.status != Status::SUCCESS;
        self.complete_oldest(windows, objects, id, cqe.status);
    }

    #[inline]
    fn complete_oldest(
        &mut self,
        windows: &mut Windows,
        objects: &mut Objects,
        id: QpId,
        status: Status,
    ) {
        if let Some((sent, extra)) = self.posted.pop() {
            match extra {
                Extra::KeyChange(change) => windows.complete(objects, change, status),
                Extra::Results(sges)
                    if status == Status::SUCCESS && objects.ram().store_log().is_some() =>
                {
                    log_filled(objects, &sges, u32::MAX);
                }
                _ => {}
            }
            objects.complete_handed_over(id, sent, status);
        }
    }

    /// Gives up on the host. The sends are flushed, unless the QP is being reset.
    pub fn abandon(&mut self, windows: &mut Windows, objects: &mut Objects, id: QpId, to: QpState) {
        while !self.is_empty() {
            match to {
                QpState::RESET => {
                    if let Some((_, Extra::KeyChange(change))) = self.posted.pop() {
                        windows.complete(objects, change, Status::FLUSHED);
                    }
                }
                _ => self.complete_oldest(windows, objects, id, Status::FLUSHED),
            }
        }
        self.has_failed = false;
    }
}
