//! The tables of this daemon and its peers, and the questions that span them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{RwLock, RwLockReadGuard};
use pvrdma_device::{Address, AddressChange, Clash, Destination};
use pvrdma_ring::abi::Gid;

use super::address_book::AddressBook;
use super::guests::{Guest, GuestTable};
use super::inbox::Inbox;
use super::message::{Change, Datagram, GuestId, Message};
use super::outbox::Outbox;
use crate::lock::DeviceLock;

/// Where a guest's GID and QP number lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// To a guest of the same network, behind this host GID.
    Qp(Gid),
    /// To such a guest, which is not known to have that QP. The news may be on its way.
    NoQp(Gid),
    /// No guest of the network has the GID.
    Unowned,
}

/// Who sent a datagram that came from a host GID and QP number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Guest(Gid),
    /// A guest of another network, or one without an address of its own.
    Foreign,
    /// No guest.
    Unknown,
}

#[derive(Default)]
pub struct Directory {
    state: RwLock<State>,
    /// Counts changes, so that members need not take the lock.
    version: AtomicU64,
}

#[derive(Default)]
pub(super) struct State {
    local: GuestTable,
    /// The claims of our own guests, by network. The table has what follows from them.
    books: HashMap<String, AddressBook>,
    inboxes: HashMap<GuestId, Arc<Inbox>>,
    next_id: GuestId,
    peers: Vec<Remote>,
}

#[derive(Default)]
struct Remote {
    table: GuestTable,
    outbox: Arc<Outbox>,
}

/// A guest, and the number of the peer that has it. Ours have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Owner {
    pub peer: Option<usize>,
    pub id: GuestId,
}

impl Directory {
    pub(super) fn add(&self, inbox: Arc<Inbox>, network: &str, host: Gid) -> GuestId {
        let mut state = self.state.write();
        let (id, network) = (state.next_id, network.into());
        state.next_id += 1;
        state.inboxes.insert(id, inbox);
        drop(state);
        self.change(id, Change::Join { network, host });
        id
    }

    pub(super) fn change(&self, id: GuestId, change: Change) {
        let mut state = self.state.write();
        state.announce(id, change);
        self.version.fetch_add(1, Ordering::Release);
    }

    pub(super) fn change_address(&self, id: GuestId, network: &str, change: AddressChange) {
        let mut state = self.state.write();
        let touched = state
            .books
            .entry(network.into())
            .or_default()
            .apply(id, change);
        state.announce_addresses(id, network, &touched);
        self.version.fetch_add(1, Ordering::Release);
    }

    pub(super) fn leave(&self, id: GuestId, network: &str) {
        let mut state = self.state.write();
        let touched = state.books.get_mut(network).map(|book| book.remove(id));
        state.announce_addresses(id, network, &touched.unwrap_or_default());
        state.books.retain(|_, book| !book.is_empty());
        state.announce(id, Change::Leave);
        state.inboxes.remove(&id);
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Returns the peer's number, and where its messages will wait.
    pub(crate) fn add_peer(&self) -> (usize, Arc<Outbox>) {
        let (mut state, peer) = (self.state.write(), Remote::default());
        let added = (state.peers.len(), peer.outbox.clone());
        state.peers.push(peer);
        added
    }

    /// All about our guests. The peer's outbox goes on from there.
    pub(crate) fn whole_table(&self, peer: usize) -> Vec<Message> {
        let state = self.read();
        state.peers[peer].outbox.connect();
        let mut messages = vec![Message::BeginTable];
        messages.extend(
            state
                .local
                .history()
                .map(|(id, change)| Message::Change(id, change)),
        );
        messages.push(Message::EndTable);
        messages
    }

    pub(crate) fn learn(
        &self,
        peer: usize,
        id: GuestId,
        change: Change,
    ) -> Result<(), &'static str> {
        let mut state = self.state.write();
        self.version.fetch_add(1, Ordering::Release);
        state.peers[peer].table.apply_bounded(id, change)
    }

    pub(crate) fn replace(&self, peer: usize, mut table: GuestTable) {
        let mut state = self.state.write();
        self.version.fetch_add(1, Ordering::Release);
        std::mem::swap(&mut state.peers[peer].table, &mut table);
    }

    pub(crate) fn deliver(&self, peer: usize, id: GuestId, datagram: Datagram) {
        let peer = Some(peer);
        self.read().forward(Owner { peer, id }, datagram);
    }

    #[inline]
    pub(super) fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub(super) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }
}

/// The addresses of one network, on all hosts.
pub(super) struct Network<'a> {
    state: &'a State,
    name: &'a str,
}

impl Network<'_> {
    fn holders(&self, address: Address) -> impl Iterator<Item = Owner> {
        self.state.tables().filter_map(move |(peer, table)| {
            let id = table.holder(self.name, address)?;
            Some(Owner { peer, id })
        })
    }

    fn guest(&self, owner: Owner) -> Option<&Guest> {
        let guest = self.state.table(owner.peer).guest(owner.id);
        guest.filter(|guest| guest.network == self.name)
    }

    /// Of another host's guests, only the one that holds the address there is seen.
    pub fn clash(&self, id: GuestId, address: Address) -> Option<Clash> {
        let ours = |id| Owner { peer: None, id };
        let users = self.state.books.get(self.name)?.users(address).map(ours);
        let elsewhere = self.holders(address).filter(|owner| owner.peer.is_some());
        let name_of = |owner: Owner| match owner.peer {
            None => self.state.inboxes[&owner.id].name.to_string(),
            Some(_) => "a guest of another host".into(),
        };
        let (mut others, holder) = (Vec::from_iter(users.chain(elsewhere)), self.holder(address));
        others.extend(holder.filter(|holder| !others.contains(holder)));
        others.retain(|&other| other != ours(id));
        (!others.is_empty()).then(|| Clash {
            address: address.to_string(),
            others: others.into_iter().map(name_of).collect(),
            holder: holder.map(name_of),
        })
    }

    pub fn used_by(&self, id: GuestId) -> impl Iterator<Item = Address> {
        let book = self.state.books.get(self.name);
        book.into_iter().flat_map(move |book| book.used_by(id))
    }

    /// A message goes to the guest that holds the MAC which its sender resolved. Only where none
    /// does, as behind a router, does it go to the holder of its GID. Either way that guest must have
    /// the GID bound. `docs/security.md` has the reasons.
    pub fn recipient(&self, Destination { gid, mac }: Destination) -> Option<Owner> {
        let holder = (self.holder(Address::Mac(mac))).or_else(|| self.holder(Address::Gid(gid)));
        holder.filter(|&owner| self.has_bound(owner, gid))
    }

    /// A guest may send from a GID at which some answer could reach it.
    pub fn may_send_as(&self, owner: Owner, gid: Gid) -> bool {
        self.has_bound(owner, gid)
            && (self.holder(Address::Gid(gid)) == Some(owner) || self.holds_a_mac(owner))
    }

    fn holder(&self, address: Address) -> Option<Owner> {
        self.holders(address).next()
    }

    fn has_bound(&self, owner: Owner, gid: Gid) -> bool {
        self.guest(owner)
            .is_some_and(|guest| guest.gids.contains(&gid))
    }

    fn holds_a_mac(&self, owner: Owner) -> bool {
        let mut held = self.guest(owner).into_iter().flat_map(|guest| &guest.held);
        held.any(|&address| address.gid().is_none() && self.holder(address) == Some(owner))
    }
}

impl State {
    fn announce(&mut self, id: GuestId, change: Change) {
        // Queued under the lock, so a peer hears of a QP before any datagram that names it.
        for peer in &self.peers {
            peer.outbox.put(Message::Change(id, change.clone()));
        }
        self.local.apply(id, change);
    }

    /// Brings the table in line with the book, after guest `id` has changed these addresses.
    fn announce_addresses(&mut self, id: GuestId, network: &str, addresses: &[Address]) {
        for &address in addresses {
            let book = &self.books[network];
            let (old, new) = (self.local.holder(network, address), book.holder(address));
            let mut changes = Vec::new();
            if old != new {
                changes.extend(old.map(|old| (old, Change::holds(address, false))));
                changes.extend(new.map(|new| (new, Change::holds(address, true))));
            }
            if let (Some(gid), Some(guest)) = (address.gid(), self.local.guest(id)) {
                match (guest.gids.contains(&gid), book.is_used_by(id, address)) {
                    (false, true) => changes.push((id, Change::Bind(gid))),
                    (true, false) => changes.push((id, Change::Unbind(gid))),
                    _ => {}
                }
            }
            changes
                .into_iter()
                .for_each(|(id, change)| self.announce(id, change));
        }
    }

    /// Ours comes first, so that no peer can take an address or a QP from our guests.
    fn tables(&self) -> impl Iterator<Item = (Option<usize>, &GuestTable)> {
        let peers = self.peers.iter().enumerate();
        let peers = peers.map(|(number, peer)| (Some(number), &peer.table));
        [(None, &self.local)].into_iter().chain(peers)
    }

    fn table(&self, peer: Option<usize>) -> &GuestTable {
        peer.map_or(&self.local, |peer| &self.peers[peer].table)
    }

    pub fn network<'a>(&'a self, name: &'a str) -> Network<'a> {
        Network { state: self, name }
    }

    /// The device of this daemon that `destination` leads to.
    pub fn device_at(&self, network: &str, destination: Destination) -> Option<&Weak<DeviceLock>> {
        let owner = self.network(network).recipient(destination)?;
        owner
            .peer
            .is_none()
            .then(|| &self.inboxes[&owner.id].device)
    }

    fn sender(&self, host: Gid, qp: u32) -> Option<(Owner, Option<Gid>)> {
        self.tables().find_map(|(peer, table)| {
            let (id, gid) = table.sender(host, qp)?;
            Some((Owner { peer, id }, gid))
        })
    }

    pub fn route(&self, network: &str, destination: Destination, qp: u32) -> Route {
        let owner = self.network(network).recipient(destination);
        let Some(guest) = owner.and_then(|owner| self.table(owner.peer).guest(owner.id)) else {
            return Route::Unowned;
        };
        match self.sender(guest.host, qp) {
            Some((holder, _)) if Some(holder) == owner => Route::Qp(guest.host),
            _ => Route::NoQp(guest.host),
        }
    }

    pub fn source(&self, network: &str, host: Gid, qp: u32) -> Source {
        match self.sender(host, qp) {
            Some((sender, Some(gid))) if self.network(network).may_send_as(sender, gid) => {
                Source::Guest(gid)
            }
            Some(_) => Source::Foreign,
            None => Source::Unknown,
        }
    }

    pub fn is_host(&self, gid: Gid) -> bool {
        self.tables().any(|(_, table)| table.has_host(gid))
    }

    /// Takes a datagram one step towards its destination, if `sender` may use its source.
    pub fn forward(&self, sender: Owner, datagram: Datagram) -> bool {
        let Some(guest) = self.table(sender.peer).guest(sender.id) else {
            return false;
        };
        let network = self.network(&guest.network);
        if datagram.payload.len() > Datagram::MAX_BYTES
            || !network.may_send_as(sender, datagram.source)
        {
            return false;
        }
        let (gid, mac) = (datagram.destination, datagram.destination_mac);
        match network.recipient(Destination { gid, mac }) {
            Some(Owner { peer: None, id }) => {
                self.inboxes[&id].put(sender.peer, sender.id, datagram)
            }
            // One hop only, so that no datagram can circle.
            Some(Owner {
                peer: Some(peer), ..
            }) if sender.peer.is_none() => {
                let message = Message::Datagram(sender.id, datagram);
                self.peers[peer].outbox.put(message)
            }
            _ => false,
        }
    }
}
