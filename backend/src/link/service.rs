//! The link as a whole: one event loop that accepts and reads all peers' connections, and a thread
//! for each peer that sends to it. That thread may wait for a name server, which has no descriptor.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use socket2::SockRef;

use super::address::PeerAddress;
use super::channel::{Error, Key};
use super::peer::{Inbound, Peer, PeerState};
use crate::directory::Directory;

/// How often silent peers are looked for.
const TICK: Duration = Duration::from_secs(5);
/// Each connection costs a descriptor and buffers before it has shown that it knows the key.
const MAX_CONNECTIONS_PER_ADDRESS: usize = 8;

/// Keeps a directory in step with those of other daemons.
pub struct Link {
    listener: TcpListener,
    peers: Vec<Peer>,
    stopped: AtomicBool,
}

impl Link {
    pub const DEFAULT_PORT: u16 = 7820;

    /// Peers are told apart by their IP addresses, and must know us by that of `listener`.
    pub fn new(
        directory: &Arc<Directory>,
        listener: TcpListener,
        peers: &[impl Into<PeerAddress> + Clone],
        key: &Key,
    ) -> Self {
        let peer = |address| Peer::new(address, directory.clone(), key.clone());
        Self {
            listener,
            peers: peers.iter().cloned().map(peer).collect(),
            stopped: AtomicBool::new(false),
        }
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerState> {
        self.peers.iter().filter_map(Peer::state)
    }

    /// Serves until [`Self::stop`].
    pub fn run(&self) -> io::Result<()> {
        thread::scope(|scope| {
            let served = self.serve(scope);
            self.peers.iter().for_each(Peer::stop);
            served
        })
    }

    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        // This wakes the event loop.
        let _ = SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
    }

    fn serve<'a>(&'a self, scope: &'a Scope<'a, '_>) -> io::Result<()> {
        let source = self.listener.local_addr()?.ip();
        for peer in &self.peers {
            let thread = thread::Builder::new().name("link-out".into());
            thread.spawn_scoped(scope, move || peer.send_loop(source))?;
        }
        self.listener.set_nonblocking(true)?;
        self.receive_loop().map_err(io::Error::other)
    }

    fn receive_loop(&self) -> event_manager::Result<()> {
        let mut manager = EventManager::new()?;
        let (link, connections) = (self, HashMap::new());
        let id = manager.add_subscriber(Receivers { link, connections });
        manager.event_ops(id)?.add(self.listener_events())?;
        while !self.stopped.load(Ordering::Acquire) {
            let now = Instant::now();
            self.peers
                .iter()
                .for_each(|peer| peer.forget_if_silent(now));
            let connections = &mut manager.subscriber_mut(id)?.connections;
            let silent = connections.extract_if(|_, it| it.inbound.receiver.deadline() <= now);
            let silent = Vec::from_iter(silent);
            let deadlines = connections
                .values()
                .map(|it| it.inbound.receiver.deadline());
            let wait = deadlines.fold(now + TICK, Instant::min) - now;
            for (_, connection) in silent {
                connection.close(Some(Error::Silent), &mut manager.event_ops(id)?);
            }
            manager.run_with_timeout(wait.as_millis() as i32 + 1)?;
        }
        Ok(())
    }

    /// Edge-triggered, so that a connection which cannot be accepted does not keep the loop busy.
    fn listener_events(&self) -> Events {
        Events::new(&self.listener, EventSet::IN | EventSet::EDGE_TRIGGERED)
    }
}

struct Connection<'a> {
    peer: &'a Peer,
    from: IpAddr,
    inbound: Inbound,
}

impl Connection<'_> {
    fn close(self, cause: Option<Error>, ops: &mut EventOps<'_>) {
        cause.inspect(|error| log::warn!("the link from {} ended: {error}", self.from));
        let _ = ops.remove(Events::empty_raw(self.inbound.receiver.fd()));
    }
}

struct Receivers<'a> {
    link: &'a Link,
    connections: HashMap<RawFd, Connection<'a>>,
}

impl MutEventSubscriber for Receivers<'_> {
    fn init(&mut self, _: &mut EventOps<'_>) {}

    fn process(&mut self, events: Events, ops: &mut EventOps<'_>) {
        if let Some(mut connection) = self.connections.remove(&events.fd()) {
            match connection.peer.receive(&mut connection.inbound) {
                Ok(true) => drop(self.connections.insert(events.fd(), connection)),
                ended => connection.close(ended.err(), ops),
            }
        } else if !self.link.stopped.load(Ordering::Acquire) {
            match self.link.listener.accept() {
                Ok((stream, from)) => self.admit(stream, from.ip().to_canonical(), ops),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => return log::warn!("cannot accept a peer: {error}"),
            }
            // This has the listener reported again if another connection is waiting.
            let _ = ops.modify(self.link.listener_events());
        }
    }
}

impl Receivers<'_> {
    fn admit(&mut self, stream: TcpStream, from: IpAddr, ops: &mut EventOps<'_>) {
        let Some(peer) = self.link.peers.iter().find(|peer| peer.has_address(from)) else {
            return log::warn!("refused a link from {from}, which no --peer names");
        };
        let others = self.connections.values().filter(|it| it.from == from);
        if others.count() >= MAX_CONNECTIONS_PER_ADDRESS {
            return log::warn!("refused a link from {from}, which has too many");
        }
        let inbound = match peer.accept(stream) {
            Ok(inbound) => inbound,
            Err(error) => return log::warn!("the link from {from} ended: {error}"),
        };
        let events = Events::new_raw(inbound.receiver.fd(), EventSet::IN);
        match ops.add(events) {
            Ok(()) => drop(self.connections.insert(
                events.fd(),
                Connection {
                    peer,
                    from,
                    inbound,
                },
            )),
            Err(error) => log::warn!("cannot serve a link from {from}: {error}"),
        }
    }
}
