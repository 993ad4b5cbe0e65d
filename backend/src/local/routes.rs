//! Which device owns which GID.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::RwLock;
use pvrdma_ring::abi::Gid;

use crate::Peer;

struct Claim {
    name: Arc<str>,
    device: Weak<Peer>,
}

#[derive(Default)]
pub(super) struct Network {
    /// The first claim on a GID owns it. The others wait their turn.
    claims: RwLock<HashMap<Gid, Vec<Claim>>>,
    /// Counts changes, so that senders need not take the lock.
    version: AtomicU64,
}

/// Where a GID leads.
pub(super) enum Route<'a> {
    Nowhere,
    Loopback,
    To { own: &'a Peer, peer: &'a Peer },
}

/// One device's view of its network.
pub(super) struct Routes {
    network: Arc<Network>,
    name: Arc<str>,
    device: Weak<Peer>,
    claimed: Vec<Gid>,
    cache: Cache,
}

/// Holds devices alive, so it is dropped on every release; a reset releases all.
#[derive(Default)]
struct Cache {
    version: u64,
    own: Option<Arc<Peer>>,
    owned: Vec<Gid>,
    known: HashMap<Gid, Arc<Peer>>,
    /// Spares a steady sender the hashing.
    latest: Option<(Gid, Arc<Peer>)>,
}

impl Routes {
    pub fn new(network: Arc<Network>, name: Arc<str>, device: Weak<Peer>) -> Self {
        Self {
            network,
            name,
            device,
            claimed: Vec::new(),
            cache: Cache::default(),
        }
    }

    pub fn claim(&mut self, gid: Gid) {
        let mut all = self.network.claims.write();
        let claims = all.entry(gid).or_default();
        // A device may bind one GID twice, and keeps its place until both are gone.
        if !self.claimed.contains(&gid) {
            if let Some(owner) = claims.first() {
                log::warn!(
                    target: &self.name,
                    "address clash: {gid} belongs to {}, which keeps it; readdress one of them",
                    owner.name
                );
            }
            claims.push(Claim {
                name: self.name.clone(),
                device: self.device.clone(),
            });
            self.network.version.fetch_add(1, Ordering::Release);
        }
        self.claimed.push(gid);
    }

    pub fn release(&mut self, gid: Gid) {
        if let Some(index) = self.claimed.iter().position(|&own| own == gid) {
            self.claimed.swap_remove(index);
        }
        if self.claimed.contains(&gid) {
            return;
        }
        self.cache = Cache::default();
        let mut all = self.network.claims.write();
        if let Some(claims) = all.get_mut(&gid) {
            claims.retain(|claim| !claim.device.ptr_eq(&self.device));
            if claims.is_empty() {
                all.remove(&gid);
            }
        }
        self.network.version.fetch_add(1, Ordering::Release);
    }

    /// Finds the owner of `gid`, for [`Self::route`].
    #[inline]
    pub fn look_up(&mut self, gid: Gid) {
        if self.cache.version != self.network.version.load(Ordering::Acquire) {
            self.refresh();
        }
        if !matches!(self.cache.latest, Some((latest, _)) if latest == gid) {
            self.cache.latest = self.owner_of(gid).map(|owner| (gid, owner));
        }
    }

    /// Where the GID that was last looked up leads.
    #[inline]
    pub fn route(&self) -> Route<'_> {
        match (&self.cache.own, &self.cache.latest) {
            (Some(own), Some((_, peer))) if Arc::ptr_eq(own, peer) => Route::Loopback,
            (Some(own), Some((_, peer))) => Route::To { own, peer },
            _ => Route::Nowhere,
        }
    }

    /// Whether this device may speak as `gid`, as of the last look-up.
    #[inline]
    pub fn owns(&self, gid: Gid) -> bool {
        self.cache.owned.contains(&gid)
    }

    #[cold]
    fn refresh(&mut self) {
        let all = self.network.claims.read();
        let is_owned = |gid: &Gid| {
            let owner = all.get(gid).and_then(|claims| claims.first());
            owner.is_some_and(|claim| claim.device.ptr_eq(&self.device))
        };
        self.cache = Cache {
            version: self.network.version.load(Ordering::Acquire),
            own: self.device.upgrade().filter(|_| !self.claimed.is_empty()),
            owned: self.claimed.iter().copied().filter(is_owned).collect(),
            ..Cache::default()
        };
    }

    fn owner_of(&mut self, gid: Gid) -> Option<Arc<Peer>> {
        self.cache.own.as_ref()?;
        if let Some(owner) = self.cache.known.get(&gid) {
            return Some(owner.clone());
        }
        let claims = self.network.claims.read();
        let owner = claims.get(&gid)?.first()?.device.upgrade()?;
        self.cache.known.insert(gid, owner.clone());
        Some(owner)
    }
}
