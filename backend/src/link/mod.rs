//! Where guests live: on this daemon, and on the daemons that it is linked to.
//!
//! Guests of the verbs backend share their host's GID on the wire. The [`Directory`] says which
//! host and which QP numbers stand for which guest, and carries QP1 datagrams, which user space
//! cannot receive from an adapter. `docs/two-hosts.md` is the manual.

mod address;
mod channel;
mod directory;
mod member;
mod message;
mod outbox;
mod peer;
mod service;
mod signal;
mod table;
#[cfg(test)]
mod tests;

pub use address::PeerAddress;
pub use channel::Key;
pub use directory::{Directory, Route, Source};
pub use member::Member;
pub use message::Datagram;
pub use peer::PeerState;
pub use service::Link;

/// The sending end of a link, with which a fuzz target plays a peer.
pub mod wire {
    pub use super::channel::Sender;
    pub use super::message::{Change, Message};
}
