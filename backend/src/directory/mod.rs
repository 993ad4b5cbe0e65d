//! Who holds an address or a QP number, on this daemon and on those that it is linked to.
//!
//! The [`Directory`] answers that for every backend, and carries QP1 datagrams, which user space
//! cannot receive from an adapter. Each device asks it through its own [`Member`]. Guests of the
//! verbs backend share their host's GID on the wire, so it also says which host GID and which QP
//! numbers stand for which guest.

mod address_book;
mod answer_cache;
mod claim;
mod groups;
mod guests;
mod inbox;
mod listing;
mod lookup;
mod member;
mod message;
mod moves;
mod outbox;
mod peer_view;
mod peers;
mod postbox;

pub use claim::{Claim, Use};
pub use groups::Audience;
pub(crate) use guests::GuestTable;
pub(crate) use listing::{Listing, Seniority};
pub use lookup::{Directory, FarEnd, Route, Source};
pub use member::Member;
pub(crate) use member::Recipient;
pub(crate) use message::WireAddress;
pub use message::{Change, Datagram, GuestId, Message, Partner};
pub use moves::Tenant;
pub(crate) use outbox::Outbox;
pub(crate) use peer_view::PeerView;
pub use peers::{PeerId, PeerTraffic};
pub(crate) use postbox::Postbox;
