//! The threads that give devices their turns. A worker spins only while a device wants turns.

mod cpu;
mod throttle;
pub(crate) mod time_slice;

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use self::throttle::CommandThrottle;
use crate::device::{Activity, Device};

/// Bytes copied per turn: enough to hide the cost of a turn, and less when others are waiting.
const BUDGET_ALONE: u64 = 2 << 20;
const BUDGET_SHARED: u64 = 32 << 10;
/// How often a spinning worker looks for kicks from queues that it is not watching.
const KICK_CHECK_INTERVAL: Duration = Duration::from_micros(40);
/// The same, for a while after a kick: more are likely, and some guest is being kept waiting.
const KICK_CHECK_INTERVAL_AFTER_KICK: Duration = Duration::from_micros(4);
const AFTER_KICK: Duration = Duration::from_micros(200);
/// Reading the clock takes longer than a look at an empty queue.
const EMPTY_ROUNDS_PER_CLOCK_READ: u32 = 16;
/// The epoll token of the worker's own eventfd. All others hold a slot's number.
const ALARM: u64 = u64::MAX;
/// From this bit up, a token has 0 for a kick, or 1 plus the index of a backend's descriptor.
const SOURCE_SHIFT: u32 = 32;

/// What other threads share with a worker.
struct WorkerShared {
    epoll: Epoll,
    alarm: EventFd,
    slots: Mutex<Vec<Weak<DeviceSlot>>>,
    /// Numbers of slots that were woken.
    woken: Mutex<Vec<usize>>,
    any_woken: AtomicBool,
    asleep: AtomicBool,
    stopping: AtomicBool,
    throttle: CommandThrottle,
}

impl WorkerShared {
    fn wake(&self, slot: usize) {
        self.woken.lock().push(slot);
        self.rouse();
    }

    fn rouse(&self) {
        self.any_woken.store(true, SeqCst);
        if self.asleep.swap(false, SeqCst) {
            // It fails only if the counter is full, and then the worker is awake anyway.
            let _ = self.alarm.write(1);
        }
    }

    fn slot(&self, number: usize) -> Option<Arc<DeviceSlot>> {
        self.slots.lock().get(number)?.upgrade()
    }
}

/// A device's place at a worker.
pub struct DeviceSlot {
    pub device: Device,
    number: usize,
    /// It is in `WorkerShared::woken`, which therefore stays short.
    woken: Arc<AtomicBool>,
    shared: Arc<WorkerShared>,
    vmm_process: Mutex<Option<u32>>,
}

impl DeviceSlot {
    /// The ID of the process that is connected to the device, if that is known.
    pub fn vmm_process(&self) -> Option<u32> {
        *self.vmm_process.lock()
    }

    pub fn set_vmm_process(&self, process: Option<u32>) {
        *self.vmm_process.lock() = process;
    }

    /// Kicks the device each time that `eventfd` is written. The worker never reads it.
    pub fn listen(&self, eventfd: impl AsFd) -> io::Result<()> {
        let event = EpollEvent::new(
            EpollFlags::EPOLLIN | EpollFlags::EPOLLET,
            self.number as u64,
        );
        Ok(self.shared.epoll.add(eventfd, event)?)
    }

    /// Gives the device a turn each time that its backend has events.
    pub fn listen_to_backend(&self) -> io::Result<()> {
        self.device.for_each_descriptor(|index, descriptor| {
            let token = (index as u64 + 1) << SOURCE_SHIFT | self.number as u64;
            let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, token);
            Ok(self.shared.epoll.add(descriptor, event)?)
        })
    }

    pub fn stop_listening(&self, eventfd: impl AsFd) -> io::Result<()> {
        Ok(self.shared.epoll.delete(eventfd)?)
    }
}

/// Stops its thread when dropped.
pub struct Worker {
    shared: Arc<WorkerShared>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// The thread stays on `cpu`, if one is given.
    pub fn spawn(name: String, cpu: Option<usize>) -> io::Result<Self> {
        let shared = Arc::new(WorkerShared {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            alarm: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            slots: Mutex::default(),
            woken: Mutex::default(),
            any_woken: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            throttle: CommandThrottle::new(),
        });
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, ALARM);
        shared.epoll.add(&shared.alarm, event)?;
        let rounds = WorkerLoop {
            shared: shared.clone(),
            active: Vec::new(),
            timers: Vec::new(),
            last_kick: Instant::now(),
        };
        let (report, pinned) = std::sync::mpsc::channel();
        let thread = std::thread::Builder::new().name(name).spawn(move || {
            let _ = report.send(cpu.map_or(Ok(()), cpu::pin_this_thread));
            rounds.run();
        })?;
        let thread = Some(thread);
        let worker = Self { shared, thread };
        pinned.recv().map_err(io::Error::other)?.map(|()| worker)
    }

    /// Spinning counts.
    pub fn cpu_time(&self) -> Duration {
        (self.thread.as_ref().and_then(cpu::time_used_by)).unwrap_or_default()
    }

    /// Seats the device that `make` builds around the function that wakes this worker for it.
    pub fn add_device(
        &self,
        make: impl FnOnce(Box<dyn Fn() + Send + Sync>) -> Device,
    ) -> Arc<DeviceSlot> {
        let mut slots = self.shared.slots.lock();
        // A late wake-up or timer of the last occupant only gives the new one a spare turn.
        let vacant = slots.iter().position(|slot| slot.strong_count() == 0);
        let number = vacant.unwrap_or(slots.len());
        let woken = Arc::new(AtomicBool::new(false));
        let (shared, flag) = (self.shared.clone(), woken.clone());
        let mut device = make(Box::new(move || {
            if !flag.swap(true, SeqCst) {
                shared.wake(number);
            }
        }));
        let shared = self.shared.clone();
        device.set_give_way(move || shared.throttle.pass());
        let slot = Arc::new(DeviceSlot {
            device,
            number,
            woken,
            shared: self.shared.clone(),
            vmm_process: Mutex::default(),
        });
        match vacant {
            Some(number) => slots[number] = Arc::downgrade(&slot),
            None => slots.push(Arc::downgrade(&slot)),
        }
        slot
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.shared.rouse();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// The worker thread's own state.
struct WorkerLoop {
    shared: Arc<WorkerShared>,
    active: Vec<Arc<DeviceSlot>>,
    /// When sleeping slots want their next turn. At most one entry per slot.
    timers: Vec<(Instant, usize)>,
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
                self.admit_woken();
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
                self.shared.throttle.open();
                (now, empty_rounds) = (Instant::now(), 0);
            }
        }
    }

    /// Gives each active device a turn. Returns false if all were only watching.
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
                self.timers.push((due, slot.number));
            }
            !matches!(activity, Activity::Asleep(_))
        });
        eventful
    }

    fn activate(&mut self, slot: Arc<DeviceSlot>) {
        if !self.active.iter().any(|other| other.number == slot.number) {
            self.timers.retain(|&(_, number)| number != slot.number);
            self.active.push(slot);
        }
    }

    fn admit_woken(&mut self) {
        self.shared.any_woken.store(false, SeqCst);
        loop {
            let Some(number) = self.shared.woken.lock().pop() else {
                return;
            };
            if let Some(slot) = self.shared.slot(number) {
                slot.woken.store(false, SeqCst);
                self.activate(slot);
            }
        }
    }

    /// Activates slots that were kicked or are due, sleeping first if none is active.
    fn wait_for_kicks(&mut self, now: Instant) -> Instant {
        let mut timeout = EpollTimeout::ZERO;
        if self.active.is_empty() {
            self.shared.throttle.note_worker_asleep();
            self.shared.asleep.store(true, SeqCst);
            if !self.shared.any_woken.load(SeqCst) {
                timeout = self.time_to_next_timer(now);
            }
        }
        let mut events = [EpollEvent::empty(); 16];
        let count = match self.shared.epoll.wait(&mut events, timeout) {
            Err(Errno::EINTR) => 0,
            result => result.expect("the worker's own epoll works"),
        };
        self.shared.asleep.store(false, SeqCst);
        self.shared.throttle.note_worker_awake();
        for event in events[..count].iter().filter(|event| event.data() != ALARM) {
            if let Some(slot) = self.shared.slot(event.data() as u32 as usize) {
                match (event.data() >> SOURCE_SHIFT).checked_sub(1) {
                    None => slot.device.kick(),
                    Some(index) => slot.device.note_readable(index as usize),
                }
                self.activate(slot);
            }
        }
        let now = Instant::now();
        if count > 0 {
            self.last_kick = now;
        }
        while let Some(index) = self.timers.iter().position(|&(due, _)| due <= now) {
            if let Some(slot) = self.shared.slot(self.timers.swap_remove(index).1) {
                self.activate(slot);
            }
        }
        now
    }

    fn time_to_next_timer(&self, now: Instant) -> EpollTimeout {
        let Some(&(due, _)) = self.timers.iter().min() else {
            return EpollTimeout::NONE;
        };
        let millis = due
            .saturating_duration_since(now)
            .as_micros()
            .div_ceil(1000);
        EpollTimeout::try_from(millis).unwrap_or(EpollTimeout::MAX)
    }
}
