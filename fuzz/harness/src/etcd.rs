//! What etcd reports: keys that any daemon of any release, or anyone else, may have written.
//!
//! The daemon writes only its own keys, and keeps nothing of a fleet whose keys have gone.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use pvrdma_backend::directory::{Change, Claim, Directory};
use pvrdma_backend::fleet::wire::{Entry, Report};
use pvrdma_backend::fleet::{Fleet, Incoming};
use pvrdma_backend::link::{Key, Roster};
use pvrdma_device::Address;
use pvrdma_driver::numbered_gid;
use serde_json::{Value, json};

use crate::directory::{NETWORKS, change, has_its_place, own_guest, routed};
use crate::input::Input;

/// No connection is made to these. The first is the daemon's own.
const HOSTS: [&str; 5] = [
    "192.0.2.1:7820",
    "192.0.2.2:7820",
    "192.0.2.2:7821",
    "[2001:db8::3]:7820",
    "host4",
];

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    let directory = Arc::<Directory>::default();
    let mut guest = own_guest(&directory);
    let configured: [SocketAddr; 0] = [];
    let roster = Arc::new(Roster::new(
        &directory,
        &configured,
        &Key::new([0; 32]),
        drop,
    ));
    let own = HOSTS[0].parse()?;
    let fleet = Fleet::with_roster(own, roster.clone(), |_| unreachable!("it does not run"));
    let incoming = &mut Incoming::default();

    let mut keys = Vec::new();
    while !input.is_empty() {
        let report = report(input, &mut keys)?;
        if let Some(cause) = fleet.take_report(incoming, report) {
            ensure!(!cause.contains(char::is_control), "{cause:?} is not safe");
            fleet.begin_connection(incoming);
        }
        let (transaction, _) = fleet.next_transaction().unwrap_or_default();
        for (key, _) in transaction.0 {
            let writer = key.split('/').next().and_then(|it| it.parse().ok());
            ensure!(writer == Some(own), "it has written {key:?}");
        }
        guest.route(routed(numbered_gid(input.below(4))), 1);
    }

    for report in [Report::BeginAll, Report::Revision(0)] {
        fleet.take_report(incoming, report);
    }
    let left = (fleet.state().daemons, roster.all().len());
    ensure!(left == (0, 0), "{left:?} daemons outlive their keys");
    ensure!(
        has_its_place(&mut guest),
        "a key that has gone keeps a guest's place"
    );
    Ok(())
}

/// `keys` are those that have been put.
fn report(input: &mut Input<'_>, keys: &mut Vec<String>) -> Result<Report> {
    let number = input.pick(&[1, 1, 2, 0, -1, i64::MAX]);
    Ok(match input.below(24) {
        0 => Report::Lease(number),
        1 => Report::BeginAll,
        2 => Report::Compacted,
        3 => Report::Failed(String::from_utf8_lossy(input.bytes(8)).into()),
        4 | 5 => Report::Written,
        6 | 7 if !keys.is_empty() => Report::Delete(keys[input.below(keys.len())].clone()),
        6..=12 => Report::Revision(number),
        _ => {
            let (key, value) = record(input)?;
            let [key, value] = [key, value.to_string()].map(|text| input.spoil_text(text));
            keys.push(key.clone());
            Report::Put(Entry {
                key,
                value,
                lease: input.pick(&[1, 1, 2]),
                created: number,
            })
        }
    })
}

fn record(input: &mut Input<'_>) -> Result<(String, Value)> {
    let (host, id) = (input.pick(&HOSTS), input.below(3));
    let device = format!("{host}/devices/{}", input.pick(&["guest", "other"]));
    Ok(match input.below(4) {
        0 => (format!("{host}/daemon"), json!({"daemon": {}})),
        1 => {
            let address = Address::Gid(numbered_gid(input.below(4)));
            let claims = serde_json::to_value(Change::Claims(address, Some(Claim::default())))?;
            let record = json!({"claim": {"guest": id, "address": claims["Claims"][0]}});
            (format!("{device}/claims/{}/{address}", NETWORKS[0]), record)
        }
        _ => {
            let join = Change::Join {
                network: input.pick(&NETWORKS).into(),
                host: numbered_gid(8),
            };
            let changes = (0..input.below(6)).map(|_| change(input));
            let changes = Vec::from_iter([join].into_iter().chain(changes));
            let record = json!({"guest": {"id": id, "changes": changes}});
            (format!("{device}/addresses/{id}"), record)
        }
    })
}
