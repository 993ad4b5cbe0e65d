//! What only a guest does: its half of the handshakes, and writing page directories.
//!
//! For the rings themselves a guest uses the same [`Producer`](crate::Producer) and
//! [`Consumer`](crate::Consumer) as the device, from the other end.

use crate::abi::extension::ARM_SOLICITED_ONLY;
use crate::abi::{ADDRESSES_PER_PAGE, MAX_PAGES};
use crate::handshake::Word;
use crate::{Entry, Error, GuestRam, Result, Ring};

/// The guest's record of a wake word.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ringer {
    last_rung: u32,
}

impl Ringer {
    /// Called after posting. True if the doorbell must be rung.
    #[inline]
    pub fn after_post<W: Word>(&mut self, wake: &W) -> bool {
        W::full_fence();
        self.claim(wake)
    }

    /// True once for each token. Enough by itself where a late doorbell does no harm.
    #[inline]
    pub fn claim<W: Word>(&mut self, wake: &W) -> bool {
        let token = wake.get();
        token != 0 && std::mem::replace(&mut self.last_rung, token) != token
    }
}

/// Called after posting to a queue that has a send bitmap. True if the post must be marked there.
#[inline]
pub fn is_unwatched<W: Word>(wake: &W) -> bool {
    W::full_fence();
    wake.get() != 0
}

/// The guest's record of a CQ's arm words.
#[derive(Clone, Copy, Debug, Default)]
pub struct Armer {
    request: u32,
}

impl Armer {
    /// Asks for one event. The caller must then poll the CQ once more.
    #[inline]
    pub fn arm<W: Word>(&mut self, arm: &W, fired: &W, solicited_only: bool) {
        let armed_for_any = self.request & ARM_SOLICITED_ONLY == 0 && fired.get() != self.request;
        let next = (self.request | ARM_SOLICITED_ONLY).wrapping_add(1);
        self.request = next | u32::from(solicited_only && !armed_for_any);
        arm.set(self.request);
        W::full_fence();
    }
}

/// Readies a zeroed ring to take over from one whose oldest entry has the number `head`.
///
/// A stamp of 0 is that of entry `u32::MAX`, which the last slot must not seem to hold.
pub fn prepare_successor<T: Entry>(ram: &GuestRam, ring: &Ring<T>, head: u32) -> Result<()> {
    ram.write(ring.slot_address(u32::MAX) + T::STAMP as u64, &head)
}

/// Copies `count` entries, from number `first` on, to their slots in a ring of the same stride.
pub fn copy_entries<T: Entry>(
    ram: &GuestRam,
    from: &Ring<T>,
    to: &Ring<T>,
    first: u32,
    count: u32,
) -> Result<()> {
    for number in (0..count).map(|ahead| first.wrapping_add(ahead)) {
        let mut slot = ram.span_mut(to.slot_address(number), to.stride().into())?;
        slot.copy_from(from.slot(ram, number)?);
    }
    Ok(())
}

/// How many table pages a directory of `pages` pages needs.
pub fn table_count(pages: usize) -> usize {
    pages.div_ceil(ADDRESSES_PER_PAGE as usize)
}

/// Lists `pages` at `directory`, through the pages at `tables`.
pub fn write_directory(
    ram: &GuestRam,
    directory: u64,
    tables: &[u64],
    pages: &[u64],
) -> Result<()> {
    if tables.len() != table_count(pages.len()) || pages.len() as u64 > MAX_PAGES {
        return Err(Error::PageCount(pages.len() as u64));
    }
    ram.write(directory, tables)?;
    for (table, listed) in tables.iter().zip(pages.chunks(ADDRESSES_PER_PAGE as usize)) {
        ram.write(*table, listed)?;
    }
    Ok(())
}
