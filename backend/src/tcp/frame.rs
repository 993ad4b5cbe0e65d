//! What daemons say to each other about their guests' work, encoded by `postcard`.
//!
//! The order of variants and fields is the wire format, so a change needs a new protocol version.

use pvrdma_device::{
    Destination, Envelope, Lane, Op, Remote, Reply, Request, SendExtra, Service, Stall,
};
use pvrdma_ring::abi::{FlushFlags, Gid, Mac, Status};
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use crate::directory::GuestId;

/// The most payload of one frame. Longer messages go in slices, between which others get through.
pub const MAX_SLICE: u32 = 64 << 10;
/// No frame is longer, without its payload.
pub const MAX_FRAME_BYTES: usize = 128;
/// What a request or a datagram costs in credit, besides the bytes that it reads. Its reply is shorter.
const REQUEST_COST: u64 = 64;
const MAX_DATAGRAM_BYTES: u32 = 4096;
const MAX_MESSAGE_BYTES: u32 = 1 << 31;
const MAX_24_BITS: u32 = 0xff_ffff;

/// A requester waits while it is owed this much credit. That bounds the replies which a responder
/// must keep, so that neither ever has to stop reading.
pub fn max_owed(lane: Lane) -> u64 {
    match lane {
        Lane::Express => 1 << 20,
        Lane::Bulk => 8 << 20,
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Frame {
    /// Holds for the requests that follow. Once one has failed, the others get no reply.
    Route(Route),
    /// Its payload follows, if it has one.
    Request(Slice),
    /// Its payload follows. It gets no reply.
    Datagram(Datagram),
    /// Holds for the replies that follow, each of which is to its oldest unanswered request.
    Addressee(Addressee),
    /// So many messages have been carried out.
    Done(u32),
    /// A slice of this length has, and its message goes on.
    Part(u32),
    /// So many bytes of a read follow.
    Data(u32),
    Original(u64),
    Failed(Failure),
    /// The cost of requests and datagrams that have been dealt with.
    Credit(u64),
    /// The QP, which was told that its peer had no receive, may try again.
    ReceivePosted(QpName),
    Ping,
    Pong,
    /// Means nothing, but makes TCP send a segment.
    Probe,
}

/// A QP as its own daemon knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QpName {
    pub guest: GuestId,
    pub handle: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Addressee {
    pub qp: QpName,
    pub attempt: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub requester: Addressee,
    #[serde(with = "WireDestination")]
    pub destination: Destination,
    pub to: u32,
    pub from: u32,
    pub is_reliable: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Slice {
    pub psn: u32,
    pub packets: u32,
    #[serde(with = "WireOp")]
    pub op: Op,
    pub is_solicited: bool,
    pub is_repeat: bool,
    pub total: u32,
    pub offset: u32,
    pub len: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Datagram {
    pub sender: GuestId,
    pub to: u32,
    pub from: u32,
    #[serde(with = "WireEnvelope")]
    pub envelope: Envelope,
    pub immediate: Option<u32>,
    pub is_solicited: bool,
    /// Those that a multicast is for. Its sender's `reach=` may leave some of the group out.
    pub members: Members,
    pub len: u32,
}

/// Guests of the receiving daemon, as a bit for each of 64 numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub first: GuestId,
    pub bits: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    NotReady(u8),
    Restart,
    UnknownAddress,
    Paused,
    NotConnected,
    OutOfSequence,
    InvalidRequest,
    Access,
    Operation,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Gid")]
struct WireGid([u8; 16]);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Destination")]
struct WireDestination {
    #[serde(with = "WireGid")]
    gid: Gid,
    mac: Mac,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Envelope")]
struct WireEnvelope {
    qkey: u32,
    #[serde(with = "WireGid")]
    source: Gid,
    vlan: Option<u16>,
    #[serde(with = "WireDestination")]
    destination: Destination,
    class_and_flow: u32,
    hop_limit: u8,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Remote")]
struct WireRemote {
    #[serde(with = "postcard::fixint::le")]
    addr: u64,
    #[serde(with = "postcard::fixint::le")]
    rkey: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "SendExtra")]
enum WireSendExtra {
    None,
    Immediate(u32),
    Invalidate(u32),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "FlushFlags")]
struct WireFlushFlags(#[serde(getter = "FlushFlags::bits")] u32);

impl From<WireFlushFlags> for FlushFlags {
    fn from(flags: WireFlushFlags) -> Self {
        Self::from_bits_retain(flags.0)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Op")]
enum WireOp {
    Send(#[serde(with = "WireSendExtra")] SendExtra),
    Write {
        #[serde(with = "WireRemote")]
        to: Remote,
        immediate: Option<u32>,
    },
    Read {
        #[serde(with = "WireRemote")]
        from: Remote,
    },
    FetchAdd {
        #[serde(with = "WireRemote")]
        at: Remote,
        add: u64,
    },
    CompareSwap {
        #[serde(with = "WireRemote")]
        at: Remote,
        old: u64,
        new: u64,
    },
    AtomicWrite {
        #[serde(with = "WireRemote")]
        at: Remote,
        value: u64,
    },
    Flush {
        #[serde(with = "WireRemote")]
        at: Remote,
        length: u32,
        #[serde(with = "WireFlushFlags")]
        flags: FlushFlags,
    },
}

impl Frame {
    /// Splits the first frame and its payload off `bytes`, and checks that its numbers make sense.
    #[inline]
    pub fn take<'a>(bytes: &mut &'a [u8]) -> Result<(Self, &'a [u8])> {
        let (frame, rest) = postcard::take_from_bytes::<Self>(bytes)?;
        let is_sound = match &frame {
            Self::Request(slice) => slice.is_sound(),
            Self::Datagram(datagram) => datagram.len <= MAX_DATAGRAM_BYTES,
            _ => true,
        };
        let split = rest
            .split_at_checked(frame.payload_len())
            .filter(|_| is_sound);
        let payload;
        (payload, *bytes) = split.ok_or(Error::Violation("a frame whose lengths do not fit"))?;
        Ok((frame, payload))
    }

    #[inline]
    pub fn payload_len(&self) -> usize {
        match *self {
            Self::Request(Slice {
                op: Op::Send(_) | Op::Write { .. },
                len,
                ..
            })
            | Self::Datagram(Datagram { len, .. })
            | Self::Data(len) => len as usize,
            _ => 0,
        }
    }

    /// What its sender is owed in credit.
    #[inline]
    pub fn cost(&self) -> u64 {
        match *self {
            Self::Request(Slice {
                op: Op::Read { .. },
                len,
                ..
            }) => REQUEST_COST + u64::from(len),
            Self::Request(_) | Self::Datagram(_) => REQUEST_COST,
            _ => 0,
        }
    }

    #[inline]
    pub fn is_from_a_requester(&self) -> bool {
        matches!(self, Self::Route(_) | Self::Request(_) | Self::Datagram(_))
    }

    /// Whether it only acknowledges, and so may wait a moment for company.
    #[inline]
    pub fn can_wait(&self) -> bool {
        matches!(
            self,
            Self::Addressee(_) | Self::Done(_) | Self::Part(_) | Self::Credit(_)
        )
    }
}

impl Slice {
    /// None for a datagram.
    #[inline]
    pub fn of(request: &Request) -> Option<Self> {
        let (psn, next_psn) = request.service.sequence_numbers()?;
        Some(Self {
            psn,
            packets: next_psn.wrapping_sub(psn) & MAX_24_BITS,
            op: request.op,
            is_solicited: request.is_solicited,
            is_repeat: request.is_repeat,
            total: request.total,
            offset: request.offset,
            len: request.len,
        })
    }

    /// Whether a requester of this daemon could have made it.
    #[inline]
    fn is_sound(&self) -> bool {
        let part = [self.total, self.offset, self.len];
        let fits_its_kind = match self.op {
            Op::Send(_) | Op::Write { .. } | Op::Read { .. } => self.total <= MAX_MESSAGE_BYTES,
            Op::FetchAdd { .. } | Op::CompareSwap { .. } | Op::AtomicWrite { .. } => {
                part == [8, 0, 8]
            }
            Op::Flush { .. } => part == [0; 3],
        };
        let rest = self.total.checked_sub(self.offset);
        fits_its_kind
            && rest.is_some_and(|rest| self.len <= rest.min(MAX_SLICE))
            && self.psn <= MAX_24_BITS
            && (1..=MAX_24_BITS).contains(&self.packets)
    }

    #[inline]
    pub fn request(&self, route: &Route) -> Request {
        let (psn, next_psn) = (self.psn, (self.psn + self.packets) & MAX_24_BITS);
        Request {
            to: route.to,
            from: route.from,
            service: match route.is_reliable {
                true => Service::Connected { psn, next_psn },
                false => Service::Unreliable { psn, next_psn },
            },
            op: self.op,
            is_solicited: self.is_solicited,
            is_repeat: self.is_repeat,
            total: self.total,
            offset: self.offset,
            len: self.len,
        }
    }
}

impl Members {
    /// As few sets as hold `guests`, which are in ascending order.
    pub fn covering(mut guests: &[GuestId]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let first = *guests.first()?;
            let near = guests.split_off(..guests.partition_point(|id| id - first < u64::BITS))?;
            let bits = near.iter().fold(0, |bits, id| bits | 1 << (id - first));
            Some(Self { first, bits })
        })
    }

    pub fn iter(self) -> impl Iterator<Item = GuestId> {
        let offsets = (0..u64::BITS).filter(move |offset| self.bits >> offset & 1 != 0);
        offsets.filter_map(move |offset| self.first.checked_add(offset))
    }
}

impl Datagram {
    pub fn new(sender: GuestId, request: &Request, envelope: Envelope, members: Members) -> Self {
        Self {
            sender,
            to: request.to,
            from: request.from,
            envelope,
            immediate: match request.op {
                Op::Send(SendExtra::Immediate(data)) => Some(data),
                _ => None,
            },
            is_solicited: request.is_solicited,
            members,
            len: request.total,
        }
    }

    pub fn request(&self) -> Request {
        Request {
            to: self.to,
            from: self.from & MAX_24_BITS,
            service: Service::Datagram(self.envelope),
            op: Op::Send(self.immediate.map_or(SendExtra::None, SendExtra::Immediate)),
            is_solicited: self.is_solicited,
            is_repeat: false,
            total: self.len,
            offset: 0,
            len: self.len,
        }
    }
}

impl Failure {
    /// None if the request was carried out.
    pub fn of(reply: Reply) -> Option<Self> {
        Some(match reply {
            Reply::Done | Reply::Original(_) => return None,
            Reply::NotReady(timer) => Self::NotReady(timer),
            Reply::Restart => Self::Restart,
            Reply::Unanswered(Stall::PeerPaused) => Self::Paused,
            Reply::Unanswered(Stall::PeerNotConnected) => Self::NotConnected,
            Reply::Unanswered(Stall::OutOfSequence) => Self::OutOfSequence,
            Reply::Unanswered(_) => Self::UnknownAddress,
            Reply::Refused(Status::REMOTE_INVALID_REQUEST) => Self::InvalidRequest,
            Reply::Refused(Status::REMOTE_ACCESS) => Self::Access,
            Reply::Refused(_) => Self::Operation,
        })
    }

    pub fn reply(self) -> Reply {
        match self {
            // A timer has 5 bits.
            Self::NotReady(timer) => Reply::NotReady(timer & 31),
            Self::Restart => Reply::Restart,
            Self::UnknownAddress => Reply::Unanswered(Stall::UnknownAddress),
            Self::Paused => Reply::Unanswered(Stall::PeerPaused),
            Self::NotConnected => Reply::Unanswered(Stall::PeerNotConnected),
            Self::OutOfSequence => Reply::Unanswered(Stall::OutOfSequence),
            Self::InvalidRequest => Reply::Refused(Status::REMOTE_INVALID_REQUEST),
            Self::Access => Reply::Refused(Status::REMOTE_ACCESS),
            Self::Operation => Reply::Refused(Status::REMOTE_OPERATION),
        }
    }
}

impl From<QpName> for u64 {
    fn from(qp: QpName) -> Self {
        Self::from(qp.guest) << 32 | Self::from(qp.handle)
    }
}

impl From<u64> for QpName {
    fn from(token: u64) -> Self {
        Self {
            guest: (token >> 32) as u32,
            handle: token as u32,
        }
    }
}
