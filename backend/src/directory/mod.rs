//! Who holds an address or a QP number, on this daemon and on those that it is linked to.
//!
//! The [`Directory`] answers that for every backend, and carries QP1 datagrams, which user space
//! cannot receive from an adapter. Each device asks it through its own [`Member`]. Guests of the
//! verbs backend share their host's GID on the wire, so it also says which host GID and which QP
//! numbers stand for which guest.

mod address_book;
mod answer_cache;
mod guests;
mod inbox;
mod lookup;
mod member;
mod message;
mod outbox;

pub(crate) use guests::GuestTable;
pub use lookup::{Directory, Route, Source};
pub use member::Member;
pub(crate) use member::Recipient;
pub use message::{Change, Datagram, Message};
pub(crate) use outbox::Outbox;
