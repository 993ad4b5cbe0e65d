//! One device's view of the directory.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use pvrdma_ring::abi::Gid;

use super::directory::{Directory, Owner, Route, Source};
use super::message::{Change, Datagram, GuestId};

/// A guest chooses what is looked up, so the answers that are kept have a limit.
const CACHED_ANSWERS: usize = 4096;

pub(super) struct Inbox {
    pub name: Arc<str>,
    datagrams: Mutex<VecDeque<Datagram>>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Inbox {
    pub fn new(name: Arc<str>, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            name,
            datagrams: Mutex::default(),
            wake: Box::new(wake),
        }
    }

    pub fn put(&self, datagram: Datagram) -> bool {
        let mut datagrams = self.datagrams.lock();
        let waiting = datagrams.len();
        if waiting == Datagram::BACKLOG {
            return false;
        }
        datagrams.push_back(datagram);
        drop(datagrams);
        if waiting == 0 {
            (self.wake)();
        }
        true
    }
}

/// Answers by GID and QP number.
struct Answers<T> {
    known: HashMap<(Gid, u32), T>,
    /// Spares a steady sender the hashing.
    latest: Option<((Gid, u32), T)>,
}

impl<T: Copy> Answers<T> {
    fn new() -> Self {
        Self {
            known: HashMap::new(),
            latest: None,
        }
    }

    #[inline]
    fn get(&mut self, question: (Gid, u32), ask: impl FnOnce() -> T) -> T {
        if let Some((_, answer)) = self.latest.filter(|(latest, _)| *latest == question) {
            return answer;
        }
        if self.known.len() == CACHED_ANSWERS {
            self.known.clear();
        }
        let answer = *self.known.entry(question).or_insert_with(ask);
        self.latest = Some((question, answer));
        answer
    }

    fn clear(&mut self) {
        self.known.clear();
        self.latest = None;
    }
}

/// A guest in the directory, which it leaves when dropped.
///
/// While the directory does not change, a repeated question takes no lock.
pub struct Member {
    directory: Arc<Directory>,
    id: GuestId,
    network: String,
    inbox: Arc<Inbox>,
    /// A device may bind one GID twice, and keeps its place until both are gone.
    claimed: Vec<Gid>,
    version: u64,
    owned: Vec<Gid>,
    routes: Answers<Route>,
    sources: Answers<Source>,
}

impl Member {
    pub(super) fn new(
        directory: Arc<Directory>,
        id: GuestId,
        network: &str,
        inbox: Arc<Inbox>,
    ) -> Self {
        Self {
            directory,
            id,
            network: network.into(),
            inbox,
            claimed: Vec::new(),
            version: 0,
            owned: Vec::new(),
            routes: Answers::new(),
            sources: Answers::new(),
        }
    }

    pub fn claim(&mut self, gid: Gid) {
        if !self.claimed.contains(&gid) {
            self.warn_of_clash(gid);
            self.directory.change(self.id, Change::Claim(gid));
        }
        self.claimed.push(gid);
    }

    fn warn_of_clash(&self, gid: Gid) {
        let state = self.directory.read();
        let Some(owner) = state.owner(&self.network, gid) else {
            return;
        };
        let clash = match state.name_of(owner) {
            Some(name) => format!("belongs to {name}, which keeps it"),
            None => "is in use on another host too".into(),
        };
        log::warn!(target: &self.inbox.name, "address clash: {gid} {clash}; readdress one of them");
    }

    pub fn release(&mut self, gid: Gid) {
        if let Some(index) = self.claimed.iter().position(|&own| own == gid) {
            self.claimed.swap_remove(index);
        }
        if !self.claimed.contains(&gid) {
            self.directory.change(self.id, Change::Release(gid));
        }
    }

    /// Announces a host QP that was just made.
    pub fn add_qp(&self, number: u32) {
        self.directory.change(self.id, Change::AddQp(number));
    }

    /// Withdraws a host QP. This comes before its destruction, which frees the number for others.
    pub fn remove_qp(&self, number: u32) {
        self.directory.change(self.id, Change::RemoveQp(number));
    }

    /// Says which GID a UD QP sends as from now on. At first it is the guest's first IPv4 one.
    pub fn set_source(&self, number: u32, gid: Gid) {
        let change = Change::SetSource(number, gid);
        self.directory.change(self.id, change);
    }

    /// Whether this guest may speak as `gid`.
    #[inline]
    pub fn owns(&mut self, gid: Gid) -> bool {
        self.keep_up();
        self.owned.contains(&gid)
    }

    #[inline]
    pub fn route(&mut self, gid: Gid, qp: u32) -> Route {
        self.keep_up();
        let ask = || self.directory.read().route(&self.network, gid, qp);
        self.routes.get((gid, qp), ask)
    }

    #[inline]
    pub fn source(&mut self, host: Gid, qp: u32) -> Source {
        self.keep_up();
        let ask = || self.directory.read().source(&self.network, host, qp);
        self.sources.get((host, qp), ask)
    }

    /// Whether the guests of some daemon send from `gid`. This takes the directory's lock.
    pub fn is_host(&self, gid: Gid) -> bool {
        self.directory.read().is_host(gid)
    }

    /// Sends to the QP1 of the destination's owner. Returns false if the datagram was dropped.
    pub fn send_datagram(&self, datagram: Datagram) -> bool {
        self.directory.read().forward(self.as_owner(), datagram)
    }

    pub fn has_datagram(&self) -> bool {
        !self.inbox.datagrams.lock().is_empty()
    }

    pub fn take_datagram(&self) -> Option<Datagram> {
        self.inbox.datagrams.lock().pop_front()
    }

    fn as_owner(&self) -> Owner {
        let (peer, id) = (None, self.id);
        Owner { peer, id }
    }

    #[inline]
    fn keep_up(&mut self) {
        if self.version != self.directory.version() {
            self.refresh();
        }
    }

    #[cold]
    fn refresh(&mut self) {
        let (state, own) = (self.directory.read(), Some(self.as_owner()));
        self.version = self.directory.version();
        let is_owned = |gid: &&Gid| state.owner(&self.network, **gid) == own;
        self.owned.clear();
        self.owned.extend(self.claimed.iter().filter(is_owned));
        self.routes.clear();
        self.sources.clear();
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.directory.change(self.id, Change::Leave);
    }
}
