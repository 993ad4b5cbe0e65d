//! What the directory tells a [fleet](crate::fleet), and what it takes from one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use pvrdma_device::Address;

use super::guests::GuestTable;
use super::lookup::Directory;
use super::message::{Change, GuestId};
use super::peers::PeerId;

/// One guest of this daemon, as all daemons need to know it.
pub(crate) struct Listing {
    pub id: GuestId,
    pub name: Arc<str>,
    pub network: String,
    pub changes: Vec<Change>,
}

/// The revision at which etcd first had each claim of one daemon's guests. These order the claims
/// whatever the hosts' clocks say, and outlast a daemon's restart.
pub(crate) type Seniority = HashMap<(GuestId, Address), i64>;

impl Change {
    /// QP numbers come and go too fast for etcd, so only linked peers hear of them.
    pub(super) fn is_listed(&self) -> bool {
        !matches!(
            self,
            Self::AddQp(_)
                | Self::RemoveQp(_)
                | Self::Connect(..)
                | Self::SetSource(..)
                | Self::OffAdapter(..)
        )
    }
}

impl Directory {
    /// `notify` is called under the directory's lock, whenever [`Self::listings`] has changed.
    pub(crate) fn on_listing_change(&self, notify: impl Fn() + Send + Sync + 'static) {
        self.write().on_listing_change = Some(Box::new(notify));
    }

    pub(crate) fn listings(&self) -> Vec<Listing> {
        let (state, mut changes) = (self.read(), BTreeMap::<_, Vec<_>>::new());
        for (id, change) in state
            .local
            .history()
            .filter(|(_, change)| change.is_listed())
        {
            changes.entry(id).or_default().push(change);
        }
        let list = |(id, changes)| {
            Some(Listing {
                id,
                name: state.inboxes.get(&id)?.name.clone(),
                network: state.local.guest(id)?.network.clone(),
                changes,
            })
        };
        changes.into_iter().filter_map(list).collect()
    }

    /// Takes what etcd has of `peer`. The table stands in while its link has brought none.
    pub(crate) fn replace_listed(&self, peer: PeerId, table: GuestTable, seniority: Seniority) {
        let mut state = self.write();
        table.claims().for_each(|claim| state.clock.observe(claim));
        let claimed = state.peers.replace(peer, |peer| {
            (peer.listed, peer.seniority) = (table, seniority)
        });
        state.log_clashes(&claimed);
    }

    pub(crate) fn replace_own_seniority(&self, seniority: Seniority) {
        self.write().seniority = seniority;
    }
}
