//! The encrypted connections over which daemons keep their directories in step.
//!
//! `docs/two-hosts.md` is the manual.

mod address;
mod arrival;
mod channel;
mod peer;
mod receivers;
mod roster;
mod service;
mod signal;
#[cfg(test)]
mod tests;
mod version;

pub use address::PeerAddress;
pub use channel::{FRAME_TIMEOUT, Key, Sender};
pub use peer::{CONNECT_TIMEOUT, HEARTBEAT_INTERVAL, Peer, PeerState, REDIAL_INTERVAL, Session};
pub use roster::Roster;
pub use service::Link;
pub use version::{DATA_GREETING, Versions};
