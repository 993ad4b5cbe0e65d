//! `pvrdmad status` as text: the stalls, the devices, the most notable QPs and CQs, and the settings.

use std::cmp::Reverse;

use pvrdma_device::{CqStatus, Path, PeerQp, QpStatus, Queues};
use pvrdmad::control::{ServedDevice, Status};

use super::text::Column::{self, Number, Text, Word};
use super::text::{age, amount, state, table};
use super::{settings, stalls};

/// Without `--all`, a list ends after so many rows.
const FEW: usize = 5;

pub fn render(status: &Status, all: bool) -> String {
    let most = if all { usize::MAX } else { FEW };
    let mut parts = Vec::from_iter(settings::waiting(status));
    if !status.devices.is_empty() {
        parts.push(stall_list(status, most).unwrap_or("Nothing is stalled.".into()));
        parts.push(device_list(status));
        parts.extend(qp_list(status, most));
        parts.extend(cq_list(status, most));
    } else if parts.is_empty() {
        parts.push("There is no device; `pvrdmad add NAME` adds one.".into());
    }
    parts.extend(settings::render(status));
    parts.join("\n\n")
}

/// The first `most` of `rows`, if there are any.
fn list<const N: usize>(
    columns: [Column; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
    most: usize,
) -> Option<String> {
    let left_out = match rows.len() {
        0 => return None,
        count if count > most => format!("\n... and {} more; --all lists them", count - most),
        _ => String::new(),
    };
    Some(table(columns, rows.take(most)) + &left_out)
}

fn stall_list(status: &Status, most: usize) -> Option<String> {
    let rows = stalls::find(status).into_iter().map(|stall| {
        [
            stall.device.into(),
            stall.subject(),
            age(stall.seconds),
            stall.cause.into(),
        ]
    });
    #[rustfmt::skip]
    let columns = [Text("DEVICE"), Word("STALLED"), Number("FOR"), Text("LIKELY CAUSE")];
    list(columns, rows, most)
}

fn device_list(status: &Status) -> String {
    let rows = status.devices.iter().map(|ServedDevice { status, .. }| {
        let gids: Vec<_> = status.gids.iter().map(ToString::to_string).collect();
        [
            status.name.clone(),
            status.network.clone(),
            state(status.state),
            status.objects.qps.to_string(),
            amount(status.counters.messages_sent as f64),
            amount(status.counters.messages_received as f64),
            gids.join("\n"),
        ]
    });
    #[rustfmt::skip]
    let columns = [
        Text("DEVICE"), Text("NETWORK"), Word("STATE"),
        Number("QPS"), Number("SENT"), Number("RECEIVED"), Text("GIDS"),
    ];
    table(columns, rows)
}

/// The queues of one kind of all devices, each with its device.
fn gather<T>(status: &Status, kind: fn(&Queues) -> &[T]) -> Vec<(&ServedDevice, &T)> {
    let mut all = Vec::new();
    for device in &status.devices {
        let queues = device.queues.iter().flat_map(kind);
        all.extend(queues.map(|queue| (device, queue)));
    }
    all
}

/// Names a peer by its device if exactly one device of the network has its GID, and else by the GID.
fn peer_name(status: &Status, own: &ServedDevice, PeerQp { gid, qp }: PeerQp) -> String {
    let all = status.devices.iter().map(|device| &device.status);
    let mut owners = all.filter(|it| it.network == own.status.network && it.gids.contains(&gid));
    match (owners.next(), owners.next()) {
        (Some(owner), None) => format!("{} QP {qp}", owner.name),
        _ => format!("{gid} QP {qp}"),
    }
}

/// A second line for a QP over TCP. The other paths are the best that there are.
fn why(qp: &QpStatus) -> String {
    match (qp.path, &qp.path_reason) {
        (Some(Path::Tcp), Some(reason)) => format!("\n({reason})"),
        _ => String::new(),
    }
}

fn qp_list(status: &Status, most: usize) -> Option<String> {
    let mut qps = gather(status, |queues| &queues.qps);
    // The connection manager's QP waits for ever by design.
    qps.sort_by_key(|(_, qp)| {
        let seconds = qp.oldest_seconds().map(|seconds| seconds as u64);
        Reverse((
            qp.likely_cause.is_some(),
            qp.kind != "gsi",
            qp.sends > 0,
            seconds,
        ))
    });
    let rows = qps.into_iter().map(|(device, qp)| {
        [
            device.status.name.clone(),
            qp.number.to_string(),
            qp.kind.to_uppercase(),
            qp.state.to_uppercase(),
            qp.sends.to_string(),
            qp.srq.map_or(qp.receives.to_string(), |_| "SRQ".into()),
            age(qp.oldest_seconds()),
            qp.path.map_or("-".into(), |path| path.to_string()),
            (qp.peer).map_or("-".into(), |peer| peer_name(status, device, peer)) + &why(qp),
        ]
    });
    #[rustfmt::skip]
    let columns = [
        Text("DEVICE"), Number("QP"), Word("TYPE"), Word("STATE"),
        Number("SENDS"), Number("RECVS"), Number("OLDEST"), Word("PATH"), Text("PEER"),
    ];
    list(columns, rows, most)
}

fn cq_list(status: &Status, most: usize) -> Option<String> {
    let mut cqs = gather(status, |queues| &queues.cqs);
    let rank = |cq: &CqStatus| {
        (
            cq.likely_cause.is_some(),
            cq.warnings,
            cq.empty_polls,
            cq.missing_cqes,
        )
    };
    cqs.sort_by_key(|(_, cq)| Reverse(rank(cq)));
    let rows = cqs.into_iter().map(|(device, cq)| {
        let or_more = if cq.missing_is_lower_bound { "+" } else { "" };
        [
            device.status.name.clone(),
            cq.handle.to_string(),
            amount(cq.missing_cqes as f64) + or_more,
            amount(cq.srq_receives as f64),
            amount(cq.unpolled_cqes.into()),
            amount(cq.empty_polls as f64),
            amount(cq.warnings as f64),
        ]
    });
    #[rustfmt::skip]
    let columns = [
        Text("DEVICE"), Number("CQ"), Number("MISSING CQES"), Number("IN SRQS"),
        Number("UNPOLLED"), Number("EMPTY POLLS"), Number("WARNINGS"),
    ];
    list(columns, rows, most)
}
