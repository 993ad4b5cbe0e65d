//! The link as a whole: one event loop that accepts and reads all peers' connections, and a thread
//! for each peer in use that sends to it.
//! That thread may wait for a name server, which has no descriptor.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use event_manager::{EventManager, EventSet, Events, SubscriberOps};
use parking_lot::Mutex;
use socket2::SockRef;

use super::address::PeerAddress;
use super::channel::{Error, Key};
use super::peer::PeerState;
use super::receivers::Receivers;
use super::roster::Roster;
use crate::directory::{Directory, PeerId};

/// How often silent peers are looked for.
const TICK: Duration = Duration::from_secs(2);

/// Keeps a directory in step with those of other daemons.
pub struct Link {
    pub(super) listener: TcpListener,
    pub(crate) roster: Arc<Roster>,
    /// The peers that need a thread to send to them. `None` ends the one that starts those.
    demands: mpsc::Sender<Option<PeerId>>,
    demanded: Mutex<mpsc::Receiver<Option<PeerId>>>,
    pub(super) stopped: AtomicBool,
    pub(super) take_data_connection: Box<dyn Fn(PeerId, TcpStream) + Send + Sync>,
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
        if let Ok(own) = listener.local_addr() {
            directory.set_own_ip(own.ip());
        }
        let (demands, demanded) = mpsc::channel();
        let sender = demands.clone();
        let on_demand = move |id| _ = sender.send(Some(id));
        Self {
            listener,
            roster: Arc::new(Roster::new(directory, peers, key, on_demand)),
            demands,
            demanded: Mutex::new(demanded),
            stopped: AtomicBool::new(false),
            take_data_connection: Box::new(|_, _| {}),
        }
    }

    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// `take` gets each connection for payloads that comes from a peer's address, on the link's
    /// thread. It does not block, its [greeting](super::DATA_GREETING) has been read, and it has
    /// not shown that it knows the key. Without this, such connections are closed.
    pub fn on_data_connection(&mut self, take: impl Fn(PeerId, TcpStream) + Send + Sync + 'static) {
        self.take_data_connection = Box::new(take);
    }

    /// Those that are configured, or that a guest has needed.
    pub fn peers(&self) -> impl Iterator<Item = PeerState> {
        self.roster
            .all()
            .into_iter()
            .filter_map(|peer| peer.state())
    }

    /// Serves until [`Self::stop`].
    pub fn run(&self) -> io::Result<()> {
        let own = self.address()?;
        self.listener.set_nonblocking(true)?;
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("link-start".into());
            thread.spawn_scoped(scope, move || self.start_senders(own, scope))?;
            let served = self.receive_loop().map_err(io::Error::other);
            let _ = self.demands.send(None);
            served
        })
    }

    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        // This wakes the event loop.
        let _ = SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
    }

    fn start_senders<'a>(&'a self, own: SocketAddr, scope: &'a Scope<'a, '_>) {
        for id in self.demanded.lock().iter().map_while(|id| id) {
            let Some(peer) = self.roster.get(id) else {
                continue;
            };
            let (thread, sender) = (thread::Builder::new().name("link-out".into()), peer.clone());
            if let Err(error) = thread.spawn_scoped(scope, move || sender.send_loop(own)) {
                log::warn!("cannot start a thread for a peer, still trying: {error}");
                thread::sleep(TICK);
                let _ = self.demands.send(Some(id));
            }
        }
        self.roster.all().iter().for_each(|peer| peer.stop());
    }

    fn receive_loop(&self) -> event_manager::Result<()> {
        let mut manager = EventManager::new()?;
        let (link, connections) = (self, HashMap::new());
        let id = manager.add_subscriber(Receivers { link, connections });
        manager.event_ops(id)?.add(self.listener_events())?;
        let mut next_tick = Instant::now();
        while !self.stopped.load(Ordering::Acquire) {
            let now = Instant::now();
            if now >= next_tick {
                next_tick = now + TICK;
                self.roster.forget_silent_peers(now);
                let connections = &mut manager.subscriber_mut(id)?.connections;
                let silent = connections.extract_if(|_, it| it.deadline() <= now);
                for (fd, connection) in Vec::from_iter(silent) {
                    let _ = manager.event_ops(id)?.remove(Events::empty_raw(fd));
                    log::warn!("the link from {} ended: {}", connection.from, Error::Silent);
                }
            }
            manager.run_with_timeout((next_tick - now).as_millis() as i32 + 1)?;
        }
        Ok(())
    }

    /// Edge-triggered, so that a connection which cannot be accepted does not keep the loop busy.
    pub(super) fn listener_events(&self) -> Events {
        Events::new(&self.listener, EventSet::IN | EventSet::EDGE_TRIGGERED)
    }
}
