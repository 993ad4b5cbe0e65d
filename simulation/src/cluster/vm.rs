//! A VMM with its guest's RAM, and what the vhost-user transport keeps there.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pvrdma_device::GuestChannel;
use pvrdma_driver::Crash;
use pvrdma_ring::abi::extension::Doorbell;
use pvrdma_ring::abi::{Event, PAGE_SIZE};
use pvrdma_ring::{GuestRam, StoreLog};

pub struct Vm {
    pub host: usize,
    pub network: &'static str,
    /// Its host's daemon is configured with a device for it.
    pub has_device: bool,
    pub connection: VmmConnection,
    pub is_running: bool,
    pub ram: GuestRam,
    pub queues: Arc<Virtqueues>,
    /// Where its device's state lies, as the used rings say.
    pub root: Option<u64>,
    pub commands_sent: u64,
    /// Its device has no objects, and the guest must load its driver.
    pub needs_driver: bool,
    /// How many daemons have ended while they restored it.
    pub crashes_in_restore: u32,
    /// Why a restore may refuse its state.
    pub flaw: Option<&'static str>,
    pub dirty_pages: Option<Arc<DirtyPages>>,
    pub stillness: Arc<Stillness>,
    /// Each lives for as long as a daemon has the memory map that it came with.
    pub maps: Vec<Weak<Observers>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VmmConnection {
    /// It tries at this time, once a daemon is there.
    Due(Instant),
    Connected,
    Ended,
}

pub struct Virtqueues {
    pub events: Mutex<VecDeque<Event>>,
    pub doorbells: Mutex<VecDeque<Doorbell>>,
    crash: Arc<Crash>,
}

#[derive(Default)]
pub struct DirtyPages(pub Mutex<BTreeSet<u64>>);

/// Notices a store to the RAM of a VM whose queues have stopped.
#[derive(Default)]
pub struct Stillness {
    pub is_required: AtomicBool,
    /// The address of such a store, or 0.
    pub breach: AtomicU64,
}

/// All that are told of a device's stores.
pub struct Observers {
    /// The RAM as [`Crash::watch`] has made it.
    crash: GuestRam,
    dirty_pages: Option<Arc<DirtyPages>>,
    stillness: Arc<Stillness>,
}

impl Vm {
    pub fn new(host: usize, network: &'static str, crash: Arc<Crash>) -> Self {
        Self {
            host,
            network,
            has_device: true,
            connection: VmmConnection::Due(Instant::now()),
            is_running: false,
            ram: GuestRam::default(),
            queues: Arc::new(Virtqueues {
                events: Mutex::default(),
                doorbells: Mutex::default(),
                crash,
            }),
            root: None,
            commands_sent: 0,
            needs_driver: true,
            crashes_in_restore: 0,
            flaw: None,
            dirty_pages: None,
            stillness: Arc::default(),
            maps: Vec::new(),
        }
    }

    /// Takes what a copy of the other's RAM would have.
    pub fn copy_from(&mut self, other: &Self) {
        *self.queues.events.lock() = other.queues.events.lock().clone();
        *self.queues.doorbells.lock() = other.queues.doorbells.lock().clone();
        (self.root, self.commands_sent) = (other.root, other.commands_sent);
        (self.needs_driver, self.flaw) = (other.needs_driver, other.flaw);
        self.crashes_in_restore = other.crashes_in_restore;
    }

    /// The RAM as its device is to have it. Long copies run with no lock only where nobody observes.
    pub fn memory_map(&mut self) -> GuestRam {
        let (ram, crash) = (GuestRam::new(self.ram.memory().clone()), &self.queues.crash);
        let observers = Arc::new(Observers {
            crash: crash.watch(&ram),
            dirty_pages: self.dirty_pages.clone(),
            stillness: self.stillness.clone(),
        });
        self.maps.push(Arc::downgrade(&observers));
        let may_crash = crash.is_pending() || crash.has_happened();
        match may_crash || self.dirty_pages.is_some() || !self.is_running {
            true => ram.with_store_log(observers),
            false => ram.kept_alive_by(observers),
        }
    }
}

impl GuestChannel for Virtqueues {
    fn raise(&self, _: &GuestRam, event: Event) {
        if !self.crash.has_happened() {
            self.events.lock().push_back(event);
        }
    }

    /// Each has reached the guest at once.
    fn discard_events(&self) {}

    fn take_doorbells(&self, _: &GuestRam, room: &mut [Doorbell]) -> (usize, bool) {
        let mut queued = self.doorbells.lock();
        let count = room.len().min(queued.len());
        (room.iter_mut().zip(queued.drain(..count))).for_each(|(place, it)| *place = it);
        (count, !queued.is_empty())
    }
}

impl StoreLog for DirtyPages {
    fn before_store(&self, address: u64, len: u64) {
        (self.0.lock()).extend(address / PAGE_SIZE..(address + len).div_ceil(PAGE_SIZE));
    }

    fn stores_have_ended(&self) {}
}

impl StoreLog for Observers {
    fn before_store(&self, address: u64, len: u64) {
        (self.crash.store_log()).inspect(|log| log.before_store(address, len));
        (self.dirty_pages.as_ref()).inspect(|log| log.before_store(address, len));
        if self.stillness.is_required.load(Relaxed) {
            self.stillness.breach.store(address, Relaxed);
        }
    }

    fn stores_have_ended(&self) {}
}
