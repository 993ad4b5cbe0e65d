//! Stores to saved state, in an order that a crash between any two cannot spoil.
//!
//! A store fails only if the guest has given up the page, which costs it nothing but its own state.

use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::compiler_fence;

use pvrdma_ring::GuestRam;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::format::{Change, JOURNAL_BYTES, JOURNAL_OFFSET};
use crate::error::{Error, Result, require};

/// One store, after all that came before and before all that follow.
#[inline(always)]
pub(super) fn store(ram: &GuestRam, address: u64, value: u32) {
    if let Ok(word) = ram.word(address) {
        word.store(value, Release);
    }
    compiler_fence(SeqCst);
}

#[inline(always)]
pub(super) fn store_double(ram: &GuestRam, address: u64, value: u64) {
    if let Ok(word) = (ram.span_mut(address, 8)).and_then(|mut span| span.double_word(0)) {
        word.store(value, Release);
    }
    compiler_fence(SeqCst);
}

/// Changes that are to happen all together or not at all.
#[derive(Default)]
pub(super) struct Transaction(Vec<u8>);

impl Transaction {
    pub fn stage(&mut self, address: u64, value: &(impl IntoBytes + Immutable + ?Sized)) {
        let change = Change {
            address,
            len: size_of_val(value) as u32,
            reserved: 0,
        };
        self.0.extend_from_slice(change.as_bytes());
        self.0.extend_from_slice(value.as_bytes());
        debug_assert!(self.0.len() <= JOURNAL_BYTES);
    }

    /// Writes the changes to the journal of the state at `root`, and then to their places.
    pub fn commit(&mut self, ram: &GuestRam, root: u64) {
        let journal = root + JOURNAL_OFFSET;
        if !self.0.is_empty() && ram.write(journal + 8, &self.0[..]).is_ok() {
            store(ram, journal, self.0.len() as u32);
            let _ = apply(ram, &self.0);
            store(ram, journal, 0);
        }
        self.0.clear();
    }
}

/// Finishes the transaction that a crash has interrupted, if any.
pub(super) fn replay(ram: &GuestRam, root: u64) -> Result<()> {
    let journal = root + JOURNAL_OFFSET;
    let len = ram.read::<u32>(journal)? as usize;
    require(len <= JOURNAL_BYTES, "the journal is too long")?;
    let mut changes = vec![0; len];
    ram.span(journal + 8, len as u64)?.read_bytes(&mut changes);
    apply(ram, &changes)?;
    store(ram, journal, 0);
    Ok(())
}

fn apply(ram: &GuestRam, mut changes: &[u8]) -> Result<()> {
    const CUT_SHORT: Error = Error::Invalid("the journal is cut short");
    while !changes.is_empty() {
        let (change, rest) = Change::read_from_prefix(changes).map_err(|_| CUT_SHORT)?;
        let (bytes, later) = (rest.split_at_checked(change.len as usize)).ok_or(CUT_SHORT)?;
        ram.write(change.address, bytes)?;
        changes = later;
    }
    Ok(())
}
