//! Where a peer is to be found.

use std::net::SocketAddr;
use std::sync::Arc;

/// A peer's address, or none if the peer is this daemon itself, or why that is not known.
type Found = Result<Option<SocketAddr>, String>;

#[derive(Clone, derive_more::Display)]
#[display("{name}")]
pub struct PeerAddress {
    name: String,
    /// Known without a look-up.
    pub(super) fixed: Option<SocketAddr>,
    look_up: Arc<dyn Fn(&str) -> Found + Send + Sync>,
}

impl PeerAddress {
    /// `look_up` gets `name` before each attempt to connect, and may take its time.
    pub fn named(name: String, look_up: impl Fn(&str) -> Found + Send + Sync + 'static) -> Self {
        Self {
            name,
            fixed: None,
            look_up: Arc::new(look_up),
        }
    }

    pub fn find(&self) -> Found {
        (self.look_up)(&self.name)
    }
}

impl From<SocketAddr> for PeerAddress {
    fn from(address: SocketAddr) -> Self {
        Self {
            fixed: Some(address),
            ..Self::named(address.to_string(), move |_| Ok(Some(address)))
        }
    }
}
