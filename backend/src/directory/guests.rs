//! The guests of one daemon, with their GIDs and QP numbers.

use std::collections::{BTreeSet, HashMap, HashSet};

use pvrdma_device::Address;
use pvrdma_ring::abi::Gid;

use super::address_book::MAX_CLAIMS_PER_DEVICE;
use super::claim::Claim;
use super::message::{Change, GuestId, Partner};

// What a peer may announce: more than a daemon serves, and some hundreds of megabytes at most.
const MAX_GUESTS: usize = 4096;
const MAX_GIDS_PER_GUEST: usize = 256;
const MAX_QPS: usize = 1 << 20;
const MAX_MEMBERSHIPS: usize = 1 << 20;
const MAX_NETWORK_BYTES: usize = 64;

pub(crate) struct Guest {
    pub network: String,
    /// The GID that its host QPs send from, or zero if it has no adapter.
    pub host: Gid,
    /// Those that it has bound, in that order.
    pub gids: Vec<Gid>,
    pub claims: HashMap<Address, Claim>,
}

struct Qp {
    guest: GuestId,
    source: Option<Gid>,
    partner: Option<Partner>,
}

#[derive(Default)]
pub(crate) struct GuestTable {
    guests: HashMap<GuestId, Guest>,
    claimants: HashMap<Address, BTreeSet<GuestId>>,
    qps: HashMap<u32, Qp>,
    /// The QPs that use no adapter. Their numbers are unique only within a guest.
    off_adapter: HashSet<(GuestId, u32)>,
    /// Multicast groups, each with its members.
    memberships: BTreeSet<([u8; 16], GuestId)>,
}

impl GuestTable {
    /// A change to a guest that has not joined, or to another guest's QP, does nothing.
    pub fn apply(&mut self, id: GuestId, change: Change) {
        let Some(guest) = self.guests.get_mut(&id) else {
            if let Change::Join { network, host } = change {
                let guest = Guest {
                    network,
                    host,
                    gids: Vec::new(),
                    claims: HashMap::new(),
                };
                self.guests.insert(id, guest);
            }
            return;
        };
        match change {
            Change::Leave => {
                for address in Vec::from_iter(guest.claims.keys().copied()) {
                    self.set_claim(id, address, None);
                }
                self.qps.retain(|_, qp| qp.guest != id);
                self.off_adapter.retain(|&(owner, _)| owner != id);
                self.memberships.retain(|&(_, member)| member != id);
                self.guests.remove(&id);
            }
            Change::Bind(gid) if !guest.gids.contains(&gid) => guest.gids.push(gid),
            Change::LostAdapter => guest.host = Gid::default(),
            Change::Unbind(gid) => guest.gids.retain(|&own| own != gid),
            Change::Claims(address, claim) => self.set_claim(id, address, claim),
            Change::AddQp(number) => {
                let qp = Qp {
                    guest: id,
                    source: None,
                    partner: None,
                };
                self.qps.insert(number, qp);
            }
            Change::RemoveQp(number) if self.has_qp(id, number) => {
                self.qps.remove(&number);
            }
            Change::SetSource(number, gid) if self.has_qp(id, number) => {
                (self.qps.entry(number)).and_modify(|qp| qp.source = Some(gid));
            }
            Change::Connect(number, partner) if self.has_qp(id, number) => {
                (self.qps.entry(number)).and_modify(|qp| qp.partner = partner);
            }
            Change::InGroup(group, true) => drop(self.memberships.insert((group.0, id))),
            Change::InGroup(group, false) => drop(self.memberships.remove(&(group.0, id))),
            Change::OffAdapter(number, true) => drop(self.off_adapter.insert((id, number))),
            Change::OffAdapter(number, false) => drop(self.off_adapter.remove(&(id, number))),
            _ => {}
        }
    }

    /// Like [`Self::apply`], unless the table would grow too large. The error names the excess.
    pub fn apply_bounded(&mut self, id: GuestId, change: Change) -> Result<(), &'static str> {
        let gids = self.guest(id).map_or(0, |guest| guest.gids.len());
        let has_no_room_for = |address| {
            self.guest(id).is_some_and(|guest| {
                guest.claims.len() >= MAX_CLAIMS_PER_DEVICE && !guest.claims.contains_key(address)
            })
        };
        match &change {
            Change::Join { .. } if self.guests.len() >= MAX_GUESTS => Err("too many guests"),
            Change::Join { network, .. } if network.len() > MAX_NETWORK_BYTES => {
                Err("too long a network name")
            }
            Change::Bind(_) if gids >= MAX_GIDS_PER_GUEST => Err("too many GIDs"),
            Change::Claims(address, Some(_)) if has_no_room_for(address) => {
                Err("too many addresses")
            }
            Change::AddQp(_) if self.qps.len() >= MAX_QPS => Err("too many QPs"),
            Change::OffAdapter(_, true) if self.off_adapter.len() >= MAX_QPS => Err("too many QPs"),
            Change::InGroup(_, true) if self.memberships.len() >= MAX_MEMBERSHIPS => {
                Err("too many members of multicast groups")
            }
            _ => {
                self.apply(id, change);
                Ok(())
            }
        }
    }

    /// The changes that make a table with the same answers as this one.
    pub fn history(&self) -> impl Iterator<Item = (GuestId, Change)> {
        let joins = self.guests.iter().map(|(&id, guest)| {
            let (network, host) = (guest.network.clone(), guest.host);
            (id, Change::Join { network, host })
        });
        let addresses = self.guests.iter().flat_map(|(&id, guest)| {
            let claims = guest
                .claims
                .iter()
                .map(|(&address, &claim)| Change::Claims(address, Some(claim)));
            let changes = guest.gids.iter().copied().map(Change::Bind).chain(claims);
            changes.map(move |change| (id, change))
        });
        let qps = self.qps.iter().flat_map(|(&number, qp)| {
            let source = qp.source.map(|gid| Change::SetSource(number, gid));
            let connection = qp.partner.map(|it| Change::Connect(number, Some(it)));
            let changes = [Some(Change::AddQp(number)), source, connection];
            let changes = changes.into_iter().flatten();
            changes.map(|change| (qp.guest, change))
        });
        let groups = self.memberships.iter();
        let groups = groups.map(|&(group, id)| (id, Change::InGroup(Gid(group), true)));
        let off_adapter = self.off_adapter.iter();
        let off_adapter = off_adapter.map(|&(id, number)| (id, Change::OffAdapter(number, true)));
        // No peer may take a QP for one on the adapter in between.
        (joins.chain(addresses).chain(off_adapter).chain(qps)).chain(groups)
    }

    fn set_claim(&mut self, id: GuestId, address: Address, claim: Option<Claim>) {
        let Some(guest) = self.guests.get_mut(&id) else {
            return;
        };
        let claimants = self.claimants.entry(address).or_default();
        match claim {
            Some(claim) => {
                guest.claims.insert(address, claim);
                claimants.insert(id)
            }
            None => {
                guest.claims.remove(&address);
                claimants.remove(&id)
            }
        };
        if claimants.is_empty() {
            self.claimants.remove(&address);
        }
    }

    pub fn guest(&self, id: GuestId) -> Option<&Guest> {
        self.guests.get(&id)
    }

    /// The guests that claim `address`, in all networks.
    pub fn claims_on(&self, address: Address) -> impl Iterator<Item = (GuestId, &Guest)> {
        let claimants = self.claimants.get(&address).into_iter().flatten();
        claimants.map(|id| (*id, &self.guests[id]))
    }

    pub fn claimed(&self) -> impl Iterator<Item = Address> {
        self.claimants.keys().copied()
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.guests.values().flat_map(|guest| guest.claims.values())
    }

    /// In all networks, in the order of their ids.
    pub fn members(&self, group: Gid) -> impl Iterator<Item = GuestId> {
        let members = self
            .memberships
            .range((group.0, 0)..=(group.0, GuestId::MAX));
        members.map(|&(_, id)| id)
    }

    pub fn has_qp(&self, id: GuestId, number: u32) -> bool {
        self.qps.get(&number).is_some_and(|qp| qp.guest == id)
    }

    pub fn partner_of(&self, number: u32) -> Option<Partner> {
        self.qps.get(&number)?.partner
    }

    pub fn is_off_adapter(&self, id: GuestId, number: u32) -> bool {
        self.off_adapter.contains(&(id, number))
    }

    pub fn has_host(&self, host: Gid) -> bool {
        self.guests.values().any(|guest| guest.host == host)
    }

    /// The guest that has this QP on `host`, and the GID that the QP sends as.
    pub fn sender(&self, host: Gid, number: u32) -> Option<(GuestId, Option<Gid>)> {
        let qp = self.qps.get(&number)?;
        let guest = &self.guests[&qp.guest];
        let usual = || {
            let ipv4 = guest.gids.iter().find(|gid| gid.ip().is_ipv4());
            ipv4.or(guest.gids.first()).copied()
        };
        (guest.host == host).then(|| (qp.guest, qp.source.or_else(usual)))
    }
}
