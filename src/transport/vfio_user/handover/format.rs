//! What a daemon tells the next one of a connection, as JSON. `docs/saved-state.md` describes it.
//!
//! Every later release must open it, so a field never changes its name or its meaning.

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

/// A place among the descriptors that come with the description.
pub type FileIndex = usize;

/// The part that all versions have.
#[derive(Deserialize)]
pub struct Heading {
    pub version: u32,
    pub device: String,
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub version: u32,
    pub device: String,
    pub socket: String,
    /// When the daemon stopped answering, by `CLOCK_MONOTONIC`.
    pub stopped_at_ms: u64,
    pub connection: FileIndex,
    pub input: Input,
    pub session: Session,
}

/// What was read from the connection, and not answered.
#[derive(Serialize, Deserialize)]
pub struct Input {
    pub bytes: Vec<u8>,
    /// Each with the count of `bytes` that had come by then.
    pub fds: Vec<(usize, FileIndex)>,
}

#[derive(Serialize, Deserialize)]
pub struct Session {
    pub is_negotiated: bool,
    pub config_space: Vec<u8>,
    pub ranges: Vec<Range>,
    pub vectors: Vectors,
    pub function: Function,
}

#[derive(Serialize, Deserialize)]
pub struct Range {
    pub address: u64,
    pub size: u64,
    pub file: FileIndex,
    pub file_offset: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Vectors {
    pub eventfds: [Option<FileIndex>; 3],
    pub mask: u32,
    pub pending: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Function {
    pub shared_region_low: u32,
    pub error: u32,
    pub driver: Option<Driver>,
}

/// What the driver's shared region said at its start, and all that has followed.
#[derive(Serialize, Deserialize)]
pub struct Driver {
    pub abi_version: u32,
    pub doorbell_frame: u64,
    pub command_slot: u64,
    pub response_slot: u64,
    pub events: DeviceRing,
    pub notifications: DeviceRing,
    /// The device's exported state, unless that was lost earlier.
    pub objects: Option<FileIndex>,
}

#[derive(Serialize, Deserialize)]
pub struct DeviceRing {
    /// The state page, and then the entries' page.
    pub pages: Vec<u64>,
    pub position: u32,
    /// The type and the subject of each event that found no room.
    pub backlog: Vec<[u32; 2]>,
}
