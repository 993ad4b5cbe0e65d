//! What is stalled, with those of one device and one cause together.

use std::collections::BTreeMap;

use pvrdmad::control::{ServedDevice, Status};
use pvrdmad::device::DeviceState;

/// How many members of a group are named.
const NAMED: usize = 2;

pub struct Stall<'a> {
    pub device: &'a str,
    pub cause: &'a str,
    /// The longest wait among the members.
    pub seconds: Option<f64>,
    noun: &'static str,
    members: Vec<u32>,
}

impl Stall<'_> {
    pub fn subject(&self) -> String {
        let named: Vec<_> = self
            .members
            .iter()
            .take(NAMED)
            .map(u32::to_string)
            .collect();
        let (noun, named) = (self.noun, named.join(", "));
        match self.members.len() {
            0 => noun.into(),
            1..=NAMED => format!("{noun} {named}"),
            count => format!("{count} {noun}s: {named}, ..."),
        }
    }
}

fn of_device(ServedDevice { status, queues, .. }: &ServedDevice) -> Vec<Stall<'_>> {
    let stall = |noun, cause| Stall {
        device: &status.name,
        cause,
        seconds: None,
        noun,
        members: Vec::new(),
    };
    let Some(queues) = queues else {
        let is_held = status.state == DeviceState::Stopped && status.objects.qps > 0;
        return Vec::from_iter(is_held.then(|| stall("all QPs", "the VM is paused, or was reset")));
    };
    let qps =
        (queues.qps.iter()).map(|qp| ("QP", qp.number, &qp.likely_cause, qp.oldest_seconds()));
    let cqs = (queues.cqs.iter()).map(|cq| {
        (
            "CQ",
            cq.handle,
            &cq.likely_cause,
            cq.oldest_unpolled_seconds,
        )
    });
    let mut groups = BTreeMap::new();
    for (noun, number, cause, seconds) in qps.chain(cqs) {
        if let Some(cause) = cause {
            let group = groups
                .entry((noun, cause))
                .or_insert_with(|| stall(noun, cause));
            group.members.push(number);
            if seconds > group.seconds {
                group.seconds = seconds;
            }
        }
    }
    groups.into_values().collect()
}

/// A paused VM comes first, since it explains its peers' stalls. Then the longest.
pub fn find(status: &Status) -> Vec<Stall<'_>> {
    let mut stalls: Vec<_> = status.devices.iter().flat_map(of_device).collect();
    let rank = |stall: &Stall<'_>| match stall.members.is_empty() {
        true => f64::INFINITY,
        false => stall.seconds.unwrap_or(0.0),
    };
    stalls.sort_by(|a, b| rank(b).total_cmp(&rank(a)));
    stalls
}
