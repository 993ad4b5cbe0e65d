//! Warns of a guest that spins on a CQ whose completions do not come.
//!
//! The stock guest rings for each empty poll. Ours counts them in its CQ and rings once, after
//! which the count is sampled for as long as it moves. A CQ that nobody spins on costs nothing.

use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use pvrdma_ring::abi::extension::word;
use pvrdma_ring::handshake::{WakeRequest, Word};
use pvrdma_ring::{Layout, Result};

use crate::objects::{CqId, Objects};
use crate::pending::PendingCompletions;
use crate::throttle::Throttle;

/// A sampled count reaches the threshold in microseconds, so it needs this much quiet as well.
const QUIET_TIME: Duration = Duration::from_millis(100);
/// The least time between two lines about one CQ.
const REPEAT_TIME: Duration = Duration::from_secs(5);
/// While a CQ awaits only a peer's messages, that time grows by this factor, up to this limit.
const BACKOFF_FACTOR: u32 = 4;
const LONGEST_REPEAT_TIME: Duration = Duration::from_secs(3600);
/// A CQ counts as spun on for this long after a warning, unless a completion comes.
const SPIN_MEMORY: Duration = Duration::from_secs(2);

/// What is known of the polling of one CQ.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Polling {
    /// Since the last completion.
    pub empty_polls: u64,
    pub warnings: u64,
    pub is_spinning: bool,
}

#[derive(Debug, Default)]
struct Spin {
    /// The CQ's position at the last look. Any other means that a completion came.
    position: u32,
    /// The consecutive empty polls seen so far, and how many of them were warned of.
    polls: u32,
    reported: u32,
    /// Set while the count is sampled.
    quiet_since: Option<Instant>,
    wake: WakeRequest,
    /// When what the CQ is owed was last counted for a line.
    last_count: Option<Instant>,
    /// Of the last line that had only a peer's messages missing: when, and the pause due after it.
    last_idle_line: Option<(Instant, Duration)>,
    unlogged: u64,
    warnings: u64,
    /// Since the last completion: the latest warning, and the polls of all warnings.
    warned: Option<(Instant, u64)>,
}

pub(crate) struct Watchdog {
    threshold: u32,
    spins: HashMap<CqId, Spin>,
    sampled: Vec<CqId>,
    next_sample: Option<Instant>,
    /// Bounds the lines of all CQs together, and with them the counting that each takes.
    throttle: Throttle,
}

fn cq_word(objects: &Objects, cq: CqId, offset: u64) -> Result<&AtomicU32> {
    objects
        .ram
        .word(objects.cqs[cq].ring.ring().state_page() + offset)
}

impl Watchdog {
    pub fn new(threshold: u32) -> Self {
        Self {
            threshold,
            spins: HashMap::new(),
            sampled: Vec::new(),
            next_sample: None,
            throttle: Throttle::default(),
        }
    }

    pub fn add_cq(&mut self, objects: &Objects, cq: CqId) {
        if self.threshold == 0 {
            return;
        }
        let spin = self.spins.entry(cq).or_default();
        if objects.cqs[cq].ring.ring().layout() == Layout::Stamped
            && let Ok(threshold) = cq_word(objects, cq, word::CQ_POLL_THRESHOLD)
            && let Ok(wake) = cq_word(objects, cq, word::CQ_POLL_WAKE)
        {
            threshold.set(self.threshold);
            spin.wake.ask(wake);
        }
    }

    /// See [`WakeRequest::continue_from`].
    pub fn renew_token(&mut self, objects: &Objects, cq: CqId, token: u32) {
        if let Some(spin) = self.spins.get_mut(&cq) {
            spin.wake.continue_from(token);
        }
        self.add_cq(objects, cq);
    }

    pub fn remove_cq(&mut self, cq: CqId) {
        if self
            .spins
            .remove(&cq)
            .is_some_and(|spin| spin.quiet_since.is_some())
        {
            self.sampled.retain(|&other| other != cq);
        }
    }

    #[inline]
    pub fn next_sample(&self) -> Option<Instant> {
        self.next_sample
    }

    /// The device must not be frozen.
    pub fn polling(&self, objects: &Objects, cq: CqId, now: Instant) -> Polling {
        let Some(spin) = self.spins.get(&cq) else {
            return Polling::default();
        };
        let ring = &objects.cqs[cq].ring;
        let is_current = spin.position == ring.position();
        let warned = spin.warned.filter(|_| is_current);
        Polling {
            empty_polls: match ring.ring().layout() {
                Layout::Stamped => {
                    cq_word(objects, cq, word::CQ_EMPTY_POLLS).map_or(0, |polls| polls.get().into())
                }
                Layout::Stock if is_current => {
                    warned.map_or(0, |(_, polls)| polls) + u64::from(spin.polls)
                }
                Layout::Stock => 0,
            },
            warnings: spin.warnings,
            is_spinning: warned.is_some_and(|(time, _)| now < time + SPIN_MEMORY),
        }
    }

    /// The stock POLL doorbell. It also ends each poll that returned completions.
    pub fn count_empty_poll(&mut self, objects: &mut Objects, cq: CqId, now: Instant) {
        let Some(spin) = self.spins.get_mut(&cq) else {
            return;
        };
        if spin.restart_on_completion(objects, cq) {
            return;
        }
        spin.polls += 1;
        if spin.polls >= self.threshold {
            let polls = std::mem::take(&mut spin.polls);
            spin.warn(objects, cq, polls, now, &mut self.throttle);
        }
    }

    /// Our guest's doorbell: its count has reached the threshold.
    pub fn start_sampling(&mut self, objects: &Objects, cq: CqId, now: Instant) {
        let Some(spin) = self
            .spins
            .get_mut(&cq)
            .filter(|spin| spin.quiet_since.is_none())
        else {
            return;
        };
        if let Ok(wake) = cq_word(objects, cq, word::CQ_POLL_WAKE) {
            spin.wake.withdraw(wake);
        }
        spin.restart_on_completion(objects, cq);
        if spin.reported == u32::MAX {
            // The count can go no higher, but the doorbell shows that the guest still spins.
            spin.reported = 0;
        }
        spin.quiet_since = Some(now);
        self.sampled.push(cq);
        self.next_sample.get_or_insert(now + QUIET_TIME);
    }

    pub fn sample(&mut self, objects: &mut Objects, now: Instant) {
        let mut sampled = std::mem::take(&mut self.sampled);
        sampled.retain(|&cq| self.sample_cq(objects, cq, now) == Ok(true));
        self.next_sample = (!sampled.is_empty()).then(|| now + QUIET_TIME);
        self.sampled = sampled;
    }

    /// Returns whether to go on sampling.
    fn sample_cq(&mut self, objects: &mut Objects, cq: CqId, now: Instant) -> Result<bool> {
        let Some(spin) = self.spins.get_mut(&cq) else {
            return Ok(false);
        };
        let polls = cq_word(objects, cq, word::CQ_EMPTY_POLLS)?.get();
        if spin.restart_on_completion(objects, cq) || polls < spin.polls {
            (spin.polls, spin.reported, spin.quiet_since) = (0, 0, Some(now));
            return Ok(true);
        }
        if spin
            .quiet_since
            .is_some_and(|since| now < since + QUIET_TIME)
        {
            return Ok(true);
        }
        let moved = std::mem::replace(&mut spin.polls, polls) != polls;
        // With a CQE waiting, the count is from before it, and the guest has stopped polling.
        let is_empty = objects.cqs[cq].ring.unconsumed(&objects.ram)? == 0;
        if is_empty && polls - spin.reported >= self.threshold {
            let fresh = polls - std::mem::replace(&mut spin.reported, polls);
            spin.warn(objects, cq, fresh, now, &mut self.throttle);
        }
        if !moved {
            spin.quiet_since = None;
            spin.wake.ask(cq_word(objects, cq, word::CQ_POLL_WAKE)?);
        }
        Ok(moved)
    }
}

impl Spin {
    /// Returns whether a completion came since the last call.
    fn restart_on_completion(&mut self, objects: &Objects, cq: CqId) -> bool {
        let position = objects.cqs[cq].ring.position();
        let completed = std::mem::replace(&mut self.position, position) != position;
        if completed {
            (self.polls, self.reported, self.warned) = (0, 0, None);
        }
        completed
    }

    fn warn(
        &mut self,
        objects: &mut Objects,
        cq: CqId,
        polls: u32,
        now: Instant,
        throttle: &mut Throttle,
    ) {
        objects.counters.watchdog_warnings += 1;
        self.warnings += 1;
        let earlier_polls = self.warned.map_or(0, |(_, polls)| polls);
        self.warned = Some((now, earlier_polls + u64::from(polls)));
        let is_repeat = self.last_count.is_some_and(|last| now < last + REPEAT_TIME);
        if is_repeat || throttle.admit(now).is_none() {
            self.unlogged += 1;
            return;
        }
        self.last_count = Some(now);
        let pending = PendingCompletions::count(objects, cq);
        if pending.awaits_only_a_peer() {
            let pause = match self.last_idle_line {
                Some((last, pause)) if now < last + pause => {
                    self.unlogged += 1;
                    return;
                }
                Some((_, pause)) => LONGEST_REPEAT_TIME.min(BACKOFF_FACTOR * pause),
                None => REPEAT_TIME,
            };
            self.last_idle_line = Some((now, pause));
        }
        let repeats = match std::mem::take(&mut self.unlogged) {
            0 => String::new(),
            count => format!(" ({count} more warnings for this CQ were not logged)"),
        };
        let cq = cq.handle();
        log::warn!(target: &objects.name, "CQ {cq}: {polls} consecutive empty polls, {pending}{repeats}");
    }
}
