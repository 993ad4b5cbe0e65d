//! Whether a QP's next send may leave, and where to. This is what keeps networks apart.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pvrdma_device::{Destination, Envelope, Objects, Progress, QpId, Reply, Requester, Stall};
use pvrdma_ring::abi::{Gid, QpAttributes};

use super::addresses::{Addresses, Reach};
use super::background::Background;
use super::host::{self, Ah, AhAttributes, Target};
use super::neighbours::{Neighbour, ReceiveFlushWait};
use super::paths::NEWS_TIMEOUT;
use crate::directory::Source;

/// The `rnr_retry` that means "for ever".
const ENDLESS: u8 = 7;
/// How long a datagram waits for word of its QP from another daemon, and between looks.
const ANNOUNCEMENT_TIMEOUT: Duration = Duration::from_millis(100);
const ANNOUNCEMENT_POLL: Duration = Duration::from_millis(1);
const HANDLE_POLL: Duration = Duration::from_micros(200);
/// Address handles kept per QP. There is one for each host in use.
const CACHED_HANDLES: usize = 256;

/// Why a send does not go to the host.
pub(super) enum NotNow {
    /// The daemon answers in place of a responder.
    Answered(Reply),
    /// The QP's turn ends, and the send is tried again.
    Later(Progress),
}

#[derive(Default)]
pub(super) struct SendRoute {
    /// The host that an RC QP's path leads to, unless it leads nowhere.
    host: Option<Gid>,
    /// The latest destination, if this daemon serves it.
    pub neighbour: Option<Arc<Neighbour>>,
    /// The destination that was found ready in this turn.
    cleared: Option<(Gid, u32)>,
    flush_wait: ReceiveFlushWait,
    /// Until when the oldest datagram, or a connection's first send, waits for word of its QP.
    announcement_deadline: Option<Instant>,
    /// The GID that a UD QP is announced to send as.
    source: Option<Gid>,
    handles: HashMap<Gid, Arc<Ah>>,
    coming_handle: Option<(Gid, ComingHandle)>,
}

/// Filled in by the background thread.
type ComingHandle = Arc<Mutex<Option<io::Result<Arc<Ah>>>>>;

impl SendRoute {
    /// Plans an RC QP's path, and puts the QP number that the host is to use into `attributes`.
    pub fn connect(
        addresses: &mut Addresses,
        objects: &Objects,
        id: QpId,
        attributes: &mut QpAttributes,
    ) -> io::Result<(Self, AhAttributes)> {
        let (path, peer) = (attributes.path, attributes.dest_qp_num);
        let destination = Destination {
            gid: path.dgid,
            mac: path.dmac,
        };
        let host = match addresses.reach(objects.gid(path.sgid_index), destination, peer) {
            Reach::Open(host) => Some(host),
            Reach::Awaited(host) => Some(host)
                .filter(|_| !matches!(addresses.local.member.source(host, peer), Source::Foreign)),
            Reach::NoQp | Reach::NoAddress => None,
        };
        // Like an adapter, we accept a path to nobody. Not even an acknowledgement may take it.
        if host.is_none() {
            attributes.dest_qp_num = objects.qps()[id].number();
        }
        let route = AhAttributes {
            flow_label: path.flow_label,
            ..addresses.route_to(host.unwrap_or(addresses.own))?
        };
        let planned = Self {
            host,
            neighbour: host.and_then(|host| addresses.neighbour(host, peer)),
            ..Self::default()
        };
        Ok((planned, route))
    }

    pub fn leads_somewhere(&self) -> bool {
        self.host.is_some()
    }

    #[inline]
    pub fn begin_turn(&mut self) {
        self.cleared = None;
    }

    /// The peer is looked up again in every turn, since its QP's number can pass to another.
    #[inline]
    pub fn connected(
        &mut self,
        addresses: &mut Addresses,
        requester: &mut Requester<'_>,
        now: Instant,
    ) -> Result<(), NotNow> {
        if self.cleared.is_some() {
            return Ok(());
        }
        let (qp, attributes) = (requester.qp(), requester.qp().attributes());
        let (destination, peer) = (qp.peer(), attributes.dest_qp_num);
        let (own_qp, is_endless) = (qp.number(), attributes.rnr_retry == ENDLESS);
        let reach = addresses.reach(requester.gid(attributes.path.sgid_index), destination, peer);
        // The adapter cannot check this: RC packets name no source QP, and guests share a GID.
        let is_partner = addresses.local.member.is_partner(destination, peer, own_qp);
        let is_welcome = is_partner.unwrap_or(addresses.is_granted);
        match reach {
            Reach::Open(host) if self.host == Some(host) && is_welcome => {
                let is_soon_repeated = is_endless
                    && (self.neighbour.as_ref()).is_some_and(|it| it.has_short_rnr_timer());
                if !is_soon_repeated {
                    self.let_receives_go_first(addresses, requester, now)?;
                }
                self.cleared = Some((destination.gid, peer));
                self.announcement_deadline = Some(now);
                Ok(())
            }
            // The peer may be connected already, and its daemon's word still on its way.
            Reach::Open(_) | Reach::Awaited(_)
                if self.neighbour.is_none()
                    && now < *self.announcement_deadline.get_or_insert(now + NEWS_TIMEOUT) =>
            {
                Err(NotNow::Later(Progress::Stalled(now + ANNOUNCEMENT_POLL)))
            }
            Reach::NoAddress => Err(NotNow::Answered(Reply::Unanswered(Stall::UnknownAddress))),
            _ => Err(NotNow::Answered(Reply::Unanswered(Stall::PeerNotConnected))),
        }
    }

    pub fn datagram(
        &mut self,
        (addresses, background): (&mut Addresses, &Background),
        objects: &Objects,
        qp: &host::Qp,
        (peer, envelope): (u32, &Envelope),
        now: Instant,
    ) -> Result<Target, NotNow> {
        const LOST: NotNow = NotNow::Answered(Reply::LOST);
        let (source, destination) = (envelope.source, envelope.destination);
        let deadline = (self.announcement_deadline.take()).unwrap_or(now + ANNOUNCEMENT_TIMEOUT);
        let host = match addresses.reach(Some(source), destination, peer) {
            Reach::Open(host) => host,
            Reach::Awaited(_) if now < deadline => {
                self.announcement_deadline = Some(deadline);
                return Err(NotNow::Later(Progress::Stalled(now + ANNOUNCEMENT_POLL)));
            }
            _ => return Err(LOST),
        };
        if self.cleared != Some((destination.gid, peer)) {
            self.neighbour = addresses.neighbour(host, peer);
            if let Some(neighbour) = &self.neighbour {
                neighbour.note_address(qp.number, destination.gid);
            }
            self.cleared = Some((destination.gid, peer));
        }
        if self.source != Some(source) {
            if self.source.is_some() {
                let admitted = addresses.source_changes.admit(now);
                admitted.map_err(|then| NotNow::Later(Progress::Stalled(then)))?;
            }
            self.source = Some(source);
            addresses.local.member.set_source(qp.number, source);
        }
        match self.handle_for((addresses, background), qp, host) {
            Ok(None) => Err(NotNow::Later(Progress::Stalled(now + HANDLE_POLL))),
            Ok(Some(ah)) => Ok(Target {
                ah,
                qp: peer,
                qkey: envelope.qkey,
            }),
            Err(error) => {
                log::warn!(target: objects.name(), "cannot send datagrams to {host}: {error}");
                Err(LOST)
            }
        }
    }

    #[inline]
    fn let_receives_go_first(
        &mut self,
        addresses: &Addresses,
        objects: &mut Objects,
        now: Instant,
    ) -> Result<(), NotNow> {
        let own = (&addresses.device, objects);
        match (self.neighbour.as_ref())
            .is_some_and(|other| self.flush_wait.must_wait(other, own, now))
        {
            true => Err(NotNow::Later(Progress::Busy)),
            false => Ok(()),
        }
    }

    /// None while it is being made, for which the host may have to find its neighbour first.
    fn handle_for(
        &mut self,
        (addresses, background): (&Addresses, &Background),
        qp: &host::Qp,
        host: Gid,
    ) -> io::Result<Option<Arc<Ah>>> {
        if let Some(known) = self.handles.get(&host) {
            return Ok(Some(known.clone()));
        } else if let Some((wanted, outcome)) = &self.coming_handle {
            let (wanted, Some(made)) = (*wanted, outcome.lock().take()) else {
                return Ok(None);
            };
            self.coming_handle = None;
            if self.handles.len() == CACHED_HANDLES {
                let old = std::mem::take(&mut self.handles);
                background.run(move || drop(old));
            }
            if wanted == host {
                return Ok(Some(self.handles.entry(host).or_insert(made?).clone()));
            }
        }
        let (pd, route) = (qp.made_from.pd.clone(), addresses.route_to(host)?);
        let outcome = ComingHandle::default();
        self.coming_handle = Some((host, outcome.clone()));
        background.run(move || {
            let made = Ah::new(&pd, &route);
            *outcome.lock() = Some(made);
        });
        Ok(None)
    }
}
