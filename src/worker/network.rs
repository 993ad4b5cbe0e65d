//! A worker's connections to other daemons, which get a turn after each round of its devices.

use std::time::{Duration, Instant};

use pvrdma_backend::tcp::Poller;
use pvrdma_device::Activity;

const OFFER_INTERVAL: Duration = Duration::from_micros(20);
/// A thread that keeps the core for this long, twice in a row, will not give it back soon.
const LONG_YIELD: Duration = Duration::from_micros(500);
/// How long the worker then sleeps between packets, since waking up gets it the core at once.
const CONTENDED_TIME: Duration = Duration::from_millis(200);

pub(super) struct Network {
    poller: Poller,
    activity: Activity,
    /// How many devices have had a turn since its last.
    turns_passed: usize,
    /// When it last offered its core to other threads.
    offered: Instant,
    was_last_yield_long: bool,
    contended_until: Option<Instant>,
}

impl Network {
    pub fn new(poller: Poller) -> Self {
        Self {
            poller,
            activity: Activity::Asleep(None),
            turns_passed: 0,
            offered: Instant::now(),
            was_last_yield_long: false,
            contended_until: None,
        }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        !matches!(self.activity, Activity::Asleep(_)) || self.poller.has_jobs()
    }

    /// When it wants a turn, if it is asleep until then.
    pub fn due(&self) -> Option<Instant> {
        match self.activity {
            Activity::Asleep(due) => due,
            _ => None,
        }
    }

    pub fn activate(&mut self) {
        self.activity = Activity::Watching;
    }

    /// Follows each turn of the worker's `active` devices. Returns whether it did anything.
    pub fn follow_turn(&mut self, active: usize, now: Instant) -> bool {
        self.turns_passed += 1;
        if self.turns_passed < active {
            return false;
        }
        self.turns_passed = 0;
        self.contended_until.take_if(|until| now >= *until);
        let has_sent = self.poller.send(now);
        // A worker that only watches its guests' queues keeps its core for longer.
        let is_waiting =
            active == 0 || self.poller.awaits_a_peer() || now >= self.offered + OFFER_INTERVAL;
        let now = match has_sent || is_waiting {
            true => self.offer_core().unwrap_or(now),
            false => now,
        };
        self.activity = self.poller.run(now, self.contended_until.is_none());
        has_sent || self.activity == Activity::Worked
    }

    /// What the worker polls for may need its core: a guest that has been woken, or the other daemon
    /// where both are on one host. Returns the time afterwards.
    fn offer_core(&mut self) -> Option<Instant> {
        if self.contended_until.is_some() || self.poller.awaits_a_guest() {
            return None;
        }
        let before = Instant::now();
        std::thread::yield_now();
        let now = Instant::now();
        self.offered = now;
        let is_long = now - before >= LONG_YIELD;
        if std::mem::replace(&mut self.was_last_yield_long, is_long) && is_long {
            self.contended_until = Some(now + CONTENDED_TIME);
        }
        Some(now)
    }
}
