//! Queue pairs.

use std::fmt;

use pvrdma_ring::abi::{
    EventType, GSI_QPN, Gid, QpAttributes, QpState, QpType, SendFlags, SendHeader,
};
use pvrdma_ring::handshake::WakeRequest;
use pvrdma_ring::{Consumer, GuestRam};

use super::{Objects, RecvQueue};
use crate::AddressSet;
use crate::work::RecvWork;

#[derive(Debug)]
pub enum Receives {
    Own(RecvQueue),
    /// The handle of an SRQ.
    Shared(u32),
}

/// Why a QP's oldest send makes no progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    NoReceive,
    UnknownAddress(Gid),
    PeerPaused,
    PeerNotConnected,
    OutOfSequence,
    LinkDown,
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoReceive => f.write_str("the peer has no receive posted"),
            Self::UnknownAddress(gid) => write!(f, "nobody owns the destination address {gid}"),
            Self::PeerPaused => f.write_str("the peer's VM is paused"),
            Self::PeerNotConnected => {
                f.write_str("the peer QP is not ready or not connected to it")
            }
            Self::OutOfSequence => {
                f.write_str("the peer QP expects another packet sequence number")
            }
            Self::LinkDown => f.write_str("the guest's NIC is down"),
        }
    }
}

/// The receive that a message is part-way into: taken from its queue, not yet retired.
#[derive(Debug, Default)]
pub struct HeldReceive {
    /// Allocated on first use, then kept.
    work: Option<Box<RecvWork>>,
    is_held: bool,
}

impl HeldReceive {
    pub fn hold(&mut self, receive: &RecvWork) {
        (**self.work.get_or_insert_default()).clone_from(receive);
        self.is_held = true;
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.is_held
    }

    #[inline]
    pub fn take(&mut self) -> Option<&RecvWork> {
        let was_held = std::mem::take(&mut self.is_held);
        self.work.as_deref().filter(|_| was_held)
    }
}

#[derive(Debug)]
pub struct Qp {
    /// What peers address it by.
    pub number: u32,
    pub kind: QpType,
    pub context: u32,
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub signal_all: bool,
    /// Includes the state and the sizes.
    pub attributes: QpAttributes,
    pub send: Consumer<SendHeader>,
    pub send_wake: WakeRequest,
    pub receives: Receives,
    pub held_receive: HeldReceive,
    /// Unique in the daemon, and new after each reset, so that half a message is never continued
    /// into another connection.
    pub incarnation: u64,
    /// It has had its "communication established" event.
    pub established: bool,
    /// It has had its "last WQE reached" event.
    pub last_wqe_reached: bool,
    pub stall: Option<Stall>,
    /// Where its datagrams may go.
    pub reach: AddressSet,
}

impl Qp {
    #[inline]
    pub fn state(&self) -> QpState {
        self.attributes.qp_state
    }

    #[inline]
    pub fn can_receive(&self) -> bool {
        matches!(
            self.state(),
            QpState::RTR | QpState::RTS | QpState::SQD | QpState::SQE
        )
    }

    /// Whether a message would earn it the "communication established" event.
    #[inline]
    pub fn awaits_first_message(&self) -> bool {
        self.state() == QpState::RTR && !self.established
    }

    /// Whether a send with these flags completes even when it succeeds.
    #[inline]
    pub fn signals(&self, flags: SendFlags) -> bool {
        self.signal_all || flags.contains(SendFlags::SIGNALLED)
    }

    pub fn new_incarnation() -> u64 {
        use std::sync::atomic::{AtomicU64, Ordering};
        static NEXT: AtomicU64 = AtomicU64::new(1);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }

    fn discard_rings(&mut self, ram: &GuestRam) {
        // A ring that left guest RAM is reported when it is next used.
        let _ = self.send.discard(ram);
        if let Receives::Own(queue) = &mut self.receives {
            let _ = queue.ring.discard(ram);
        }
    }
}

impl Objects {
    /// Adds `qp` under a new number.
    pub fn add_qp(&mut self, qp: Qp) -> crate::Result<u32> {
        if qp.kind == QpType::GSI {
            let number = GSI_QPN;
            return self.qps.insert_at(self.gsi_handle(), Qp { number, ..qp });
        }
        let handle = self.qps.insert(qp)?;
        self.qps[handle].number = match self.qp_handles_are_numbers {
            true => handle,
            false => self.qp_numbers.assign(handle),
        };
        Ok(handle)
    }

    /// Gives a QP the number that a host's device has chosen.
    pub(crate) fn renumber_qp(&mut self, handle: u32, number: u32) {
        let old = std::mem::replace(&mut self.qps[handle].number, number);
        self.qp_numbers.release(old, handle);
    }

    pub fn remove_qp(&mut self, handle: u32) {
        if let Some(qp) = self.qps.remove(handle) {
            self.qp_numbers.release(qp.number, handle);
        }
    }

    /// The handle of the QP to which the device gave `number`. That QP may be gone.
    #[inline]
    pub(crate) fn qp_handle(&self, number: u32) -> Option<u32> {
        match number {
            _ if self.qp_handles_are_numbers => Some(number),
            GSI_QPN => Some(self.gsi_handle()),
            _ => self.qp_numbers.find(number),
        }
    }

    /// Moves a QP to ERR, and has it flushed. `event` tells the guest, where no completion does.
    #[cold]
    pub fn fail_qp(&mut self, handle: u32, event: Option<EventType>) {
        let qp = &mut self.qps[handle];
        if matches!(qp.state(), QpState::ERR | QpState::RESET) {
            return;
        }
        qp.attributes.qp_state = QpState::ERR;
        qp.stall = None;
        if let Some(event) = event {
            self.raise(event, handle);
        }
        self.mailbox.post(handle);
    }

    /// A send has failed. A datagram QP can still receive after that.
    #[cold]
    pub fn fail_send_queue(&mut self, handle: u32) {
        let qp = &mut self.qps[handle];
        if qp.kind == QpType::RC {
            self.fail_qp(handle, None);
        } else if qp.state() != QpState::ERR {
            qp.attributes.qp_state = QpState::SQE;
        }
    }

    /// Fails a QP whose ring cannot be read or written.
    #[cold]
    pub fn break_qp(&mut self, handle: u32, cause: pvrdma_ring::Error) {
        if self.qps[handle].state() != QpState::ERR {
            log::warn!(target: &self.name, "QP {handle} has a broken ring: {cause}");
        }
        self.fail_qp(handle, Some(EventType::QP_FATAL));
    }

    /// A QP in SQD has no send under way.
    pub fn finish_draining(&mut self, handle: u32) {
        let attributes = &mut self.qps[handle].attributes;
        let was_draining = std::mem::take(&mut attributes.sq_draining) != 0;
        if was_draining && attributes.en_sqd_async_notify != 0 {
            self.raise(EventType::SQ_DRAINED, handle);
        }
    }

    /// Silently forgets a QP's work and its connection.
    pub fn reset_qp(&mut self, handle: u32) {
        self.stop_receiving(handle);
        let qp = &mut self.qps[handle];
        qp.discard_rings(&self.ram);
        qp.attributes = QpAttributes {
            sizes: qp.attributes.sizes,
            ..QpAttributes::default()
        };
        qp.incarnation = Qp::new_incarnation();
        (qp.established, qp.last_wqe_reached, qp.stall) = (false, false, None);
    }

    /// Gives up a half-filled receive with no completion, and whatever waits for the next one. An
    /// SRQ gets its slot back.
    pub fn stop_receiving(&mut self, handle: u32) {
        let qp = &mut self.qps[handle];
        if qp.kind == QpType::GSI {
            self.gsi_backlog = Default::default();
        }
        let held_one = qp.held_receive.take().is_some();
        if let Receives::Shared(srq) = qp.receives {
            let srq = &mut self.srqs[srq];
            srq.line.leave(handle);
            if held_one && !self.frozen {
                let _ = srq.queue.ring.retire(&self.ram, 1);
            }
        }
    }
}
