//! From guests' addresses to the hosts' and back, and who may reach whom.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Weak};

use pvrdma_device::{Destination, Envelope, Objects};
use pvrdma_ring::abi::{GRH_SIZE, GSI_QPN, Gid, MULTICAST_QPN, Mtu};

use super::adapter::Adapter;
use super::cm::CmProxy;
use super::host::{self, Context};
use super::neighbours::{Neighbour, Neighbours};
use super::source_changes::SourceChanges;
use crate::directory::{Route, Source};
use crate::local::Local;
use crate::lock::DeviceLock;

/// Where an IPv4 header starts, within the room for a network header.
const IPV4_AT: usize = 20;

/// What a guest's destination comes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    /// The QP may be sent to, at this host.
    Open(Gid),
    /// Another daemon's guest has the address, and word of its QP may be on its way.
    Awaited(Gid),
    NoQp,
    NoAddress,
}

pub(super) struct Addresses {
    /// Has the guest's place in the directory, and serves the QPs that are not on the adapter.
    pub local: Local,
    /// The host's address that this device sends from.
    pub own: Gid,
    pub is_granted: bool,
    /// With a granted address, unless the host has no `rdma_cm`.
    pub cm: Option<CmProxy>,
    /// The operator's, for all that this device sends.
    pub traffic_class: u8,
    pub source_changes: SourceChanges,
    pub has_warned_of_mtu: bool,
    pub adapter: Arc<Adapter>,
    pub context: Arc<Context>,
    pub neighbours: Arc<Neighbours>,
    pub device: Weak<DeviceLock>,
}

impl Addresses {
    #[inline]
    pub fn reach(&mut self, source: Option<Gid>, destination: Destination, qp: u32) -> Reach {
        let Some(source) = source.filter(|&source| self.local.member.may_send_as(source)) else {
            return Reach::NoAddress;
        };
        match self.local.member.route(destination, qp) {
            Route::Qp(host) => Reach::Open(host),
            Route::NoQp(host) if self.adapter.gids.contains(&host) => Reach::NoQp,
            Route::NoQp(host) => Reach::Awaited(host),
            Route::Unowned if self.is_granted && source == self.own => {
                self.reach_native(destination.gid, qp)
            }
            Route::Unowned => Reach::NoAddress,
        }
    }

    /// A host's address leads to its own programs only: never to its guests, nor to its QP1.
    fn reach_native(&mut self, host: Gid, qp: u32) -> Reach {
        let is_a_guests = match self.adapter.gids.contains(&host) {
            true => self.neighbours.read().contains_key(&qp),
            false => !matches!(self.local.member.source(host, qp), Source::Unknown),
        };
        if is_a_guests || qp <= GSI_QPN || qp == MULTICAST_QPN || host.ip().is_multicast() {
            Reach::NoQp
        } else {
            Reach::Open(host)
        }
    }

    pub fn neighbour(&self, host: Gid, qp: u32) -> Option<Arc<Neighbour>> {
        let all = self.neighbours.read();
        all.get(&qp).filter(|found| found.host_gid == host).cloned()
    }

    /// `rdma_cm` takes a path's MTU from the guest's NIC, which knows nothing of the host's port.
    pub fn path_mtu(&mut self, objects: &Objects, wanted: Mtu) -> Mtu {
        let port = self.adapter.limits.mtu;
        if wanted.0 <= port.0 {
            return wanted;
        }
        if !std::mem::replace(&mut self.has_warned_of_mtu, true) {
            let [wanted, port] = [wanted, port].map(|mtu| mtu.bytes().unwrap_or(0));
            log::warn!(
                target: objects.name(),
                "a path MTU of {wanted} is lowered to the host port's {port}; long messages fail \
                 unless the peer uses {port} too, so give all hosts and guests' NICs the same MTU"
            );
        }
        port
    }

    pub fn route_to(&self, host: Gid) -> io::Result<host::AhAttributes> {
        Ok(host::AhAttributes {
            traffic_class: self.traffic_class,
            ..self.context.route(self.adapter.port, self.own, host)?
        })
    }

    /// The guests' addresses for a received header. None if the sender is of another network.
    pub fn envelope_of(
        &mut self,
        objects: &Objects,
        header: &[u8; GRH_SIZE],
        (source_qp, own_qp): (u32, u32),
    ) -> Option<Envelope> {
        let is_ipv4 = self.own.ip().is_ipv4();
        let (host, traffic_class, hop_limit) = sender_of(header, is_ipv4);
        let (source, gid) = match self.local.member.source(host, source_qp) {
            Source::Guest(source) => (
                source,
                self.address_meant(objects, (host, source), (source_qp, own_qp)),
            ),
            Source::Foreign => return None,
            Source::Unknown => (host, self.own),
        };
        Some(Envelope {
            source,
            destination: Destination { gid, mac: [0; 6] },
            class_and_flow: u32::from(traffic_class) << 20,
            hop_limit,
            ..Envelope::default()
        })
    }

    /// Which of the guest's addresses another guest has sent to, from `source` on `host`.
    fn address_meant(
        &mut self,
        objects: &Objects,
        (host, source): (Gid, Gid),
        (source_qp, own_qp): (u32, u32),
    ) -> Gid {
        let own = self.neighbour(self.own, own_qp);
        let noted = (own.filter(|_| self.adapter.gids.contains(&host)))
            .and_then(|own| own.address_used_by(source_qp));
        let bound = (0..=u8::MAX).filter_map(|index| objects.gid(index));
        let owned = bound.filter(|&gid| self.local.member.may_send_as(gid));
        (noted.or_else(|| nearest(owned, source))).unwrap_or(self.own)
    }
}

/// The source, traffic class and hop limit in a RoCE v2 header.
fn sender_of(header: &[u8; GRH_SIZE], is_ipv4: bool) -> (Gid, u8, u8) {
    if is_ipv4 {
        let ip = &header[IPV4_AT..];
        let source = Ipv4Addr::new(ip[12], ip[13], ip[14], ip[15]);
        (IpAddr::V4(source).into(), ip[1], ip[8])
    } else {
        let source = Gid(std::array::from_fn(|index| header[8 + index]));
        (source, header[0] << 4 | header[1] >> 4, header[7])
    }
}

/// The wire does not say which of a guest's addresses another host meant, so this takes the first
/// of those that share most of a subnet with the sender's.
fn nearest(candidates: impl Iterator<Item = Gid>, source: Gid) -> Option<Gid> {
    let is_ipv4 = source.ip().is_ipv4();
    let host_bits = if is_ipv4 { 8 } else { 64 };
    candidates.min_by_key(|gid| {
        let difference = (u128::from_be_bytes(gid.0) ^ u128::from_be_bytes(source.0)) >> host_bits;
        (gid.ip().is_ipv4() != is_ipv4, difference.checked_ilog2())
    })
}

#[cfg(test)]
mod tests {
    use pvrdma_device::network_header;
    use pvrdma_ring::abi::GidType;

    use super::*;

    fn gid(text: &str) -> Gid {
        text.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn the_sender_is_read_from_either_kind_of_header() {
        for (from, to) in [("192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2")] {
            let envelope = Envelope {
                source: gid(from),
                destination: Destination {
                    gid: gid(to),
                    mac: [0; 6],
                },
                class_and_flow: 0xa5 << 20 | 0xf_ffff,
                hop_limit: 9,
                ..Envelope::default()
            };
            let header = network_header(GidType::ROCE_V2, &envelope, 8);
            assert_eq!(sender_of(&header, from.contains('.')), (gid(from), 0xa5, 9));
        }
    }

    #[test]
    fn the_destination_is_taken_from_the_senders_subnet() {
        let own = ["fe80::2", "10.0.0.2", "192.0.2.2", "2001:db8::2"].map(gid);
        for (source, index) in [("fe80::1", 0), ("192.0.2.1", 2), ("2001:db9::1", 3)] {
            assert_eq!(nearest(own.into_iter(), gid(source)), Some(own[index]));
        }
    }
}
