//! One guest's pvrdma device. It knows no socket, no libibverbs and no clock: a transport feeds
//! it commands and doorbells, a worker gives it turns, and both tell it the time.

mod addresses;
mod capabilities;
mod command;
mod create;
mod datapath;
mod destroy;
mod modify;
mod owed;
mod policy;
mod schedule;
mod status;
mod watchdog;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::{Duration, Instant};

use pvrdma_backend::objects::{Counters, Interrupts};
use pvrdma_backend::{
    AddressChange, Attachment, Backend, Fabric, Limits, Mailbox, Objects, Result, Shared,
};
use pvrdma_ring::abi::extension::Doorbell;
use pvrdma_ring::abi::{Capabilities, VERSION_QP_HANDLE};
use pvrdma_ring::{GuestRam, Layout};

pub use self::command::Reply;
pub use self::datapath::{Activity, StockDoorbell};
pub use self::policy::{Policy, Quotas};
use self::schedule::Schedule;
pub use self::status::{DeviceState, DeviceStatus, ObjectCounts};
use self::watchdog::Watchdog;

/// Who a device is.
#[derive(Clone, Debug)]
pub struct Identity {
    pub name: Arc<str>,
    pub network: Arc<str>,
    pub guid: [u8; 8],
}

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Consecutive empty polls that earn a warning, or 0 for none.
    pub empty_poll_warn: u32,
    /// How long an empty send queue stays watched.
    pub linger: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            empty_poll_warn: 2048,
            linger: Duration::from_micros(200),
        }
    }
}

/// What the driver and the transport settled on.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub layout: Layout,
    pub version: u32,
    /// The page frame of doorbell page 0, on a transport that has such pages.
    pub doorbell_frame: Option<u64>,
}

/// A transport's connection to the guest. It is called with the device locked.
pub trait Link: Interrupts {
    /// Forgets events that have not reached the guest.
    fn discard_events(&self);

    /// Moves queued doorbells into `room`. Returns how many, and whether more are left.
    fn take_doorbells(&self, _ram: &GuestRam, _room: &mut [Doorbell]) -> (usize, bool) {
        (0, false)
    }
}

struct State {
    objects: Objects,
    backend: Box<dyn Backend>,
    limits: Limits,
    policy: Policy,
    claims: addresses::Claims,
    /// The daemon's totals when the driver started, from which the guest's own count.
    counters_at_start: Counters,
    guid: [u8; 8],
    link: Option<Arc<dyn Link>>,
    /// Set from the driver's start to the next reset.
    dialect: Option<Dialect>,
    /// What counts against `Limits::listed_pages`.
    listed_pages: u64,
    schedule: Schedule,
    watchdog: Watchdog,
    /// When the worker will come back by itself.
    worker_due: Option<Instant>,
}

impl AsMut<Objects> for State {
    fn as_mut(&mut self) -> &mut Objects {
        &mut self.objects
    }
}

impl State {
    fn start(&mut self, dialect: Dialect) -> Result<Capabilities> {
        self.reset();
        let allowed = self.policy.quotas.lower(self.limits);
        let capabilities = capabilities::describe(&allowed, self.guid, dialect)?;
        // The stock driver sizes its arrays by what it is told. Ours can follow a raised quota.
        let handles = match dialect.layout {
            Layout::Stock => &allowed,
            Layout::Fast => &self.limits,
        };
        (self.objects).make_tables(handles, dialect.version < VERSION_QP_HANDLE);
        self.counters_at_start = self.objects.counters;
        self.objects.gid_type = capabilities.gid_types;
        self.dialect = Some(dialect);
        Ok(capabilities)
    }

    fn reset(&mut self) {
        self.destroy_all();
        self.reset_addresses();
        self.dialect = None;
        if let Some(link) = &self.link {
            link.discard_events();
        }
    }
}

pub struct Device {
    identity: Identity,
    state: Arc<Shared<State>>,
    mailbox: Arc<Mailbox>,
    /// The link may have doorbells queued.
    kicked: AtomicBool,
    /// A bit for each of the backend's descriptors that has become readable.
    readable: AtomicU8,
    /// A transport's thread calls it before each step of a guest's request, with no lock held.
    give_way: Box<dyn Fn() + Send + Sync>,
}

impl Device {
    /// After `wake_worker` is called, someone must call [`Self::run`].
    pub fn new(
        identity: Identity,
        fabric: &dyn Fabric,
        tuning: Tuning,
        wake_worker: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let mailbox = Arc::new(Mailbox::new(wake_worker));
        let state = Arc::<Shared<State>>::new_cyclic(|state| {
            let backend = fabric.attach(Attachment {
                name: identity.name.clone(),
                network: identity.network.clone(),
                device: state.clone(),
                mailbox: mailbox.clone(),
            });
            let limits = backend.limits();
            Shared::new(State {
                objects: Objects::new(identity.name.clone(), mailbox.clone()),
                backend,
                limits,
                policy: Policy::default(),
                claims: addresses::Claims::new(),
                counters_at_start: Counters::default(),
                guid: identity.guid,
                link: None,
                dialect: None,
                listed_pages: 0,
                schedule: Schedule::new(tuning.linger),
                watchdog: Watchdog::new(tuning.empty_poll_warn),
                worker_due: None,
            })
        });
        Self {
            identity,
            state,
            mailbox,
            kicked: AtomicBool::new(false),
            readable: AtomicU8::new(0),
            give_way: Box::new(|| {}),
        }
    }

    /// Has `give_way` called between the steps of commands and stock doorbells. It may wait.
    pub fn set_give_way(&mut self, give_way: impl Fn() + Send + Sync + 'static) {
        self.give_way = Box::new(give_way);
    }

    /// Addresses and connections that it forbids stop working. Objects beyond a quota stay.
    pub fn set_policy(&self, policy: Policy) {
        self.state.lock().set_policy(policy);
    }

    pub fn name(&self) -> &str {
        &self.identity.name
    }

    /// How many contexts a guest may have, its kernel included.
    pub fn max_contexts(&self) -> u32 {
        self.state.lock().limits.contexts
    }

    /// A VMM has come.
    pub fn connect(&self, link: Arc<dyn Link>) {
        let mut state = self.state.lock();
        state.objects.interrupts = Some(link.clone());
        state.link = Some(link);
        state.objects.frozen = false;
    }

    /// The VMM has left. Everything is freed, without touching its memory.
    pub fn disconnect(&self) {
        let mut state = self.state.lock();
        state.objects.frozen = true;
        state.reset();
        state.backend.change_address(AddressChange::VmmLeft);
        state.objects.ram = GuestRam::default();
        (state.objects.interrupts, state.link) = (None, None);
    }

    /// Replaces the memory map. Once this returns, nothing uses the old one but a command that
    /// is under way.
    pub fn set_memory(&self, ram: GuestRam) {
        let old = {
            let state = &mut *self.state.lock();
            let old = std::mem::replace(&mut state.objects.ram, ram);
            state.backend.memory_changed(&state.objects);
            old
        };
        // Unmapping is slow, and needs no lock.
        drop(old);
    }

    /// Runs `use_memory` unless the device is frozen, and keeps it from freezing meanwhile.
    pub fn with_memory<T>(&self, use_memory: impl FnOnce(&GuestRam) -> T) -> Option<T> {
        let state = self.state.lock();
        (!state.objects.frozen).then(|| use_memory(&state.objects.ram))
    }

    /// Resets the device and starts it for a new driver.
    pub fn start(&self, dialect: Dialect) -> Result<Capabilities> {
        self.state.lock().start(dialect)
    }

    /// Frees all that the guest created. The device is idle until it is started again.
    pub fn reset(&self) {
        self.state.lock().reset();
    }

    /// Once this returns, the guest's memory is left alone until [`Self::thaw`].
    pub fn freeze(&self) {
        let state = &mut *self.state.lock();
        state.objects.frozen = true;
        state.backend.freeze(&mut state.objects);
    }

    pub fn thaw(&self) {
        self.state.lock().objects.frozen = false;
        self.kick_and_wake();
    }

    /// [`Self::kick`], from any thread but the worker.
    pub fn kick_and_wake(&self) {
        self.kick();
        self.mailbox.wake_worker();
    }

    /// Hands `listen` each descriptor of the backend, with its index for [`Self::note_readable`].
    pub fn for_each_descriptor(
        &self,
        mut listen: impl FnMut(usize, BorrowedFd<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let state = self.state.lock();
        let mut descriptors = state.backend.descriptors().into_iter().enumerate();
        descriptors.try_for_each(|(index, descriptor)| listen(index, descriptor))
    }

    /// Notes that the backend has events, for the next [`Self::run`].
    pub fn note_readable(&self, index: usize) {
        self.readable.fetch_or(1 << index, Ordering::Relaxed);
        self.kick();
    }

    /// Notes that the link has doorbells queued, for the next [`Self::run`].
    pub fn kick(&self) {
        self.kicked.store(true, Ordering::Release);
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.disconnect();
        // Its peers may keep its state for a while, and its addresses must be free at once.
        let mut state = self.state.lock();
        state.policy = Policy::default();
        state.follow_address_policy();
    }
}
