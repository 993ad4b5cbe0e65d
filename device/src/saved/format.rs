//! The layout of saved state, version 1. `docs/saved-state.md` describes it.
//!
//! Guests and their snapshots keep these bytes, so a field never moves or changes its meaning.

use pvrdma_ring::abi::command::{Command, MAX_RESPONSE_SIZE};
use pvrdma_ring::abi::extension::{Features, PortCounters, SAVED_PAGE_LIST};
use pvrdma_ring::abi::{Access, CqeOpcode, PAGE_SIZE, Sge, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAGIC: u64 = u64::from_le_bytes(*b"PVRDSAVE");
pub const VERSION: u32 = 1;

/// Page 0 has the root and the journal of changes, and page 1 the journal of completions.
pub const FIXED_PAGES: usize = 2;
/// Only an exported state has its [`Tables`].
pub const TABLES_OFFSET: u64 = 256;
pub const ANSWER_OFFSET: u64 = 512;
pub const JOURNAL_OFFSET: u64 = 1024;
/// After a word that says how many of these bytes are to be applied, and a reserved one.
pub const JOURNAL_BYTES: usize = (PAGE_SIZE - JOURNAL_OFFSET) as usize - 8;

pub const RECORD_SIZE: u64 = 1024;
pub const HELD_RECEIVE_OFFSET: u64 = 512;
/// A fast MR's pages, each as a frame number of so many bytes.
pub const FRAMES_OFFSET: u64 = 384;
pub const FRAME_BYTES: usize = 5;
pub const MOST_FRAMES: usize = (RECORD_SIZE - FRAMES_OFFSET) as usize / FRAME_BYTES;
const _: () = assert!(MOST_FRAMES >= crate::Limits::DEVICE.fast_pages as usize);
pub const ORIGINALS_OFFSET: u64 = 784;
pub const ORIGINALS: u32 = 16;
const _: () = assert!(ORIGINALS as usize >= crate::objects::REMEMBERED_ATOMICS);

/// The most send completions in one entry of their journal.
pub const JOURNALLED_SENDS: usize = 128;

macro_rules! layouts {
    ($($(#[$meta:meta])* $name:ident($size:literal) {
        $($(#[$field_meta:meta])* $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $size);

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )*};
}

layouts! {
    Root(208) {
        magic: u64,
        version: u32,
        /// How many pages `directory` lists, this one first.
        page_count: u32,
        directory: u64,
        features: Features,
        /// Random, and the same wherever the guest goes.
        token: [u8; 16],
        /// Rises with each restore.
        epoch: u64,
        /// 0 while a device runs. A device that stops in good order leaves a random number.
        stop_mark: u64,
        /// Crashes of a daemon that this state was blamed for.
        crashes: u32,
        is_link_up: u32,
        /// Whether events were still waiting for the guest's buffers at that stop.
        had_events: u32,
        reserved: [u32; 3],
        /// The name of the guest's network, padded with zeros.
        network: [u8; 64],
        /// As of the last stop.
        counters: PortCounters,
    }

    /// For each kind of object: the end of its handles, and the first of those that was never used.
    Tables(48) {
        contexts: [u32; 2],
        pds: [u32; 2],
        mrs: [u32; 2],
        cqs: [u32; 2],
        srqs: [u32; 2],
        qps: [u32; 2],
    }

    /// The response to the last command that changed anything. It starts with the command's number.
    Answer(264) {
        len: u32,
        reserved: u32,
        bytes: [u8; MAX_RESPONSE_SIZE],
    }

    /// Starts each change in the journal. So many bytes follow.
    Change(16) {
        address: u64,
        len: u32,
        reserved: u32,
    }

    /// The first half of a record: an object, a GID, or a QP's place in a multicast group.
    Record(512) {
        /// The command that makes it, or 0 in a free record.
        command: Command,
        handle: u32,
        /// A QP's number, or an MR's key.
        name: u32,
        /// How many of `pages` are used. With 0, the request's own directory has them. In an
        /// exported state there can be more, and `pages[0]` is then the offset of their list.
        page_count: u32,
        progress: Progress,
        /// That command's body, as it would make the object now.
        request: [u8; 80],
        /// A QP's attributes, or an [`MrDetail`].
        detail: [u8; 160],
        pages: [u64; SAVED_PAGE_LIST],
    }

    /// What changes as a queue moves. Each field is stored at once, and makes sense by itself.
    Progress(48) {
        /// A QP's [`Cursor`] for its sends. For a CQ, the number of its next entry.
        send: u64,
        /// A QP's or an SRQ's [`Cursor`] for its receives. For a stock CQ, 0 or its [`arming`].
        receive: u64,
        /// A QP's state and [`status`] bits, an SRQ's limit, or whether a CQ is broken.
        status: u32,
        /// Not 0 while sends from the cursor on may have reached their responder. Only then do
        /// `finished` and `begun` count.
        is_sending: u32,
        /// The sends before this one have succeeded, and lack only their completions.
        finished: u32,
        /// Those before this one that change the guest's own keys have done so.
        keys_changed: u32,
        /// Counts its atomics, from 0 to 31 and then from 16. Number `n` has place `n % 16`.
        atomics: u32,
        /// Not 0 while an adapter has completed a receive of an SRQ before an older one.
        is_out_of_order: u32,
        /// No send from this one on has reached its responder.
        begun: u32,
        reserved: u32,
    }

    /// What work requests and later commands have made of an MR or a window.
    MrDetail(56) {
        start: u64,
        length: u64,
        /// A window's address in its MR.
        address: u64,
        access: Access,
        /// Whether it has its pages, or is bound.
        is_in_use: u32,
        registration: u32,
        /// Those of a fast MR.
        page_count: u32,
        /// For a window: its MR's key and registration, and the number of the QP that bound it.
        mr_key: u32,
        mr_registration: u32,
        qp_number: u32,
        reserved: u32,
    }

    /// A receive that a QP has taken from its SRQ, whose slot may go back before it completes.
    HeldReceive(272) {
        wr_id: u64,
        sge_count: u32,
        fault: Status,
        sges: [Sge; 16],
    }

    Original(12) {
        psn: u32,
        value: [u8; 8],
    }

    /// Starts page 1. One CQE of a receive follows, or some [`SendCompletion`]s.
    Completions(48) {
        /// 0, or one of [`completions`] while these are being published.
        kind: u32,
        qp_handle: u32,
        /// The number of the first in its CQ.
        first: u32,
        count: u32,
        /// The address and the new value of up to two cursors. An unused address is 0.
        cursors: [[u64; 2]; 2],
    }

    SendCompletion(24) {
        wr_id: u64,
        opcode: CqeOpcode,
        status: Status,
        byte_len: u32,
        reserved: u32,
    }
}

pub mod completions {
    pub const SENDS: u32 = 1;
    pub const RECEIVES: u32 = 2;
}

pub mod arming {
    pub const ANY: u64 = 1;
    pub const SOLICITED: u64 = 2;
}

/// Bits above a QP's state.
pub mod status {
    pub const STATE: u32 = 0xff;
    pub const IS_DRAINING: u32 = 1 << 8;
    pub const IS_ESTABLISHED: u32 = 1 << 9;
    pub const HAS_REACHED_LAST_WQE: u32 = 1 << 10;
    pub const IS_ON_ADAPTER: u32 = 1 << 11;
}

/// A ring's head and a packet sequence number, which must move together.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    pub head: u32,
    pub psn: u32,
    pub holds_receive: bool,
    /// An atomic operation has begun, and may or may not have been carried out.
    pub is_in_atomic: bool,
}

impl From<Cursor> for u64 {
    #[inline(always)]
    fn from(cursor: Cursor) -> Self {
        u64::from(cursor.head)
            | u64::from(cursor.psn) << 32
            | u64::from(cursor.holds_receive) << 56
            | u64::from(cursor.is_in_atomic) << 57
    }
}

impl From<u64> for Cursor {
    fn from(word: u64) -> Self {
        Self {
            head: word as u32,
            psn: (word >> 32) as u32 & 0xff_ffff,
            holds_receive: word >> 56 & 1 != 0,
            is_in_atomic: word >> 57 & 1 != 0,
        }
    }
}

/// The address of a field of the [`Progress`] of the record at an address.
macro_rules! progress {
    ($record:expr, $field:ident) => {
        $record + std::mem::offset_of!($crate::saved::format::Record, progress.$field) as u64
    };
}
pub(super) use progress;

/// The address of a field of the [`Root`] at an address.
macro_rules! root {
    ($root:expr, $field:ident) => {
        $root + std::mem::offset_of!($crate::saved::format::Root, $field) as u64
    };
}
pub(super) use root;

/// `value`, with zeros after it.
pub fn padded<const N: usize>(value: &(impl IntoBytes + Immutable + ?Sized)) -> [u8; N] {
    let (mut bytes, len) = ([0; N], size_of_val(value).min(N));
    bytes[..len].copy_from_slice(&value.as_bytes()[..len]);
    bytes
}

/// The value that `bytes` start with.
pub fn prefix<T: FromBytes, const N: usize>(bytes: &[u8; N]) -> T {
    const { assert!(size_of::<T>() <= N) };
    match T::read_from_prefix(bytes) {
        Ok((value, _)) => value,
        Err(_) => unreachable!("the size is checked at compile time"),
    }
}
