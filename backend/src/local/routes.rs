//! Which device of a network a destination leads to.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::RwLock;
use pvrdma_ring::abi::Gid;

use crate::address_book::{AddressBook, DeviceId, Holdings};
use crate::answer_cache::AnswerCache;
use crate::{Address, AddressChange, Clash, Destination, Peer};

#[derive(Default)]
struct Members {
    book: AddressBook,
    devices: HashMap<DeviceId, (Arc<str>, Weak<Peer>)>,
    next_id: DeviceId,
}

impl Members {
    fn clash(&self, device: DeviceId, address: Address) -> Option<Clash> {
        let (users, holder) = (self.book.users(address), self.book.holder(address));
        Clash::find((device, address), users, holder, |id| {
            self.devices[&id].0.to_string()
        })
    }
}

#[derive(Default)]
pub(super) struct Network {
    members: RwLock<Members>,
    /// Counts changes, so that senders need not take the lock.
    version: AtomicU64,
}

/// Where a destination leads.
pub(super) enum Route<'a> {
    Nowhere,
    Loopback,
    To { own: &'a Peer, peer: &'a Peer },
}

/// One device's view of its network.
pub(super) struct Routes {
    network: Arc<Network>,
    id: DeviceId,
    cache: Cache,
}

/// Holds devices alive, so it is dropped whenever this one gives up an address, as in a reset.
#[derive(Default)]
struct Cache {
    version: u64,
    /// None unless it has an address to send from.
    own: Option<Arc<Peer>>,
    sources: Vec<Gid>,
    recipients: AnswerCache<Destination, Option<Arc<Peer>>>,
    leads_here: RefCell<AnswerCache<Destination, bool>>,
}

impl Routes {
    pub fn new(network: Arc<Network>, name: Arc<str>, device: Weak<Peer>) -> Self {
        let mut members = network.members.write();
        let id = members.next_id;
        members.next_id += 1;
        members.devices.insert(id, (name, device));
        drop(members);
        Self {
            network,
            id,
            cache: Cache::default(),
        }
    }

    pub fn id(&self) -> DeviceId {
        self.id
    }

    pub fn change(&mut self, change: AddressChange) {
        self.cache = Cache::default();
        let mut members = self.network.members.write();
        members.book.apply(self.id, change);
        self.network.version.fetch_add(1, Ordering::Release);
        if let AddressChange::Claim { address, .. } = change
            && let Some(clash) = members.clash(self.id, address)
        {
            clash.log(&members.devices[&self.id].0);
        }
    }

    pub fn clashes(&self) -> Vec<Clash> {
        let members = self.network.members.read();
        let used = members.book.used_by(self.id);
        used.filter_map(|address| members.clash(self.id, address))
            .collect()
    }

    /// Finds the recipient, for [`Self::route`].
    #[inline]
    pub fn look_up(&mut self, destination: Destination) {
        if self.cache.version != self.network.version.load(Ordering::Acquire) {
            self.refresh();
        }
        if self.cache.own.is_some() {
            self.cache.recipients.get(destination, || {
                let members = self.network.members.read();
                members.devices[&members.book.recipient(destination)?]
                    .1
                    .upgrade()
            });
        }
    }

    /// Where the destination that was last looked up leads.
    #[inline]
    pub fn route(&self) -> Route<'_> {
        match (&self.cache.own, self.cache.recipients.latest()) {
            (Some(own), Some(Some(peer))) if Arc::ptr_eq(own, peer) => Route::Loopback,
            (Some(own), Some(Some(peer))) => Route::To { own, peer },
            _ => Route::Nowhere,
        }
    }

    /// Whether this device may send from `gid`, as of the last look-up.
    #[inline]
    pub fn may_send_as(&self, gid: Gid) -> bool {
        self.cache.sources.contains(&gid)
    }

    /// Whether a peer that aims at `destination` reaches this device, as of the last look-up.
    #[inline]
    pub fn leads_here(&self, destination: Destination) -> bool {
        let ask = || self.network.members.read().book.recipient(destination) == Some(self.id);
        *self.cache.leads_here.borrow_mut().get(destination, ask)
    }

    #[cold]
    fn refresh(&mut self) {
        let members = self.network.members.read();
        let sources = members.book.sources(self.id);
        let own = members.devices[&self.id].1.upgrade();
        let fresh = Cache {
            version: self.network.version.load(Ordering::Acquire),
            own: own.filter(|_| !sources.is_empty()),
            sources,
            ..Cache::default()
        };
        // The old cache may be all that is left of a device, which then leaves the network.
        drop(members);
        self.cache = fresh;
    }
}

impl Drop for Routes {
    fn drop(&mut self) {
        let mut members = self.network.members.write();
        members.book.remove(self.id);
        members.devices.remove(&self.id);
        self.network.version.fetch_add(1, Ordering::Release);
    }
}
