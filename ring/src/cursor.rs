//! The two ends of a ring. Each keeps its own counts, and never reads them back from the guest.

use std::sync::atomic::Ordering::Release;

use crate::{Entry, Error, GuestRam, Layout, Result, Ring, Span};
use getset::Getters;

/// The reading end. Entries are first taken, then retired, which hands their slots back.
#[derive(Clone, Debug, Getters)]
pub struct Consumer<T> {
    #[getset(get = "pub")]
    ring: Ring<T>,
    taken: u32,
    retired: u32,
    /// The stock tail as last read, made free-running.
    known_tail: u32,
}

impl<T: Entry> Consumer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        Self::starting_at(ring, 0)
    }

    /// An end that has already retired `count` entries.
    pub fn starting_at(ring: Ring<T>, count: u32) -> Self {
        Self {
            ring,
            taken: count,
            retired: count,
            known_tail: count,
        }
    }

    /// Goes on where an earlier end had retired `count` entries.
    pub fn resume_at(&mut self, count: u32) {
        (self.taken, self.retired, self.known_tail) = (count, count, count);
    }

    /// Goes on in a stamped ring that has a copy of every entry which is not retired.
    pub fn move_to(&mut self, ring: Ring<T>) {
        self.ring = ring;
    }

    /// The number of the next entry to be taken.
    #[inline]
    pub fn position(&self) -> u32 {
        self.taken
    }

    /// Entries taken but not yet retired.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.taken.wrapping_sub(self.retired)
    }

    /// The slot of the next entry, if the producer has published it.
    #[inline(always)]
    pub fn peek<'a>(&mut self, ram: &'a GuestRam) -> Result<Option<Span<'a>>> {
        match self.ring.layout() {
            Layout::Stamped if self.in_flight() == self.ring.entries() => Ok(None),
            Layout::Stamped => self.stamped(ram, self.taken),
            Layout::Stock => {
                if self.known_tail == self.taken {
                    self.known_tail = self.stock_tail(ram)?;
                }
                (self.known_tail != self.taken)
                    .then(|| self.ring.slot(ram, self.taken))
                    .transpose()
            }
        }
    }

    /// Like [`Self::peek`], for the entry that is `ahead` places past the next.
    #[inline]
    pub fn peek_ahead<'a>(&mut self, ram: &'a GuestRam, ahead: u32) -> Result<Option<Span<'a>>> {
        let n = self.taken.wrapping_add(ahead);
        match self.ring.layout() {
            _ if ahead >= self.ring.entries() - self.in_flight() => Ok(None),
            Layout::Stamped => self.stamped(ram, n),
            Layout::Stock => {
                if !self.is_published(ram, ahead) {
                    self.known_tail = self.stock_tail(ram)?;
                }
                (self
                    .is_published(ram, ahead)
                    .then(|| self.ring.slot(ram, n)))
                .transpose()
            }
        }
    }

    /// A hint: whether the entry that is `ahead` places past the next is there already.
    #[inline]
    pub fn is_published(&self, ram: &GuestRam, ahead: u32) -> bool {
        match self.ring.layout() {
            Layout::Stamped => matches!(
                self.stamped(ram, self.taken.wrapping_add(ahead)),
                Ok(Some(_))
            ),
            Layout::Stock => self.known_tail.wrapping_sub(self.taken) > ahead,
        }
    }

    /// Starts fetching the first `bytes` of the entry that is `ahead` places past the next.
    ///
    /// A slot that the producer has not touched is still in this core's cache, so it costs little.
    #[inline]
    pub fn prefetch(&self, ram: &GuestRam, ahead: u32, bytes: usize) {
        if let Ok(slot) = self.ring.slot(ram, self.taken.wrapping_add(ahead)) {
            (0..bytes)
                .step_by(64)
                .for_each(|offset| slot.prefetch(offset));
        }
    }

    /// Moves past the entry that [`Self::peek`] returned.
    #[inline]
    pub fn take(&mut self) {
        self.taken = self.taken.wrapping_add(1);
    }

    /// Hands the oldest `count` slots that were taken back to the producer.
    #[inline]
    pub fn retire(&mut self, ram: &GuestRam, count: u32) -> Result<()> {
        self.retired = self.retired.wrapping_add(count.min(self.in_flight()));
        ram.word(self.ring.head_address())?
            .store(self.retired & self.ring.counter_mask(), Release);
        Ok(())
    }

    /// Entries published but not yet taken.
    pub fn waiting(&self, ram: &GuestRam) -> Result<u32> {
        if self.ring.layout() == Layout::Stock {
            return Ok(self.stock_tail(ram)?.wrapping_sub(self.taken));
        }
        // Stamps are published in order, so the valid ones are a prefix.
        let (mut at_least, mut at_most) = (0, self.ring.entries() - self.in_flight());
        while at_least < at_most {
            let middle = at_least + (at_most - at_least) / 2;
            match self.stamped(ram, self.taken.wrapping_add(middle))? {
                Some(_) => at_least = middle + 1,
                None => at_most = middle,
            }
        }
        Ok(at_least)
    }

    /// The fixed parts of all entries that are published and not retired, oldest first.
    pub fn outstanding<'a>(
        &'a self,
        ram: &'a GuestRam,
    ) -> Result<impl ExactSizeIterator<Item = Result<T>> + 'a> {
        let count = self.in_flight() + self.waiting(ram)?;
        Ok((0..count).map(move |n| self.ring.slot(ram, self.retired.wrapping_add(n))?.read(0)))
    }

    /// Forgets everything that was posted, as a move to RESET does.
    pub fn discard(&mut self, ram: &GuestRam) -> Result<()> {
        match self.ring.layout() {
            Layout::Stamped => {
                self.taken = self.taken.wrapping_add(self.waiting(ram).unwrap_or(0));
                self.retire(ram, self.in_flight())
            }
            // The stock guest zeroes both counters itself.
            Layout::Stock => {
                (self.taken, self.retired, self.known_tail) = (0, 0, 0);
                Ok(())
            }
        }
    }

    #[inline]
    fn stamped<'a>(&self, ram: &'a GuestRam, n: u32) -> Result<Option<Span<'a>>> {
        let slot = self.ring.slot(ram, n)?;
        Ok((slot.load_acquire(T::STAMP)? == n.wrapping_add(1)).then_some(slot))
    }

    fn stock_tail(&self, ram: &GuestRam) -> Result<u32> {
        let mask = self.ring.counter_mask();
        let tail = ram
            .span(self.ring.stock_tail_address(), 4)?
            .load_acquire(0)?;
        let used = tail.wrapping_sub(self.retired) & mask;
        if tail > mask || used > self.ring.entries() || used < self.in_flight() {
            return Err(Error::Counter(tail));
        }
        Ok(self.retired.wrapping_add(used))
    }
}

/// The writing end.
#[derive(Clone, Debug, Getters)]
pub struct Producer<T> {
    #[getset(get = "pub")]
    ring: Ring<T>,
    published: u32,
    /// The consumer's head as last read, made free-running.
    known_head: u32,
}

impl<T: Entry> Producer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        Self::starting_at(ring, 0)
    }

    /// An end whose first `count` entries are already published and retired.
    pub fn starting_at(ring: Ring<T>, count: u32) -> Self {
        Self {
            ring,
            published: count,
            known_head: count,
        }
    }

    /// Goes on where an earlier end had published `count` entries, any of which may still wait.
    pub fn resume_at(&mut self, count: u32) {
        (self.published, self.known_head) = (count, count.wrapping_sub(self.ring.entries()));
    }

    /// After [`Self::resume_at`], moves past the next entry if the earlier end has published that too.
    pub fn skip_if_published(&mut self, ram: &GuestRam) -> Result<bool> {
        let next = self.published.wrapping_add(1);
        let is_published = self
            .ring
            .slot(ram, self.published)?
            .load_acquire(T::STAMP)?
            == next;
        if is_published {
            self.resume_at(next);
        }
        Ok(is_published)
    }

    /// Goes on in a stamped ring, and leaves room there for the last `unconsumed` entries.
    pub fn move_to(&mut self, ring: Ring<T>, unconsumed: u32) {
        (self.ring, self.known_head) = (ring, self.published.wrapping_sub(unconsumed));
    }

    /// The number of the next entry to be published.
    #[inline]
    pub fn position(&self) -> u32 {
        self.published
    }

    /// Entries that the consumer has not retired, by its head as it is now.
    pub fn unconsumed(&self, ram: &GuestRam) -> Result<u32> {
        let mask = self.ring.counter_mask();
        let head = ram.span(self.ring.head_address(), 4)?.load_acquire(0)?;
        let used = self.published.wrapping_sub(head) & mask;
        if head > mask || used > self.ring.entries() {
            return Err(Error::Counter(head));
        }
        Ok(used)
    }

    /// Starts taking back the first `bytes` of the slot `ahead` places past the next, which the
    /// consumer has had in its cache since the last lap.
    #[inline]
    pub fn prefetch(&self, ram: &GuestRam, ahead: u32, bytes: usize) {
        if let Ok(slot) = self.ring.slot(ram, self.published.wrapping_add(ahead)) {
            (0..bytes)
                .step_by(64)
                .for_each(|offset| slot.prefetch_for_write(offset));
        }
    }

    /// Publishes an entry made of `header` and the bytes of `body`, or fails with [`Error::Full`].
    #[inline(always)]
    pub fn push(&mut self, ram: &GuestRam, mut header: T, body: &[u8]) -> Result<()> {
        if self.published.wrapping_sub(self.known_head) == self.ring.entries() {
            let unconsumed = self.unconsumed(ram)?;
            if unconsumed == self.ring.entries() {
                return Err(Error::Full);
            }
            self.known_head = self.published.wrapping_sub(unconsumed);
        }
        let mut slot = ram.span_mut(
            self.ring.slot_address(self.published),
            self.ring.stride().into(),
        )?;
        let signal = match self.ring.layout() {
            Layout::Stock => ram.word(self.ring.stock_tail_address())?,
            Layout::Stamped => {
                // Until the entry is whole, its stamp must be anything but the awaited one.
                header.as_mut_bytes()[T::STAMP..][..4]
                    .copy_from_slice(&self.published.to_ne_bytes());
                slot.word(T::STAMP)?
            }
        };
        if !body.is_empty() {
            slot.write(size_of::<T>(), body)?;
        }
        slot.write(0, &header)?;
        self.published = self.published.wrapping_add(1);
        signal.store(self.published & self.ring.counter_mask(), Release);
        Ok(())
    }
}
