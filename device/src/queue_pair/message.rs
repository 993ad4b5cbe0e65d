//! What a requester and a responder say to each other.

use pvrdma_ring::abi::{FlushFlags, Gid, Sge, Status};

use crate::address::Destination;
use crate::objects::Stall;

/// One slice of a message. Most messages have only one.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The numbers of the two QPs.
    pub to: u32,
    pub from: u32,
    pub service: Service,
    pub op: Op,
    pub is_solicited: bool,
    /// The message has been sent before with no reply, so the responder may have it already.
    pub is_repeat: bool,
    /// The length of the whole message, and the part of it that is to move now.
    pub total: u32,
    pub offset: u32,
    pub len: u32,
}

impl Request {
    /// No message is longer.
    const PROBE_OFFSET: u32 = 1 << 31;

    /// Asks whether the responder expects this message's sequence number, and changes nothing. It is
    /// a slice that no responder can be ready for, so one that does answers [`Reply::Restart`].
    pub(super) fn probe(self) -> Self {
        Self {
            op: Op::Send(SendExtra::None),
            total: Self::PROBE_OFFSET,
            offset: Self::PROBE_OFFSET,
            len: 0,
            ..self
        }
    }

    #[inline]
    pub(super) fn is_probe(&self) -> bool {
        self.offset == Self::PROBE_OFFSET
    }

    #[inline]
    pub fn is_last(&self) -> bool {
        self.len >= self.total.saturating_sub(self.offset)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Service {
    /// The packet sequence number of this message, and that of the next.
    Connected { psn: u32, next_psn: u32 },
    /// The same, on a UC QP. What cannot be carried out is dropped, and its sender never learns.
    Unreliable { psn: u32, next_psn: u32 },
    /// To the QP number `MULTICAST_QPN`, it is for all that are attached to its destination.
    Datagram(Envelope),
}

impl Service {
    /// That of this message and that of the next, unless it is a datagram.
    #[inline]
    pub fn sequence_numbers(&self) -> Option<(u32, u32)> {
        match *self {
            Self::Connected { psn, next_psn } | Self::Unreliable { psn, next_psn } => {
                Some((psn, next_psn))
            }
            Self::Datagram(_) => None,
        }
    }
}

/// What a datagram carries besides its bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Envelope {
    pub qkey: u32,
    pub source: Gid,
    /// That of the source address.
    pub vlan: Option<u16>,
    pub destination: Destination,
    /// The traffic class shifted left by 20, plus the flow label.
    pub class_and_flow: u32,
    pub hop_limit: u8,
}

/// A place in the responder's memory.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    pub addr: u64,
    pub rkey: u32,
}

impl Remote {
    #[inline]
    pub(super) fn sge(self, length: u32) -> Sge {
        let (addr, lkey) = (self.addr, self.rkey);
        Sge { addr, length, lkey }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Send(SendExtra),
    Write {
        to: Remote,
        immediate: Option<u32>,
    },
    Read {
        from: Remote,
    },
    FetchAdd {
        at: Remote,
        add: u64,
    },
    CompareSwap {
        at: Remote,
        old: u64,
        new: u64,
    },
    /// Counts as 8 bytes, and has no payload.
    AtomicWrite {
        at: Remote,
        value: u64,
    },
    /// Counts as no bytes.
    Flush {
        at: Remote,
        length: u32,
        flags: FlushFlags,
    },
}

impl Op {
    /// Whether its reply is a [`Reply::Original`].
    #[inline]
    pub fn returns_original(self) -> bool {
        matches!(self, Self::FetchAdd { .. } | Self::CompareSwap { .. })
    }
}

#[derive(Clone, Copy, Debug)]
pub enum SendExtra {
    None,
    Immediate(u32),
    /// The key that the responder is to invalidate.
    Invalidate(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The slice has moved.
    Done,
    /// What the word held before an atomic operation.
    Original(u64),
    /// No receive is posted. It holds the responder's `min_rnr_timer`.
    NotReady(u8),
    /// The responder does not have the earlier slices, as after a reset.
    Restart,
    /// Nobody took the request. A connection tries again, and a datagram is lost.
    Unanswered(Stall),
    /// The request ends with this status.
    Refused(Status),
}

impl Reply {
    pub const LOST: Self = Self::Unanswered(Stall::UnknownAddress);
}
