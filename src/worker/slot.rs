//! How other threads reach a worker: by waking it, or by having it wait for a descriptor.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use event_manager::{
    EventManager, EventOps, EventSet, Events, MutEventSubscriber, RemoteEndpoint, SubscriberId,
    SubscriberOps,
};
use parking_lot::Mutex;
use pvrdma_backend::SharedDevice;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::throttle::CommandThrottle;

/// Edge-triggered, so that the worker need not read an eventfd to reset it.
const ON_EACH_WRITE: EventSet = EventSet::IN.union(EventSet::EDGE_TRIGGERED);

type Manager<'a> = dyn SubscriberOps<Subscriber = Subscriber> + 'a;

thread_local! {
    /// The slots that this worker's subscribers have just kicked. They are handed over here because
    /// the event manager passes its subscribers nothing of the caller's, and a lock would cost time.
    pub(super) static KICKED: RefCell<Vec<Arc<DeviceSlot>>> = RefCell::default();
    pub(super) static IS_NETWORK_READY: Cell<bool> = Cell::default();
}

/// Waits for one descriptor.
pub(super) enum Subscriber {
    Alarm,
    Network,
    /// That of the device's backend with the given index, or else its guest's kick.
    Device(Weak<DeviceSlot>, Option<usize>),
}

impl MutEventSubscriber for Subscriber {
    fn init(&mut self, _: &mut EventOps<'_>) {}

    fn process(&mut self, _: Events, _: &mut EventOps<'_>) {
        match self {
            Self::Alarm => {}
            Self::Network => IS_NETWORK_READY.set(true),
            Self::Device(slot, index) => {
                let Some(slot) = slot.upgrade() else { return };
                match *index {
                    None => slot.device.kick(),
                    Some(index) => slot.device.note_readable(index),
                }
                KICKED.with_borrow_mut(|kicked| kicked.push(slot));
            }
        }
    }
}

/// What other threads share with a worker.
pub(super) struct WorkerShared {
    remote: RemoteEndpoint<Subscriber>,
    subscribers: Mutex<HashMap<RawFd, SubscriberId>>,
    /// Ends the worker's sleep. `remote` could too, but the worker would then have to read it.
    alarm: EventFd,
    pub woken: Mutex<Vec<Weak<DeviceSlot>>>,
    pub any_woken: AtomicBool,
    pub asleep: AtomicBool,
    /// It has an active device.
    pub is_busy: AtomicBool,
    pub stopping: AtomicBool,
    pub throttle: CommandThrottle,
}

impl WorkerShared {
    pub fn new(manager: &mut EventManager<Subscriber>) -> io::Result<Self> {
        let shared = Self {
            remote: manager.remote_endpoint(),
            subscribers: Mutex::default(),
            alarm: EventFd::new(EFD_NONBLOCK)?,
            woken: Mutex::default(),
            any_woken: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
            is_busy: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            throttle: CommandThrottle::default(),
        };
        shared.subscribe(manager, shared.alarm.as_raw_fd(), Subscriber::Alarm)?;
        Ok(shared)
    }

    pub fn wake(&self) {
        self.any_woken.store(true, SeqCst);
        if self.asleep.swap(false, SeqCst) {
            // The write fails only if the counter is full, and then the worker is awake anyway.
            let _ = self.alarm.write(1);
        }
    }

    pub fn subscribe(
        &self,
        manager: &mut Manager<'_>,
        fd: RawFd,
        new: Subscriber,
    ) -> io::Result<()> {
        // A backend that loses its adapter closes descriptors unannounced, and numbers are reused.
        self.unsubscribe(manager, fd);
        let id = manager.add_subscriber(new);
        self.subscribers.lock().insert(fd, id);
        let events = Events::new_raw(fd, ON_EACH_WRITE);
        match manager.event_ops(id).and_then(|mut ops| ops.add(events)) {
            Err(event_manager::Error::Epoll(errno)) => Err(errno.into()),
            added => added.map_err(io::Error::other),
        }
    }

    fn unsubscribe(&self, manager: &mut Manager<'_>, fd: RawFd) {
        if let Some(id) = self.subscribers.lock().remove(&fd) {
            let _ = manager.remove_subscriber(id);
        }
    }
}

/// A device, and its place at a worker.
///
/// The methods that start or stop listening wait for the worker, so their callers must hold no lock
/// that a turn takes.
pub struct DeviceSlot {
    pub device: SharedDevice,
    /// The ID of the process that is connected to the device, if that is known.
    pub vmm_process: Mutex<Option<u32>>,
    /// Set while the slot is in `WorkerShared::woken`, so that it is there only once.
    pub(super) is_woken: Arc<AtomicBool>,
    shared: Arc<WorkerShared>,
}

impl DeviceSlot {
    pub(super) fn new(
        shared: &Arc<WorkerShared>,
        make: impl FnOnce(Box<dyn Fn() + Send + Sync>) -> SharedDevice,
    ) -> Arc<Self> {
        // A device that is still being made cannot be woken.
        let is_woken = Arc::new(AtomicBool::new(true));
        let slot = Arc::new_cyclic(|slot| {
            let (slot, worker, is_listed) = (slot.clone(), shared.clone(), is_woken.clone());
            let mut device = make(Box::new(move || {
                if !is_listed.swap(true, SeqCst) {
                    worker.woken.lock().push(slot.clone());
                    worker.wake();
                }
            }));
            let worker = shared.clone();
            device.set_yield_to_worker(move || worker.throttle.wait_for_turn());
            let worker = shared.clone();
            device.set_is_beside_worker(move || worker.throttle.is_beside_worker());
            Self {
                device,
                vmm_process: Mutex::default(),
                is_woken,
                shared: shared.clone(),
            }
        });
        slot.is_woken.store(false, SeqCst);
        slot
    }

    /// Kicks the device each time that `eventfd` is written.
    pub fn listen(self: &Arc<Self>, eventfd: &impl AsRawFd) -> io::Result<()> {
        let (fd, subscriber) = (
            eventfd.as_raw_fd(),
            Subscriber::Device(Arc::downgrade(self), None),
        );
        self.on_worker(move |slot, manager| slot.shared.subscribe(manager, fd, subscriber))
    }

    pub fn stop_listening(self: &Arc<Self>, eventfd: &impl AsRawFd) {
        let fd = eventfd.as_raw_fd();
        let _ = self.on_worker(move |slot, manager| {
            slot.shared.unsubscribe(manager, fd);
            Ok(())
        });
    }

    /// Gives the device a turn each time that its backend has events.
    pub fn listen_to_backend(self: &Arc<Self>) -> io::Result<()> {
        self.on_worker(|slot, manager| {
            slot.device.for_each_descriptor(|index, fd| {
                let subscriber = Subscriber::Device(Arc::downgrade(slot), Some(index));
                slot.shared.subscribe(manager, fd.as_raw_fd(), subscriber)
            })
        })
    }

    /// Closing is not enough: devices share a file, which stays in an epoll set while one has it.
    pub fn stop_listening_to_backend(self: &Arc<Self>) {
        let _ = self.on_worker(|slot, manager| {
            slot.device.for_each_descriptor(|_, fd| {
                slot.shared.unsubscribe(manager, fd.as_raw_fd());
                Ok(())
            })
        });
    }

    /// Runs `change` on the worker's thread, which alone can use its event manager.
    fn on_worker(
        self: &Arc<Self>,
        change: impl FnOnce(&Arc<Self>, &mut Manager<'_>) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let slot = self.clone();
        let changed = (self.shared.remote).call_blocking(move |manager| Ok(change(&slot, manager)));
        changed.map_err(io::Error::other::<event_manager::Error>)?
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::eventfd::EventFd;

    use super::*;

    #[test]
    fn the_number_of_a_descriptor_that_was_closed_unannounced_serves_again() -> anyhow::Result<()> {
        let mut manager = EventManager::new()?;
        let shared = WorkerShared::new(&mut manager)?;
        let mut fd = EventFd::new()?.into();
        for _ in 0..2 {
            let eventfd = EventFd::new()?;
            nix::unistd::dup2(&eventfd, &mut fd)?;
            shared.subscribe(&mut manager, fd.as_raw_fd(), Subscriber::Alarm)?;
            eventfd.write(1)?;
            assert_eq!(manager.run_with_timeout(0)?, 1);
            assert_eq!(manager.run_with_timeout(0)?, 0);
        }
        Ok(())
    }
}
