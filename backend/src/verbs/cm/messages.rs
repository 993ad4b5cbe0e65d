//! The connection manager's messages, as a guest's kernel sends and takes them on QP1.

use std::net::{IpAddr, SocketAddr};

use pvrdma_ring::abi::Gid;

use crate::directory::Datagram;
use crate::verbs::host::{Offer, Terms};

/// The versions, the class and the method with which each of them starts.
const START: [u8; 4] = [1, 7, 2, 3];
const HEADER_BYTES: usize = 24;

const REQUEST: u64 = 0x10;
const REJECT: u64 = 0x12;
const REPLY: u64 = 0x13;
const READY: u64 = 0x14;
const DISCONNECT: u64 = 0x15;
const DISCONNECTED: u64 = 0x16;

/// What a service id of `rdma_cm`'s reliable connections has above its port.
const TCP_PORT_SPACE: u64 = 0x0106;
/// About 4 seconds, each of so many times.
const RESPONSE_TIMEOUT: u64 = 20;
const RETRIES: u64 = 15;
const HOP_LIMIT: u64 = 64;

pub const REJECTED_BY_CONSUMER: u16 = 28;
/// A rejection for this reason finds its connection by other fields than any other does.
const TIMED_OUT: u16 = 4;

/// Its first byte in the message, its first bit from the top of that, and its width in bits.
#[derive(Clone, Copy)]
struct Field(usize, usize, usize);

/// One in the body, which follows the header.
const fn body(byte: usize, bit: usize, width: usize) -> Field {
    Field(HEADER_BYTES + byte, bit, width)
}

const TRANSACTION: Field = Field(8, 0, 64);
const KIND: Field = Field(16, 0, 16);
const SENDER: Field = body(0, 0, 32);
const RECEIVER: Field = body(4, 0, 32);

const SERVICE: Field = body(8, 0, 64);
const TRANSPORT: Field = body(43, 5, 2);
const RETRY_COUNT: Field = body(47, 5, 3);
const REQUEST_GIDS: usize = HEADER_BYTES + 56;
/// `rdma_cm` starts a request's private data with its version, and the addresses of both ends.
const IP_HEADER: usize = HEADER_BYTES + 140;

const REJECTED_MESSAGE: Field = body(8, 0, 2);
const REASON: Field = body(10, 0, 16);
const REJECT_DATA: usize = HEADER_BYTES + 84;
const DISCONNECTED_QP: Field = body(8, 0, 24);

/// Where a request or a reply has what both have.
struct OfferLayout {
    guid: Field,
    qp: Field,
    psn: Field,
    responder_resources: Field,
    initiator_depth: Field,
    flow_control: Field,
    rnr_retry_count: Field,
    has_srq: Field,
    private_data: usize,
}

const IN_REQUEST: OfferLayout = OfferLayout {
    guid: body(16, 0, 64),
    qp: body(32, 0, 24),
    psn: body(44, 0, 24),
    responder_resources: body(35, 0, 8),
    initiator_depth: body(39, 0, 8),
    flow_control: body(43, 7, 1),
    rnr_retry_count: body(50, 5, 3),
    has_srq: body(51, 4, 1),
    private_data: IP_HEADER + 36,
};

const IN_REPLY: OfferLayout = OfferLayout {
    guid: body(28, 0, 64),
    qp: body(12, 0, 24),
    psn: body(20, 0, 24),
    responder_resources: body(24, 0, 8),
    initiator_depth: body(25, 0, 8),
    flow_control: body(26, 7, 1),
    rnr_retry_count: body(27, 0, 3),
    has_srq: body(27, 3, 1),
    private_data: HEADER_BYTES + 36,
};

struct Mad([u8; Datagram::MAX_BYTES]);

impl Field {
    fn bits(self) -> std::ops::Range<usize> {
        let first = 8 * self.0 + self.1;
        first..first + self.2
    }
}

impl Mad {
    fn get(&self, field: Field) -> u64 {
        let bit = |index: usize| u64::from(self.0[index / 8] >> (7 - index % 8) & 1);
        (field.bits()).fold(0, |value, index| value << 1 | bit(index))
    }

    /// The field must still be zero.
    fn set(&mut self, field: Field, value: impl Into<u64>) {
        let value = value.into();
        for (shift, index) in field.bits().rev().enumerate() {
            self.0[index / 8] |= ((value >> shift & 1) as u8) << (7 - index % 8);
        }
    }

    /// As many as fit.
    fn set_bytes(&mut self, at: usize, bytes: &[u8]) {
        (self.0[at..].iter_mut().zip(bytes)).for_each(|(place, byte)| *place = *byte);
    }

    fn offer(&self, at: &OfferLayout) -> Offer {
        Offer {
            qp: self.get(at.qp) as u32,
            responder_resources: self.get(at.responder_resources) as u8,
            initiator_depth: self.get(at.initiator_depth) as u8,
            flow_control: self.get(at.flow_control) != 0,
            retry_count: 0,
            rnr_retry_count: self.get(at.rnr_retry_count) as u8,
            has_srq: self.get(at.has_srq) != 0,
            private_data: self.0[at.private_data..].into(),
        }
    }

    fn set_offer(&mut self, at: &OfferLayout, peer: Gid, offer: &Offer, terms: Terms) {
        // The guest tells stale connections by this and the QP number, so each host needs its own.
        let address = u128::from_be_bytes(peer.0);
        self.set(at.guid, (address >> 64 ^ address) as u64);
        self.set(at.qp, offer.qp);
        self.set(at.psn, terms.sq_psn);
        self.set(at.responder_resources, offer.responder_resources);
        self.set(at.initiator_depth, offer.initiator_depth);
        self.set(at.flow_control, offer.flow_control);
        self.set(at.rnr_retry_count, offer.rnr_retry_count);
        self.set(at.has_srq, offer.has_srq);
        self.set_bytes(at.private_data, &offer.private_data);
    }

    fn set_path(&mut self, [own, peer]: [SocketAddr; 2], terms: Terms) {
        for (field, value) in [
            (SERVICE, TCP_PORT_SPACE << 16 | u64::from(own.port())),
            // For the guest's answer, and for ours.
            (body(43, 0, 5), RESPONSE_TIMEOUT),
            (body(47, 0, 5), RESPONSE_TIMEOUT),
            (body(51, 0, 4), RETRIES),
            // The default P_Key, and the LIDs of a port that has none.
            (body(48, 0, 16), 0xffff),
            (body(52, 0, 32), 0xffff_ffff),
            (body(50, 0, 4), terms.mtu.0.into()),
            (body(93, 0, 8), HOP_LIMIT),
            (body(95, 0, 5), terms.timeout.into()),
            (
                Field(IP_HEADER + 1, 0, 4),
                if own.is_ipv4() { 4 } else { 6 },
            ),
            (Field(IP_HEADER + 2, 0, 16), peer.port().into()),
        ] {
            self.set(field, value);
        }
        for (index, ip) in [peer.ip(), own.ip()].into_iter().enumerate() {
            self.set_bytes(REQUEST_GIDS + 16 * index, &Gid::from(ip).0);
            let padded = match ip {
                IpAddr::V4(ip) => ip.to_ipv6_compatible(),
                IpAddr::V6(ip) => ip,
            };
            self.set_bytes(IP_HEADER + 4 + 16 * index, &padded.octets());
        }
    }
}

/// What a message names its connection and its exchange by. An id that is not known yet is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ids {
    pub guests: u32,
    pub ours: u32,
    pub transaction: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum FromGuest {
    /// To this port.
    Request(u16, Offer),
    Reply(Offer),
    Ready,
    /// With its private data.
    Reject(Vec<u8>),
    Disconnect,
}

impl FromGuest {
    /// None for what needs no action, and for all but `rdma_cm`'s reliable connections.
    pub fn parse(bytes: &[u8]) -> Option<(Ids, Self)> {
        let mad = Some(Mad(bytes.try_into().ok()?)).filter(|mad| mad.0.starts_with(&START))?;
        let (kind, service) = (mad.get(KIND), mad.get(SERVICE));
        let message = match kind {
            REQUEST if service >> 16 == TCP_PORT_SPACE && mad.get(TRANSPORT) == 0 => {
                let offer = Offer {
                    retry_count: mad.get(RETRY_COUNT) as u8,
                    ..mad.offer(&IN_REQUEST)
                };
                Self::Request(service as u16, offer)
            }
            REPLY => Self::Reply(mad.offer(&IN_REPLY)),
            READY => Self::Ready,
            REJECT => Self::Reject(mad.0[REJECT_DATA..].into()),
            DISCONNECT => Self::Disconnect,
            _ => return None,
        };
        let ids = Ids {
            guests: mad.get(SENDER) as u32,
            ours: if kind == REQUEST {
                0
            } else {
                mad.get(RECEIVER) as u32
            },
            transaction: mad.get(TRANSACTION),
        };
        Some((ids, message))
    }
}

pub enum ToGuest<'a> {
    /// With the guest's address and the peer's.
    Request([SocketAddr; 2], &'a Offer, Terms),
    Reply(&'a Offer, Terms),
    Ready,
    Reject {
        of_request: bool,
        reason: u16,
        private_data: &'a [u8],
    },
    /// With the number of the guest's QP.
    Disconnect(u32),
    Disconnected,
}

impl ToGuest<'_> {
    pub fn encode(&self, ids: Ids, peer: Gid) -> Vec<u8> {
        let mut mad = Mad([0; Datagram::MAX_BYTES]);
        mad.set_bytes(0, &START);
        mad.set(TRANSACTION, ids.transaction);
        mad.set(SENDER, ids.ours);
        mad.set(RECEIVER, ids.guests);
        let kind = match *self {
            Self::Request(addresses, offer, terms) => {
                mad.set_offer(&IN_REQUEST, peer, offer, terms);
                mad.set(RETRY_COUNT, offer.retry_count);
                mad.set_path(addresses, terms);
                REQUEST
            }
            Self::Reply(offer, terms) => {
                mad.set_offer(&IN_REPLY, peer, offer, terms);
                REPLY
            }
            Self::Ready => READY,
            Self::Reject {
                of_request,
                reason,
                private_data,
            } => {
                mad.set(REJECTED_MESSAGE, !of_request);
                mad.set(
                    REASON,
                    if reason == TIMED_OUT {
                        REJECTED_BY_CONSUMER
                    } else {
                        reason
                    },
                );
                mad.set_bytes(REJECT_DATA, private_data);
                REJECT
            }
            Self::Disconnect(qp) => {
                mad.set(DISCONNECTED_QP, qp);
                DISCONNECT
            }
            Self::Disconnected => DISCONNECTED,
        };
        mad.set(KIND, kind);
        mad.0.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(retry_count: u8, private_bytes: u8) -> Offer {
        Offer {
            qp: 0xab_cdef,
            responder_resources: 16,
            initiator_depth: 3,
            flow_control: true,
            retry_count,
            rnr_retry_count: 5,
            has_srq: true,
            private_data: (1..=private_bytes).collect(),
        }
    }

    #[test]
    fn no_field_of_an_offer_overlaps_another() {
        let addresses = ["192.0.2.1:4420", "192.0.2.2:9"].map(|text| text.parse().unwrap());
        let terms = Terms {
            sq_psn: 0xff_ffff,
            timeout: 31,
            ..Terms::default()
        };
        let parse = |message: ToGuest<'_>| {
            FromGuest::parse(&message.encode(Ids::default(), Gid([0x5a; 16]))).map(|it| it.1)
        };
        let request = parse(ToGuest::Request(addresses, &offer(6, 56), terms));
        assert_eq!(request, Some(FromGuest::Request(4420, offer(6, 56))));
        let reply = parse(ToGuest::Reply(&offer(0, 196), terms));
        assert_eq!(reply, Some(FromGuest::Reply(offer(0, 196))));
    }

    #[test]
    fn what_is_short_or_of_another_class_is_passed_over() {
        let mut bytes = ToGuest::Ready.encode(Ids::default(), Gid::default());
        assert!(FromGuest::parse(&bytes).is_some());
        assert!(FromGuest::parse(&bytes[..255]).is_none());
        bytes[1] += 1;
        assert!(FromGuest::parse(&bytes).is_none());
    }
}
