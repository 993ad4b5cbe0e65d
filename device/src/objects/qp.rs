//! A queue pair with all of its state, and the only code that moves it from one state to another.

use std::fmt;
use std::time::Instant;

use getset::{CopyGetters, Getters};
use pvrdma_ring::Consumer;
use pvrdma_ring::abi::{
    EventType, GSI_QPN, Gid, QpAttributes, QpState, QpType, SendFlags, SendHeader,
};
use pvrdma_ring::handshake::WakeRequest;

use super::retry::Retries;
use super::{ContextId, CqId, Objects, Pace, PdId, QpId, RecvQueue, RecvWork, SrqId, Waker};
use crate::address::Destination;
use crate::queue_pair::{Attempt, Pipeline};
use crate::saved::SavedQp;

/// A requester has no more atomics than this under way, so any that it repeats can be answered.
pub(crate) const REMEMBERED_ATOMICS: usize = 16;

type Originals = [Option<(u32, u64)>; REMEMBERED_ATOMICS];

pub(crate) enum Receives {
    Own(RecvQueue),
    Shared(SrqId),
}

/// Why a QP's oldest send makes no progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    NoReceive,
    UnknownAddress,
    PeerPaused,
    PeerNotConnected,
    OutOfSequence,
    LinkDown,
    HostSilent,
}

impl Stall {
    /// For operators. `peer` is the address that the QP is connected to.
    pub(crate) fn describe(self, peer: Gid) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            f.write_str(match self {
                Self::NoReceive => "the peer has no receive posted",
                Self::UnknownAddress => {
                    return write!(f, "nobody owns the destination address {peer}");
                }
                Self::PeerPaused => "the peer's VM is paused",
                Self::PeerNotConnected => "the peer QP is not ready or not connected to it",
                Self::OutOfSequence => "the peer QP expects another packet sequence number",
                Self::LinkDown => "the guest's NIC is down",
                Self::HostSilent => "the daemon of the peer's host does not answer",
            })
        })
    }
}

/// How far the oldest send has got. Its WQE stays in the ring until it ends, and is read afresh for
/// each attempt.
#[derive(Default)]
pub(crate) struct RequesterState {
    /// The bytes of it that the responder has.
    pub offset: u32,
    /// Earlier sends that a backend has taken over, and has yet to complete.
    pub handed_over: u32,
    /// How far a multicast has got among the members of its group, as the backend numbers them.
    pub next_member: u32,
    /// So many of the oldest WQEs have been sent with no reply, and may have been carried out.
    pub begun: u32,
    /// It was restored, perhaps from a snapshot, so its responder may have other messages under its
    /// next sequence numbers. Nothing new is sent before a probe shows that
    /// it has not, since a repeat would be taken for one of those.
    pub may_be_behind: bool,
    /// For a responder on another host.
    pub pipeline: Option<Box<Pipeline>>,
    /// How many writes, from the oldest on, have had all their bytes copied already.
    pub written_ahead: u32,
    pub stall: Option<Stall>,
    pub retries: Retries,
    /// Either end's daemon has restarted. Until then, a peer that has not answered since counts as paused.
    pub patient_until: Option<Instant>,
    pub pace: Pace,
}

impl RequesterState {
    /// Whether the responder may have some of the oldest send.
    #[inline]
    pub fn is_midway(&self) -> bool {
        self.offset > 0 || self.begun > 0 || self.written_ahead > 0
    }
}

#[derive(Default, CopyGetters)]
pub(crate) struct ResponderState {
    /// The offset at which the message under way goes on.
    pub offset: u32,
    /// Room for the receive that a message is part-way into. Allocated on first use, then kept.
    receive: Option<Box<RecvWork>>,
    #[getset(get_copy = "pub")]
    holds_receive: bool,
    /// The peer, if it sleeps until the QP's own queue has a receive.
    pub waiting_peer: Option<Waker>,
    /// The sequence numbers and results of the latest atomics, oldest first.
    pub originals: Option<Box<Originals>>,
    /// The last one that it has answered over a stream, and when.
    pub latest_attempt: Option<(Attempt, Instant)>,
    /// When a UC QP last carried out a repeat, or was restored and may have.
    pub last_repeat: Option<Instant>,
    /// It has had its "communication established" event, or on UC a repeat.
    pub is_established: bool,
    /// It has had its "last WQE reached" event.
    pub has_reached_last_wqe: bool,
}

impl ResponderState {
    /// See [`Objects::hold_receive`].
    pub fn hold(&mut self, receive: &RecvWork) {
        (**self.receive.get_or_insert_default()).clone_from(receive);
        self.holds_receive = true;
    }

    pub fn remember_original(&mut self, psn: u32, original: u64) {
        let originals = self.originals.get_or_insert_default();
        originals.rotate_left(1);
        originals[REMEMBERED_ATOMICS - 1] = Some((psn, original));
    }

    pub fn held(&self) -> Option<&RecvWork> {
        self.receive.as_deref().filter(|_| self.holds_receive)
    }

    #[inline]
    pub fn take_held(&mut self) -> Option<&RecvWork> {
        let was_held = std::mem::take(&mut self.holds_receive);
        self.receive.as_deref().filter(|_| was_held)
    }
}

#[derive(CopyGetters, Getters)]
pub struct Qp {
    /// What peers address it by.
    #[getset(get_copy = "pub")]
    pub(crate) number: u32,
    #[getset(get_copy = "pub")]
    pub(crate) kind: QpType,
    pub(crate) context: Option<ContextId>,
    #[getset(get_copy = "pub")]
    pub(crate) pd: PdId,
    pub(crate) send_cq: CqId,
    pub(crate) recv_cq: CqId,
    /// An adapter is its responder and has its connection, which therefore cannot be saved.
    #[getset(get_copy = "pub")]
    pub(crate) is_on_adapter: bool,
    pub(crate) signal_all: bool,
    /// Includes the state, the sizes and the packet sequence numbers as they are now.
    #[getset(get = "pub")]
    pub(crate) attributes: QpAttributes,
    pub(crate) send: Consumer<SendHeader>,
    pub(crate) send_wake: WakeRequest,
    pub(crate) receives: Receives,
    pub(crate) requester: RequesterState,
    pub(crate) responder: ResponderState,
    /// New after each reset.
    pub(crate) epoch: u32,
    pub(crate) saved: SavedQp,
}

impl Qp {
    #[inline]
    pub fn srq(&self) -> Option<SrqId> {
        match self.receives {
            Receives::Own(_) => None,
            Receives::Shared(srq) => Some(srq),
        }
    }

    pub fn send_ring(&self) -> &pvrdma_ring::Ring<SendHeader> {
        self.send.ring()
    }

    #[inline]
    pub fn state(&self) -> QpState {
        self.attributes.qp_state
    }

    /// Where its connection leads.
    #[inline]
    pub fn peer(&self) -> Destination {
        let (gid, mac) = (self.attributes.path.dgid, self.attributes.path.dmac);
        Destination { gid, mac }
    }

    #[inline]
    pub fn can_receive(&self) -> bool {
        matches!(
            self.state(),
            QpState::RTR | QpState::RTS | QpState::SQD | QpState::SQE
        )
    }

    /// In SQD it may still finish the messages that it has begun.
    #[inline]
    pub(crate) fn can_send(&self) -> bool {
        self.state() == QpState::RTS || (self.state() == QpState::SQD && self.requester.is_midway())
    }

    /// Whether a message would earn it the "communication established" event.
    #[inline]
    pub(crate) fn awaits_first_message(&self) -> bool {
        self.state() == QpState::RTR && !self.responder.is_established
    }

    /// Whether a send with these flags completes even when it succeeds.
    #[inline]
    pub fn signals(&self, flags: SendFlags) -> bool {
        self.signal_all || flags.contains(SendFlags::SIGNALLED)
    }
}

impl Objects {
    /// Adds `qp` under a new number.
    pub(crate) fn add_qp(&mut self, mut qp: Qp) -> crate::error::Result<QpId> {
        qp.epoch = self.next_epoch();
        if qp.kind == QpType::GSI {
            qp.number = GSI_QPN;
            return self.qps.add_at(self.gsi_handle(), qp);
        }
        let id = self.qps.add(qp)?;
        self.qps[id].number = match self.qp_handles_are_numbers {
            true => id.handle(),
            false if self.is_restoring => 0,
            false => self.qp_numbers.assign(id),
        };
        Ok(id)
    }

    /// Gives a new QP its old number, or an adapter's. False if no such QP could have that now.
    pub fn rename_qp(&mut self, id: QpId, number: u32) -> bool {
        let qp = &mut self.qps[id];
        if qp.kind == QpType::GSI {
            return number == GSI_QPN;
        }
        let is_renamed = self.qp_numbers.rename(id, qp.number, number);
        qp.number = if is_renamed { number } else { qp.number };
        is_renamed
    }

    /// A backend calls this within a command that makes or modifies the QP, which saves it.
    pub fn set_on_adapter(&mut self, id: QpId, is_on_adapter: bool) {
        self.qps[id].is_on_adapter = is_on_adapter;
    }

    pub(crate) fn remove_qp(&mut self, id: QpId) {
        self.stop_receiving(id);
        if let Some(qp) = self.qps.take(id) {
            self.qp_numbers.release(qp.number, id);
        }
    }

    /// The QP with `number`, if the device can receive for it.
    #[inline]
    pub(crate) fn receiving_qp(&self, number: u32) -> Option<QpId> {
        let id = match number {
            _ if self.qp_handles_are_numbers => self.qps.find(number).ok(),
            GSI_QPN => self.qps.find(self.gsi_handle()).ok(),
            _ => self.qp_numbers.find(number),
        };
        id.filter(|&id| self.qps[id].can_receive() && !self.qps[id].is_on_adapter)
    }

    /// Has the QP get a turn soon.
    pub fn wake_qp(&self, id: QpId) {
        self.wake_list.wake_qp(id.handle());
    }

    /// The guest has modified the QP. A move to RESET silently forgets its work and its connection.
    pub(crate) fn set_qp_attributes(&mut self, id: QpId, attributes: QpAttributes) {
        if attributes.qp_state != QpState::RESET {
            let qp = &mut self.qps[id];
            (qp.attributes, qp.requester.stall) = (attributes, None);
            return;
        }
        self.stop_receiving(id);
        let epoch = self.next_epoch();
        let qp = &mut self.qps[id];
        // A ring that left guest RAM is reported when it is next used.
        let _ = qp.send.discard(&self.ram);
        if let Receives::Own(queue) = &mut qp.receives {
            let _ = queue.ring.discard(&self.ram);
        }
        qp.attributes = QpAttributes {
            sizes: qp.attributes.sizes,
            ..QpAttributes::default()
        };
        (qp.requester, qp.responder) = Default::default();
        qp.epoch = epoch;
        qp.saved.start_at(qp.send.position());
    }

    /// Moves a QP to ERR, and has it flushed. `event` tells the guest, where no completion does.
    #[cold]
    pub fn fail_qp(&mut self, id: QpId, event: Option<EventType>) {
        let qp = &mut self.qps[id];
        if matches!(qp.state(), QpState::ERR | QpState::RESET) {
            return;
        }
        (qp.attributes.qp_state, qp.requester.stall) = (QpState::ERR, None);
        if let Some(event) = event {
            self.raise(event, id.handle());
        }
        self.save_status(id);
        self.wake_qp(id);
    }

    /// A send has failed. An unreliable QP can still receive after that.
    #[cold]
    pub(crate) fn fail_send_queue(&mut self, id: QpId) {
        let qp = &mut self.qps[id];
        if qp.kind == QpType::RC {
            self.fail_qp(id, None);
        } else if qp.state() != QpState::ERR {
            qp.attributes.qp_state = QpState::SQE;
            self.save_status(id);
        }
    }

    /// Fails a QP whose ring cannot be read or written.
    #[cold]
    pub(crate) fn break_qp(&mut self, id: QpId, cause: pvrdma_ring::Error) {
        if self.qps[id].state() != QpState::ERR {
            log::warn!(target: &self.name, "QP {} has a broken ring: {cause}", id.handle());
        }
        self.fail_qp(id, Some(EventType::QP_FATAL));
    }

    /// A QP in SQD has no send under way.
    pub(crate) fn finish_draining(&mut self, id: QpId) {
        let attributes = &mut self.qps[id].attributes;
        let was_draining = std::mem::take(&mut attributes.sq_draining) != 0;
        if was_draining && attributes.en_sqd_async_notify != 0 {
            self.raise(EventType::SQ_DRAINED, id.handle());
        }
    }

    /// Gives back to a QP's SRQ its place in the line, and the slot of a half-filled receive.
    fn stop_receiving(&mut self, id: QpId) {
        let qp = &mut self.qps[id];
        if let Some(srq) = qp.srq() {
            let held_one = qp.responder.take_held().is_some();
            self.srqs[srq].forget(id);
            if held_one && !self.is_frozen {
                self.journal_receive(id, &[]);
                self.discard_shared_receives(srq, 1);
                self.close_journal(id, self.qps[id].recv_cq);
            }
        }
    }
}
