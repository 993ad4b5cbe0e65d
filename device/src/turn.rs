//! Doorbells, and the turns in which a device's QPs are served.

use std::time::{Duration, Instant};

use pvrdma_ring::abi::QpState;
use pvrdma_ring::abi::extension::{Doorbell, DoorbellKind, word};
use pvrdma_ring::{CopyPlan, Layout};

use crate::backend::MAX_DESCRIPTORS;
use crate::device::Device;
use crate::objects::{QpId, Receives};
use crate::queue_pair::{Progress, Turn};

/// The most QPs looked at in one turn, so that many empty ones cannot hold the worker either.
const VISITS_PER_TURN: usize = 64;
/// What a QP may move at a time while others of its device wait with short messages.
const SHORT_SLICE: u64 = 32 << 10;
/// The budget of a turn that a transport's thread takes while the guest waits for its answer.
const INLINE_BUDGET: u64 = 256 << 10;

/// What a device needs after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It did work, and wants another turn.
    Worked,
    /// The same, and lately it has had only long runs of work, which do not mind waiting.
    Streaming,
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
    /// A worker's turn, in which about `budget` bytes may be copied. A copy of `unlocked_from` bytes
    /// or more ends it, and is left for [`Self::take_planned_copy`].
    #[inline]
    pub fn run(&mut self, now: Instant, budget: u64, unlocked_from: Option<u32>) -> Activity {
        if self.objects.is_frozen {
            return Activity::Asleep(None);
        }
        if self.watchdog.next_sample().is_some_and(|due| due <= now) {
            self.watchdog.sample(&mut self.objects, now);
        }
        if !self.watched_bitmaps.is_empty() {
            self.read_bitmaps(now);
        }
        let activity = self.serve_qps(now, budget, unlocked_from);
        if let Activity::Asleep(due) = activity {
            self.worker_due = due;
        }
        activity
    }

    /// Exchanges a clear `plan` for that of the last turn, if it made one. The caller is to unlock the
    /// device and run it at once: until then, [`Self::await_copies`] waits on both of its devices.
    #[inline]
    pub fn take_planned_copy(&mut self, plan: &mut CopyPlan) {
        if self.objects.copies.is_planned() {
            std::mem::swap(self.objects.copies.plan.get_mut(), plan);
        }
    }

    /// Returns once no copy is touching the guest's memory with no lock held.
    pub fn await_copies(&self) {
        self.objects.await_copies();
    }

    /// How long an empty queue stays watched.
    pub fn spin_time(&self) -> Duration {
        self.schedule.linger()
    }

    /// Whether [`Self::take_events`] and [`Self::take_doorbells`] may be called. With no VMM there is
    /// no guest memory to leave alone, and the removal of a host's device may be waiting for us.
    #[inline]
    pub fn takes_events(&self) -> bool {
        !self.objects.is_frozen || self.objects.channel.is_none()
    }

    /// `readable` has a bit for each of the backend's descriptors that has become readable.
    pub fn take_events(&mut self, readable: u8, now: Instant) {
        for index in (0..MAX_DESCRIPTORS).filter(|index| readable & 1 << index != 0) {
            let mut watch = |qp: QpId| self.schedule.watch(qp.handle(), now);
            (self.backend).take_events(&mut self.objects, index, &mut watch);
            self.replace_lost_backend();
        }
    }

    /// Takes some of the doorbells that the transport has queued. Returns whether more are left.
    pub fn take_doorbells(&mut self, now: Instant) -> bool {
        let Some(channel) = &self.objects.channel else {
            return false;
        };
        let mut doorbells = [Doorbell::default(); 16];
        let (count, more) = channel.take_doorbells(&self.objects.ram, &mut doorbells);
        for &doorbell in &doorbells[..count] {
            self.ring(doorbell, now);
        }
        more
    }

    /// A write to doorbell page `page`. The work that it announces is begun before this returns.
    pub fn ring_stock(&mut self, page: u32, doorbell: StockDoorbell, handle: u32, now: Instant) {
        if self.objects.is_frozen || self.doorbell_page_of(doorbell, handle) != Some(page) {
            return;
        }
        let objects = &mut self.objects;
        let kind = match (doorbell, objects.cqs.find(handle)) {
            (StockDoorbell::Send, _) => DoorbellKind::SEND,
            (StockDoorbell::Recv, _) => DoorbellKind::RECV,
            (StockDoorbell::SrqRecv, _) => DoorbellKind::SRQ,
            (StockDoorbell::Arm { solicited_only }, Ok(cq)) => {
                return objects.cqs[cq].arm(solicited_only);
            }
            (StockDoorbell::EmptyPoll, Ok(cq)) => {
                return self.watchdog.count_empty_poll(objects, cq, now);
            }
            (_, Err(_)) => return,
        };
        self.ring(Doorbell { kind, handle }, now);
        self.run_inline(now);
    }

    /// The doorbell page of whoever owns the object, if that exists.
    fn doorbell_page_of(&self, doorbell: StockDoorbell, handle: u32) -> Option<u32> {
        let objects = &self.objects;
        let context = match doorbell {
            StockDoorbell::Send | StockDoorbell::Recv => {
                objects.qps[objects.qps.find(handle).ok()?].context
            }
            StockDoorbell::SrqRecv => objects.srqs[objects.srqs.find(handle).ok()?].context,
            StockDoorbell::Arm { .. } | StockDoorbell::EmptyPoll => {
                objects.cqs[objects.cqs.find(handle).ok()?].context
            }
        };
        context.map_or(Some(0), |context| objects.contexts[context].doorbell_page)
    }

    /// A doorbell may be late, and name an object that is gone.
    fn ring(&mut self, Doorbell { kind, handle }: Doorbell, now: Instant) {
        let (objects, schedule) = (&mut self.objects, &mut self.schedule);
        objects.counters.wakeups += 1;
        match kind {
            DoorbellKind::SEND if let Ok(qp) = objects.qps.find(handle) => {
                match objects.qps[qp].send.ring().layout() {
                    Layout::Stamped if let Some(context) = objects.bitmap_owner(qp) => {
                        schedule.enqueue(handle);
                        self.watch_bitmap(context, now);
                    }
                    Layout::Stamped => schedule.watch(handle, now),
                    // Its guest rings for every post, watched or not.
                    Layout::Stock => schedule.enqueue(handle),
                }
            }
            DoorbellKind::RECV if let Ok(qp) = objects.qps.find(handle) => {
                let qp = &mut objects.qps[qp];
                if let Receives::Own(queue) = &mut qp.receives {
                    queue.doorbell_rang(&objects.ram);
                }
                if let Some(peer) = qp.responder.waiting_peer.take() {
                    peer.wake();
                }
                schedule.enqueue(handle);
            }
            DoorbellKind::SRQ if let Ok(srq) = objects.srqs.find(handle) => {
                objects.srqs[srq].doorbell_rang(&objects.ram, |qp| schedule.enqueue(qp.handle()));
            }
            DoorbellKind::CQ if let Ok(cq) = objects.cqs.find(handle) => {
                self.watchdog.start_sampling(objects, cq, now)
            }
            _ => {}
        }
    }

    /// Takes a turn on the calling thread, and leaves whatever remains to the worker.
    pub(crate) fn run_inline(&mut self, now: Instant) {
        if self.objects.is_frozen {
            return;
        }
        self.serve_qps(now, INLINE_BUDGET, None);
        let due = self.next_due();
        let is_earlier = due.is_some_and(|due| self.worker_due.is_none_or(|known| due < known));
        if self.schedule.queued() > 0 || is_earlier {
            self.objects.wake_list.wake_worker();
        }
    }

    fn next_due(&self) -> Option<Instant> {
        let timers = [self.schedule.next_timer(), self.watchdog.next_sample()];
        timers.into_iter().flatten().min()
    }

    #[inline]
    fn serve_qps(&mut self, now: Instant, budget: u64, unlocked_from: Option<u32>) -> Activity {
        let objects = &self.objects;
        (objects.wake_list).drain(|qp| {
            self.schedule
                .enqueue(qp.unwrap_or_else(|| objects.gsi_handle()))
        });
        self.schedule.fire_timers(now);
        let had_bulk = self.schedule.has_bulk();
        // A planned copy ends the turn, and must not cost the bulk queue its slice.
        self.objects.copies.unlocked_from = unlocked_from.filter(|_| !had_bulk);
        let mut spent = self.serve_prompt_qps(now, budget);
        if had_bulk && let Some(handle) = self.schedule.pop_bulk() {
            self.objects.copies.unlocked_from = unlocked_from;
            spent += self.visit(handle, now, self.slice_of(budget, now));
        }
        self.objects.copies.unlocked_from = None;
        if self.schedule.queued() == 0 && self.watched_bitmaps.is_empty() {
            Activity::Asleep(self.next_due())
        } else if spent == 0 {
            Activity::Watching
        } else if self.schedule.has_bulk() && !self.schedule.has_mixed_work(now) {
            Activity::Streaming
        } else {
            Activity::Worked
        }
    }

    #[inline]
    fn slice_of(&self, budget: u64, now: Instant) -> u64 {
        match self.schedule.has_mixed_work(now) {
            true => budget.min(SHORT_SLICE),
            false => budget,
        }
    }

    /// Returns how much of the budget they spent.
    #[inline]
    fn serve_prompt_qps(&mut self, now: Instant, budget: u64) -> u64 {
        let mut spent = 0;
        for _ in 0..self.schedule.waiting_promptly().min(VISITS_PER_TURN) {
            if spent >= budget || self.objects.copies.is_planned() {
                break;
            }
            let (has_bulk, Some(handle)) = (self.schedule.has_bulk(), self.schedule.pop()) else {
                break;
            };
            if !has_bulk {
                spent += self.visit(handle, now, self.slice_of(budget - spent, now));
            } else if self.objects.next_send_exceeds(handle, SHORT_SLICE) {
                self.schedule.enqueue_bulk(handle);
            } else {
                let slice = SHORT_SLICE.min(budget - spent);
                let used = self.visit(handle, now, slice);
                if (1..slice).contains(&used) {
                    self.schedule.note_mixed_work(now);
                }
                spent += used;
            }
        }
        spent
    }

    /// Serves a QP, and then either keeps it in a queue or parks it. Returns what it spent.
    #[inline]
    fn visit(&mut self, handle: u32, now: Instant, budget: u64) -> u64 {
        let Ok(qp) = self.objects.qps.find(handle) else {
            return 0;
        };
        let mut turn = Turn {
            now,
            budget,
            before_sleep: false,
        };
        if self.serve_or_park(qp, &mut turn) {
            match turn.budget {
                0 => self.schedule.enqueue_bulk(handle),
                _ => self.schedule.enqueue(handle),
            }
        }
        budget - turn.budget
    }

    /// Returns whether the QP needs another turn.
    #[inline]
    fn serve_or_park(&mut self, qp: QpId, turn: &mut Turn) -> bool {
        let handle = qp.handle();
        let is_watched = self.schedule.is_watched(handle, turn.now);
        // With a send bitmap a token is never used up, so it can stay.
        if self.objects.qps[qp].send_wake.is_asking()
            && (is_watched || self.objects.bitmap_owner(qp).is_none())
        {
            self.set_send_wake(qp, false);
        }
        let progress = self.serve(qp, turn, false);
        if is_watched || progress == Progress::Busy {
            return true;
        }
        // A stalled QP has its timer, and needs no doorbell.
        let asks = !matches!(progress, Progress::Stalled(_));
        if asks && !self.objects.qps[qp].send_wake.is_asking() {
            self.set_send_wake(qp, true);
        }
        let timer = match self.serve(qp, turn, true) {
            Progress::Stalled(until) => Some(until),
            _ if !asks || self.schedule.is_watched(handle, turn.now) => return true,
            Progress::Busy => return true,
            Progress::Awaiting(until) => Some(until),
            Progress::Idle => None,
        };
        self.schedule.park(handle, timer);
        false
    }

    #[inline]
    fn serve(&mut self, id: QpId, turn: &mut Turn, before_sleep: bool) -> Progress {
        let budget = turn.budget;
        turn.before_sleep = before_sleep;
        let mut progress = self.backend.serve(&mut self.objects, id, turn);
        let qp = &self.objects.qps[id];
        let is_left_to_the_device = match qp.state() {
            QpState::SQD => qp.requester.handed_over == 0 && !qp.requester.is_midway(),
            QpState::SQE => qp.requester.handed_over == 0,
            QpState::ERR => !(qp.is_on_adapter && self.backend.holds_work(id)),
            _ => false,
        };
        if is_left_to_the_device && self.objects.drain_or_flush(id, turn) == Progress::Busy {
            progress = Progress::Busy;
        }
        if turn.budget < budget {
            self.schedule.note_work(id.handle(), turn.now);
        }
        progress
    }

    fn set_send_wake(&mut self, id: QpId, ask: bool) {
        let qp = &mut self.objects.qps[id];
        if qp.send.ring().layout() == Layout::Stock {
            return;
        }
        match (self.objects.ram).word(qp.send.ring().state_page() + word::SEND_WAKE) {
            Ok(word) if ask => qp.send_wake.ask(word),
            Ok(word) => qp.send_wake.withdraw(word),
            Err(error) => self.objects.break_qp(id, error),
        }
    }
}
