//! A device as the daemon's threads use it: each call holds its lock for as short a time as it can.

use std::cell::Cell;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use pvrdma_device::{
    Activity, Ages, Backend, Device, DeviceStatus, GuestChannel, HostWork, Identity, Inspection,
    NegotiatedAbi, PendingCommand, Policy, Queues, Response, Result, Resumed, StockDoorbell,
    Teardown, Tuning, WakeList,
};
use pvrdma_ring::abi::Capabilities;
use pvrdma_ring::{CopyPlan, GuestRam, PartialMapping};

use crate::lock::{DeviceGuard, DeviceLock};

/// What a backend is told of the device that it is made for.
pub struct Attachment {
    pub(crate) identity: Identity,
    pub(crate) device: Weak<DeviceLock>,
    pub(crate) wake_list: Arc<WakeList>,
}

/// What all devices of a daemon are plugged into.
pub trait Fabric: Send + Sync {
    fn attach(&self, attachment: Attachment) -> Box<dyn Backend>;

    /// The process has new credentials, and no device is attached yet.
    fn reopen(&self) -> io::Result<()> {
        Ok(())
    }
}

/// Times an inspection, and pauses it between slices so that the worker gets the device's lock.
pub trait Pace {
    fn now(&self) -> Instant;

    /// The lock is free again.
    fn slice_ended(&mut self, began: Instant, is_last: bool);
}

thread_local! {
    /// The address of the device whose guest this thread is working for, or 0.
    static SERVED: Cell<usize> = const { Cell::new(0) };
}

/// Ends that work.
struct Serving;

impl Drop for Serving {
    #[inline]
    fn drop(&mut self) {
        SERVED.set(0);
    }
}

pub struct SharedDevice {
    name: Arc<str>,
    device: Arc<DeviceLock>,
    wake_list: Arc<WakeList>,
    /// The transport may have doorbells queued, or the backend events.
    is_kicked: AtomicBool,
    /// A bit for each of the backend's descriptors that has become readable.
    readable: AtomicU8,
    /// The pages of the guest that exist can be told from the others.
    may_prefault: AtomicBool,
    yield_to_worker: Box<dyn Fn() + Send + Sync>,
    is_beside_worker: Box<dyn Fn() -> bool + Send + Sync>,
}

impl SharedDevice {
    /// After `wake_worker` is called, someone must call [`Self::run`].
    pub fn new(
        identity: Identity,
        fabric: &dyn Fabric,
        tuning: Tuning,
        wake_worker: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let (name, wake_list) = (identity.name.clone(), Arc::new(WakeList::new(wake_worker)));
        let device = Arc::new_cyclic(|device| {
            let backend = fabric.attach(Attachment {
                identity: identity.clone(),
                device: device.clone(),
                wake_list: wake_list.clone(),
            });
            DeviceLock::new(Device::new(identity, tuning, backend, wake_list.clone()))
        });
        Self {
            name,
            device,
            wake_list,
            is_kicked: AtomicBool::new(false),
            readable: AtomicU8::new(0),
            may_prefault: AtomicBool::new(false),
            yield_to_worker: Box::new(|| {}),
            is_beside_worker: Box::new(|| false),
        }
    }

    /// A transport's thread calls it before each step of a guest's request, with no lock held.
    pub fn set_yield_to_worker(&mut self, yield_to_worker: impl Fn() + Send + Sync + 'static) {
        self.yield_to_worker = Box::new(yield_to_worker);
    }

    /// `is_beside` says whether the calling thread is on the core of the device's busy worker.
    pub fn set_is_beside_worker(&mut self, is_beside: impl Fn() -> bool + Send + Sync + 'static) {
        self.is_beside_worker = Box::new(is_beside);
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// One turn, in which about `budget` bytes may be copied. A locked device is left alone.
    #[inline]
    pub fn run(&self, now: Instant, budget: u64) -> Activity {
        self.run_and_plan(now, budget, None, &mut CopyPlan::default())
    }

    /// The same, but a copy of `unlocked_from` bytes or more is left in `plan`. The caller is to run
    /// that before it locks any device.
    #[inline]
    pub fn run_and_plan(
        &self,
        now: Instant,
        budget: u64,
        unlocked_from: Option<u32>,
        plan: &mut CopyPlan,
    ) -> Activity {
        let _serving = self.serving();
        let Some(mut device) = self.device.try_lock_as_worker() else {
            return Activity::Watching;
        };
        let mut has_more_doorbells = false;
        if self.is_kicked.load(Ordering::Relaxed)
            && device.takes_events()
            && self.is_kicked.swap(false, Ordering::Acquire)
        {
            if self.readable.load(Ordering::Relaxed) != 0 {
                device.take_events(self.readable.swap(0, Ordering::Relaxed), now);
            }
            has_more_doorbells = device.take_doorbells(now);
        }
        let activity = device.run(now, budget, unlocked_from);
        device.take_planned_copy(plan);
        if has_more_doorbells {
            self.kick();
            return Activity::Worked;
        }
        activity
    }

    /// Carries out the command in `request`, a private copy.
    pub fn execute(&self, request: &[u8], now: Instant) -> Response {
        let (_serving, mut command) = (self.serving(), PendingCommand::new(request));
        loop {
            (self.yield_to_worker)();
            let mut device = self.device.lock();
            let (response, work) = (device.execute(&mut command, now), device.take_host_work());
            drop(device);
            self.run_host_work(work);
            if let Some(response) = response {
                return response;
            }
            command.work_unlocked(&self.yield_to_worker);
        }
    }

    fn run_host_work(&self, mut next: Option<HostWork>) {
        while let Some(work) = next {
            work();
            next = self.device.lock().take_host_work();
        }
    }

    /// Maps some pages of a new MR, unless that `is_interrupted`. Returns whether to go on.
    pub fn prefault(&self, is_interrupted: impl Fn() -> bool) -> bool {
        // On a busy worker's core this would only do its page faults for it, at a higher cost.
        let is_interrupted = || is_interrupted() || (self.is_beside_worker)();
        let is_wanted = self.may_prefault.load(Ordering::Relaxed) && !is_interrupted();
        let Some(batch) = is_wanted
            .then(|| self.device.lock().next_prefault())
            .flatten()
        else {
            return false;
        };
        for &(address, count) in &batch.runs {
            if is_interrupted() {
                return false;
            }
            batch.ram.prefault(address, count);
        }
        self.device.lock().finish_prefault(&batch);
        true
    }

    /// A write to doorbell page `page`. The work that it announces is begun before this returns.
    pub fn ring_stock(&self, page: u32, doorbell: StockDoorbell, handle: u32, now: Instant) {
        (self.yield_to_worker)();
        self.device.lock().ring_stock(page, doorbell, handle, now);
    }

    pub fn set_policy(&self, policy: Policy) {
        self.device.lock().set_policy(policy);
    }

    /// How long an empty queue stays watched.
    pub fn spin_time(&self) -> Duration {
        self.device.lock().spin_time()
    }

    pub fn max_contexts(&self) -> u32 {
        self.device.lock().max_contexts()
    }

    pub fn status(&self) -> DeviceStatus {
        self.device.lock().status()
    }

    /// Describes each queue. None while the device is frozen.
    pub fn inspect(&self, ages: &mut Ages, pace: &mut dyn Pace) -> Option<Queues> {
        self.run_inspection(Inspection::detailed(self.status().objects.qps), ages, pace)
    }

    /// Updates `ages`, and describes nothing.
    pub fn sample(&self, ages: &mut Ages, pace: &mut dyn Pace) {
        self.run_inspection(Inspection::default(), ages, pace);
    }

    fn run_inspection(
        &self,
        mut inspection: Inspection,
        ages: &mut Ages,
        pace: &mut dyn Pace,
    ) -> Option<Queues> {
        loop {
            let device = self.device.lock();
            let now = pace.now();
            let is_last = inspection.advance(&device, ages, now)?;
            drop(device);
            pace.slice_ended(now, is_last);
            if is_last {
                return inspection.queues;
            }
        }
    }

    /// A VMM has come.
    pub fn connect(&self, channel: Arc<dyn GuestChannel>) {
        self.device.lock().connect(channel);
    }

    /// The VMM has left. Everything is freed, without touching its memory.
    pub fn disconnect(&self) {
        self.freeze();
        let _unmapped_with_no_lock = self.lock_when_empty().disconnect();
    }

    /// Once this returns, nothing uses the old memory map but a command that is under way.
    pub fn set_memory(&self, ram: GuestRam) {
        (self.may_prefault).store(ram.shows_existing_pages(), Ordering::Relaxed);
        let mut device = self.device.lock();
        let (_unmapped_with_no_lock, work) = (device.replace_memory(ram), device.take_host_work());
        drop(device);
        self.run_host_work(work);
    }

    /// Runs `use_memory` unless the device is frozen, and keeps it from freezing meanwhile.
    pub fn with_memory<T>(&self, use_memory: impl FnOnce(&GuestRam) -> T) -> Option<T> {
        self.device.lock().ram().map(use_memory)
    }

    /// Resets the device and starts it for a new driver.
    pub fn start(&self, abi: NegotiatedAbi) -> Result<Capabilities> {
        self.lock_when_empty().start(abi)
    }

    /// Frees all that the guest created. The device is idle until it is started again.
    pub fn reset(&self) {
        self.lock_when_empty().reset();
    }

    fn lock_when_empty(&self) -> DeviceGuard<'_> {
        let mut teardown = Teardown::default();
        loop {
            let mut device = self.device.lock();
            let (is_empty, work) = (device.tear_down(&mut teardown), device.take_host_work());
            if is_empty && work.is_none() {
                return device;
            }
            drop(device);
            self.run_host_work(work);
        }
    }

    /// See [`Device::prepare_for_stop`].
    pub fn prepare_for_stop(&self) -> bool {
        self.device.lock().prepare_for_stop()
    }

    /// Once this returns, the guest's memory is left alone until [`Self::thaw`].
    pub fn freeze(&self) {
        let mut device = self.device.lock();
        device.set_frozen(true);
        let work = device.take_host_work();
        drop(device);
        self.run_host_work(work);
    }

    /// See [`Device::resume`]. A panic in here counts against the state without the panic hook.
    pub fn resume(&self, root: u64, now: Instant) -> Resumed {
        let is_unchanged = self.device.lock().is_saved_at(root);
        let resumed = match is_unchanged {
            true => self.device.lock().resume(root, now),
            false => self.lock_when_empty().resume(root, now),
        };
        self.kick_and_wake();
        resumed
    }

    /// See [`Device::depart`].
    pub fn depart(&self) {
        self.device.lock().depart();
    }

    /// See [`Device::expect_export`].
    pub fn expect_export(&self) {
        self.device.lock().expect_export();
    }

    pub fn export(&self) -> Option<Vec<u8>> {
        self.device.lock().export()
    }

    /// See [`Device::import`].
    pub fn import(&self, state: PartialMapping, now: Instant) -> Result<()> {
        self.device.lock().import(state, now)?;
        self.kick_and_wake();
        Ok(())
    }

    pub fn saved_root(&self) -> Option<u64> {
        self.device.lock().saved_root()
    }

    pub fn can_save(&self) -> bool {
        self.device.lock().can_save()
    }

    #[inline]
    fn serving(&self) -> Serving {
        SERVED.set(std::ptr::from_ref(self).addr());
        Serving
    }

    /// Whether this thread is in one of the device's turns or commands.
    pub fn is_served_by_this_thread(&self) -> bool {
        SERVED.get() == std::ptr::from_ref(self).addr()
    }

    pub fn thaw(&self) {
        self.device.lock().set_frozen(false);
        self.kick_and_wake();
    }

    /// Hands `listen` each descriptor of the backend, with its index for [`Self::note_readable`].
    pub fn for_each_descriptor(
        &self,
        mut listen: impl FnMut(usize, BorrowedFd<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let device = self.device.lock();
        let mut descriptors = device.descriptors().into_iter().enumerate();
        descriptors.try_for_each(|(index, descriptor)| listen(index, descriptor))
    }

    /// Notes that the backend has events, for the next [`Self::run`].
    pub fn note_readable(&self, index: usize) {
        self.readable.fetch_or(1 << index, Ordering::Relaxed);
        self.kick();
    }

    /// Notes that the transport has doorbells queued, for the next [`Self::run`].
    pub fn kick(&self) {
        self.is_kicked.store(true, Ordering::Release);
    }

    /// [`Self::kick`], from any thread but the worker.
    pub fn kick_and_wake(&self) {
        self.kick();
        self.wake_list.wake_worker();
    }
}

impl Drop for SharedDevice {
    fn drop(&mut self) {
        self.disconnect();
        // Peers may keep the device for a while, and its addresses must be free at once.
        self.device.lock().retire();
    }
}
