//! A copy of the fleet's keys, and what follows from them for the link and the directory.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Instant;

use super::record::{Record, host_of};
use super::wire::Entry;
use crate::directory::{Change, GuestTable, PeerId, Seniority};
use crate::link::Roster;

/// Several times what a thousand full hosts have.
const MAX_KEYS: usize = 1 << 21;

#[derive(Default)]
struct Host {
    /// By key, each with the revision at which that was made.
    records: HashMap<String, (Record, i64)>,
    peer: Option<PeerId>,
    /// That of its own key, now and when the changes were last passed on.
    lease: i64,
    applied_lease: i64,
}

#[derive(Default)]
pub(super) struct Mirror {
    hosts: HashMap<SocketAddr, Host>,
    len: usize,
    /// While all keys are being read again, those that have not come yet.
    unconfirmed: HashSet<String>,
    changed: HashSet<SocketAddr>,
    /// How many other daemons there are.
    pub peers: usize,
}

impl Mirror {
    pub fn begin_all(&mut self) {
        let keys = self.hosts.values().flat_map(|host| host.records.keys());
        self.unconfirmed = keys.cloned().collect();
    }

    pub fn put(&mut self, entry: &Entry) {
        self.unconfirmed.remove(&entry.key);
        self.delete(&entry.key);
        let (Some(host), Ok(record)) = (host_of(&entry.key), serde_json::from_str(&entry.value))
        else {
            return log::debug!("passed over the key {:?} in etcd", entry.key);
        };
        if self.len == MAX_KEYS {
            return log::warn!(
                "etcd has more than {MAX_KEYS} of the fleet's keys; some are ignored"
            );
        }
        self.len += 1;
        self.changed.insert(host);
        let host = self.hosts.entry(host).or_default();
        if let Record::Daemon {} = record {
            host.lease = entry.lease;
        }
        host.records
            .insert(entry.key.clone(), (record, entry.created));
    }

    pub fn delete(&mut self, key: &str) {
        if let Some(address) = host_of(key)
            && let Some(host) = self.hosts.get_mut(&address)
            && host.records.remove(key).is_some()
        {
            self.len -= 1;
            self.changed.insert(address);
        }
    }

    /// Passes on the changes so far, which must end at a whole revision.
    pub fn apply(&mut self, own: SocketAddr, roster: &Roster) {
        for key in std::mem::take(&mut self.unconfirmed) {
            self.delete(&key);
        }
        let directory = &roster.directory;
        for address in std::mem::take(&mut self.changed) {
            let Some(host) = self.hosts.get_mut(&address) else {
                continue;
            };
            if address == own {
                directory.replace_own_seniority(host.seniority());
            } else if host.records.contains_key(&format!("{address}/daemon")) {
                self.peers += usize::from(host.peer.is_none());
                let peer = *host.peer.get_or_insert_with(|| roster.list(address));
                // A daemon that has restarted lists its guests only once it has restored them.
                if std::mem::replace(&mut host.applied_lease, host.lease) != host.lease {
                    directory.note_hang_up(peer, Instant::now());
                }
                let table = host.table();
                directory.note_unlisted_guests(peer, &table, Instant::now());
                directory.replace_listed(peer, table, host.seniority());
            } else if let Some(peer) = host.peer.take() {
                self.peers -= 1;
                directory.replace_listed(peer, GuestTable::default(), Seniority::new());
                roster.unlist(peer);
            }
            if host.records.is_empty() {
                self.hosts.remove(&address);
            }
        }
    }
}

impl Host {
    fn table(&self) -> GuestTable {
        let mut table = GuestTable::default();
        for (record, _) in self.records.values() {
            let Record::Guest { id, changes } = record else {
                continue;
            };
            for change in changes
                .iter()
                .filter_map(|it| serde_json::from_str::<Change>(it.get()).ok())
            {
                if let Err(excess) = table.apply_bounded(*id, change) {
                    log::warn!("a daemon has {excess} in etcd; the rest is ignored");
                    return table;
                }
            }
        }
        table
    }

    fn seniority(&self) -> Seniority {
        let claims = self
            .records
            .values()
            .filter_map(|(record, created)| match *record {
                Record::Claim { guest, address } => Some(((guest, address), *created)),
                _ => None,
            });
        claims.collect()
    }
}
