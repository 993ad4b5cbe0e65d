//! Who gets a copy of a multicast.

use std::sync::Arc;

use super::message::GuestId;
use super::peers::PeerId;
use crate::lock::DeviceLock;

/// The members of a group that one sender can reach: those of its network that have an address
/// within its `reach=`.
#[derive(Default)]
pub struct Audience {
    /// In the order of their ids. The sender may be among them.
    pub local: Vec<(GuestId, Arc<DeviceLock>)>,
    /// In the order of the peers.
    pub remote: Vec<(PeerId, Vec<GuestId>)>,
}
