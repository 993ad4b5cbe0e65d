//! The link as a whole: a listener, and the threads of each peer.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::address::PeerAddress;
use super::channel::Key;
use super::directory::Directory;
use super::peer::{Peer, PeerState};

/// How often silent peers are looked for.
const TICK: Duration = Duration::from_secs(5);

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
        // This fails a waiting `accept`.
        let _ = SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
    }

    fn serve<'a>(&'a self, scope: &'a Scope<'a, '_>) -> io::Result<()> {
        let source = self.listener.local_addr()?.ip();
        for peer in &self.peers {
            let thread = thread::Builder::new().name("link-out".into());
            thread.spawn_scoped(scope, move || peer.send_loop(source))?;
        }
        SockRef::from(&self.listener).set_read_timeout(Some(TICK))?;
        loop {
            let accepted = self.listener.accept();
            if self.stopped.load(Ordering::Acquire) {
                return Ok(());
            }
            match accepted {
                Ok((stream, from)) => self.admit(scope, stream, from),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    log::warn!("cannot accept a peer: {error}");
                    thread::sleep(Duration::from_millis(100));
                }
            }
            let now = Instant::now();
            self.peers
                .iter()
                .for_each(|peer| peer.forget_if_silent(now));
        }
    }

    fn admit<'a>(&'a self, scope: &'a Scope<'a, '_>, stream: TcpStream, from: SocketAddr) {
        let from = from.ip().to_canonical();
        let Some(peer) = self.peers.iter().find(|peer| peer.has_address(from)) else {
            return log::warn!("refused a link from {from}, which no --peer names");
        };
        let Some(ticket) = peer.inbound.admit(&stream) else {
            return log::warn!("refused a link from {from}, which has too many");
        };
        let hear = move || {
            let _ticket = ticket;
            match peer.receive_loop(stream) {
                Err(error) if !peer.inbound.is_closed() => {
                    log::warn!("the link from {from} ended: {error}");
                }
                _ => {}
            }
        };
        let thread = thread::Builder::new().name("link-in".into());
        if let Err(error) = thread.spawn_scoped(scope, hear) {
            log::warn!("cannot serve a link from {from}: {error}");
        }
    }
}
