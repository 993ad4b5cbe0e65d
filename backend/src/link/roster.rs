//! Which daemons are this one's peers, as they come and go.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::address::PeerAddress;
use super::channel::Key;
use super::peer::{Membership, Peer};
use crate::directory::{Directory, PeerId};

pub struct Roster {
    pub(crate) directory: Arc<Directory>,
    key: Key,
    peers: Mutex<BTreeMap<PeerId, Arc<Peer>>>,
    on_demand: Arc<dyn Fn(PeerId) + Send + Sync>,
}

impl Roster {
    /// `on_demand` is called once for each peer that needs a link, and must not wait.
    pub fn new(
        directory: &Arc<Directory>,
        configured: &[impl Into<PeerAddress> + Clone],
        key: &Key,
        on_demand: impl Fn(PeerId) + Send + Sync + 'static,
    ) -> Self {
        let roster = Self {
            directory: directory.clone(),
            key: key.clone(),
            peers: Mutex::default(),
            on_demand: Arc::new(on_demand),
        };
        for address in configured {
            roster.add(address.clone().into()).outbox.demand();
        }
        roster
    }

    fn add(&self, address: PeerAddress) -> Arc<Peer> {
        let peer = Arc::new(Peer::new(address, self.directory.clone(), self.key.clone()));
        let (on_demand, id) = (self.on_demand.clone(), peer.id);
        peer.outbox.on_demand(move || on_demand(id));
        self.peers.lock().insert(peer.id, peer.clone());
        peer
    }

    /// Makes the daemon at `address` a peer, unless it is one. No connection is made until a guest
    /// needs it.
    pub(crate) fn list(&self, address: SocketAddr) -> PeerId {
        let mut peers = self.peers.lock();
        if let Some(peer) = find(&peers, address.ip()) {
            let mut membership = peer.membership.lock();
            if *membership == Membership::Configured {
                return peer.id;
            } else if self.directory.peer_address(peer.id) == Some(address) {
                *membership = Membership::Listed;
                return peer.id;
            }
            log::warn!("{address} takes the place of a daemon at the same IP address");
            peers.remove(&peer.id);
            self.end(&peer);
        }
        drop(peers);
        let peer = self.add(address.into());
        *peer.membership.lock() = Membership::Listed;
        peer.id
    }

    pub(crate) fn unlist(&self, id: PeerId) {
        let mut peers = self.peers.lock();
        if let Some(peer) = peers
            .get(&id)
            .filter(|it| *it.membership.lock() == Membership::Listed)
            .cloned()
        {
            *peer.membership.lock() = Membership::Unlisted;
            if peer.has_left() {
                peers.remove(&id);
                self.end(&peer);
            }
        }
    }

    fn end(&self, peer: &Peer) {
        peer.stop();
        self.directory.remove_peer(peer.id);
    }

    pub fn forget_silent_peers(&self, now: Instant) {
        let mut peers = self.peers.lock();
        peers.values().for_each(|peer| peer.forget_if_silent(now));
        for (_, peer) in peers.extract_if(.., |_, peer| peer.has_left()) {
            self.end(&peer);
        }
    }

    pub fn all(&self) -> Vec<Arc<Peer>> {
        Vec::from_iter(self.peers.lock().values().cloned())
    }

    pub fn get(&self, id: PeerId) -> Option<Arc<Peer>> {
        self.peers.lock().get(&id).cloned()
    }

    pub fn at(&self, ip: IpAddr) -> Option<Arc<Peer>> {
        find(&self.peers.lock(), ip)
    }
}

fn find(peers: &BTreeMap<PeerId, Arc<Peer>>, ip: IpAddr) -> Option<Arc<Peer>> {
    peers
        .values()
        .find(|peer| peer.has_address(ip.to_canonical()))
        .cloned()
}
