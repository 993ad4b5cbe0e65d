//! Which QPs get turns, in what order, and how long an empty one stays watched.
//!
//! A QP that has just got work is served promptly. One that has more than a slice to move waits in
//! line with the others of its kind, as in fair queueing with a list of new flows.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// A watch has paid if it saw this many turns with work.
const TURNS_THAT_PAY: u8 = 4;
/// The most doorbells to serve unwatched before trying a watch again.
const MAX_BACKOFF: u8 = 31;
/// While so many QPs are watched, a send bitmap speaks for any others.
const FEW_WATCHED: usize = 8;
/// How long slices stay short after a QP had to be served between those of another.
const SHORT_SLICES_FOR: Duration = Duration::from_millis(100);

/// Watching pays only if the guest posts again soon. Where it cannot, because it is idle or
/// because the worker spins on the very core that it needs, watches get ever rarer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Watch {
    until: Option<Instant>,
    turns_with_work: u8,
    backoff: u8,
    doorbells_to_skip: u8,
}

impl Watch {
    /// Does so only if that has paid lately.
    #[inline]
    pub fn start(&mut self, until: Instant) {
        match self.doorbells_to_skip.checked_sub(1) {
            Some(left) => self.doorbells_to_skip = left,
            None => self.until = Some(until),
        }
    }

    #[inline]
    pub fn note_work(&mut self, new_end: impl FnOnce() -> Instant) {
        if let Some(until) = &mut self.until {
            *until = new_end();
            self.turns_with_work = self.turns_with_work.saturating_add(1);
        }
    }

    #[inline]
    pub fn is_on(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    /// Returns whether it had been started.
    #[inline]
    pub fn end(&mut self) -> bool {
        let was_started = self.until.take().is_some();
        if was_started {
            self.backoff = match std::mem::take(&mut self.turns_with_work) {
                TURNS_THAT_PAY.. => 0,
                _ => (2 * self.backoff + 1).min(MAX_BACKOFF),
            };
            self.doorbells_to_skip = self.backoff / 2;
        }
        was_started
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    queued: bool,
    timer: Option<Instant>,
    watch: Watch,
}

pub(crate) struct Schedule {
    linger: Duration,
    /// By QP handle.
    entries: Vec<Entry>,
    /// A QP is in one of the two queues at most. Both may name a QP that is gone.
    prompt: VecDeque<u32>,
    bulk: VecDeque<u32>,
    /// How many entries have a watch that was started.
    watched: usize,
    short_slices_until: Option<Instant>,
    timers: BTreeSet<(Instant, u32)>,
}

impl Schedule {
    pub fn new(linger: Duration) -> Self {
        Self {
            linger,
            entries: Vec::new(),
            prompt: VecDeque::new(),
            bulk: VecDeque::new(),
            watched: 0,
            short_slices_until: None,
            timers: BTreeSet::new(),
        }
    }

    #[inline]
    pub fn linger(&self) -> Duration {
        self.linger
    }

    #[inline]
    fn entry(&mut self, qp: u32) -> &mut Entry {
        if self.entries.len() <= qp as usize {
            self.entries.resize(qp as usize + 1, Entry::default());
        }
        &mut self.entries[qp as usize]
    }

    /// False if it is in a queue already.
    #[inline]
    fn mark_queued(&mut self, qp: u32) -> bool {
        if let Some(due) = self.entry(qp).timer.take() {
            self.timers.remove(&(due, qp));
        }
        !std::mem::replace(&mut self.entry(qp).queued, true)
    }

    /// Gives the QP turns until it has nothing to do.
    #[inline]
    pub fn enqueue(&mut self, qp: u32) {
        if self.mark_queued(qp) {
            self.prompt.push_back(qp);
        }
    }

    /// Like [`Self::enqueue`], for a QP that has more than a slice to move.
    #[inline]
    pub fn enqueue_bulk(&mut self, qp: u32) {
        if self.mark_queued(qp) {
            self.bulk.push_back(qp);
        }
    }

    /// Like [`Self::enqueue`], and goes on watching afterwards if that has paid lately.
    pub fn watch(&mut self, qp: u32, now: Instant) {
        self.enqueue(qp);
        let watch = &mut self.entries[qp as usize].watch;
        let was_started = watch.until.is_some();
        watch.start(now + self.linger);
        self.watched += usize::from(!was_started && watch.until.is_some());
    }

    /// For a QP whose posts are marked in a send bitmap. Watching the queue itself saves a few
    /// cache lines' transfers, but costs every turn a look.
    #[inline]
    pub fn announce(&mut self, qp: u32, now: Instant) {
        match self.watched < FEW_WATCHED {
            true => self.watch(qp, now),
            false => self.enqueue(qp),
        }
    }

    #[inline]
    pub fn note_work(&mut self, qp: u32, now: Instant) {
        let linger = self.linger;
        self.entry(qp).watch.note_work(|| now + linger);
    }

    #[inline]
    pub fn is_watched(&mut self, qp: u32, now: Instant) -> bool {
        self.entry(qp).watch.is_on(now)
    }

    /// The next QP that is to be served promptly. It is in no queue until it is enqueued again.
    #[inline]
    pub fn pop(&mut self) -> Option<u32> {
        let qp = self.prompt.pop_front()?;
        self.entry(qp).queued = false;
        Some(qp)
    }

    #[inline]
    pub fn pop_bulk(&mut self) -> Option<u32> {
        let qp = self.bulk.pop_front()?;
        self.entry(qp).queued = false;
        Some(qp)
    }

    /// Leaves a QP that was popped alone, until `timer` at the latest.
    #[inline]
    pub fn park(&mut self, qp: u32, timer: Option<Instant>) {
        self.watched -= usize::from(self.entry(qp).watch.end());
        self.entry(qp).timer = timer;
        if let Some(due) = timer {
            self.timers.insert((due, qp));
        }
    }

    pub fn forget(&mut self, qp: u32) {
        let entry = self.entry(qp);
        let fresh = Entry {
            queued: entry.queued,
            ..Entry::default()
        };
        let mut old = std::mem::replace(entry, fresh);
        self.watched -= usize::from(old.watch.end());
        if let Some(due) = old.timer {
            self.timers.remove(&(due, qp));
        }
    }

    /// A QP with little to move was served while others were in the bulk queue.
    #[inline]
    pub fn note_mixed_work(&mut self, now: Instant) {
        self.short_slices_until = Some(now + SHORT_SLICES_FOR);
    }

    #[inline]
    pub fn has_mixed_work(&self, now: Instant) -> bool {
        self.short_slices_until.is_some_and(|until| now < until)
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
        self.prompt.len() + self.bulk.len()
    }

    #[inline]
    pub fn waiting_promptly(&self) -> usize {
        self.prompt.len()
    }

    #[inline]
    pub fn has_bulk(&self) -> bool {
        !self.bulk.is_empty()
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
