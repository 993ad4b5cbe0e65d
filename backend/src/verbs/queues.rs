//! Making, changing and ending host QPs and SRQs.
//!
//! Each has a host CQ of its own, with room for all that it can hold. So a host CQ cannot overrun,
//! whatever the guest signals or shares, and a CQ's event names the queue to look at.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pvrdma_device::{Error, Objects, QpId, Result, SrqId, Turn};
use pvrdma_ring::Layout;
use pvrdma_ring::abi::{Access, QpAttrMask as Mask, QpAttributes, QpSizes, QpState, SendHeader};

use super::Verbs;
use super::addresses::Addresses;
use super::host::{self, Channel, QpRequest};
use super::neighbours::Neighbour;
use super::receives::Receiver;
use super::send_route::SendRoute;
use super::sends::Sender;

/// Set in the token of an SRQ and of its CQ. The rest of a token is the handle.
pub(super) const SRQ_TOKEN: usize = 1 << 31;
/// How long a command waits for the host to be done with a QP's share of an SRQ.
const LAST_WQE_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct HostCq {
    pub cq: Arc<host::Cq>,
    pub is_armed: bool,
}

impl HostCq {
    fn new(channel: &Arc<Channel>, entries: u32, token: usize) -> Result<Self> {
        let cq = host::Cq::new(channel, entries, token);
        Ok(Self {
            cq: cq.map_err(|error| creation_failed("create a CQ", error))?,
            is_armed: false,
        })
    }

    pub fn arm(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.is_armed, true) {
            true => Ok(()),
            false => self.cq.arm(),
        }
    }
}

pub(super) struct HostSrq {
    srq: Arc<host::Srq>,
    pub cq: HostCq,
    pub receiver: Receiver,
    /// The turn of any of these serves it.
    pub users: BTreeSet<QpId>,
}

/// How far a host QP has come on its way through the error state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Live,
    /// The host is flushing, and has until then for its next completion.
    Flushing(Instant),
    Flushed,
}

pub(super) struct HostQp {
    pub qp: Arc<host::Qp>,
    pub cq: HostCq,
    pub sender: Sender,
    /// Unused with an SRQ.
    pub receiver: Receiver,
    pub srq: Option<SrqId>,
    pub phase: Phase,
    /// It has been able to take from its SRQ, and the host has not said that this is over.
    pub may_hold_shared_receive: bool,
    /// The host QP was moved to ERR while the guest could not be told.
    pub was_stopped: bool,
    /// It has had no receive to flush at some time since it was last seen to be well.
    pub may_have_failed: bool,
}

impl HostQp {
    fn set_route(&mut self, addresses: &Addresses, route: SendRoute) {
        if let Some(own) = addresses.neighbour(addresses.own, self.qp.number) {
            own.set_partner(route.neighbour.as_deref());
        }
        self.sender.route = route;
    }
}

fn creation_failed(action: &'static str, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::ENOMEM) => Error::host(
            "make a queue (raise the daemon's RLIMIT_MEMLOCK, or have guests make fewer)",
            error,
        ),
        _ => Error::host(action, error),
    }
}

impl Verbs {
    pub(super) fn create_srq(&mut self, objects: &Objects, id: SrqId) -> Result<()> {
        let ((pd, depth, sges), token) = (objects.srq_shape(id), SRQ_TOKEN | id.handle() as usize);
        let srq = host::Srq::new(&self.shared.memory.pds[pd], depth, sges.max(1), token);
        let srq = HostSrq {
            srq: srq.map_err(|error| creation_failed("create an SRQ", error))?,
            cq: HostCq::new(&self.channel, depth, token)?,
            receiver: Receiver::new(depth),
            users: BTreeSet::new(),
        };
        self.srqs.insert(id, srq);
        Ok(())
    }

    fn host_sizes(&self, objects: &Objects, id: QpId) -> QpSizes {
        let (guest, adapter) = (&objects.qps()[id], &self.shared.addresses.adapter);
        let (asked, ring) = (guest.attributes().sizes, guest.send_ring());
        let (max_recv_wr, max_recv_sge) = match guest.srq() {
            None => (asked.max_recv_wr, asked.max_recv_sge.max(1)),
            Some(_) => (0, 0),
        };
        // A guest may fill its WQEs, whatever it asked for.
        let inline_room = match ring.layout() {
            Layout::Stamped => ring.stride() - size_of::<SendHeader>() as u32,
            Layout::Stock => 0,
        };
        QpSizes {
            max_send_wr: ring.entries(),
            max_recv_wr: max_recv_wr.min(adapter.cq_depth.saturating_sub(ring.entries())),
            max_send_sge: asked.max_send_sge.max(1),
            max_recv_sge,
            max_inline_data: inline_room.min(adapter.limits.inline_bytes),
        }
    }

    pub(super) fn create_qp(&mut self, objects: &mut Objects, id: QpId) -> Result<()> {
        let sizes = self.host_sizes(objects, id);
        let guest = &objects.qps()[id];
        let srq = guest.srq();
        let host_srq = srq.and_then(|srq| self.srqs.get_mut(srq));
        let entries = sizes.max_send_wr + sizes.max_recv_wr;
        let cq = HostCq::new(&self.channel, entries, id.handle() as usize)?;
        let request = QpRequest {
            kind: guest.kind(),
            pd: self.shared.memory.pds[guest.pd()].clone(),
            send_cq: cq.cq.clone(),
            recv_cq: host_srq.as_ref().map_or(&cq, |srq| &srq.cq).cq.clone(),
            srq: host_srq.as_ref().map(|srq| srq.srq.clone()),
            sizes,
        };
        let qp = host::Qp::new(request).map_err(|error| creation_failed("create a QP", error))?;
        if let Some(host_srq) = host_srq {
            host_srq.users.insert(id);
        }
        objects.renumber_qp(id, qp.number);
        let addresses = &self.shared.addresses;
        let neighbour = Neighbour::new(qp.clone(), addresses.own, addresses.device.clone(), id);
        addresses.neighbours.write().insert(qp.number, neighbour);
        addresses.member.add_qp(qp.number);
        self.by_number.insert(qp.number, id);
        let host = HostQp {
            sender: Sender::new(&qp),
            receiver: Receiver::new(sizes.max_recv_wr),
            qp,
            cq,
            srq,
            phase: Phase::Live,
            may_hold_shared_receive: false,
            was_stopped: false,
            may_have_failed: false,
        };
        self.qps.insert(id, host);
        Ok(())
    }

    pub(super) fn destroy_qp(&mut self, objects: &mut Objects, id: QpId) {
        self.drain_shared_receives(objects, id);
        self.withdraw_qp(objects, id);
    }

    /// Takes a host QP out of use. It ends when the result is dropped, or else is left in RESET.
    pub(super) fn withdraw_qp(&mut self, objects: &Objects, id: QpId) -> Option<HostQp> {
        let host = self.qps.remove(id)?;
        let (number, addresses) = (host.qp.number, &self.shared.addresses);
        addresses.member.remove_qp(number);
        drop(addresses.neighbours.write().remove(&number));
        self.by_number.remove(&number);
        // Whoever still aims at it keeps it in being, but it must be done with the guest's memory.
        if Arc::strong_count(&host.qp) > 1
            && let Err(error) = host.qp.move_to(QpState::RESET)
        {
            log::warn!(target: objects.name(), "cannot stop host QP {number}: {error}");
        }
        if let Some(srq) = host.srq.and_then(|srq| self.srqs.get_mut(srq)) {
            srq.users.remove(&id);
            // This QP may have been the one that the SRQ's next doorbell was to wake.
            if let Some(&other) = srq.users.first() {
                objects.wake_qp(other);
            }
        }
        Some(*host)
    }

    /// Providers drop the completions of a QP that is reset or destroyed, and the SRQ would lose
    /// those slots for good. So they are collected first, in the way that verbs prescribes.
    fn drain_shared_receives(&mut self, objects: &mut Objects, id: QpId) {
        let Some(host) = self.qps.get(id).filter(|_| !objects.is_frozen()) else {
            return;
        };
        let Some(srq) = host.srq else {
            return;
        };
        if host.may_hold_shared_receive && host.qp.move_to(QpState::ERR).is_ok() {
            let deadline = Instant::now() + LAST_WQE_TIMEOUT;
            loop {
                self.take_async_events(objects);
                let left = deadline.saturating_duration_since(Instant::now());
                if !self.qps[id].may_hold_shared_receive || left.is_zero() {
                    break;
                }
                let events = self.shared.addresses.context.event_fd();
                let timeout = PollTimeout::from(left.as_millis() as u16 + 1);
                // An interrupted wait is simply repeated.
                let _ = poll(&mut [PollFd::new(events, PollFlags::POLLIN)], timeout);
            }
        }
        let mut turn = Turn {
            now: Instant::now(),
            budget: u64::MAX,
            before_sleep: false,
        };
        self.poll_srq(objects, srq, &mut turn);
    }

    fn reset_qp(&mut self, objects: &mut Objects, id: QpId) -> io::Result<()> {
        self.drain_shared_receives(objects, id);
        self.qps[id].qp.move_to(QpState::RESET)?;
        // What the host has said of the old connection must not befall the next.
        self.take_async_events(objects);
        if let Some(host) = self.qps.get_mut(id) {
            while self.shared.completions.poll(&host.cq.cq)? > 0 {}
            host.sender.abandon(objects, id, QpState::RESET);
            host.receiver.abandon(objects, id, QpState::RESET);
            host.set_route(&self.shared.addresses, SendRoute::default());
            (host.phase, host.may_hold_shared_receive) = (Phase::Live, false);
            host.was_stopped = false;
        }
        Ok(())
    }

    /// The host QP stays in RTS through SQD, and through an SQE that it has not caused itself: it is
    /// enough to give it no sends.
    pub(super) fn change_qp(
        &mut self,
        objects: &mut Objects,
        id: QpId,
        mask: Mask,
        wanted: &QpAttributes,
    ) -> Result<()> {
        let refused = |error| Error::host("modify the QP", error);
        if wanted.qp_state == QpState::RESET {
            return self.reset_qp(objects, id).map_err(refused);
        }
        let Some(host) = self.qps.get_mut(id) else {
            return Ok(());
        };
        let addresses = &mut self.shared.addresses;
        let mut mask = mask - Mask::CUR_STATE - Mask::SQD_NOTIFY - Mask::PATH_MIG_STATE;
        let mut attributes = QpAttributes {
            port_num: addresses.adapter.port,
            qp_access_flags: wanted.qp_access_flags
                & (Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
            ..*wanted
        };
        match (objects.qps()[id].state(), wanted.qp_state) {
            (_, QpState::ERR) => {
                host.start_flushing(Instant::now());
                return Ok(());
            }
            (QpState::RTS | QpState::SQD | QpState::SQE, _) => {
                mask -= Mask::STATE;
                if mask.is_empty() && !host.sender.has_failed {
                    return Ok(());
                } else if !(Mask::ACCESS | Mask::MIN_RNR_TIMER | Mask::QKEY).contains(mask) {
                    return Err(Error::Unsupported("changing a drained QP's path or timers"));
                }
                attributes.qp_state = QpState::RTS;
            }
            _ => {}
        }
        let planned = mask
            .contains(Mask::PATH)
            .then(|| SendRoute::connect(addresses, objects, id, &mut attributes))
            .transpose()
            .map_err(|error| Error::host("find its own GID (restore that address)", error))?;
        let route = planned.as_ref().map(|(_, route)| route);
        (host.qp.modify(mask | Mask::STATE, &attributes, route)).map_err(refused)?;
        if let Some((planned, _)) = planned {
            host.set_route(addresses, planned);
        }
        host.sender.has_failed = false;
        host.may_hold_shared_receive |= host.srq.is_some() && wanted.qp_state == QpState::RTR;
        Ok(())
    }
}
