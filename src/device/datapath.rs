//! Doorbells, and the turns in which a device's QPs are served.

use std::sync::atomic::Ordering;
use std::time::Instant;

use pvrdma_backend::objects::Receives;
use pvrdma_backend::{MAX_DESCRIPTORS, Progress, Turn};
use pvrdma_ring::Layout;
use pvrdma_ring::abi::KERNEL_CONTEXT;
use pvrdma_ring::abi::extension::{Doorbell, DoorbellKind, word};

use super::{Device, State};

/// The most QPs looked at in one turn, so that many empty ones cannot hold the worker either.
const VISITS_PER_TURN: usize = 64;
/// The budget of a turn that a transport's thread takes while the guest waits for its answer.
const BUDGET_IN_PASSING: u64 = 256 << 10;

/// What a device needs after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It did work, and wants another turn.
    Worked,
    /// It found nothing to do, but wants another turn.
    Watching,
    /// Nothing, until it is woken or this time comes.
    Asleep(Option<Instant>),
}

/// What the stock driver and provider can ask by a write to a doorbell page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StockDoorbell {
    Send,
    Recv,
    SrqRecv,
    Arm { solicited_only: bool },
    EmptyPoll,
}

impl Device {
    /// One turn, in which about `budget` bytes may be copied. It leaves a locked device alone.
    #[inline]
    pub fn run(&self, now: Instant, budget: u64) -> Activity {
        let Some(mut state) = self.state.lock_if_free() else {
            return Activity::Watching;
        };
        if state.objects.frozen {
            // With no VMM there is no memory to spare, and a host's device may wait to be let go.
            if state.link.is_none() {
                state.take_events(self.readable.swap(0, Ordering::Relaxed), now);
            }
            return Activity::Asleep(None);
        }
        let mut more_doorbells = false;
        if self.kicked.load(Ordering::Relaxed) && self.kicked.swap(false, Ordering::Acquire) {
            if self.readable.load(Ordering::Relaxed) != 0 {
                state.take_events(self.readable.swap(0, Ordering::Relaxed), now);
            }
            more_doorbells = state.take_doorbells(now);
            if more_doorbells {
                self.kick();
            }
        }
        state.watchdog_tick(now);
        let activity = state.turn(now, budget);
        if let Activity::Asleep(due) = activity {
            state.worker_due = due;
        }
        if more_doorbells {
            Activity::Worked
        } else {
            activity
        }
    }

    /// A write to doorbell page `page`. The work that it announces is begun before this returns.
    pub fn ring_stock(&self, page: u32, doorbell: StockDoorbell, handle: u32, now: Instant) {
        (self.give_way)();
        let state = &mut *self.state.lock();
        if state.objects.frozen || !state.may_ring(page, doorbell, handle) {
            return;
        }
        let mut ring = |kind| state.ring(Doorbell { kind, handle }, now);
        match doorbell {
            StockDoorbell::Send => ring(DoorbellKind::SEND),
            StockDoorbell::Recv => ring(DoorbellKind::RECV),
            StockDoorbell::SrqRecv => ring(DoorbellKind::SRQ),
            StockDoorbell::Arm { solicited_only } => {
                return state.objects.cqs[handle].arm(solicited_only);
            }
            StockDoorbell::EmptyPoll => {
                return state
                    .watchdog
                    .count_empty_poll(&mut state.objects, handle, now);
            }
        }
        state.run_in_passing(now);
    }
}

impl State {
    /// Whether the object exists, and belongs to whoever has doorbell page `page`.
    fn may_ring(&self, page: u32, doorbell: StockDoorbell, handle: u32) -> bool {
        let objects = &self.objects;
        let context = match doorbell {
            StockDoorbell::Send | StockDoorbell::Recv => {
                objects.qps.get(handle).map(|qp| qp.context)
            }
            StockDoorbell::SrqRecv => objects.srqs.get(handle).map(|srq| srq.context),
            StockDoorbell::Arm { .. } | StockDoorbell::EmptyPoll => {
                objects.cqs.get(handle).map(|cq| cq.context)
            }
        };
        context.is_some_and(|context| match context {
            KERNEL_CONTEXT => page == 0,
            _ => objects.contexts[context].doorbell_page == Some(page),
        })
    }

    fn take_events(&mut self, readable: u8, now: Instant) {
        for index in (0..MAX_DESCRIPTORS).filter(|index| readable & 1 << index != 0) {
            let mut watch = |qp| self.schedule.watch(qp, now);
            (self.backend).take_events(&mut self.objects, index, &mut watch);
        }
    }

    fn take_doorbells(&mut self, now: Instant) -> bool {
        let Some(link) = &self.link else {
            return false;
        };
        let mut doorbells = [Doorbell::default(); 16];
        let (count, more) = link.take_doorbells(&self.objects.ram, &mut doorbells);
        for &doorbell in &doorbells[..count] {
            self.ring(doorbell, now);
        }
        more
    }

    /// A doorbell may be late, and name an object that is gone.
    fn ring(&mut self, Doorbell { kind, handle }: Doorbell, now: Instant) {
        let objects = &mut self.objects;
        objects.counters.wakeups += 1;
        match (kind, objects.qps.get_mut(handle)) {
            (DoorbellKind::SEND, Some(qp)) => match qp.send.ring().layout() {
                Layout::Fast => self.schedule.watch(handle, now),
                // Its guest rings for every post, watched or not.
                Layout::Stock => self.schedule.look_at(handle),
            },
            (DoorbellKind::RECV, Some(qp)) => {
                if let Receives::Own(queue) = &mut qp.receives {
                    queue.doorbell_rang(&objects.ram);
                }
                self.schedule.look_at(handle);
            }
            (DoorbellKind::SRQ, _) => {
                if let Some(srq) = objects.srqs.get_mut(handle) {
                    srq.doorbell_rang(&objects.ram);
                }
            }
            (DoorbellKind::CQ, _) => self.watchdog.start_sampling(objects, handle, now),
            _ => {}
        }
    }

    #[inline]
    fn watchdog_tick(&mut self, now: Instant) {
        if self.watchdog.next_sample().is_some_and(|due| due <= now) {
            self.watchdog.sample(&mut self.objects, now);
        }
    }

    /// Takes a turn on the calling thread, and leaves whatever remains to the worker.
    pub(super) fn run_in_passing(&mut self, now: Instant) {
        if self.objects.frozen {
            return;
        }
        self.turn(now, BUDGET_IN_PASSING);
        let due = self.next_due();
        let is_earlier = due.is_some_and(|due| self.worker_due.is_none_or(|known| due < known));
        if self.schedule.queued() > 0 || is_earlier {
            self.objects.mailbox.wake_worker();
        }
    }

    fn next_due(&self) -> Option<Instant> {
        let timers = [self.schedule.next_timer(), self.watchdog.next_sample()];
        timers.into_iter().flatten().min()
    }

    #[inline]
    fn turn(&mut self, now: Instant, budget: u64) -> Activity {
        if self.objects.mailbox.has_mail() {
            self.objects.mailbox.drain(|qp| self.schedule.look_at(qp));
        }
        self.schedule.fire_timers(now);
        let mut turn = Turn {
            now,
            budget,
            last_look: false,
        };
        for _ in 0..self.schedule.queued().min(VISITS_PER_TURN) {
            if turn.budget > 0
                && let Some(qp) = self.schedule.pop()
                && self.objects.qps.get(qp).is_some()
            {
                self.visit(qp, &mut turn);
            }
        }
        self.objects.notify();
        match (self.schedule.queued(), turn.budget < budget) {
            (0, _) => Activity::Asleep(self.next_due()),
            (_, true) => Activity::Worked,
            (_, false) => Activity::Watching,
        }
    }

    #[inline]
    fn visit(&mut self, qp: u32, turn: &mut Turn) {
        let watched = self.schedule.is_watched(qp, turn.now);
        if self.objects.qps[qp].send_wake.is_asking() {
            self.set_send_wake(qp, false);
        }
        let mut progress = self.advance(qp, turn, false);
        if watched || progress == Progress::Busy {
            return self.schedule.look_at(qp);
        }
        // A stalled QP has its timer, and needs no doorbell.
        let asks = progress == Progress::Idle;
        if asks {
            self.set_send_wake(qp, true);
        }
        progress = self.advance(qp, turn, true);
        match progress {
            Progress::Stalled(until) => self.schedule.let_go(qp, Some(until)),
            Progress::Idle if asks && !self.schedule.is_watched(qp, turn.now) => {
                self.schedule.let_go(qp, None);
            }
            Progress::Idle | Progress::Busy => self.schedule.look_at(qp),
        }
    }

    #[inline]
    fn advance(&mut self, qp: u32, turn: &mut Turn, last_look: bool) -> Progress {
        let budget = turn.budget;
        turn.last_look = last_look;
        let progress = self.backend.advance(&mut self.objects, qp, turn);
        if turn.budget < budget {
            self.schedule.note_work(qp, turn.now);
        }
        progress
    }

    fn set_send_wake(&mut self, handle: u32, ask: bool) {
        let qp = &mut self.objects.qps[handle];
        if qp.send.ring().layout() == Layout::Stock {
            return;
        }
        match self
            .objects
            .ram
            .word(qp.send.ring().state_page() + word::SEND_WAKE)
        {
            Ok(word) if ask => qp.send_wake.ask(word),
            Ok(word) => qp.send_wake.withdraw(word),
            Err(error) => self.objects.break_qp(handle, error),
        }
    }
}
