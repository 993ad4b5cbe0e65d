//! One device's view of the directory.

use std::sync::Arc;

use parking_lot::Mutex;
use pvrdma_ring::abi::Gid;

use super::directory::{Directory, Owner, Route, Source};
use super::message::{Change, Datagram, GuestId};
use crate::address_book::Holdings;
use crate::answer_cache::AnswerCache;
use crate::gsi::Backlog;
use crate::{Address, AddressChange, Clash, Destination};

pub(super) struct Inbox {
    pub name: Arc<str>,
    datagrams: Mutex<Backlog>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Inbox {
    pub fn new(name: Arc<str>, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            name,
            datagrams: Mutex::default(),
            wake: Box::new(wake),
        }
    }

    pub fn put(&self, sender: Owner, datagram: Datagram) -> bool {
        let host = sender.peer.map_or(0, |peer| peer as u64 + 1);
        let mut datagrams = self.datagrams.lock();
        let was_empty = datagrams.is_empty();
        let is_taken = datagrams.push(host << 32 | u64::from(sender.id), datagram);
        drop(datagrams);
        if was_empty {
            (self.wake)();
        }
        is_taken
    }
}

/// A guest in the directory, which it leaves when dropped.
///
/// While the directory does not change, a repeated question takes no lock.
pub struct Member {
    directory: Arc<Directory>,
    id: GuestId,
    network: String,
    inbox: Arc<Inbox>,
    version: u64,
    own_sources: Vec<Gid>,
    /// By address and QP number.
    routes: AnswerCache<(Destination, u32), Route>,
    sources: AnswerCache<(Gid, u32), Source>,
}

impl Member {
    pub(super) fn new(
        directory: Arc<Directory>,
        id: GuestId,
        network: &str,
        inbox: Arc<Inbox>,
    ) -> Self {
        Self {
            directory,
            id,
            network: network.into(),
            inbox,
            version: 0,
            own_sources: Vec::new(),
            routes: AnswerCache::default(),
            sources: AnswerCache::default(),
        }
    }

    pub fn change_address(&mut self, change: AddressChange) {
        self.directory
            .change_address(self.id, &self.network, change);
        if let AddressChange::Claim { address, .. } = change
            && let Some(clash) = self
                .directory
                .read()
                .network(&self.network)
                .clash(self.id, address)
        {
            clash.log(&self.inbox.name);
        }
    }

    pub fn clashes(&self) -> Vec<Clash> {
        let state = self.directory.read();
        let network = state.network(&self.network);
        let used = network.used_by(self.id);
        used.filter_map(|address| network.clash(self.id, address))
            .collect()
    }

    /// Announces a host QP that was just made.
    pub fn add_qp(&self, number: u32) {
        self.directory.change(self.id, Change::AddQp(number));
    }

    /// Withdraws a host QP. This comes before its destruction, which frees the number for others.
    pub fn remove_qp(&self, number: u32) {
        self.directory.change(self.id, Change::RemoveQp(number));
    }

    /// Says which GID a UD QP sends as from now on. At first it is the guest's first IPv4 one.
    pub fn set_source(&self, number: u32, gid: Gid) {
        let change = Change::SetSource(number, gid);
        self.directory.change(self.id, change);
    }

    #[inline]
    pub fn may_send_as(&mut self, gid: Gid) -> bool {
        self.keep_up();
        self.own_sources.contains(&gid)
    }

    #[inline]
    pub fn route(&mut self, destination: Destination, qp: u32) -> Route {
        self.keep_up();
        let ask = || self.directory.read().route(&self.network, destination, qp);
        *self.routes.get((destination, qp), ask)
    }

    #[inline]
    pub fn source(&mut self, host: Gid, qp: u32) -> Source {
        self.keep_up();
        let ask = || self.directory.read().source(&self.network, host, qp);
        *self.sources.get((host, qp), ask)
    }

    /// Whether the guests of some daemon send from `gid`. This takes the directory's lock.
    pub fn is_host(&self, gid: Gid) -> bool {
        self.directory.read().is_host(gid)
    }

    /// Sends to the QP1 at its destination. Returns false if the datagram was dropped.
    pub fn send_datagram(&self, datagram: Datagram) -> bool {
        self.directory.read().forward(self.as_owner(), datagram)
    }

    pub fn has_datagram(&self) -> bool {
        !self.inbox.datagrams.lock().is_empty()
    }

    pub fn take_datagram(&self) -> Option<Datagram> {
        self.inbox.datagrams.lock().pop()
    }

    fn as_owner(&self) -> Owner {
        let (peer, id) = (None, self.id);
        Owner { peer, id }
    }

    #[inline]
    fn keep_up(&mut self) {
        if self.version != self.directory.version() {
            self.refresh();
        }
    }

    #[cold]
    fn refresh(&mut self) {
        let (state, own) = (self.directory.read(), self.as_owner());
        self.version = self.directory.version();
        let network = state.network(&self.network);
        let bound = network.used_by(self.id).filter_map(Address::gid);
        self.own_sources = bound.filter(|&gid| network.may_send_as(own, gid)).collect();
        self.routes.clear();
        self.sources.clear();
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.directory.leave(self.id, &self.network);
    }
}
