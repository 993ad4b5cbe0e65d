//! Which QPs run on the adapter. The others go as on the local backend: by one copy, or over TCP.
//!
//! The ends of a connection choose at RTR, each for itself, and must choose alike. So each announces
//! whether its QP can use the adapter, waits for the other's word, and never goes back on a no.

use std::time::{Duration, Instant};

use pvrdma_device::{Destination, Error, Limits, Objects, PdId, Qp, QpId, Result};
use pvrdma_ring::abi::extension::Features;
use pvrdma_ring::abi::{Gid, QpAttributes, QpType};

use super::Verbs;
use crate::directory::FarEnd;

/// How long a connection waits for word of its peer from another daemon, and between looks.
pub(super) const NEWS_TIMEOUT: Duration = Duration::from_secs(1);
const NEWS_POLL: Duration = Duration::from_millis(1);

/// Those that would not hold on a connection, or in a PD, that uses the adapter.
const BEYOND_ADAPTERS: Features = Features::LARGE_MRS
    .union(Features::REREGISTRATION)
    .union(Features::WINDOWS)
    .union(Features::FLUSH)
    .union(Features::ATOMIC_WRITE);

/// What a daemon uses its adapter for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdapterUse {
    /// All that it can carry, between neighbours too.
    Everything,
    /// Connections to other hosts that have one. The device does not depend on it.
    OtherHosts,
}

impl AdapterUse {
    /// What a guest may have, given what the adapter allows.
    pub(super) fn limits(self, adapter: Limits) -> Limits {
        match self {
            Self::Everything => adapter,
            Self::OtherHosts => Limits::DEVICE,
        }
    }

    /// What a new driver is told, so that what it makes fits the adapter.
    pub(super) fn offer(self, adapter: Limits) -> Limits {
        match self {
            Self::Everything => adapter,
            Self::OtherHosts => Limits {
                queue_depth: adapter.queue_depth,
                sges: adapter.sges,
                inline_bytes: adapter.inline_bytes,
                outstanding_reads: adapter.outstanding_reads,
                message_bytes: adapter.message_bytes,
                mtu: adapter.mtu,
                atomics: adapter.atomics,
                features: Limits::DEVICE.features - BEYOND_ADAPTERS,
                ..Limits::DEVICE
            },
        }
    }
}

/// Why a QP, or all the RC QPs of a PD, cannot use the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    SameHost,
    PeerHasNoAdapter,
    PeerIsOffAdapter,
    UnknownPeer,
    NoRoute,
    /// Its numbers and keys are those of an earlier daemon's adapter.
    Restored,
    KernelPd,
    /// It is too old, or has features that the adapter lacks.
    Driver,
    Srq,
    Unreliable,
    Unpinned,
    /// The adapter would not make it, or its port is down.
    Refused,
}

impl Obstacle {
    pub fn reason(self) -> &'static str {
        match self {
            Self::SameHost => "peer began on this host",
            Self::PeerHasNoAdapter => "peer has no adapter",
            Self::PeerIsOffAdapter => "peer's QP is off its adapter",
            Self::UnknownPeer => "peer was unknown",
            Self::NoRoute => "adapter has no route",
            Self::Restored => "restored",
            Self::KernelPd => "kernel's PD",
            Self::Driver => "driver does not fit adapter",
            Self::Srq => "uses an SRQ",
            Self::Unreliable => "not RC",
            Self::Unpinned => "memory is not pinned",
            Self::Refused => "adapter refused",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Choice {
    Adapter,
    Not(Obstacle),
    /// Word of the peer may be on its way.
    Open,
}

/// For a QP that can use the adapter whose address is `own`.
fn choose(adapter_use: AdapterUse, own: Gid, far_end: FarEnd) -> Choice {
    let Some(other) = far_end.adapter else {
        return Choice::Not(Obstacle::PeerHasNoAdapter);
    };
    match (far_end.may_use_adapter, far_end.is_neighbour) {
        (_, true) if adapter_use == AdapterUse::OtherHosts => Choice::Not(Obstacle::SameHost),
        _ if own.ip().is_ipv4() != other.ip().is_ipv4() => Choice::Not(Obstacle::NoRoute),
        (Some(false), _) => Choice::Not(Obstacle::PeerIsOffAdapter),
        (Some(true), _) | (None, true) => Choice::Adapter,
        (None, false) => Choice::Open,
    }
}

impl Verbs {
    /// Whether what the adapter refuses goes by the other paths, and is no error.
    pub(super) fn may_do_without(&self) -> bool {
        self.adapter_use == AdapterUse::OtherHosts
    }

    pub(super) fn obstacle_to_new_pd(&self, objects: &Objects, pd: PdId) -> Option<Obstacle> {
        if objects.features().intersects(BEYOND_ADAPTERS) || objects.qp_handles_are_numbers() {
            return Some(Obstacle::Driver);
        }
        (self.may_do_without() && objects.is_kernel_pd(pd)).then_some(Obstacle::KernelPd)
    }

    /// An SRQ has one consumer, so all of its QPs use the adapter or none does.
    pub(super) fn obstacle_to_new_qp(
        &self,
        objects: &Objects,
        id: QpId,
    ) -> Result<Option<Obstacle>> {
        let qp = &objects.qps()[id];
        let srq = qp.srq().map(|srq| self.srqs.get(srq));
        let is_fed = srq
            .flatten()
            .is_some_and(|it| !it.users.is_empty() || !it.receiver.is_empty());
        match (
            qp.kind(),
            self.shared.memory.obstacle(qp.pd()),
            srq.map(|it| it.is_some()),
        ) {
            (QpType::UD, ..) if is_fed => Err(Error::Invalid(
                "a UD QP cannot use an SRQ that RC QPs use on the adapter; give it its own",
            )),
            // No remote key matters to it.
            (QpType::UD, ..) if !self.may_do_without() => Ok(None),
            (QpType::RC, Some(_), Some(true)) => Err(Error::Invalid(
                "a QP of a restored PD cannot use an SRQ that is on the adapter; make a new PD",
            )),
            (QpType::RC, None, Some(false)) => Ok(Some(Obstacle::Srq)),
            (QpType::RC, of_pd, _) => Ok(of_pd),
            _ => Ok(Some(Obstacle::Unreliable)),
        }
    }

    /// For an RC QP that has a host QP, and is about to get `wanted`.
    pub(super) fn obstacle_to_connection(
        &mut self,
        objects: &Objects,
        id: QpId,
        wanted: &QpAttributes,
    ) -> Result<Option<Obstacle>> {
        if let Some(obstacle) = self.shared.memory.obstacle(objects.qps()[id].pd()) {
            return Ok(Some(obstacle));
        }
        let addresses = &self.shared.addresses;
        let (gid, mac) = (wanted.path.dgid, wanted.path.dmac);
        let far_end =
            (addresses.local.member).far_end(Destination { gid, mac }, wanted.dest_qp_num);
        // Behind an address that no guest has, a granted guest finds programs on bare metal.
        let may_hear = addresses.local.has_peers() && (far_end.is_some() || !addresses.is_granted);
        match far_end.map_or(Choice::Open, |it| {
            choose(self.adapter_use, addresses.own, it)
        }) {
            Choice::Adapter => Ok(None),
            Choice::Not(obstacle) => Ok(Some(obstacle)),
            Choice::Open if may_hear && self.commands.waited(Instant::now()) < NEWS_TIMEOUT => {
                self.commands.queue(|| std::thread::sleep(NEWS_POLL));
                Err(Error::Deferred)
            }
            Choice::Open => Ok(self.may_do_without().then_some(Obstacle::UnknownPeer)),
        }
    }

    /// Keeps a QP off the adapter for the rest of its life, and tells peers so.
    pub(super) fn rule_out_adapter(&mut self, objects: &Objects, id: QpId, obstacle: Obstacle) {
        let qp = &objects.qps()[id];
        self.obstacles.insert(id, obstacle);
        self.announce(qp, true);
    }

    pub(super) fn forget_obstacle(&mut self, objects: &Objects, id: QpId) {
        if self.obstacles.remove(id).is_some() {
            self.announce(&objects.qps()[id], false);
        }
    }

    /// A QP that is off the adapter has come, or has gone.
    fn announce(&self, qp: &Qp, is_there: bool) {
        let addresses = &self.shared.addresses;
        match (qp.kind(), &addresses.cm) {
            (QpType::RC, _) => (addresses.local.member).set_off_adapter(qp.number(), is_there),
            (QpType::GSI, Some(cm)) => cm.set_qp1_present(is_there),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[test]
    fn both_ends_come_to_the_same_path() {
        use AdapterUse::{Everything, OtherHosts};
        let gid = |text: &str| Gid::from(text.parse::<IpAddr>().unwrap());
        let mut ends = Vec::new();
        for adapter_use in [Everything, OtherHosts] {
            for adapter in [None, Some(gid("192.0.2.1")), Some(gid("2001:db8::1"))] {
                ends.extend([true, false].map(|is_able| (adapter_use, adapter, is_able)));
            }
        }
        type End = (AdapterUse, Option<Gid>, bool);
        let uses_adapter = |(adapter_use, own, is_able): End, other: End, is_neighbour| {
            let far_end = FarEnd {
                is_neighbour,
                adapter: other.1,
                may_use_adapter: Some(other.2),
            };
            is_able && own.is_some_and(|own| choose(adapter_use, own, far_end) == Choice::Adapter)
        };
        for (&a, &b) in ends.iter().flat_map(|a| ends.iter().map(move |b| (a, b))) {
            let both_can = a.2 && b.2 && a.1.is_some() && a.1 == b.1;
            assert_eq!(uses_adapter(a, b, false), both_can, "{a:?} to {b:?}");
            let as_neighbours = both_can && a.0 == Everything;
            assert_eq!(uses_adapter(a, b, true), as_neighbours, "{a:?} to {b:?}");
        }
    }
}
