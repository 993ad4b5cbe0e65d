//! How the bytes of a long message move: past the caches or not, and under the locks or after them.
//!
//! A copy that is to run with no lock is only planned. It is always a slice before the last, so the
//! protocol needs no other step: the message's last bytes, its checks for lost memory and its
//! completions follow in the QP's next turn, under both locks.

use std::cell::{Cell, OnceCell, RefCell};

use pvrdma_ring::abi::{SendHeader, Sge};
use pvrdma_ring::{CopyPlan, GuestRam, PinnableRam, Readable, Stores, StreamingStores, Writable};

use super::Turn;
use super::copy::{Cursor, Fault, Payload, copy, for_each_piece};
use super::message::{Op, Request};
use super::requester::Requester;
use super::work::{SendWork, is_inline, is_local};
use crate::limits::MAX_SGES;
use crate::objects::Objects;

/// What a planned copy leaves for the message's last slice.
pub(super) const TAIL_BYTES: u32 = 64;
/// Shorter messages always go through the caches, where their receiver soon wants them.
const LONG_BYTES: u32 = 64 << 10;
/// A buffer is taken to have left the caches once the guest has moved this many MiB since.
const CACHED_MEBIBYTES: u16 = 32;
const HISTORY_BITS: u32 = 12;

type History = [Cell<u16>; 1 << HISTORY_BITS];

#[derive(Default)]
pub(crate) struct LargeCopies {
    /// The same map as `Objects::ram`.
    pub ram: PinnableRam,
    /// While a worker allows it: slices of so many bytes or more are planned.
    pub unlocked_from: Option<u32>,
    /// The daemon is about to stop, so no more writes are copied ahead.
    pub is_stopping: bool,
    /// The request under way is one of those.
    is_planning: Cell<bool>,
    pub plan: RefCell<CopyPlan>,
    /// By a hash of a buffer's address: until when it counts as cached. Buffers that collide seem
    /// cached too, which costs only the gain of streaming.
    cached_until: OnceCell<Box<History>>,
}

impl LargeCopies {
    pub fn set_ram(&mut self, ram: GuestRam) {
        self.ram = PinnableRam::new(ram);
    }

    #[inline]
    pub(super) fn would_plan(&self, bytes: u32) -> bool {
        self.unlocked_from
            .is_some_and(|least| bytes >= least && bytes > TAIL_BYTES)
    }

    #[inline]
    pub fn is_planned(&mut self) -> bool {
        self.plan.get_mut().is_begun()
    }
}

impl Objects {
    /// Returns once no copy that was planned earlier touches this guest's memory. Whatever ends an
    /// access to it calls this first. Such a copy is one slice, and needs no lock to end.
    #[inline]
    pub fn await_copies(&self) {
        if self.copies.ram.is_pinned() {
            self.copies.plan.borrow_mut().run();
            while self.copies.ram.is_pinned() {
                std::thread::yield_now();
            }
        }
    }

    /// A dirty log takes the release of the lock for the end of all stores.
    #[inline]
    pub(super) fn takes_unlocked_stores(&self) -> bool {
        self.ram.store_log().is_none()
    }

    /// A hint, since the guest can change its WQE: whether the oldest one of a QP is so long.
    #[inline]
    pub(crate) fn next_send_exceeds(&mut self, handle: u32, bytes: u64) -> bool {
        let length = |objects: &mut Self| {
            let id = objects.qps.find(handle).ok()?;
            let qp = &mut objects.qps[id];
            let slot = qp.send.peek(&objects.ram).ok()??;
            let header: SendHeader = slot.read(0).ok()?;
            let has_sges = !is_inline(&header, qp) && !is_local(header.opcode);
            let count = if has_sges { header.num_sge as usize } else { 0 };
            let offsets =
                (0..count.min(MAX_SGES)).map(|n| size_of_val(&header) + n * size_of::<Sge>());
            let sges = offsets.map_while(|offset| slot.read::<Sge>(offset).ok());
            Some(sges.map(|sge| u64::from(sge.length)).sum::<u64>())
        };
        length(self).is_some_and(|length| length > bytes)
    }

    /// The entry of the history for a buffer of this guest, and the guest's traffic so far in MiB.
    #[inline]
    fn history_of(&self, buffer: &Sge) -> (&Cell<u16>, u16) {
        let fresh = || Box::new([const { Cell::new(0) }; 1 << HISTORY_BITS]);
        let hash = (buffer.addr ^ u64::from(buffer.lkey)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let traffic = self.counters.bytes_sent + self.counters.bytes_received;
        let history = self.copies.cached_until.get_or_init(fresh);
        (
            &history[(hash >> (64 - HISTORY_BITS)) as usize],
            (traffic >> 20) as u16,
        )
    }

    /// For a message of `bytes`, by a guess at whether its `buffer` is in a cache.
    #[inline]
    pub(super) fn stores_for(&self, buffer: &Sge, bytes: u32) -> Stores {
        let is_cached = bytes < LONG_BYTES || {
            let (until, now) = self.history_of(buffer);
            (1..=CACHED_MEBIBYTES).contains(&until.get().wrapping_sub(now))
        };
        if is_cached {
            Stores::Cached
        } else {
            Stores::Streamed
        }
    }

    #[inline]
    pub(super) fn note_written(&self, buffer: &Sge, bytes: u32) {
        if bytes < LONG_BYTES {
            return;
        }
        let (until, now) = self.history_of(buffer);
        // Other workers read this line.
        if until.get() != now.wrapping_add(CACHED_MEBIBYTES) {
            until.set(now.wrapping_add(CACHED_MEBIBYTES));
        }
    }

    /// Copies the slice that `request` names, or plans to. This device is its responder.
    #[inline(always)]
    pub(super) fn transfer(
        &self,
        request: &Request,
        payload: Payload<'_>,
        source: Cursor<'_, Readable>,
        target: Cursor<'_, Writable>,
    ) -> Result<(), Fault> {
        match payload {
            Payload::Registered { owner, .. }
                if request.total >= LONG_BYTES
                    || owner.unwrap_or(self).copies.is_planning.get() =>
            {
                self.transfer_large(request, owner.unwrap_or(self), source, target)
            }
            _ => copy(source, target, request.len, request.is_last()),
        }
    }

    #[inline(never)]
    fn transfer_large(
        &self,
        request: &Request,
        requester: &Self,
        mut source: Cursor<'_, Readable>,
        mut target: Cursor<'_, Writable>,
    ) -> Result<(), Fault> {
        let (from, to) = match request.op {
            Op::Read { .. } => (self, requester),
            _ => (requester, self),
        };
        let buffer = target.first_sge();
        let stores = buffer.map_or(Stores::Cached, |buffer| {
            to.stores_for(buffer, request.total)
        });
        if let Some(buffer) = buffer.filter(|_| request.is_last()) {
            to.note_written(buffer, request.total);
        }
        if requester.copies.is_planning.get() && to.takes_unlocked_stores() {
            let mut plan = requester.copies.plan.borrow_mut();
            plan.begin(&from.copies.ram, &to.copies.ram);
            let push = |from, to| plan.push(from, &to, stores);
            let planned = for_each_piece(&mut source, &mut target, request.len, push);
            return planned.inspect_err(|_| plan.clear());
        }
        let mut left = request.len;
        if stores == Stores::Streamed && left > TAIL_BYTES {
            let bulk = left - if request.is_last() { TAIL_BYTES } else { 0 };
            let mut stores = StreamingStores::default();
            let stream = |from, mut to| _ = stores.copy(from, &mut to);
            for_each_piece(&mut source, &mut target, bulk, stream)?;
            left -= bulk;
        }
        copy(source, target, left, request.is_last())
    }
}

impl Requester<'_> {
    /// Gets the reply to `request` from a device of this daemon, which `respond` calls. If the
    /// worker wants it so, the copy is only planned, and the turn is spent so that it comes next.
    #[inline(always)]
    pub fn with_unlocked_copy<T>(
        &mut self,
        work: &SendWork,
        request: &mut Request,
        turn: &mut Turn,
        respond: impl FnOnce(&mut Self, &Request) -> T,
    ) -> T {
        let plans = self.copies.would_plan(request.len) && work.inline_data().is_none();
        if plans && request.is_last() {
            request.len -= TAIL_BYTES;
        }
        self.copies.is_planning.set(plans);
        let reply = respond(self, request);
        if self.copies.is_planning.take() && self.copies.is_planned() {
            turn.budget = 0;
        }
        reply
    }
}
