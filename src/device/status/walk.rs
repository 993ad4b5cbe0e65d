//! Visiting all of a device's QPs or CQs without holding its lock for long.

use std::time::Instant;

use pvrdma_backend::{Objects, Table};

use crate::device::{Device, State};
use crate::inspection::Pace;

/// About how many words of guest memory are read under one hold of the lock.
pub(super) const READS_PER_SLICE: usize = 512;
/// Passing over so many unused handles counts as one read.
const HANDLES_PER_READ: u32 = 16;

impl Device {
    /// `visit` gets each handle of `table`, and returns what it read. None if the device is frozen.
    pub(super) fn walk<T>(
        &self,
        pace: &mut dyn Pace,
        table: fn(&Objects) -> &Table<T>,
        mut visit: impl FnMut(&State, u32, Instant) -> usize,
    ) -> Option<()> {
        let mut handle = 0;
        loop {
            let state = self.state.lock();
            if state.objects.frozen {
                return None;
            }
            let (table, now, mut reads) = (table(&state.objects), pace.now(), 0);
            let end = if table.is_empty() { 0 } else { table.end() };
            while handle < end && reads < READS_PER_SLICE {
                reads += match table.get(handle) {
                    Some(_) => visit(&state, handle, now),
                    None => usize::from(handle % HANDLES_PER_READ == 0),
                };
                handle += 1;
            }
            drop(state);
            pace.slice_ended(now, handle >= end);
            if handle >= end {
                return Some(());
            }
        }
    }
}
