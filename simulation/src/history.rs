//! The faults so far, and whether the manual lets them end a connection with "retries exceeded".

use std::time::{Duration, Instant};

use pvrdma_device::Tuning;

use crate::cluster::etcd;
use crate::cluster::network::USER_TIMEOUT;

/// What a link needs to come back: an attempt that times out, and the wait for the next.
const RELINK_TIME: Duration = Duration::from_secs(3);
/// The guests of a silent peer are forgotten after 30 s, of which a heartbeat may have used some.
const DIRECTORY_MEMORY: Duration = Duration::from_secs(27);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outage {
    /// Nothing passes between two hosts.
    Network,
    /// The directory's news does not, and payloads do.
    Directory,
    /// A host cannot reach etcd.
    Etcd,
    /// A guest is paused, or its daemon is away.
    Absence,
}

/// A bit for each host.
pub type HostSet = u8;

struct Entry {
    kind: Outage,
    hosts: HostSet,
    from: Instant,
    until: Instant,
    /// How much of a QP's time it can take.
    cost: Duration,
}

#[derive(Default)]
pub struct History {
    outages: Vec<Entry>,
    /// When a host had something to tell the others: a guest or a daemon has come or gone.
    news: Vec<(Instant, usize)>,
    /// The hosts whose daemons have crashed, until the model takes them.
    pub crashes: Vec<usize>,
}

impl History {
    pub fn note(&mut self, kind: Outage, hosts: &[usize], duration: Duration) {
        // TCP backs off for up to as long again, and a link that has timed out must be made anew.
        let aftermath = match kind {
            Outage::Absence => Duration::ZERO,
            Outage::Etcd => etcd::LONGEST_RETRY,
            _ if duration < Duration::from_secs(1) => duration,
            _ => duration.min(USER_TIMEOUT) + RELINK_TIME,
        };
        self.push(kind, hosts, duration + aftermath, duration + aftermath);
    }

    pub fn note_slowness(&mut self, hosts: &[usize], duration: Duration, cost: Duration) {
        self.push(Outage::Network, hosts, duration, cost);
    }

    fn push(&mut self, kind: Outage, hosts: &[usize], duration: Duration, cost: Duration) {
        let from = Instant::now();
        self.outages.push(Entry {
            kind,
            hosts: hosts.iter().fold(0, |set, host| set | 1 << host),
            from,
            until: from + duration,
            cost,
        });
    }

    pub fn note_news(&mut self, host: usize) {
        self.news.push((Instant::now(), host));
    }

    /// Whether every outage is over, and every link has had the time to come back.
    pub fn is_calm(&self) -> bool {
        (self.outages.iter()).all(|it| it.until + RELINK_TIME <= Instant::now())
    }

    /// Why a QP that has waited `since` then may give up, if it may. Its ends have been on `hosts`.
    pub fn excuse(
        &self,
        hosts: HostSet,
        since: Instant,
        patience: Duration,
    ) -> Option<&'static str> {
        let relevant = (self.outages.iter()).filter(|outage| outage.hosts & !hosts == 0);
        let lost_to = |kinds: &[Outage], since: Instant| -> Duration {
            let of_kind = relevant.clone().filter(|it| kinds.contains(&it.kind));
            let overlaps = of_kind.filter(|it| it.until >= since);
            overlaps.map(|it| it.cost).sum()
        };
        let is_late = |&(time, host): &(Instant, usize)| {
            let mut outages = relevant.clone().filter(|it| it.kind != Outage::Absence);
            outages.any(|it| {
                it.hosts & 1 << host != 0
                    && (it.from - RELINK_TIME..it.until + RELINK_TIME).contains(&time)
                    && it.until + RELINK_TIME >= since
            })
        };
        let of_the_link = [Outage::Network, Outage::Directory, Outage::Etcd];
        if lost_to(&[Outage::Network], since) >= patience / 2 {
            Some("the network was out")
        } else if lost_to(&[Outage::Absence], since) >= Tuning::default().pause_limit {
            Some("a guest was away beyond the pause limit")
        } else if lost_to(&of_the_link, since) > Duration::ZERO
            && lost_to(&of_the_link, since - DIRECTORY_MEMORY) >= DIRECTORY_MEMORY
        {
            Some("the directory has forgotten a silent host")
        } else {
            (self.news.iter().any(is_late)).then_some("the news of a guest could not spread")
        }
    }
}
