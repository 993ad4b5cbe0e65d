//! The threads that give devices their turns. A worker spins only while a device wants turns, and
//! otherwise sleeps in its event manager.

mod cpu;
mod network;
mod pool;
mod slot;
mod throttle;
pub(crate) mod time_slice;

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use event_manager::EventManager;

use self::network::Network;
pub use self::pool::WorkerPool;
pub use self::slot::DeviceSlot;
use self::slot::{IS_NETWORK_READY, KICKED, Subscriber, WorkerShared};
use pvrdma_backend::SharedDevice;
use pvrdma_backend::tcp::Hosts;
use pvrdma_device::Activity;
use pvrdma_ring::CopyPlan;

/// Bytes copied per turn: enough to hide the cost of a turn, and less when others are waiting,
/// above all if they do more than stream.
const BUDGET_ALONE: u64 = 2 << 20;
const LEAST_BUDGET_AMONG_STREAMS: u64 = 512 << 10;
const BUDGET_SHARED: u64 = 32 << 10;
/// Streams divide this among them, since each turn moves its receiver's state between workers.
const ROUND_OF_STREAMS: u64 = 8 << 20;
/// How often a spinning worker looks for kicks from queues that it is not polling.
const KICK_CHECK_INTERVAL: Duration = Duration::from_micros(40);
/// The interval during `AFTER_KICK`, when more kicks are likely and a guest is waiting for each.
const KICK_CHECK_INTERVAL_AFTER_KICK: Duration = Duration::from_micros(4);
const AFTER_KICK: Duration = Duration::from_micros(200);
/// Reading the clock takes longer than polling an empty queue.
const EMPTY_TURNS_PER_CLOCK_READ: u32 = 16;
/// How long an idle worker stays awake after another has offered a copy, for the next slice.
const AFTER_HELPING: Duration = Duration::from_micros(30);
const EVENTS_PER_WAIT: usize = 16;

/// Stops its thread when dropped.
pub struct Worker {
    shared: Arc<WorkerShared>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// The thread stays on `cpu`, if one is given.
    pub fn spawn(
        number: usize,
        cpu: Option<usize>,
        pool: &Arc<WorkerPool>,
        hosts: Option<&Arc<Hosts>>,
    ) -> io::Result<Self> {
        let mut events =
            EventManager::new_with_capacity(EVENTS_PER_WAIT).map_err(io::Error::other)?;
        let shared = Arc::new(WorkerShared::new(&mut events)?);
        pool.add(&shared);
        let worker = shared.clone();
        let poller = hosts
            .map(|hosts| hosts.poller(number, move || worker.wake()))
            .transpose()?;
        if let Some(poller) = &poller {
            shared.subscribe(&mut events, poller.descriptor(), Subscriber::Network)?;
        }
        let worker_loop = WorkerLoop {
            shared: shared.clone(),
            events,
            pool: pool.clone(),
            network: poller.map(Network::new),
            plan: CopyPlan::default(),
            active: VecDeque::new(),
            streaming: 0,
            may_go_first: false,
            last_help: None,
            timers: Vec::new(),
            last_kick: Instant::now(),
        };
        let (report, pinned) = std::sync::mpsc::channel();
        let thread = std::thread::Builder::new()
            .name(format!("worker{number}"))
            .spawn(move || {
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
    pool: Arc<WorkerPool>,
    plan: CopyPlan,
    /// A daemon with no peers has none.
    network: Option<Network>,
    /// In the order of their turns, each with whether it was streaming in its last.
    active: VecDeque<(Arc<DeviceSlot>, bool)>,
    /// How many of those were.
    streaming: usize,
    /// A device that wakes goes first, but only one between two turns of devices that stay active.
    may_go_first: bool,
    /// When a copy was last on offer, if that is not long ago.
    last_help: Option<Instant>,
    /// When sleeping devices want their next turn, with at most one entry for each.
    timers: Vec<(Instant, Weak<DeviceSlot>)>,
    last_kick: Instant,
}

impl WorkerLoop {
    fn run(mut self) {
        time_slice::shorten_most();
        let mut now = Instant::now();
        let mut next_kick_check = now;
        let mut empty_turns = 0;
        loop {
            if self.shared.any_woken.load(SeqCst) {
                self.activate_woken();
                if self.shared.stopping.load(SeqCst) {
                    return;
                }
            }
            if self.active.is_empty() {
                now = self.help(now);
            }
            if self.is_idle() || now >= next_kick_check {
                now = self.wait_for_kicks(now);
                next_kick_check = now
                    + match now < self.last_kick + AFTER_KICK {
                        true => KICK_CHECK_INTERVAL_AFTER_KICK,
                        false => KICK_CHECK_INTERVAL,
                    };
            }
            empty_turns += 1;
            let mut is_eventful = self.next_turn(now);
            if let Some(network) = self.network.as_mut().filter(|it| it.is_active()) {
                // What it polls takes a system call, beside which reading the clock is cheap.
                now = Instant::now();
                is_eventful |= network.follow_turn(self.active.len(), now);
            }
            if is_eventful || empty_turns == EMPTY_TURNS_PER_CLOCK_READ {
                let only_streams = self.streaming == self.active.len().max(1);
                self.shared.throttle.end_turn(only_streams);
                (now, empty_turns) = (Instant::now(), 0);
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.active.is_empty() && self.last_help.is_none() && !self.is_network_active()
    }

    #[inline]
    fn is_network_active(&self) -> bool {
        self.network.as_ref().is_some_and(Network::is_active)
    }

    /// For a worker with no active device. Returns the time.
    fn help(&mut self, before: Instant) -> Instant {
        if self.shared.is_busy.swap(false, Relaxed) {
            self.pool.note_busy(false);
        }
        let has_helped = self.pool.help();
        if !has_helped && self.last_help.is_none() {
            return before;
        }
        let now = Instant::now();
        self.last_help = match has_helped {
            true => Some(now),
            false => self.last_help.filter(|&last| now < last + AFTER_HELPING),
        };
        now
    }

    /// Gives the next active device a turn. Returns false if it only polled empty queues.
    #[inline]
    fn next_turn(&mut self, now: Instant) -> bool {
        let Some((slot, was_streaming)) = self.active.pop_front() else {
            return false;
        };
        self.streaming -= usize::from(was_streaming);
        let budget = match self.active.len() {
            0 if !self.is_network_active() => BUDGET_ALONE,
            others if others == self.streaming && self.is_network_active() => {
                LEAST_BUDGET_AMONG_STREAMS
            }
            others if others == self.streaming => {
                let share = ROUND_OF_STREAMS / (others as u64 + 1);
                share.clamp(LEAST_BUDGET_AMONG_STREAMS, BUDGET_ALONE)
            }
            _ => BUDGET_SHARED,
        };
        let unlocked_from = self.pool.unlocked_from();
        let activity = (slot.device).run_and_plan(now, budget, unlocked_from, &mut self.plan);
        if self.plan.is_begun() {
            self.pool.copy(&mut self.plan);
        }
        if let Activity::Asleep(due) = activity {
            (self.timers).extend(due.map(|due| (due, Arc::downgrade(&slot))));
        } else {
            let is_streaming = activity == Activity::Streaming;
            self.streaming += usize::from(is_streaming);
            self.active.push_back((slot, is_streaming));
            self.may_go_first = true;
        }
        activity != Activity::Watching
    }

    fn activate(&mut self, slot: Arc<DeviceSlot>) {
        if !self
            .active
            .iter()
            .any(|(other, _)| Arc::ptr_eq(other, &slot))
        {
            (self.timers).retain(|(_, other)| other.as_ptr() != Arc::as_ptr(&slot));
            match std::mem::take(&mut self.may_go_first) {
                true => self.active.push_front((slot, false)),
                false => self.active.push_back((slot, false)),
            }
            if !self.shared.is_busy.swap(true, Relaxed) {
                self.pool.note_busy(true);
            }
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
        if self.is_idle() {
            self.shared.throttle.note_worker_asleep();
            self.shared.asleep.store(true, SeqCst);
            if !self.shared.any_woken.load(SeqCst) {
                timeout = self.milliseconds_to_next_timer(now).unwrap_or(-1);
            }
        } else if self.pool.has_other_on_this_core(&self.shared) {
            // The scheduler would switch while a lock is held, which the other would then spin for.
            std::thread::yield_now();
        }
        let count = (self.events.run_with_timeout(timeout)).expect("the worker's own epoll works");
        self.shared.asleep.store(false, SeqCst);
        self.shared.throttle.note_worker_awake();
        let now = Instant::now();
        let is_network_ready = count > 0 && IS_NETWORK_READY.take();
        if let Some(network) = &mut self.network
            && (is_network_ready || network.due().is_some_and(|due| due <= now))
        {
            network.activate();
        }
        if count > usize::from(is_network_ready) {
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
        let of_devices = self.timers.iter().map(|&(due, _)| due);
        let due = of_devices
            .chain(self.network.as_ref().and_then(Network::due))
            .min()?;
        let microseconds = due.saturating_duration_since(now).as_micros();
        Some(microseconds.div_ceil(1000).try_into().unwrap_or(i32::MAX))
    }
}
