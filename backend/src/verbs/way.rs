//! Whether a QP's next send may leave, and where to. This is what keeps networks apart.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pvrdma_ring::abi::{DatagramOperands, Gid, QpAttributes, SendHeader, Status};

use super::addresses::{Addresses, Reach};
use super::host::{self, Ah, Route, Target};
use super::neighbours::{Courtesy, Neighbour};
use crate::Objects;
use crate::link::Source;
use crate::local::Retries;
use crate::objects::Stall;

/// The `rnr_retry` that means "for ever".
const ENDLESS: u8 = 7;
/// A Q_Key with this bit stands for the sending QP's own.
const OWN_QKEY: u32 = 1 << 31;
/// How long a datagram waits for word of its QP from another daemon, and between looks.
const ANNOUNCEMENT_PATIENCE: Duration = Duration::from_millis(100);
const ANNOUNCEMENT_POLL: Duration = Duration::from_millis(1);
/// Address handles kept per QP. There is one for each host and traffic class in use.
const CACHED_HANDLES: usize = 256;

pub(super) enum Passage {
    Clear(Option<Target>),
    /// The send ends with this status, unsent.
    Closed(Status),
    Until(Instant),
    Moment,
}

#[derive(Default)]
pub(super) struct Way {
    /// The host that an RC QP's path leads to, unless it leads nowhere.
    host: Option<Gid>,
    /// The latest destination, if this daemon serves it.
    pub neighbour: Option<Arc<Neighbour>>,
    /// The destination that was found ready in this turn.
    cleared: Option<(Gid, u32)>,
    courtesy: Courtesy,
    retries: Retries,
    /// The GID that a UD QP is announced to send as.
    source: Option<Gid>,
    handles: HashMap<(Gid, u8), Arc<Ah>>,
}

impl Way {
    /// Plans an RC QP's path, and puts the QP number that the host is to use into `attributes`.
    pub fn connect(
        addresses: &mut Addresses,
        objects: &Objects,
        own_number: u32,
        attributes: &mut QpAttributes,
    ) -> io::Result<(Self, Route)> {
        let (path, peer) = (attributes.path, attributes.dest_qp_num);
        let host = match addresses.reach(objects.gid(path.sgid_index), (&path).into(), peer) {
            Reach::Open(host) => Some(host),
            Reach::Awaited(host) => Some(host)
                .filter(|_| !matches!(addresses.member.source(host, peer), Source::Foreign)),
            Reach::NoQp | Reach::NoAddress => None,
        };
        // Like an adapter, we accept a path to nobody. Not even an acknowledgement may take it.
        if host.is_none() {
            attributes.dest_qp_num = own_number;
        }
        let route = Route {
            flow_label: path.flow_label,
            ..addresses.route_to(host.unwrap_or(addresses.own), path.traffic_class)?
        };
        let way = Self {
            host,
            neighbour: host.and_then(|host| addresses.neighbour(host, peer)),
            ..Self::default()
        };
        Ok((way, route))
    }

    #[inline]
    pub fn begin_turn(&mut self) {
        self.cleared = None;
    }

    /// The send that was held up has ended.
    pub fn move_on(&mut self) {
        self.retries = Retries::default();
    }

    /// The peer is looked up again in every turn, since its QP's number can pass to another.
    #[inline]
    pub fn connected(
        &mut self,
        addresses: &mut Addresses,
        objects: &mut Objects,
        handle: u32,
        now: Instant,
    ) -> Passage {
        if self.cleared.is_some() {
            return Passage::Clear(None);
        }
        let attributes = &objects.qps[handle].attributes;
        let (path, peer) = (attributes.path, attributes.dest_qp_num);
        let number = objects.qps[handle].number;
        let is_welcome = (self.neighbour.as_ref()).is_none_or(|peer| peer.is_connected_to(number));
        let stall = match addresses.reach(objects.gid(path.sgid_index), (&path).into(), peer) {
            Reach::Open(host) if self.host == Some(host) && is_welcome => {
                if attributes.rnr_retry != ENDLESS && self.gives_way(addresses, objects, now) {
                    return Passage::Moment;
                }
                self.move_on();
                (self.cleared, objects.qps[handle].stall) = (Some((path.dgid, peer)), None);
                return Passage::Clear(None);
            }
            _ if !objects.is_link_up => Stall::LinkDown,
            Reach::NoAddress => Stall::UnknownAddress(path.dgid),
            _ => Stall::PeerNotConnected,
        };
        let until = self.retries.unanswered(now, attributes, false);
        objects.qps[handle].stall = Some(stall);
        until.map_or(Passage::Closed(Status::RETRIES_EXCEEDED), Passage::Until)
    }

    pub fn datagram(
        &mut self,
        addresses: &mut Addresses,
        objects: &mut Objects,
        (handle, qp): (u32, &host::Qp),
        header: &SendHeader,
        now: Instant,
    ) -> Passage {
        const DROPPED: Passage = Passage::Closed(Status::SUCCESS);
        let operands: DatagramOperands = header.operands.get();
        let (address, peer) = (operands.address, operands.remote_qpn & 0xff_ffff);
        let source = objects.gid(address.gid_index);
        let host = match addresses.reach(source, (&address).into(), peer) {
            Reach::Open(host) => host,
            Reach::Awaited(_) => {
                let until = self.retries.backlogged(now, ANNOUNCEMENT_PATIENCE);
                return until.map_or(DROPPED, |_| Passage::Until(now + ANNOUNCEMENT_POLL));
            }
            Reach::NoQp | Reach::NoAddress => return DROPPED,
        };
        if self.cleared != Some((address.dgid, peer)) {
            self.neighbour = addresses.neighbour(host, peer);
            if self.gives_way(addresses, objects, now) {
                return Passage::Moment;
            }
            if let Some(neighbour) = &self.neighbour {
                neighbour.note_address(qp.number, address.dgid);
            }
            self.cleared = Some((address.dgid, peer));
        }
        self.move_on();
        if let Some(gid) = source.filter(|_| source != self.source) {
            addresses.member.set_source(qp.number, gid);
            self.source = source;
        }
        match self.handle_for(addresses, qp, host, (address.class_and_flow >> 20) as u8) {
            Ok(ah) => Passage::Clear(Some(Target {
                ah,
                qp: peer,
                qkey: match operands.remote_qkey {
                    qkey if qkey & OWN_QKEY != 0 => objects.qps[handle].attributes.qkey,
                    qkey => qkey,
                },
            })),
            Err(error) => {
                log::warn!(target: &objects.name, "cannot send datagrams to {host}: {error}");
                DROPPED
            }
        }
    }

    #[inline]
    fn gives_way(&mut self, addresses: &Addresses, objects: &mut Objects, now: Instant) -> bool {
        let own = (&addresses.device, objects);
        (self.neighbour.as_ref()).is_some_and(|other| self.courtesy.must_wait(other, own, now))
    }

    fn handle_for(
        &mut self,
        addresses: &Addresses,
        qp: &host::Qp,
        host: Gid,
        traffic_class: u8,
    ) -> io::Result<Arc<Ah>> {
        if let Some(known) = self.handles.get(&(host, traffic_class)) {
            return Ok(known.clone());
        }
        if self.handles.len() == CACHED_HANDLES {
            self.handles.clear();
        }
        let ah = Ah::new(&qp.made_from.pd, &addresses.route_to(host, traffic_class)?)?;
        self.handles.insert((host, traffic_class), ah.clone());
        Ok(ah)
    }
}
