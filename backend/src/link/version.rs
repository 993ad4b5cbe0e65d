//! How a connection between daemons starts, and how they agree on a version of the protocol.
//!
//! These bytes are the same in every version, so that any two daemons can tell what the other is.

/// The first bytes of a connection that keeps directories in step.
pub(super) const LINK_GREETING: [u8; 8] = *b"pvrdmadL";
/// The first bytes of a connection that carries guests' payloads.
pub const DATA_GREETING: [u8; 8] = *b"pvrdmadT";
/// Release 0.1.0 has no greeting, and starts with the length of its handshake.
pub(super) const FIRST_RELEASE_START: [u8; 2] = [0, 48];

/// The versions that a daemon speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{oldest} to {newest}")]
pub struct Versions {
    pub oldest: u16,
    pub newest: u16,
}

impl Versions {
    /// A release that changes a message raises `newest`, and still speaks the release's before it.
    pub const OURS: Self = Self {
        oldest: 1,
        newest: 1,
    };

    pub fn highest_in_common(self, other: Self) -> Option<u16> {
        Some(self.newest.min(other.newest)).filter(|&it| it >= self.oldest.max(other.oldest))
    }

    pub fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.oldest) << 16 | u32::from(self.newest)).to_be_bytes()
    }

    pub fn from_bytes([a, b, c, d]: [u8; 4]) -> Self {
        Self {
            oldest: u16::from_be_bytes([a, b]),
            newest: u16::from_be_bytes([c, d]),
        }
    }
}
