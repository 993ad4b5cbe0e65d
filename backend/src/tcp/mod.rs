//! The path to guests of other hosts: requests and replies as frames, on encrypted TCP connections.
//!
//! A device's `Sender` puts frames into the `Stream` to its peer's daemon. One worker's [`Poller`]
//! owns that stream's socket: it seals and writes what waits, and hands what arrives to a `Receiver`,
//! which serves it as the local backend serves a neighbour. `docs/two-hosts.md` is the manual.

mod cipher;
mod connection;
mod error;
pub mod frame;
mod handshake;
mod hosts;
mod input;
pub mod network;
mod poller;
mod receiver;
mod record;
mod refusals;
mod sender;
mod sleepers;
mod stream;

pub use self::cipher::{Cipher, TAG_BYTES};
pub use self::error::Error;
pub use self::handshake::Handshake;
pub use self::hosts::{Hosts, Settings};
pub use self::poller::Poller;
pub use self::receiver::Receiver;
pub(crate) use self::sender::Sender;
pub use self::stream::Stream;
