//! What the directory has of each other daemon.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use pvrdma_device::Address;

use super::guests::GuestTable;
use super::listing::Seniority;
use super::message::{Change, GuestId};
use super::outbox::Outbox;

/// Names another daemon within this one. No other host ever gets the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub(super) u32);

impl PeerId {
    /// Peers are numbered in turn, as they come.
    pub fn number(self) -> u32 {
        self.0
    }
}

/// What the connections that carry guests' payloads report about one peer.
#[derive(Debug, Default)]
pub struct PeerTraffic {
    pub bytes_sent: AtomicU64,
    pub bytes_received: AtomicU64,
    /// Zero until it has been measured.
    pub round_trip_nanos: AtomicU64,
    /// How many are open now.
    pub connections: AtomicU64,
}

#[derive(Default)]
pub(super) struct Remote {
    /// From its link, which is ahead of etcd and has QP numbers too.
    pub linked: Option<GuestTable>,
    /// It has refused a connection since its link last gave a table.
    pub has_refused: AtomicBool,
    /// From etcd.
    pub listed: GuestTable,
    pub seniority: Seniority,
    pub outbox: Arc<Outbox>,
    /// There is none until its name has been looked up.
    pub address: Option<SocketAddr>,
    pub traffic: Arc<PeerTraffic>,
}

impl Remote {
    pub fn table(&self) -> &GuestTable {
        self.linked.as_ref().unwrap_or(&self.listed)
    }
}

/// All peers, in the order in which they were added.
#[derive(Default, derive_more::Deref)]
pub(super) struct Peers {
    #[deref]
    all: BTreeMap<PeerId, Remote>,
    next_id: u32,
    /// Whose tables have a claim on each address, so that a look-up need not ask them all.
    claimants: HashMap<Address, BTreeSet<PeerId>>,
}

impl Peers {
    pub fn add(&mut self) -> PeerId {
        let id = PeerId(self.next_id);
        self.next_id += 1;
        self.all.insert(id, Remote::default());
        id
    }

    pub fn remove(&mut self, id: PeerId) {
        self.replace(id, |peer| *peer = Remote::default());
        self.all.remove(&id);
    }

    pub fn set_address(&mut self, id: PeerId, address: SocketAddr) {
        self.all
            .entry(id)
            .and_modify(|peer| peer.address = Some(address));
    }

    pub fn claimants(&self, address: Address) -> impl Iterator<Item = PeerId> {
        self.claimants.get(&address).into_iter().flatten().copied()
    }

    /// `change` may put other tables in the place of the peer's. Returns the addresses that it newly claims.
    pub fn replace(&mut self, id: PeerId, change: impl FnOnce(&mut Remote)) -> Vec<Address> {
        let Some(peer) = self.all.get_mut(&id) else {
            return Vec::new();
        };
        let mut touched = Vec::from_iter(peer.table().claimed());
        change(peer);
        touched.extend(peer.table().claimed());
        self.index(id, touched)
    }

    /// Returns the addresses that the peer newly claims. The error names what the peer has too much of.
    pub fn learn(
        &mut self,
        id: PeerId,
        guest: GuestId,
        change: Change,
    ) -> Result<Vec<Address>, &'static str> {
        let Some(peer) = self.all.get_mut(&id) else {
            return Ok(Vec::new());
        };
        if peer.linked.is_none() {
            self.replace(id, |peer| peer.linked = Some(GuestTable::default()));
            return self.learn(id, guest, change);
        }
        let table = peer.linked.get_or_insert_default();
        let touched = match (&change, table.guest(guest)) {
            (Change::Claims(address, _), _) => vec![*address],
            (Change::Leave, Some(guest)) => guest.claims.keys().copied().collect(),
            _ => Vec::new(),
        };
        table.apply_bounded(guest, change)?;
        Ok(self.index(id, touched))
    }

    fn index(&mut self, id: PeerId, mut addresses: Vec<Address>) -> Vec<Address> {
        addresses.retain(|&address| {
            let claimants = self.claimants.entry(address).or_default();
            if self.all[&id].table().claims_on(address).next().is_some() {
                return claimants.insert(id);
            }
            claimants.remove(&id);
            if claimants.is_empty() {
                self.claimants.remove(&address);
            }
            false
        });
        addresses
    }
}
