//! What the vhost-user transport adds to the pvrdma ABI. See `docs/guest-abi.md`.

use super::command::CreateBind;
use super::{Capabilities, Mac};

/// The virtio device id reserved for RDMA.
pub const VIRTIO_ID: u32 = 42;
/// The id that stands in for it on QEMU's test device.
pub const BORROWED_VIRTIO_ID: u32 = 39;

pub const CONFIG_MAGIC: u32 = u32::from_le_bytes(*b"PVRD");
pub const CONFIG_VERSION: u32 = 1;
/// The block size of a virtio block device that carries ours. No block driver accepts it.
pub const CARRIER_BLOCK_SIZE: u32 = 513;
/// Where [`Config`] starts in that device's config space.
pub const CARRIER_CONFIG_OFFSET: usize = 36;

pub const COMMAND_QUEUE: usize = 0;
pub const EVENT_QUEUE: usize = 1;
pub const WAKE_QUEUE: usize = 2;
pub const QUEUE_COUNT: usize = 3;
pub const MAX_QUEUE_SIZE: usize = 1024;

/// The bit of an arm word that asks for solicited completions only.
pub const ARM_SOLICITED_ONLY: u32 = 1;

/// Offsets of the words in page 0 of a fast ring.
pub mod word {
    pub const SEND_HEAD: u64 = 128;
    pub const SEND_WAKE: u64 = 256;
    pub const RECV_HEAD: u64 = 384;
    pub const RECV_WAKE: u64 = 512;

    pub const CQ_HEAD: u64 = 128;
    pub const CQ_EMPTY_POLLS: u64 = 132;
    pub const CQ_ARM: u64 = 256;
    pub const CQ_FIRED: u64 = 384;
    pub const CQ_POLL_WAKE: u64 = 512;
    pub const CQ_POLL_THRESHOLD: u64 = 516;
}

wire_flags! {
    Features(u64) { FAST_RINGS = 0, LINK_STATE = 1, COUNTERS = 2, }
}

wire_enum! {
    DoorbellKind(u32) { SEND = 0, RECV = 1, SRQ = 2, CQ = 3, }
}

wire_structs! {
    Config(16) {
        magic: u32,
        version: u32,
        mac: [u8; 6],
        reserved: [u8; 2],
    }

    Hello(8) {
        features: Features,
    }

    HelloResponse(224) {
        features: Features,
        max_inline_data: u32,
        reserved: u32,
        capabilities: Capabilities,
    }

    /// A CREATE_BIND that also names the interface which has the address.
    CreateBindWithMac(40) {
        bind: CreateBind,
        mac: Mac,
        reserved: [u8; 2],
    }

    SetLink(8) {
        is_up: u32,
        reserved: u32,
    }

    /// The response of QUERY_COUNTERS: totals since HELLO.
    PortCounters(56) {
        messages_sent: u64,
        bytes_sent: u64,
        messages_received: u64,
        bytes_received: u64,
        dropped_datagrams: u64,
        error_completions: u64,
        doorbells: u64,
    }

    Doorbell(8) {
        kind: DoorbellKind,
        handle: u32,
    }
}
