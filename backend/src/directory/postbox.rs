//! What a thread that speaks for hosts with no daemon needs of one guest.

use std::sync::Arc;

use pvrdma_ring::abi::Gid;

use super::inbox::Inbox;
use super::lookup::{Directory, Source};
use super::message::{Datagram, GuestId};

pub(crate) struct Postbox {
    pub(super) directory: Arc<Directory>,
    pub(super) id: GuestId,
    pub(super) inbox: Arc<Inbox>,
}

impl Postbox {
    pub fn name(&self) -> &str {
        &self.inbox.name
    }

    /// For the guest's QP1. It shares the room of what the guest sends to itself.
    pub fn put(&self, datagram: Datagram) {
        self.inbox.put(None, self.id, datagram);
    }

    /// Whether the guest has a QP with this number that can use the adapter.
    pub fn has_host_qp(&self, number: u32) -> bool {
        let table = &self.directory.read().local;
        table.has_qp(self.id, number) && !table.is_off_adapter(self.id, number)
    }

    /// Whether any guest, of any network, has this QP on `host`.
    pub fn is_a_guests(&self, host: Gid, qp: u32) -> bool {
        self.directory.read().source("", host, qp) != Source::Unknown
    }
}
