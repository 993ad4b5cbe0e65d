//! The threads that give devices their turns. A worker spins only while a device wants turns, and
//! otherwise sleeps in its event manager.

mod cpu;
mod slot;
mod throttle;
pub(crate) mod time_slice;

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use event_manager::EventManager;

pub use self::slot::DeviceSlot;
use self::slot::{KICKED, Subscriber, WorkerShared};
use pvrdma_backend::SharedDevice;
use pvrdma_device::Activity;

/// Bytes copied per turn: enough to hide the cost of a turn, and less when others are waiting.
const BUDGET_ALONE: u64 = 2 << 20;
const BUDGET_SHARED: u64 = 32 << 10;
/// How often a spinning worker looks for kicks from queues that it is not polling.
const KICK_CHECK_INTERVAL: Duration = Duration::from_micros(40);
/// The interval during `AFTER_KICK`, when more kicks are likely and a guest is waiting for each.
const KICK_CHECK_INTERVAL_AFTER_KICK: Duration = Duration::from_micros(4);
const AFTER_KICK: Duration = Duration::from_micros(200);
/// Reading the clock takes longer than polling an empty queue.
const EMPTY_ROUNDS_PER_CLOCK_READ: u32 = 16;
const EVENTS_PER_WAIT: usize = 16;

/// Stops its thread when dropped.
pub struct Worker {
    shared: Arc<WorkerShared>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// The thread stays on `cpu`, if one is given.
    pub fn spawn(name: String, cpu: Option<usize>) -> io::Result<Self> {
        let mut events =
            EventManager::new_with_capacity(EVENTS_PER_WAIT).map_err(io::Error::other)?;
        let shared = Arc::new(WorkerShared::new(&mut events)?);
        let worker_loop = WorkerLoop {
            shared: shared.clone(),
            events,
            active: Vec::new(),
            timers: Vec::new(),
            last_kick: Instant::now(),
        };
        let (report, pinned) = std::sync::mpsc::channel();
        let thread = std::thread::Builder::new().name(name).spawn(move || {
            let _ = report.send(cpu.map_or(Ok(()), cpu::pin_this_thread));
            worker_loop.run();
        })?;
        let thread = Some(thread);
        let worker = Self { shared, thread };
        pinned.recv().map_err(io::Error::other)?.map(|()| worker)
    }

    /// The time that the thread has run, spinning included.
    pub fn cpu_time(&self) -> Duration {
        (self.thread.as_ref().and_then(cpu::time_used_by)).unwrap_or_default()
    }

    /// `make` builds the device, given the function that wakes this worker for it.
    pub fn add_device(
        &self,
        make: impl FnOnce(Box<dyn Fn() + Send + Sync>) -> SharedDevice,
    ) -> Arc<DeviceSlot> {
        DeviceSlot::new(&self.shared, make)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.shared.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// The worker thread's own state.
struct WorkerLoop {
    shared: Arc<WorkerShared>,
    events: EventManager<Subscriber>,
    active: Vec<Arc<DeviceSlot>>,
    /// When sleeping devices want their next turn, with at most one entry for each.
    timers: Vec<(Instant, Weak<DeviceSlot>)>,
    last_kick: Instant,
}

impl WorkerLoop {
    fn run(mut self) {
        time_slice::shorten_most();
        let mut now = Instant::now();
        let mut next_kick_check = now;
        let mut empty_rounds = 0;
        loop {
            if self.shared.any_woken.load(SeqCst) {
                self.activate_woken();
                if self.shared.stopping.load(SeqCst) {
                    return;
                }
            }
            if self.active.is_empty() || now >= next_kick_check {
                now = self.wait_for_kicks(now);
                next_kick_check = now
                    + match now < self.last_kick + AFTER_KICK {
                        true => KICK_CHECK_INTERVAL_AFTER_KICK,
                        false => KICK_CHECK_INTERVAL,
                    };
            }
            empty_rounds += 1;
            if self.round(now) || empty_rounds == EMPTY_ROUNDS_PER_CLOCK_READ {
                self.shared.throttle.end_round();
                (now, empty_rounds) = (Instant::now(), 0);
            }
        }
    }

    /// Gives each active device a turn. Returns false if all only polled empty queues.
    #[inline]
    fn round(&mut self, now: Instant) -> bool {
        let budget = match self.active.len() {
            1 => BUDGET_ALONE,
            _ => BUDGET_SHARED,
        };
        let mut eventful = false;
        self.active.retain(|slot| {
            let activity = slot.device.run(now, budget);
            eventful |= activity != Activity::Watching;
            if let Activity::Asleep(Some(due)) = activity {
                self.timers.push((due, Arc::downgrade(slot)));
            }
            !matches!(activity, Activity::Asleep(_))
        });
        eventful
    }

    fn activate(&mut self, slot: Arc<DeviceSlot>) {
        if !self.active.iter().any(|other| Arc::ptr_eq(other, &slot)) {
            (self.timers).retain(|(_, other)| other.as_ptr() != Arc::as_ptr(&slot));
            self.active.push(slot);
        }
    }

    fn activate_woken(&mut self) {
        self.shared.any_woken.store(false, SeqCst);
        loop {
            let Some(slot) = self.shared.woken.lock().pop() else {
                return;
            };
            if let Some(slot) = slot.upgrade() {
                slot.is_woken.store(false, SeqCst);
                self.activate(slot);
            }
        }
    }

    /// Activates devices that were kicked or are due, sleeping first if none is active.
    fn wait_for_kicks(&mut self, now: Instant) -> Instant {
        let mut timeout = 0;
        if self.active.is_empty() {
            self.shared.throttle.note_worker_asleep();
            self.shared.asleep.store(true, SeqCst);
            if !self.shared.any_woken.load(SeqCst) {
                timeout = self.milliseconds_to_next_timer(now).unwrap_or(-1);
            }
        }
        let count = (self.events.run_with_timeout(timeout)).expect("the worker's own epoll works");
        self.shared.asleep.store(false, SeqCst);
        self.shared.throttle.note_worker_awake();
        let now = Instant::now();
        if count > 0 {
            self.last_kick = now;
            KICKED.with_borrow_mut(|kicked| kicked.drain(..).for_each(|slot| self.activate(slot)));
        }
        while let Some(index) = self.timers.iter().position(|&(due, _)| due <= now) {
            if let Some(slot) = self.timers.swap_remove(index).1.upgrade() {
                self.activate(slot);
            }
        }
        now
    }

    fn milliseconds_to_next_timer(&self, now: Instant) -> Option<i32> {
        let due = self.timers.iter().map(|&(due, _)| due).min()?;
        let microseconds = due.saturating_duration_since(now).as_micros();
        Some(microseconds.div_ceil(1000).try_into().unwrap_or(i32::MAX))
    }
}
