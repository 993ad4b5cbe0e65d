//! What `status` and `top` show of other daemons.

use std::time::Duration;

use pvrdma_backend::link::PeerState;
use pvrdmad::control::Status;

use super::text::Column::{Number, Text, Word};
use super::text::{amount, table};

pub fn render(status: &Status) -> Vec<String> {
    let etcd = status.etcd.iter().map(|etcd| {
        let state = etcd
            .problem
            .as_ref()
            .map_or("in step".into(), |it| format!("down: {it}"));
        format!(
            "etcd: {state}\nOther daemons in the fleet: {}",
            etcd.daemons
        )
    });
    let rows = status.peers.iter().map(|peer| {
        [
            peer.name.clone(),
            peer.address.map_or("-".into(), |it| it.ip().to_string()),
            round_trip(peer),
            amount(peer.bytes_sent as f64),
            amount(peer.bytes_received as f64),
            peer.problem
                .as_ref()
                .map_or("linked".into(), |it| format!("down: {it}")),
        ]
    });
    #[rustfmt::skip]
    let columns = [
        Text("PEER"), Word("ADDRESS"), Number("RTT"), Number("SENT"), Number("RECV"), Text("STATE"),
    ];
    let peers = (!status.peers.is_empty()).then(|| table(columns, rows));
    etcd.chain(peers).collect()
}

/// The busiest peer comes first.
pub fn rates(earlier: &Status, later: &Status, time: Duration) -> Option<String> {
    let mut rows = Vec::new();
    for peer in &later.peers {
        let before = earlier.peers.iter().find(|it| it.name == peer.name);
        let rate = |counter: fn(&PeerState) -> u64| {
            counter(peer).saturating_sub(before.map_or(0, counter)) as f64 / time.as_secs_f64()
        };
        let (sent, received) = (rate(|it| it.bytes_sent), rate(|it| it.bytes_received));
        let state = peer.problem.as_ref().map_or("linked", |_| "down");
        let row = [
            peer.name.clone(),
            state.into(),
            round_trip(peer),
            amount(sent),
            amount(received),
        ];
        rows.push((sent + received, row));
    }
    rows.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    #[rustfmt::skip]
    let columns = [
        Text("\nPEER"), Word("\nSTATE"), Number("\nRTT"), Number("SENT\nB/s"), Number("RECV\nB/s"),
    ];
    (!rows.is_empty()).then(|| table(columns, rows.into_iter().map(|(_, row)| row)))
}

fn round_trip(peer: &PeerState) -> String {
    match peer.round_trip_seconds {
        None => "-".into(),
        Some(seconds @ ..0.01) => format!("{:.0}us", seconds * 1e6),
        Some(seconds) => format!("{:.0}ms", seconds * 1e3),
    }
}
