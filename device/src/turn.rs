//! Doorbells, and the turns in which a device's QPs are served.

use std::time::Instant;

use pvrdma_ring::Layout;
use pvrdma_ring::abi::QpState;
use pvrdma_ring::abi::extension::{Doorbell, DoorbellKind, word};

use crate::backend::MAX_DESCRIPTORS;
use crate::device::Device;
use crate::objects::{QpId, Receives};
use crate::queue_pair::{Progress, Turn};

/// The most QPs looked at in one turn, so that many empty ones cannot hold the worker either.
const VISITS_PER_TURN: usize = 64;
/// The budget of a turn that a transport's thread takes while the guest waits for its answer.
const INLINE_BUDGET: u64 = 256 << 10;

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
    /// A worker's turn, in which about `budget` bytes may be copied.
    #[inline]
    pub fn run(&mut self, now: Instant, budget: u64) -> Activity {
        if self.objects.is_frozen {
            return Activity::Asleep(None);
        }
        if self.watchdog.next_sample().is_some_and(|due| due <= now) {
            self.watchdog.sample(&mut self.objects, now);
        }
        let activity = self.serve_qps(now, budget);
        if let Activity::Asleep(due) = activity {
            self.worker_due = due;
        }
        activity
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
        self.serve_qps(now, INLINE_BUDGET);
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
    fn serve_qps(&mut self, now: Instant, budget: u64) -> Activity {
        let objects = &self.objects;
        (objects.wake_list).drain(|qp| {
            self.schedule
                .enqueue(qp.unwrap_or_else(|| objects.gsi_handle()))
        });
        self.schedule.fire_timers(now);
        let mut turn = Turn {
            now,
            budget,
            before_sleep: false,
        };
        for _ in 0..self.schedule.queued().min(VISITS_PER_TURN) {
            if turn.budget > 0
                && let Some(handle) = self.schedule.pop()
                && let Ok(qp) = self.objects.qps.find(handle)
            {
                self.visit(qp, &mut turn);
            }
        }
        match (self.schedule.queued(), turn.budget < budget) {
            (0, _) => Activity::Asleep(self.next_due()),
            (_, true) => Activity::Worked,
            (_, false) => Activity::Watching,
        }
    }

    /// Serves a QP, and then either keeps it in the queue or parks it.
    #[inline]
    fn visit(&mut self, qp: QpId, turn: &mut Turn) {
        let handle = qp.handle();
        let is_watched = self.schedule.is_watched(handle, turn.now);
        if self.objects.qps[qp].send_wake.is_asking() {
            self.set_send_wake(qp, false);
        }
        let progress = self.serve(qp, turn, false);
        if is_watched || progress == Progress::Busy {
            return self.schedule.enqueue(handle);
        }
        // A stalled QP has its timer, and needs no doorbell.
        let asks = progress == Progress::Idle;
        if asks {
            self.set_send_wake(qp, true);
        }
        match self.serve(qp, turn, true) {
            Progress::Stalled(until) => self.schedule.park(handle, Some(until)),
            Progress::Idle if asks && !self.schedule.is_watched(handle, turn.now) => {
                self.schedule.park(handle, None);
            }
            Progress::Idle | Progress::Busy => self.schedule.enqueue(handle),
        }
    }

    #[inline]
    fn serve(&mut self, id: QpId, turn: &mut Turn, before_sleep: bool) -> Progress {
        let budget = turn.budget;
        turn.before_sleep = before_sleep;
        let mut progress = self.backend.serve(&mut self.objects, id, turn);
        let qp = &self.objects.qps[id];
        let is_left_to_the_device = match qp.state() {
            QpState::SQD => (qp.requester.handed_over, qp.requester.offset) == (0, 0),
            QpState::SQE => qp.requester.handed_over == 0,
            QpState::ERR => !self.backend.holds_work(id),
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
