//! Watching the pages in which processes mark the send queues that they have posted to.

use std::time::Instant;

use pvrdma_ring::abi::extension::SEND_BITMAP_BITS;
use pvrdma_ring::{BitmapReader, GuestRam, SendBitmap};

use crate::device::Device;
use crate::objects::{ContextId, Objects, QpId};
use crate::schedule::Watch;

/// So many bitmaps stay watched for as long as the device has any other reason to take turns.
const KEPT_WHILE_BUSY: usize = 8;
/// The most words of marks that one turn takes from a bitmap, and the most bitmaps that it reads.
const WORDS_PER_TURN: usize = 2;
const BITMAPS_PER_TURN: usize = 8;
/// With so many QPs waiting, marks are left set, which makes the guest's next posts cheaper.
const ENOUGH_WAITING: usize = 64;

/// A context's send bitmap. It asks for a doorbell unless it is in `Device::watched_bitmaps`.
pub(crate) struct ContextBitmap {
    pub page: u64,
    reader: BitmapReader,
    watch: Watch,
}

impl ContextBitmap {
    pub fn new(ram: &GuestRam, page: u64) -> pvrdma_ring::Result<Self> {
        let mut reader = BitmapReader::default();
        reader.wake.ask(SendBitmap::at(ram, page)?.wake);
        Ok(Self {
            page,
            reader,
            watch: Watch::default(),
        })
    }

    /// See [`WakeRequest::continue_from`](pvrdma_ring::handshake::WakeRequest::continue_from).
    pub fn renew_token(&mut self, ram: &GuestRam, token: u32) -> pvrdma_ring::Result<()> {
        self.reader.wake.continue_from(token);
        self.reader.wake.ask(SendBitmap::at(ram, self.page)?.wake);
        Ok(())
    }
}

impl Objects {
    /// The QP's context, if that has a send bitmap.
    #[inline]
    pub(crate) fn bitmap_owner(&self, qp: QpId) -> Option<ContextId> {
        (self.qps[qp].context).filter(|&context| self.contexts[context].send_bitmap.is_some())
    }
}

impl Device {
    /// A send doorbell has rung for one of the context's QPs.
    pub(crate) fn watch_bitmap(&mut self, context: ContextId, now: Instant) {
        let Objects { contexts, ram, .. } = &mut self.objects;
        if let Some(state) = &mut contexts[context].send_bitmap
            && let Ok(bitmap) = SendBitmap::at(ram, state.page)
        {
            if state.reader.wake.is_asking() {
                state.reader.wake.withdraw(bitmap.wake);
                self.watched_bitmaps.push_front(context);
            }
            state.watch.start(now + self.schedule.linger());
        }
    }

    /// Queues the QPs that are marked, and lets go of the bitmaps that have been empty for long.
    #[inline]
    pub(crate) fn read_bitmaps(&mut self, now: Instant) {
        let count = self.watched_bitmaps.len();
        for _ in 0..count.min(BITMAPS_PER_TURN) {
            if self.schedule.waiting_promptly() < ENOUGH_WAITING
                && let Some(context) = self.watched_bitmaps.pop_front()
                && self.read_bitmap(context, count <= KEPT_WHILE_BUSY, now)
            {
                self.watched_bitmaps.push_back(context);
            }
        }
    }

    /// Returns whether it stays watched. One that has left guest RAM is never read again.
    #[inline]
    fn read_bitmap(&mut self, context: ContextId, is_kept: bool, now: Instant) -> bool {
        let (objects, schedule) = (&mut self.objects, &mut self.schedule);
        let Some(state) = &mut objects.contexts[context].send_bitmap else {
            return false;
        };
        let Ok(bitmap) = SendBitmap::at(&objects.ram, state.page) else {
            return false;
        };
        for _ in 0..WORDS_PER_TURN {
            let Some(marks) = state.reader.take(&bitmap) else {
                break;
            };
            state.watch.note_work(|| now + schedule.linger());
            let sharing = |bit| (bit..objects.qps.end()).step_by(SEND_BITMAP_BITS as usize);
            for id in marks.flat_map(sharing).flat_map(|qp| objects.qps.find(qp)) {
                // A process can set any bit, but speaks only for its own QPs.
                let qp = &objects.qps[id];
                if qp.context == Some(context) {
                    qp.send.prefetch(&objects.ram, 0, 128);
                    schedule.announce(id.handle(), now);
                }
            }
        }
        let is_needed = state.watch.is_on(now) || (is_kept && schedule.queued() > 0);
        if is_needed || !state.reader.try_to_sleep(&bitmap) {
            return true;
        }
        state.watch.end();
        false
    }
}
