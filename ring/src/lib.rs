//! The pvrdma ABI, and checked views of the rings that a guest keeps in its RAM.
//!
//! [`GuestRam`] is a memory map, and hands out [`Span`]s of it. A [`PageList`] is a copy of a page
//! directory. A [`Ring`] says where entries lie, and a [`Producer`] and a [`Consumer`] are its ends.
//!
//! Nothing here trusts guest memory: a value is copied out once, and the copy is checked.

pub mod abi;
mod chunks;
mod copy_plan;
mod cursor;
#[cfg(feature = "guest")]
pub mod guest;
pub mod handshake;
mod pages;
mod ram;
mod ring;
mod send_bitmap;
mod shape;
mod store_log;

pub use chunks::{CHUNK_PAGES, ChunkBatch, ChunkDirectory, ChunkList, MAX_CHUNKED_PAGES};
pub use copy_plan::{CopyPlan, PinnableRam, Stores};
pub use cursor::{Consumer, Producer};
pub use pages::PageList;
pub use ram::{
    GuestRam, PartialMapping, Readable, Span, SpanKind, SpanMut, StreamingStores, Writable,
};
pub use ring::{Entry, Layout, Ring};
pub use send_bitmap::{BitmapReader, SendBitmap};
pub use shape::{CqShape, QpShape, SrqShape};
pub use store_log::StoreLog;

/// What a guest got wrong about its memory or a ring in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("address {0:#x} is not in shared guest RAM")]
    Unmapped(u64),
    #[error("address {0:#x} is misaligned")]
    Misaligned(u64),
    #[error("an access runs past the end of its buffer")]
    OutOfBounds,
    #[error("a page directory cannot list {0} pages")]
    PageCount(u64),
    #[error("a ring cannot have {0} entries: it takes a power of two")]
    EntryCount(u32),
    #[error("a ring entry cannot be {0} bytes long")]
    Stride(u64),
    #[error("a ring needs {needed} pages but was given {given}")]
    TooFewPages { needed: u64, given: u64 },
    #[error("ring counter {0} is impossible")]
    Counter(u32),
    #[error("the ring is full")]
    Full,
}

pub type Result<T> = std::result::Result<T, Error>;
