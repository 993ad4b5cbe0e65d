//! The keys and values in etcd. Daemons of several releases share them, so a daemon passes over
//! what it does not understand.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use pvrdma_device::Address;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::directory::{Change, GuestId, Listing, WireAddress};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Record {
    /// The daemon is alive.
    Daemon {},
    Guest {
        id: GuestId,
        /// Each is a [`Change`], perhaps of a later release.
        changes: Vec<Box<RawValue>>,
    },
    /// The age of its key is the claim's.
    Claim {
        guest: GuestId,
        #[serde(with = "WireAddress")]
        address: Address,
    },
}

/// The daemon that writes `key`.
pub(super) fn host_of(key: &str) -> Option<SocketAddr> {
    key.split_once('/')?.0.parse().ok()
}

/// The name of the device that `key` is about, if any.
pub(super) fn device_of(key: &str) -> Option<&str> {
    key.split('/').nth(2)
}

pub(super) fn is_claim(key: &str) -> bool {
    key.split('/').nth(3) == Some("claims")
}

/// All that the daemon at `own` should have in etcd. A claim's key names the device and not its
/// guest's number, so that it keeps its age through a restart of the daemon.
pub(super) fn describe(own: SocketAddr, guests: Vec<Listing>) -> BTreeMap<String, String> {
    let mut records = vec![(format!("{own}/daemon"), Record::Daemon {})];
    for guest in guests {
        let (device, id) = (format!("{own}/devices/{}", guest.name), guest.id);
        for change in &guest.changes {
            if let Change::Claims(address, _) = *change {
                let key = format!("{device}/claims/{}/{address}", guest.network);
                records.push((key, Record::Claim { guest: id, address }));
            }
        }
        let changes = guest.changes.iter().flat_map(to_raw_value).collect();
        records.push((
            format!("{device}/addresses/{id}"),
            Record::Guest { id, changes },
        ));
    }
    let encode = |(key, record)| Some((key, serde_json::to_string(&record).ok()?));
    records.into_iter().filter_map(encode).collect()
}
