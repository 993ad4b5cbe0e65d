//! What one daemon tells another.

use pvrdma_device::Address;
use pvrdma_ring::abi::{Gid, Mac};
use serde::{Deserialize, Serialize};

use super::claim::Claim;

/// Names a guest within its own daemon.
pub type GuestId = u32;

/// A GID is written as an IPv6 address: its bytes on the link, and text in etcd.
mod wire_gid {
    use std::net::Ipv6Addr;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Gid;

    pub fn serialize<S: Serializer>(gid: &Gid, to: S) -> Result<S::Ok, S::Error> {
        Ipv6Addr::from(gid.0).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Gid, D::Error> {
        Ok(Gid(Ipv6Addr::deserialize(from)?.octets()))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Address")]
pub(crate) enum WireAddress {
    Gid(#[serde(with = "wire_gid")] Gid),
    Mac(Mac),
}

/// A message for a guest's QP1.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Datagram {
    #[serde(with = "wire_gid")]
    pub source: Gid,
    #[serde(with = "wire_gid")]
    pub destination: Gid,
    /// What the sender's kernel resolved the destination to.
    pub destination_mac: Mac,
    /// That of the source address.
    pub vlan: Option<u16>,
    pub source_qp: u32,
    pub class_and_flow: u32,
    pub hop_limit: u8,
    pub payload: Vec<u8>,
}

impl Datagram {
    /// The size of a management datagram.
    pub const MAX_BYTES: usize = 256;
    /// How many may wait for one guest, or for one peer: a connection request for each QP that a
    /// guest can have.
    pub const BACKLOG: usize = 1 << 15;
}

/// One step in the life of a guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Join {
        network: String,
        #[serde(with = "wire_gid")]
        host: Gid,
    },
    Leave,
    Bind(#[serde(with = "wire_gid")] Gid),
    Unbind(#[serde(with = "wire_gid")] Gid),
    /// Its claim on this address, if it still has one.
    Claims(#[serde(with = "WireAddress")] Address, Option<Claim>),
    AddQp(u32),
    RemoveQp(u32),
    /// The GID that a UD QP sends as.
    SetSource(u32, #[serde(with = "wire_gid")] Gid),
    /// It has a QP in this multicast group, or no longer.
    InGroup(#[serde(with = "wire_gid")] Gid, bool),
    /// It is migrating, and is to be awaited once its addresses are gone.
    Depart,
    /// Its RC QP with this number will never use an adapter, or is gone.
    OffAdapter(u32, bool),
    /// Its host's adapter has been removed.
    LostAdapter,
    /// Its RC QP with this number is connected on the adapter, or no longer.
    Connect(u32, Option<Partner>),
}

/// The far end of a connection, as its guest has named it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partner {
    #[serde(with = "wire_gid")]
    pub gid: Gid,
    pub mac: Mac,
    pub qp: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// The changes up to `EndTable` make a table that replaces all that was said before.
    BeginTable,
    EndTable,
    Change(GuestId, Change),
    /// From this guest.
    Datagram(GuestId, Datagram),
    /// Means nothing, but tries the connection.
    Probe,
}
