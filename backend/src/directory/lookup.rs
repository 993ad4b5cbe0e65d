//! The tables of this daemon and its peers, and the questions that span them.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use pvrdma_device::{Address, AddressChange, AddressSet, Clash, Destination};
use pvrdma_ring::abi::Gid;

use super::address_book::AddressBook;
use super::claim::{self, Claim, Clock, Use};
use super::groups::Audience;
use super::guests::{Guest, GuestTable};
use super::inbox::Inbox;
use super::listing::Seniority;
use super::message::{Change, Datagram, GuestId, Message, Partner};
use super::moves::{HangUp, follow_guests};
use super::outbox::Outbox;
use super::peers::{PeerId, PeerTraffic, Peers};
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

/// What bears on the path of a connection to a guest's QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FarEnd {
    /// The guest is this daemon's.
    pub is_neighbour: bool,
    /// The address of its adapter, if it has one.
    pub adapter: Option<Gid>,
    /// None if there is no word of the QP.
    pub may_use_adapter: Option<bool>,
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
    pub local: GuestTable,
    /// The claims of our own guests, by network. The table has a copy.
    books: HashMap<String, AddressBook>,
    pub clock: Clock,
    pub seniority: Seniority,
    pub on_listing_change: Option<Box<dyn Fn() + Send + Sync>>,
    pub inboxes: HashMap<GuestId, Arc<Inbox>>,
    next_id: GuestId,
    pub peers: Peers,
    /// The latest comes last.
    pub hang_ups: Vec<HangUp>,
    own_ip: Option<IpAddr>,
}

/// A guest, and the peer that has it. Ours have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Owner {
    pub peer: Option<PeerId>,
    pub id: GuestId,
}

impl Directory {
    /// For a daemon with peers. After a restart they keep its old table for a moment, and must not
    /// take a new guest for the one that had its number, perhaps in another network.
    pub fn with_fresh_numbers() -> Self {
        let directory = Self::default();
        let first = RandomState::new().hash_one(()) as GuestId >> 4;
        log::debug!("numbering guests from {first}");
        directory.state.write().next_id = first;
        directory
    }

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
        self.write().announce(id, change);
    }

    pub(super) fn change_address(&self, id: GuestId, network: &str, change: AddressChange) {
        let state = &mut *self.write();
        if change == AddressChange::Departing {
            state.note_departure(Owner { peer: None, id }, Instant::now());
            state.announce(id, Change::Depart);
        }
        let book = state.books.entry(network.into()).or_default();
        let touched = book.apply(id, change, state.clock.tick());
        // A guest keeps its place before others, also once the device that it has left is gone.
        if let AddressChange::Claim { address, .. } = change
            && let Some(own) = book.claim_of(id, address)
            && let earlier = state.network(network).all_claims(address)
            && let Some((_, first)) = earlier
                .iter()
                .find(|(_, claim)| claim.is_for_the_guest_of(&own))
            && let Some(book) = state.books.get_mut(network)
        {
            book.backdate(id, address, first.first);
        }
        state.announce_addresses(id, network, &touched);
    }

    pub(super) fn leave(&self, id: GuestId, network: &str) {
        let mut state = self.write();
        if let Some(book) = state.books.get_mut(network) {
            book.remove(id);
        }
        state.books.retain(|_, book| !book.is_empty());
        state.announce(id, Change::Leave);
        state.inboxes.remove(&id);
    }

    /// Returns also where the peer's messages will wait.
    pub(crate) fn add_peer(&self) -> (PeerId, Arc<Outbox>) {
        let peers = &mut self.write().peers;
        let id = peers.add();
        (id, peers[&id].outbox.clone())
    }

    /// A peer with no link, which is told of changes only by [`Self::whole_table`].
    pub fn add_unlinked_peer(&self) -> PeerId {
        self.add_peer().0
    }

    pub(crate) fn remove_peer(&self, peer: PeerId) {
        self.write().peers.remove(peer);
    }

    pub(crate) fn set_peer_address(&self, peer: PeerId, address: SocketAddr) {
        if self.peer_address(peer) != Some(address) {
            self.write().peers.set_address(peer, address);
        }
    }

    /// Where the peer listens. There is none once it has left, or before its name is looked up.
    pub fn peer_address(&self, peer: PeerId) -> Option<SocketAddr> {
        self.read().peers.get(&peer)?.address
    }

    pub fn peer_traffic(&self, peer: PeerId) -> Option<Arc<PeerTraffic>> {
        Some(self.read().peers.get(&peer)?.traffic.clone())
    }

    pub(crate) fn set_own_ip(&self, ip: IpAddr) {
        self.state.write().own_ip = Some(ip).filter(|ip| !ip.is_unspecified());
    }

    /// The address that connections to peers must come from, unless routing may choose.
    pub fn own_ip(&self) -> Option<IpAddr> {
        self.read().own_ip
    }

    /// All about our guests. The peer's outbox goes on from there.
    pub fn whole_table(&self, peer: PeerId) -> Vec<Message> {
        let state = self.read();
        state.peers.get(&peer).inspect(|peer| peer.outbox.connect());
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

    pub fn learn(&self, peer: PeerId, id: GuestId, change: Change) -> Result<(), &'static str> {
        let mut state = self.write();
        match &change {
            Change::Claims(_, Some(claim)) => state.clock.observe(claim),
            Change::Depart => state.note_departure(
                Owner {
                    peer: Some(peer),
                    id,
                },
                Instant::now(),
            ),
            _ => {}
        }
        let claimed = state.peers.learn(peer, id, change)?;
        state.log_clashes(&claimed);
        Ok(())
    }

    pub(crate) fn replace(&self, peer: PeerId, mut table: Option<GuestTable>) {
        let mut state = self.write();
        table
            .iter()
            .flat_map(GuestTable::claims)
            .for_each(|claim| state.clock.observe(claim));
        // The old table is freed after the lock.
        let claimed = state.peers.replace(peer, |peer| {
            *peer.has_refused.get_mut() &= table.is_none();
            std::mem::swap(&mut peer.linked, &mut table);
        });
        state.log_clashes(&claimed);
    }

    pub(crate) fn deliver(&self, peer: PeerId, id: GuestId, datagram: Datagram) {
        let peer = Some(peer);
        self.read().forward(Owner { peer, id }, datagram);
    }

    /// Rises with every change.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub(super) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    /// Members notice that their answers are outdated, and wait for the lock to get new ones.
    pub(super) fn write(&self) -> RwLockWriteGuard<'_, State> {
        let state = self.state.write();
        self.version.fetch_add(1, Ordering::Release);
        state
    }
}

/// The addresses of one network, on all hosts.
pub(super) struct Network<'a> {
    state: &'a State,
    name: &'a str,
}

impl Network<'_> {
    /// Those that count, in the same order.
    fn claims(&self, address: Address) -> Vec<(Owner, Claim)> {
        let mut claims = self.all_claims(address);
        // A device that is ready for a migration must not take its named MAC from the guest to come.
        let mut is_in_use = false;
        claims.retain_mut(|(owner, claim)| {
            let Some(guest) = self.guest(*owner).filter(|guest| guest.gids.is_empty()) else {
                is_in_use |= claim.usage == Use::Active && claim.tenant.is_some();
                return true;
            };
            if claim.usage == Use::Active {
                claim.usage = Use::Suspended;
            }
            let has_had_a_guest = guest.claims.keys().any(|address| address.gid().is_some());
            has_had_a_guest || !is_in_use
        });
        follow_guests(&mut claims);
        claims
    }

    /// In the order in which they were first made: by etcd's revisions, and else by their stamps.
    fn all_claims(&self, address: Address) -> Vec<(Owner, Claim)> {
        let state = self.state;
        let peers = state
            .peers
            .claimants(address)
            .map(|id| (Some(id), state.peers[&id].table()));
        let mut claims = Vec::new();
        for (peer, table) in [(None, &state.local)].into_iter().chain(peers) {
            let all = table
                .claims_on(address)
                .filter(|(_, guest)| guest.network == self.name);
            claims.extend(all.map(|(id, guest)| (Owner { peer, id }, guest.claims[&address])));
        }
        claims.sort_by_key(|(owner, claim)| {
            let seniority = owner
                .peer
                .map_or(&state.seniority, |id| &state.peers[&id].seniority);
            (
                seniority
                    .get(&(owner.id, address))
                    .copied()
                    .unwrap_or(i64::MAX),
                claim.first,
            )
        });
        claims
    }

    pub fn guest(&self, owner: Owner) -> Option<&Guest> {
        let guest = self.state.guest(owner);
        guest.filter(|guest| guest.network == self.name)
    }

    pub fn clash(&self, id: GuestId, address: Address) -> Option<Clash> {
        let ours = |id| Owner { peer: None, id };
        let claims = self.claims(address);
        // A guest does not clash with the devices that it comes from or goes to.
        claims.iter().find(|(owner, _)| *owner == ours(id))?;
        let users = claims
            .iter()
            .filter(|(_, claim)| claim.usage == Use::Active);
        let name_of = |owner: Owner| match owner.peer {
            None => self.state.inboxes[&owner.id].name.to_string(),
            Some(_) => "a guest of another host".into(),
        };
        let (mut others, holder) = (
            Vec::from_iter(users.map(|&(user, _)| user)),
            claim::holder(&claims),
        );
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

    pub fn audience(&self, group: Gid, reach: &AddressSet) -> Audience {
        let mut audience = Audience::default();
        for (peer, table) in self.state.tables() {
            let members = table.members(group).filter(|&id| {
                let owner = Owner { peer, id };
                let mut gids = self.guest(owner).into_iter().flat_map(|guest| &guest.gids);
                gids.any(|&gid| reach.contains(gid) && self.may_send_as(owner, gid))
            });
            let with_device = |id| Some((id, self.state.inboxes.get(&id)?.device.upgrade()?));
            match peer {
                None => audience.local.extend(members.filter_map(with_device)),
                Some(peer) => audience.remote.push((peer, members.collect())),
            }
        }
        audience.remote.retain(|(_, members)| !members.is_empty());
        audience
            .remote
            .iter()
            .for_each(|&(peer, _)| self.state.demand(peer));
        audience
    }

    fn holder(&self, address: Address) -> Option<Owner> {
        claim::holder(&self.claims(address))
    }

    fn has_bound(&self, owner: Owner, gid: Gid) -> bool {
        self.guest(owner)
            .is_some_and(|guest| guest.gids.contains(&gid))
    }

    fn holds_a_mac(&self, owner: Owner) -> bool {
        let mut claimed = self
            .guest(owner)
            .into_iter()
            .flat_map(|guest| guest.claims.keys());
        claimed.any(|&address| address.gid().is_none() && self.holder(address) == Some(owner))
    }
}

impl State {
    fn announce(&mut self, id: GuestId, change: Change) {
        // Queued under the lock, so a peer hears of a QP before any datagram that names it.
        for peer in self.peers.values() {
            peer.outbox.put(Message::Change(id, change.clone()));
        }
        if let Some(notify) = self
            .on_listing_change
            .as_ref()
            .filter(|_| change.is_listed())
        {
            notify();
        }
        self.local.apply(id, change);
    }

    /// For our guests that use any of `addresses`, which a peer has just claimed.
    pub fn log_clashes(&self, addresses: &[Address]) {
        for &address in addresses {
            for (id, guest) in self.local.claims_on(address) {
                if guest.claims[&address].usage == Use::Active
                    && let Some(clash) = self.network(&guest.network).clash(id, address)
                {
                    log::warn!(target: &self.inboxes[&id].name, "address clash: {clash}");
                }
            }
        }
    }

    /// Brings the table in line with the book, after guest `id` has changed these addresses.
    fn announce_addresses(&mut self, id: GuestId, network: &str, addresses: &[Address]) {
        for &address in addresses {
            let claim = self.books[network].claim_of(id, address);
            self.announce(id, Change::Claims(address, claim));
            if let (Some(gid), Some(guest)) = (address.gid(), self.local.guest(id)) {
                match (
                    guest.gids.contains(&gid),
                    self.books[network].is_used_by(id, address),
                ) {
                    (false, true) => self.announce(id, Change::Bind(gid)),
                    (true, false) => self.announce(id, Change::Unbind(gid)),
                    _ => {}
                }
            }
        }
    }

    /// Ours comes first, so that no peer can take a QP from our guests.
    fn tables(&self) -> impl Iterator<Item = (Option<PeerId>, &GuestTable)> {
        let peers = self
            .peers
            .iter()
            .map(|(&id, peer)| (Some(id), peer.table()));
        [(None, &self.local)].into_iter().chain(peers)
    }

    pub fn guest(&self, owner: Owner) -> Option<&Guest> {
        match owner.peer {
            Some(peer) => self.peers.get(&peer)?.table().guest(owner.id),
            None => self.local.guest(owner.id),
        }
    }

    pub fn network<'a>(&'a self, name: &'a str) -> Network<'a> {
        Network { state: self, name }
    }

    /// None for a guest of another host.
    pub fn device_of(&self, owner: Owner) -> Option<Weak<DeviceLock>> {
        let inbox = self
            .inboxes
            .get(&owner.id)
            .filter(|_| owner.peer.is_none())?;
        Some(inbox.device.clone())
    }

    fn sender(&self, host: Gid, qp: u32) -> Option<(Owner, Option<Gid>)> {
        self.tables().find_map(|(peer, table)| {
            let (id, gid) = table.sender(host, qp)?;
            Some((Owner { peer, id }, gid))
        })
    }

    pub fn route(&self, network: &str, destination: Destination, qp: u32) -> Route {
        let owner = self.network(network).recipient(destination);
        let Some(guest) = owner.and_then(|owner| self.guest(owner)) else {
            return Route::Unowned;
        };
        owner
            .and_then(|owner| owner.peer)
            .inspect(|&peer| self.demand(peer));
        match self.sender(guest.host, qp) {
            Some((holder, _)) if Some(holder) == owner => Route::Qp(guest.host),
            _ => Route::NoQp(guest.host),
        }
    }

    pub fn far_end(&self, network: &str, destination: Destination, qp: u32) -> Option<FarEnd> {
        let owner = self.network(network).recipient(destination)?;
        owner.peer.inspect(|&peer| self.demand(peer));
        let table = (owner.peer).map_or(&self.local, |peer| self.peers[&peer].table());
        Some(FarEnd {
            is_neighbour: owner.peer.is_none(),
            adapter: Some(table.guest(owner.id)?.host).filter(|&host| host != Gid::default()),
            may_use_adapter: match table.is_off_adapter(owner.id, qp) {
                true => Some(false),
                false => table.has_qp(owner.id, qp).then_some(true),
            },
        })
    }

    /// Whether the QP at `destination` is connected to a QP of `sender`, on the adapter. None if
    /// no guest is there.
    pub fn is_partner(
        &self,
        network: &str,
        (destination, qp): (Destination, u32),
        (sender, own_qp): (Owner, u32),
    ) -> Option<bool> {
        let network = self.network(network);
        let owner = network.recipient(destination)?;
        let table = (owner.peer).map_or(&self.local, |peer| self.peers[&peer].table());
        let partner = table.partner_of(qp).filter(|_| table.has_qp(owner.id, qp));
        Some(partner.is_some_and(|Partner { gid, mac, qp }| {
            qp == own_qp && network.recipient(Destination { gid, mac }) == Some(sender)
        }))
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

    /// Has the link to `peer` made, unless it has been.
    pub fn demand(&self, peer: PeerId) {
        self.peers[&peer].outbox.demand();
    }

    pub fn is_host(&self, gid: Gid) -> bool {
        self.tables().any(|(_, table)| table.has_host(gid))
    }

    /// Takes a datagram one step towards its destination, if `sender` may use its source.
    pub fn forward(&self, sender: Owner, datagram: Datagram) -> bool {
        let Some(guest) = self.guest(sender) else {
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
                self.peers[&peer].outbox.put(message)
            }
            _ => false,
        }
    }
}
