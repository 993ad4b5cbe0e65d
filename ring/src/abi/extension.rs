//! What the vhost-user transport adds to the pvrdma ABI. See `docs/guest-abi.md`.

use super::command::CreateBind;
use super::{Access, Capabilities, Gid, Mac};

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

/// The bit of a chunk's entry that makes it the address of the chunk's pages, and not of a table.
pub const CONTIGUOUS_CHUNK: u64 = 1;

/// A QP's bit in a send bitmap is its handle modulo this.
pub const SEND_BITMAP_BITS: u32 = 16384;

/// The most pages for saved state, which have a record for all that a guest can create.
pub const MAX_SAVED_PAGES: usize = 69632;
/// A page list of up to so many pages is copied into saved state. The directory of a longer one must
/// stay as it is for as long as its object has those pages.
pub const SAVED_PAGE_LIST: usize = 26;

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

    /// Those of a send bitmap, which is a page of its own.
    pub const BITMAP_WAKE: u64 = 0;
    pub const BITMAP_SUMMARY: u64 = 128;
    pub const BITMAP_LEAVES: u64 = 2048;
}

wire_flags! {
    Features(u64) {
        FAST_RINGS = 0, LINK_STATE = 1, COUNTERS = 2, SEND_BITMAP = 3, SAVED_STATE = 7,
        LARGE_MRS = 8, REREGISTRATION = 9, WINDOWS = 10, RESIZING = 11, UC = 12, MULTICAST = 13,
        FLUSH = 14, ATOMIC_WRITE = 15,
    }
}

impl Features {
    /// Those that add to what verbs can do. They depend on the backend.
    pub const VERBS: Self = Self(0xff00);
}

wire_flags! {
    Reregister(u32) { TRANSLATION = 0, PD = 1, ACCESS = 2, }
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

    /// Lists all pages for saved state, the earlier ones first.
    KeepState(16) {
        pdir_dma: u64,
        nchunks: u32,
        reserved: u32,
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

    DestroyMr(8) {
        handle: u32,
        /// Not 0 if the command is to fail while a window is bound to the MR.
        unless_bound: u32,
    }

    LoadMrResponse(8) {
        is_complete: u32,
        reserved: u32,
    }

    ReregisterMr(24) {
        mr_handle: u32,
        changes: Reregister,
        pd_handle: u32,
        access_flags: Access,
        /// The MR that has the new range and pages, and gets the old ones.
        donor_handle: u32,
        reserved: u32,
    }

    /// The request of MOVE_CQ and MOVE_SRQ.
    ResizeQueue(24) {
        pdir_dma: u64,
        handle: u32,
        entries: u32,
        nchunks: u32,
        reserved: u32,
    }

    GroupAttachment(24) {
        qp_handle: u32,
        reserved: u32,
        gid: Gid,
    }

    Doorbell(8) {
        kind: DoorbellKind,
        handle: u32,
    }
}
