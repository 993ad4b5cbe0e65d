//! What is stalled, with those of one device and one cause together.

use std::borrow::Cow;
use std::collections::BTreeMap;

use pvrdma_device::{DeviceState, DeviceStatus};
use pvrdmad::control::{ServedDevice, Status};

/// How many members of a group are named.
const NAMED: usize = 2;

pub struct Stall<'a> {
    pub device: &'a str,
    pub cause: Cow<'a, str>,
    /// The longest wait among the members.
    pub seconds: Option<f64>,
    noun: &'static str,
    members: Vec<u32>,
}

impl Stall<'_> {
    pub fn subject(&self) -> String {
        let named = self.members.iter().take(NAMED).map(u32::to_string);
        let (noun, named) = (self.noun, Vec::from_iter(named).join(", "));
        match self.members.len() {
            0 => noun.into(),
            1..=NAMED => format!("{noun} {named}"),
            count => format!("{count} {noun}s: {named}, ..."),
        }
    }
}

fn stall<'a>(
    device: &'a DeviceStatus,
    noun: &'static str,
    cause: impl Into<Cow<'a, str>>,
) -> Stall<'a> {
    Stall {
        device: &device.name,
        cause: cause.into(),
        seconds: None,
        noun,
        members: Vec::new(),
    }
}

fn of_addresses(status: &DeviceStatus) -> impl Iterator<Item = Stall<'_>> {
    let clashes = status.clashes.iter();
    let clashes = clashes.map(|clash| stall(status, "address", format!("address clash: {clash}")));
    let link = (status.link_down).then(|| stall(status, "all QPs", "the guest's NIC is down"));
    clashes.chain(link)
}

fn of_queues(ServedDevice { status, queues, .. }: &ServedDevice) -> Vec<Stall<'_>> {
    let Some(queues) = queues else {
        let is_held = status.state == DeviceState::Stopped && status.objects.qps > 0;
        let cause = "the VM is paused, or was reset";
        return Vec::from_iter(is_held.then(|| stall(status, "all QPs", cause)));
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
                .or_insert_with(|| stall(status, noun, cause));
            group.members.push(number);
            if seconds > group.seconds {
                group.seconds = seconds;
            }
        }
    }
    groups.into_values().collect()
}

/// What concerns a whole device comes first, since it explains other stalls. Then the longest.
pub fn find(status: &Status) -> Vec<Stall<'_>> {
    let devices = status.devices.iter();
    let stalls = devices.flat_map(|device| of_addresses(&device.status).chain(of_queues(device)));
    let mut stalls = Vec::from_iter(stalls);
    let rank = |stall: &Stall<'_>| match stall.members.is_empty() {
        true => f64::INFINITY,
        false => stall.seconds.unwrap_or(0.0),
    };
    stalls.sort_by(|a, b| rank(b).total_cmp(&rank(a)));
    stalls
}
