//! Making and changing host QPs and SRQs.
//!
//! Each has a host CQ of its own, with room for all that it can hold. So a host CQ cannot overrun,
//! whatever the guest signals or shares, and a CQ's event names the queue to look at.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use pvrdma_device::{Destination, Error, Objects, Qp, QpId, Result, SrqId};
use pvrdma_ring::Layout;
use pvrdma_ring::abi::{QpAttrMask as Mask, QpAttributes, QpSizes, QpState, QpType, SendHeader};

use super::Verbs;
use super::datagrams::Arrivals;
use super::host::{self, BounceBuffer, Channel, QpRequest};
use super::neighbours::Neighbour;
use super::paths::Obstacle;
use super::receives::Receiver;
use super::send_route::SendRoute;
use super::sends::Sender;
use super::windows::Window;

/// Set in the token of an SRQ and of its CQ. The rest of a token is the handle.
pub(super) const SRQ_TOKEN: usize = 1 << 31;

pub(super) struct HostCq {
    pub cq: Arc<host::Cq>,
    pub is_armed: bool,
}

impl HostCq {
    fn new(channel: &Arc<Channel>, entries: u32) -> Result<Self> {
        let cq = host::Cq::new(channel, entries);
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
    /// It is about to be moved there.
    Stopping,
    /// The host is flushing, and has until then for its next completion.
    Flushing(Instant),
    Flushed,
}

pub(super) struct HostQp {
    /// Once it is destroyed: those that are still bound with it, which must go first.
    pub windows: Vec<Window>,
    pub qp: Arc<host::Qp>,
    pub cq: HostCq,
    pub sender: Sender,
    /// Only for an RC QP with no SRQ.
    pub receiver: Receiver,
    /// Only for a UD QP.
    pub arrivals: Option<Arrivals>,
    /// Only for an RC QP.
    pub srq: Option<SrqId>,
    pub phase: Phase,
    /// Whether the move to ERR has worked. Whoever needs it done does it, or waits for it here.
    pub stop: Arc<OnceLock<bool>>,
    /// It has been able to take from its SRQ, and the host has not said that this is over.
    pub may_hold_shared_receive: bool,
    /// The host QP was moved to ERR while the guest could not be told.
    pub was_stopped: bool,
    /// It has had no receive to flush at some time since it was last seen to be well.
    pub may_have_failed: bool,
    /// It has not left RESET since it went back there.
    pub was_reset: bool,
}

/// The outcome of a change to a host QP, with the route that it was given, if any.
struct Modified(io::Result<()>, Option<SendRoute>);

/// Whether the QP's path depends on its peer. Any other with a host QP is on the adapter for life.
pub(super) fn has_choice(qp: &Qp) -> bool {
    qp.kind() == QpType::RC && qp.srq().is_none()
}

/// On some adapters inline data takes its room from the send queue's depth. Where both cannot be
/// had, the QP gets its depth, and the data goes by way of a buffer.
fn make_qp(mut request: QpRequest) -> io::Result<(Arc<host::Qp>, Option<BounceBuffer>)> {
    let inline_bytes = request.sizes.max_inline_data;
    match host::Qp::new(request.clone()) {
        Err(error) if inline_bytes > 0 && error.raw_os_error() == Some(libc::EINVAL) => {
            request.sizes.max_inline_data = 0;
            let bounce = BounceBuffer::new(&request.pd, request.sizes.max_send_wr, inline_bytes)?;
            Ok((host::Qp::new(request)?, Some(bounce)))
        }
        made => Ok((made?, None)),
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
        let (guest_pd, depth, sges) = objects.srq_shape(id);
        // On the adapter it would be closed to neighbours, and to hosts that have none.
        if self.may_do_without() || self.shared.memory.obstacle(guest_pd).is_some() {
            return Ok(());
        }
        let (pd, channel) = (self.host_pd(objects, guest_pd)?, self.channel.clone());
        let (srq, cq) = self.commands.run(move || -> Result<_> {
            let srq = host::Srq::new(&pd, depth, sges.max(1));
            let srq = srq.map_err(|error| creation_failed("create an SRQ", error))?;
            Ok((srq, HostCq::new(&channel, depth)?))
        })??;
        let token = SRQ_TOKEN | id.handle() as usize;
        srq.set_token(token);
        cq.cq.set_token(token);
        let host = HostSrq {
            srq,
            cq,
            receiver: Receiver::new(Some(id), depth),
            users: BTreeSet::new(),
        };
        self.srqs.insert(id, host);
        self.shared.memory.note_srq(guest_pd);
        Ok(())
    }

    fn host_sizes(&self, objects: &Objects, id: QpId) -> QpSizes {
        let (guest, adapter) = (&objects.qps()[id], &self.shared.addresses.adapter);
        let (asked, ring) = (guest.attributes().sizes, guest.send_ring());
        let (max_recv_wr, max_recv_sge) = match (guest.kind(), guest.srq()) {
            (QpType::UD, None) => (asked.max_recv_wr, 1),
            (QpType::UD, Some(srq)) => {
                (objects.srq_shape(srq).1.min(adapter.limits.queue_depth), 1)
            }
            (_, None) => (asked.max_recv_wr, asked.max_recv_sge.max(1)),
            (_, Some(_)) => (0, 0),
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
        let obstacle = match self.obstacle_to_new_qp(objects, id)? {
            Some(obstacle) => obstacle,
            None => match self.create_host_qp(objects, id) {
                Ok(()) => return Ok(()),
                Err(error) => self.do_without(objects, error, Obstacle::Refused)?,
            },
        };
        self.rule_out_adapter(objects, id, obstacle);
        Ok(())
    }

    fn create_host_qp(&mut self, objects: &mut Objects, id: QpId) -> Result<()> {
        self.shared.background.start()?;
        let sizes = self.host_sizes(objects, id);
        let guest = &objects.qps()[id];
        let srq = guest.srq().filter(|_| guest.kind() == QpType::RC);
        let shared = srq.and_then(|srq| self.srqs.get(srq));
        let shared = shared.map(|srq| (srq.srq.clone(), srq.cq.cq.clone()));
        let (kind, pd) = (guest.kind(), self.host_pd(objects, guest.pd())?);
        self.prepare_for_queue(objects, guest.pd())?;
        if srq.is_some() {
            self.prepare_for_queue(objects, objects.recv_pd(id))?;
        }
        let (arrival_bytes, ram_bytes) = (self.arrival_bytes.clone(), objects.ram().size());
        let (channel, addresses) = (self.channel.clone(), &self.shared.addresses);
        let needed_port =
            (self.may_do_without()).then(|| (addresses.context.clone(), addresses.adapter.port));
        let mtu = addresses.adapter.limits.mtu;
        let (qp, cq, bounce, arrivals) = self.commands.run(move || -> Result<_> {
            if needed_port.is_some_and(|(context, port)| !context.is_active(port)) {
                return Err(Error::host(
                    "use its port",
                    io::ErrorKind::NetworkDown.into(),
                ));
            }
            let arrivals = (kind == QpType::UD)
                .then(|| Arrivals::new(&pd, (sizes.max_recv_wr, mtu), &arrival_bytes, ram_bytes))
                .transpose()
                .map_err(|error| creation_failed("make room for datagrams", error))?;
            let sizes = QpSizes {
                max_recv_wr: arrivals.as_ref().map_or(sizes.max_recv_wr, |it| it.count),
                ..sizes
            };
            let cq = HostCq::new(&channel, sizes.max_send_wr + sizes.max_recv_wr)?;
            let (srq, srq_cq) = shared.unzip();
            let made = make_qp(QpRequest {
                kind,
                pd,
                send_cq: cq.cq.clone(),
                recv_cq: srq_cq.unwrap_or_else(|| cq.cq.clone()),
                srq,
                sizes,
            });
            let (qp, bounce) = made.map_err(|error| creation_failed("create a QP", error))?;
            Ok((qp, cq, bounce, arrivals))
        })??;
        if !objects.rename_qp(id, qp.number) {
            self.commands.discard((qp, cq, bounce, arrivals));
            let (pd, channel) = (self.shared.memory.spare_pd.clone(), self.channel.clone());
            let make = move || host::Qp::of_shape(&pd, &host::Cq::new(&channel, 2)?, (1, 1, 0));
            return Err(self.commands.skip_names(make));
        }
        cq.cq.set_token(id.handle() as usize);
        if let Some(srq) = srq.and_then(|srq| self.srqs.get_mut(srq)) {
            srq.users.insert(id);
        } else if let Some(srq) = objects.qps()[id].srq() {
            // The device is its consumer from now on.
            self.commands.discard(self.srqs.remove(srq));
        }
        let addresses = &self.shared.addresses;
        let neighbour = Neighbour::new(qp.clone(), addresses.own, addresses.device.clone(), id);
        addresses.neighbours.write().insert(qp.number, neighbour);
        addresses.local.member.add_qp(qp.number);
        self.by_number.insert(qp.number, id);
        let host = HostQp {
            windows: Vec::new(),
            sender: Sender::new(&qp, bounce),
            receiver: Receiver::new(
                None,
                if arrivals.is_some() {
                    0
                } else {
                    sizes.max_recv_wr
                },
            ),
            arrivals,
            qp,
            cq,
            srq,
            phase: Phase::Live,
            stop: Arc::default(),
            may_hold_shared_receive: false,
            was_stopped: false,
            may_have_failed: false,
            was_reset: false,
        };
        self.qps.insert(id, host);
        self.set_on_adapter(objects, id, !has_choice(&objects.qps()[id]));
        Ok(())
    }

    pub(super) fn set_on_adapter(&mut self, objects: &mut Objects, id: QpId, is_on: bool) {
        let qp = &objects.qps()[id];
        if qp.is_on_adapter() != is_on {
            (self.shared.memory).count_user(qp.pd(), if is_on { 1 } else { -1 });
            objects.set_on_adapter(id, is_on);
        }
    }

    /// A host QP that has the choice stays in RESET until its peer is known.
    pub(super) fn change_qp(
        &mut self,
        objects: &mut Objects,
        id: QpId,
        mask: Mask,
        wanted: &QpAttributes,
    ) -> Result<()> {
        let qp = &objects.qps()[id];
        let (kind, is_on_adapter) = (qp.kind(), qp.is_on_adapter());
        if self.obstacles.get(id).is_some() {
            let is_cut_off = kind == QpType::UD && !self.may_do_without();
            return match wanted.qp_state {
                QpState::RTR if is_cut_off => Err(Error::Invalid(
                    "a restored UD QP cannot have its number on the adapter; make a new one",
                )),
                _ => Ok(()),
            };
        } else if let Some(modified) = self.commands.take_outcome() {
            let finished = self.finish_change(objects, id, wanted, modified);
            return finished.or_else(|error| match is_on_adapter {
                true => Err(error),
                false => self.connect_without(objects, id, error),
            });
        }
        let connects = kind == QpType::RC && wanted.qp_state == QpState::RTR;
        if connects && let Some(obstacle) = self.obstacle_to_connection(objects, id, wanted)? {
            if is_on_adapter {
                return Err(Error::Invalid(
                    "the QP's SRQ is on the adapter, which its peer cannot use; if the peer was \
                     restored, it needs a new PD",
                ));
            }
            self.rule_out_adapter(objects, id, obstacle);
            return Ok(());
        }
        match is_on_adapter {
            true => self.change_host_qp(objects, id, mask, wanted),
            false if connects => (self.change_host_qp(objects, id, mask, wanted))
                .or_else(|error| self.connect_without(objects, id, error)),
            false => Ok(()),
        }
    }

    fn connect_without(&mut self, objects: &Objects, id: QpId, error: Error) -> Result<()> {
        let obstacle = self.do_without(objects, error, Obstacle::NoRoute)?;
        self.rule_out_adapter(objects, id, obstacle);
        Ok(())
    }

    /// The host QP stays in RTS through SQD, and through an SQE that it has not caused itself: it is
    /// enough to give it no sends.
    fn change_host_qp(
        &mut self,
        objects: &mut Objects,
        id: QpId,
        mask: Mask,
        wanted: &QpAttributes,
    ) -> Result<()> {
        if wanted.qp_state == QpState::RESET {
            return self.reset_qp(objects, id);
        }
        let qp = self.qps[id].qp.clone();
        if wanted.qp_state == QpState::ERR {
            // The guest has its response only after this has run.
            self.commands.queue(self.qps[id].stopping());
            return Ok(());
        }
        self.forward_receives(objects, id);
        let (host, addresses) = (&self.qps[id], &mut self.shared.addresses);
        let mut mask = mask - Mask::CUR_STATE - Mask::SQD_NOTIFY - Mask::PATH_MIG_STATE;
        let mut attributes = QpAttributes {
            port_num: addresses.adapter.port,
            qp_access_flags: wanted.qp_access_flags & host::REMOTE_RIGHTS,
            ..*wanted
        };
        if let QpState::RTS | QpState::SQD | QpState::SQE = objects.qps()[id].state() {
            mask -= Mask::STATE;
            if mask.is_empty() && !host.sender.has_failed {
                return Ok(());
            } else if !(Mask::ACCESS | Mask::MIN_RNR_TIMER | Mask::QKEY).contains(mask) {
                return Err(Error::Unsupported("changing a drained QP's path or timers"));
            }
            attributes.qp_state = QpState::RTS;
        }
        if mask.contains(Mask::PATH_MTU) {
            attributes.path_mtu = addresses.path_mtu(objects, wanted.path_mtu);
        }
        if let Some(cm) = &addresses.cm {
            cm.apply_terms(&mut attributes);
        }
        // Nothing here can wait for another host's daemon to post a receive that its guest has.
        if host.sender.route.neighbour.is_none() {
            attributes.rnr_retry = attributes.rnr_retry.max(1);
        }
        let planned = mask
            .contains(Mask::PATH)
            .then(|| SendRoute::connect(addresses, objects, id, &mut attributes))
            .transpose()
            .map_err(|error| Error::host("find its own GID (restore that address)", error))?;
        let is_in_reset = !objects.qps()[id].is_on_adapter();
        Err(self.commands.defer(move || {
            let (planned, route) = planned.unzip();
            let prepared = if is_in_reset {
                qp.initialise(&attributes)
            } else {
                Ok(())
            };
            let result =
                prepared.and_then(|()| qp.modify(mask | Mask::STATE, &attributes, route.as_ref()));
            Modified(result, planned)
        }))
    }

    fn finish_change(
        &mut self,
        objects: &mut Objects,
        id: QpId,
        wanted: &QpAttributes,
        outcome: Modified,
    ) -> Result<()> {
        let (host, addresses) = (&mut self.qps[id], &self.shared.addresses);
        let Modified(result, planned) = outcome;
        result.map_err(|error| match host.was_reset {
            true => Error::host(
                "use the QP again (some adapters cannot after RESET, so make a new one)",
                error,
            ),
            false => Error::host("modify the QP", error),
        })?;
        if let Some(own) = addresses.neighbour(addresses.own, host.qp.number) {
            own.set_rnr_timer(wanted.min_rnr_timer);
        }
        let is_connected = planned.as_ref().is_some_and(SendRoute::leads_somewhere);
        if let Some(planned) = planned {
            (self.commands).discard(std::mem::replace(&mut host.sender.route, planned));
        }
        (host.sender.has_failed, host.was_reset) = (false, false);
        if let Some(arrivals) = host
            .arrivals
            .as_ref()
            .filter(|_| wanted.qp_state == QpState::RTR)
        {
            arrivals.post(&mut self.shared, objects, (id, &host.qp), 0..arrivals.count);
        }
        host.may_hold_shared_receive |= host.srq.is_some() && wanted.qp_state == QpState::RTR;
        self.set_on_adapter(objects, id, true);
        self.forward_receives(objects, id);
        if is_connected {
            let (gid, mac) = (wanted.path.dgid, wanted.path.dmac);
            let far_end = (Destination { gid, mac }, wanted.dest_qp_num);
            let member = &self.shared.addresses.local.member;
            member.set_partner(self.qps[id].qp.number, Some(far_end));
        }
        Ok(())
    }

    /// A peer may send as soon as it hears of a connection, so the receives must be there by then.
    fn forward_receives(&mut self, objects: &mut Objects, id: QpId) {
        let host = &mut self.qps[id];
        if objects.qps()[id].is_on_adapter() && objects.qps()[id].state() != QpState::RESET {
            let srq = host.srq.and_then(|srq| self.srqs.get_mut(srq));
            let receiver = srq.map_or(&mut host.receiver, |srq| &mut srq.receiver);
            let mut turn = super::unlimited_turn(Instant::now());
            receiver.forward(&mut self.shared, objects, (id, &host.qp), &mut turn);
        }
    }
}
