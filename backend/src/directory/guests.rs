//! The guests of one daemon, with their GIDs and QP numbers.

use std::collections::{HashMap, HashSet};

use pvrdma_device::Address;
use pvrdma_ring::abi::Gid;

use super::address_book::MAX_CLAIMS_PER_DEVICE;
use super::message::{Change, GuestId};

// What a peer may announce: more than a daemon serves, and some hundreds of megabytes at most.
const MAX_GUESTS: usize = 4096;
const MAX_GIDS_PER_GUEST: usize = 256;
const MAX_QPS: usize = 1 << 20;
const MAX_NETWORK_BYTES: usize = 64;

pub(crate) struct Guest {
    pub network: String,
    /// The GID that its host QPs send from.
    pub host: Gid,
    /// Those that it has bound, in that order.
    pub gids: Vec<Gid>,
    pub held: HashSet<Address>,
}

struct Qp {
    guest: GuestId,
    source: Option<Gid>,
}

impl Change {
    pub fn holds(address: Address, holds: bool) -> Self {
        match address {
            Address::Gid(gid) => Self::HoldsGid(gid, holds),
            Address::Mac(mac) => Self::HoldsMac(mac, holds),
        }
    }
}

#[derive(Default)]
pub(crate) struct GuestTable {
    guests: HashMap<GuestId, Guest>,
    /// One for each network in which the address is held.
    holders: HashMap<Address, Vec<GuestId>>,
    qps: HashMap<u32, Qp>,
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
                    held: HashSet::new(),
                };
                self.guests.insert(id, guest);
            }
            return;
        };
        match change {
            Change::Leave => {
                for address in guest.held.clone() {
                    self.set_holder(id, address, false);
                }
                self.qps.retain(|_, qp| qp.guest != id);
                self.guests.remove(&id);
            }
            Change::Bind(gid) if !guest.gids.contains(&gid) => guest.gids.push(gid),
            Change::Unbind(gid) => guest.gids.retain(|&own| own != gid),
            Change::HoldsGid(gid, holds) => self.set_holder(id, Address::Gid(gid), holds),
            Change::HoldsMac(mac, holds) => self.set_holder(id, Address::Mac(mac), holds),
            Change::AddQp(number) => {
                let (guest, source) = (id, None);
                self.qps.insert(number, Qp { guest, source });
            }
            Change::RemoveQp(number) if self.has_qp(id, number) => {
                self.qps.remove(&number);
            }
            Change::SetSource(number, gid) if self.has_qp(id, number) => {
                let (guest, source) = (id, Some(gid));
                self.qps.insert(number, Qp { guest, source });
            }
            _ => {}
        }
    }

    /// Like [`Self::apply`], unless the table would grow too large. The error names the excess.
    pub fn apply_bounded(&mut self, id: GuestId, change: Change) -> Result<(), &'static str> {
        let counts = |guest: &Guest| (guest.gids.len(), guest.held.len());
        let (gids, held) = self.guest(id).map_or((0, 0), counts);
        match &change {
            Change::Join { .. } if self.guests.len() >= MAX_GUESTS => Err("too many guests"),
            Change::Join { network, .. } if network.len() > MAX_NETWORK_BYTES => {
                Err("too long a network name")
            }
            Change::Bind(_) if gids >= MAX_GIDS_PER_GUEST => Err("too many GIDs"),
            Change::HoldsGid(_, true) | Change::HoldsMac(_, true)
                if held >= MAX_CLAIMS_PER_DEVICE =>
            {
                Err("too many addresses")
            }
            Change::AddQp(_) if self.qps.len() >= MAX_QPS => Err("too many QPs"),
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
            let held = guest
                .held
                .iter()
                .map(|&address| Change::holds(address, true));
            let changes = guest.gids.iter().copied().map(Change::Bind).chain(held);
            changes.map(move |change| (id, change))
        });
        let qps = self.qps.iter().flat_map(|(&number, qp)| {
            let source = qp.source.map(|gid| Change::SetSource(number, gid));
            let changes = [Change::AddQp(number)].into_iter().chain(source);
            changes.map(|change| (qp.guest, change))
        });
        joins.chain(addresses).chain(qps)
    }

    fn set_holder(&mut self, id: GuestId, address: Address, holds: bool) {
        let Some(guest) = self.guests.get_mut(&id) else {
            return;
        };
        if holds && guest.held.insert(address) {
            self.holders.entry(address).or_default().push(id);
        } else if !holds
            && guest.held.remove(&address)
            && let Some(holders) = self.holders.get_mut(&address)
        {
            holders.retain(|&holder| holder != id);
            if holders.is_empty() {
                self.holders.remove(&address);
            }
        }
    }

    pub fn guest(&self, id: GuestId) -> Option<&Guest> {
        self.guests.get(&id)
    }

    pub fn holder(&self, network: &str, address: Address) -> Option<GuestId> {
        let mut holders = self.holders.get(&address)?.iter().copied();
        holders.find(|id| self.guests[id].network == network)
    }

    pub fn has_qp(&self, id: GuestId, number: u32) -> bool {
        self.qps.get(&number).is_some_and(|qp| qp.guest == id)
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
