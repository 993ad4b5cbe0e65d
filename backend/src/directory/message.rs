//! What one daemon tells another.

use pvrdma_ring::abi::{Gid, Mac};
use serde::{Deserialize, Serialize};

/// Names a guest within its own daemon.
pub(crate) type GuestId = u32;

#[derive(Serialize, Deserialize)]
#[serde(remote = "Gid")]
struct WireGid([u8; 16]);

/// A message for a guest's QP1.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Datagram {
    #[serde(with = "WireGid")]
    pub source: Gid,
    #[serde(with = "WireGid")]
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
        #[serde(with = "WireGid")]
        host: Gid,
    },
    Leave,
    Bind(#[serde(with = "WireGid")] Gid),
    Unbind(#[serde(with = "WireGid")] Gid),
    /// Of its daemon's guests, it is the one that holds this address, or no longer.
    HoldsGid(#[serde(with = "WireGid")] Gid, bool),
    HoldsMac(Mac, bool),
    AddQp(u32),
    RemoveQp(u32),
    /// The GID that a UD QP sends as.
    SetSource(u32, #[serde(with = "WireGid")] Gid),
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
