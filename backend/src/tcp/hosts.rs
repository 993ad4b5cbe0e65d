//! The streams that lead to each other daemon: at most one for each lane and direction of dialling.

use std::collections::HashMap;
use std::io;
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pvrdma_device::Lane;

use super::network::{Kernel, Network};
use super::poller::{Job, Jobs, Poller};
use super::stream::Stream;
use crate::directory::{Directory, PeerId};
use crate::link::Key;

/// The least time between two attempts to connect, for a host that refuses at once.
const REDIAL_INTERVAL: Duration = Duration::from_millis(2);

pub struct Settings {
    pub key: Key,
    /// Payloads go unprotected to a peer that allows it too.
    pub allows_plain_text: bool,
    /// How long a worker goes on polling a connection that has fallen quiet.
    pub linger: Duration,
}

pub struct Hosts {
    pub(crate) directory: Arc<Directory>,
    pub(super) settings: Settings,
    /// One for each worker.
    jobs: Vec<Arc<Jobs>>,
    hosts: Mutex<HashMap<PeerId, Arc<Host>>>,
}

pub struct Host {
    peer: PeerId,
    jobs: Arc<Jobs>,
    lanes: [Mutex<Streams>; 2],
}

#[derive(Default)]
struct Streams {
    dialled: Option<Arc<Stream>>,
    accepted: Option<Arc<Stream>>,
    prefers_accepted: bool,
    next_dial: Option<Instant>,
}

impl Hosts {
    pub fn new(directory: Arc<Directory>, settings: Settings, workers: NonZeroUsize) -> Arc<Self> {
        Arc::new(Self {
            directory,
            settings,
            jobs: Vec::from_iter((0..workers.get()).map(|_| Arc::default())),
            hosts: Mutex::default(),
        })
    }

    /// The connections of the worker with this number. After `wake` is called, they need a turn.
    pub fn poller(
        self: &Arc<Self>,
        worker: usize,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Poller> {
        self.poller_on(Kernel::new()?, worker, wake)
    }

    /// The same, with the sockets of `network`.
    pub fn poller_on<N: Network>(
        self: &Arc<Self>,
        network: N,
        worker: usize,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Poller<N>> {
        let jobs = self.jobs[worker].clone();
        Poller::new(self.clone(), jobs, network, Box::new(wake))
    }

    /// Takes a connection that has come from the address of `peer`, and whose greeting was read.
    pub fn accept(&self, peer: PeerId, socket: TcpStream) {
        self.host(peer).jobs.push(Job::Accept(peer, socket));
    }

    /// Devices keep the result, since this takes a lock that they all share.
    pub fn host(&self, peer: PeerId) -> Arc<Host> {
        let mut hosts = self.hosts.lock();
        if !hosts.contains_key(&peer) {
            hosts.retain(|&peer, _| self.is_peer(peer));
        }
        let jobs = &self.jobs[peer.number() as usize % self.jobs.len()];
        let host = hosts.entry(peer).or_insert_with(|| {
            let (jobs, lanes) = (jobs.clone(), Default::default());
            Arc::new(Host { peer, jobs, lanes })
        });
        host.clone()
    }

    pub(super) fn is_peer(&self, peer: PeerId) -> bool {
        self.directory.peer_traffic(peer).is_some()
    }
}

/// A stream that waits to be dialled and the list that it waits in would keep each other alive.
impl Drop for Hosts {
    fn drop(&mut self) {
        self.jobs.iter().for_each(|jobs| jobs.discard());
    }
}

impl Streams {
    fn open(&self) -> impl Iterator<Item = &Arc<Stream>> {
        let mut both = [&self.dialled, &self.accepted];
        if self.prefers_accepted {
            both.reverse();
        }
        both.into_iter()
            .flatten()
            .filter(|stream| !stream.is_closed())
    }
}

impl Host {
    /// The stream for a QP with nothing under way. There is none just after an attempt has failed.
    pub fn stream(&self, lane: Lane, now: Instant) -> Option<Arc<Stream>> {
        let mut streams = self.lanes[lane as usize].lock();
        if streams.open().next().is_none() && streams.next_dial.is_none_or(|due| now >= due) {
            let stream = Stream::new(self.peer, lane, self.jobs.clone(), now);
            self.jobs.push(Job::Dial(stream.clone()));
            (streams.dialled, streams.next_dial) = (Some(stream), Some(now + REDIAL_INTERVAL));
        }
        streams.open().next().cloned()
    }

    /// The stream with this number, unless it has ended.
    pub fn find(&self, number: u64) -> Option<Arc<Stream>> {
        let find =
            |lane: &Mutex<Streams>| lane.lock().open().find(|it| it.number == number).cloned();
        self.lanes.iter().find_map(find)
    }

    pub fn streams(&self) -> Vec<Arc<Stream>> {
        let of_lane = |lane: &Mutex<Streams>| Vec::from_iter(lane.lock().open().cloned());
        self.lanes.iter().flat_map(of_lane).collect()
    }

    /// The stream for a connection that the peer has made. It dials again only when it has given up
    /// its last one.
    pub fn adopt(&self, lane: Lane, is_preferred: bool, now: Instant) -> Arc<Stream> {
        let stream = Stream::new(self.peer, lane, self.jobs.clone(), now);
        let mut streams = self.lanes[lane as usize].lock();
        streams.prefers_accepted = is_preferred;
        (streams.accepted.replace(stream.clone())).inspect(|old| old.close());
        stream
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_was_never_dialled_ends_with_its_hosts() {
        let settings = Settings {
            key: Key::new([0; 32]),
            allows_plain_text: false,
            linger: Duration::ZERO,
        };
        let hosts = Hosts::new(Arc::default(), settings, NonZeroUsize::MIN);
        let host = hosts.host(hosts.directory.add_unlinked_peer());
        let stream = Arc::downgrade(&host.stream(Lane::Bulk, Instant::now()).unwrap());
        drop((host, hosts));
        assert_eq!(stream.strong_count(), 0);
    }
}
