//! The network header that starts a datagram's receive buffer.

use std::net::IpAddr;

use pvrdma_ring::abi::{GRH_SIZE, GidType};

use super::message::Envelope;

const UDP: u8 = 17;
const INFINIBAND_TRANSPORT: u8 = 0x1b;
const IPV4_SIZE: usize = 20;
/// What a packet holds after its IP header, besides payload: BTH, DETH and ICRC.
const TRANSPORT_OVERHEAD: u16 = 12 + 8 + 4;
const UDP_SIZE: u16 = 8;

/// The header of a datagram with `payload` bytes, as a receiver with GIDs of `kind` expects it.
pub fn network_header(kind: GidType, envelope: &Envelope, payload: u16) -> [u8; GRH_SIZE] {
    let (source, destination) = (envelope.source, envelope.destination.gid);
    let routable = kind == GidType::ROCE_V2;
    let length =
        payload.next_multiple_of(4) + TRANSPORT_OVERHEAD + if routable { UDP_SIZE } else { 0 };
    let class_and_flow = envelope.class_and_flow & 0x0fff_ffff;
    let mut header = [0; GRH_SIZE];
    match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) if routable => {
            let ip = &mut header[GRH_SIZE - IPV4_SIZE..];
            ip[0] = 0x45;
            ip[1] = (class_and_flow >> 20) as u8;
            ip[2..4].copy_from_slice(&(length + IPV4_SIZE as u16).to_be_bytes());
            ip[6] = 0x40; // Do not fragment.
            ip[8] = envelope.hop_limit;
            ip[9] = UDP;
            ip[12..16].copy_from_slice(&from.octets());
            ip[16..20].copy_from_slice(&to.octets());
            let checksum = !ones_complement_sum(ip);
            ip[10..12].copy_from_slice(&checksum.to_be_bytes());
        }
        _ => {
            header[..4].copy_from_slice(&(6 << 28 | class_and_flow).to_be_bytes());
            header[4..6].copy_from_slice(&length.to_be_bytes());
            header[6] = if routable { UDP } else { INFINIBAND_TRANSPORT };
            header[7] = envelope.hop_limit;
            header[8..24].copy_from_slice(&source.0);
            header[24..].copy_from_slice(&destination.0);
        }
    }
    header
}

/// The kind of packet that `header` came with, as ConnectX adapters give it in a CQE's `sl`.
///
/// UCX learns from this alone where the destination address is, and without it drops
/// every IPv4 datagram.
pub(super) fn packet_type(header: &[u8; GRH_SIZE]) -> u8 {
    const HAS_UDP: u8 = 8;
    match (header[0] >> 4, header[6]) {
        (6, UDP) => HAS_UDP | 1,
        (6, _) => 0,
        _ => HAS_UDP | 2,
    }
}

fn ones_complement_sum(bytes: &[u8]) -> u16 {
    bytes.as_chunks().0.iter().fold(0, |sum: u16, &pair| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(pair));
        sum + u16::from(carry)
    })
}

#[cfg(test)]
mod tests {
    use pvrdma_ring::abi::Gid;

    use super::*;
    use crate::address::Destination;

    fn header(kind: GidType, from: &str, to: &str) -> [u8; GRH_SIZE] {
        let gid = |text: &str| Gid::from(text.parse::<IpAddr>().unwrap());
        let envelope = Envelope {
            source: gid(from),
            destination: Destination {
                gid: gid(to),
                mac: [0; 6],
            },
            hop_limit: 64,
            class_and_flow: 0x012_34567,
            ..Envelope::default()
        };
        network_header(kind, &envelope, 254)
    }

    #[test]
    fn an_ipv4_header_follows_twenty_zeros() {
        let header = header(GidType::ROCE_V2, "192.0.2.1", "192.0.2.2");
        assert_eq!(header[..20], [0; 20]);
        let ip = [
            0x45, 0x12, 1, 52, 0, 0, 0x40, 0, 64, 17, 0xb5, 0xa3, 192, 0, 2, 1, 192, 0, 2, 2,
        ];
        assert_eq!(header[20..], ip);
    }

    #[test]
    fn the_next_header_tells_the_roce_version() {
        let v2 = header(GidType::ROCE_V2, "2001:db8::1", "2001:db8::2");
        assert_eq!(v2[..8], [0x61, 0x23, 0x45, 0x67, 1, 32, 17, 64]);
        assert_eq!((v2[23], v2[39]), (1, 2));
        let v1 = header(GidType::ROCE_V1, "192.0.2.1", "192.0.2.2");
        assert_eq!(v1[..8], [0x61, 0x23, 0x45, 0x67, 1, 24, 0x1b, 64]);
        assert_eq!(v1[18..24], [0xff, 0xff, 192, 0, 2, 1]);
    }

    #[test]
    fn packet_type_tells_the_three_headers_apart() {
        let of = |kind, address| packet_type(&header(kind, address, address));
        assert_eq!(of(GidType::ROCE_V2, "192.0.2.1"), 0xa);
        assert_eq!(of(GidType::ROCE_V2, "2001:db8::1"), 0x9);
        assert_eq!(of(GidType::ROCE_V1, "192.0.2.1"), 0);
    }
}
