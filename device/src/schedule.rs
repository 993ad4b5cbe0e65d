//! Which QPs get turns, and how long an empty one stays watched.
//!
//! Watching pays only if the guest posts again soon. Where it cannot, because it is idle or
//! because the worker spins on the very core that it needs, the QP is watched ever more rarely.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// A watch has paid if it saw this many turns with work.
const TURNS_THAT_PAY: u8 = 4;
/// The most doorbells to serve unwatched before trying a watch again.
const MAX_BACKOFF: u8 = 31;

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    queued: bool,
    timer: Option<Instant>,
    /// Set while it is watched.
    watched_until: Option<Instant>,
    turns_with_work: u8,
    backoff: u8,
    doorbells_to_skip: u8,
}

pub(crate) struct Schedule {
    linger: Duration,
    /// By QP handle.
    entries: Vec<Entry>,
    /// May name a QP that is gone.
    queue: VecDeque<u32>,
    timers: BTreeSet<(Instant, u32)>,
}

impl Schedule {
    pub fn new(linger: Duration) -> Self {
        Self {
            linger,
            entries: Vec::new(),
            queue: VecDeque::new(),
            timers: BTreeSet::new(),
        }
    }

    #[inline]
    fn entry(&mut self, qp: u32) -> &mut Entry {
        if self.entries.len() <= qp as usize {
            self.entries.resize(qp as usize + 1, Entry::default());
        }
        &mut self.entries[qp as usize]
    }

    /// Gives the QP turns until it has nothing to do.
    #[inline]
    pub fn enqueue(&mut self, qp: u32) {
        let entry = self.entry(qp);
        let timer = entry.timer.take();
        if !std::mem::replace(&mut entry.queued, true) {
            self.queue.push_back(qp);
        }
        if let Some(due) = timer {
            self.timers.remove(&(due, qp));
        }
    }

    /// Like [`Self::enqueue`], and goes on watching afterwards if that has paid lately.
    pub fn watch(&mut self, qp: u32, now: Instant) {
        self.enqueue(qp);
        let until = now + self.linger;
        let entry = self.entry(qp);
        match entry.doorbells_to_skip.checked_sub(1) {
            Some(left) => entry.doorbells_to_skip = left,
            None => entry.watched_until = Some(until),
        }
    }

    #[inline]
    pub fn note_work(&mut self, qp: u32, now: Instant) {
        let linger = self.linger;
        let entry = self.entry(qp);
        if let Some(until) = &mut entry.watched_until {
            *until = now + linger;
            entry.turns_with_work = entry.turns_with_work.saturating_add(1);
        }
    }

    #[inline]
    pub fn is_watched(&mut self, qp: u32, now: Instant) -> bool {
        self.entry(qp)
            .watched_until
            .is_some_and(|until| now < until)
    }

    /// The next QP in turn. It is out of the queue until it is enqueued again.
    #[inline]
    pub fn pop(&mut self) -> Option<u32> {
        let qp = self.queue.pop_front()?;
        self.entry(qp).queued = false;
        Some(qp)
    }

    /// Leaves a QP that was popped alone, until `timer` at the latest.
    pub fn park(&mut self, qp: u32, timer: Option<Instant>) {
        let entry = self.entry(qp);
        if entry.watched_until.take().is_some() {
            entry.backoff = match std::mem::take(&mut entry.turns_with_work) {
                TURNS_THAT_PAY.. => 0,
                _ => (2 * entry.backoff + 1).min(MAX_BACKOFF),
            };
            entry.doorbells_to_skip = entry.backoff / 2;
        }
        entry.timer = timer;
        self.timers.extend(timer.map(|due| (due, qp)));
    }

    pub fn forget(&mut self, qp: u32) {
        let entry = self.entry(qp);
        let fresh = Entry {
            queued: entry.queued,
            ..Entry::default()
        };
        if let Some(due) = std::mem::replace(entry, fresh).timer {
            self.timers.remove(&(due, qp));
        }
    }

    #[inline]
    pub fn fire_timers(&mut self, now: Instant) {
        while let Some(&(due, qp)) = self.timers.first()
            && due <= now
        {
            self.enqueue(qp);
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(due, _)| due)
    }

    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINGER: Duration = Duration::from_micros(100);

    /// Serves one doorbell with so many turns of work, and says whether the QP was watched.
    fn doorbell(schedule: &mut Schedule, turns: u8) -> bool {
        let now = Instant::now();
        schedule.watch(7, now);
        assert_eq!((schedule.pop(), schedule.pop()), (Some(7), None));
        (0..turns).for_each(|_| schedule.note_work(7, now));
        let watched = schedule.is_watched(7, now + LINGER / 2);
        assert!(!schedule.is_watched(7, now + LINGER));
        schedule.park(7, None);
        watched
    }

    #[test]
    fn watching_backs_off_while_it_does_not_pay_and_returns_when_it_does() {
        let mut schedule = Schedule::new(LINGER);
        let watched: Vec<_> = (0..50).filter(|_| doorbell(&mut schedule, 1)).collect();
        assert_eq!(watched, [0, 1, 3, 7, 15, 31, 47]);
        while !doorbell(&mut schedule, TURNS_THAT_PAY) {}
        assert!((0..20).all(|_| doorbell(&mut schedule, TURNS_THAT_PAY)));
    }

    #[test]
    fn a_timer_fires_once_and_dies_with_its_qp() {
        let (mut schedule, start) = (Schedule::new(LINGER), Instant::now());
        schedule.park(1, Some(start + LINGER));
        schedule.park(2, Some(start + LINGER));
        schedule.forget(2);
        schedule.fire_timers(start);
        assert_eq!(schedule.pop(), None);
        schedule.fire_timers(start + LINGER);
        assert_eq!((schedule.pop(), schedule.pop()), (Some(1), None));
        assert_eq!(schedule.next_timer(), None);
    }
}
