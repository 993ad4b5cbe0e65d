//! What only a guest does: its half of the handshakes, and writing page directories.
//!
//! For the rings themselves a guest uses the same [`Producer`](crate::Producer) and
//! [`Consumer`](crate::Consumer) as the device, from the other end.

use crate::abi::extension::ARM_SOLICITED_ONLY;
use crate::abi::{ADDRESSES_PER_PAGE, MAX_PAGES};
use crate::handshake::Word;
use crate::{Error, GuestRam, Result};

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
