//! Newly registered memory that the daemon has yet to map, so that its first messages meet no
//! page faults.

use std::collections::VecDeque;

use pvrdma_ring::abi::PAGE_SIZE;
use pvrdma_ring::{GuestRam, Readable};

use crate::device::Device;
use crate::objects::MrId;

/// A smaller MR has few faults to save.
const SMALLEST_MR: u64 = 256 << 10;
/// Older ones are then left to their first messages.
const MOST_WAITING: usize = 1024;
/// The most runs of one batch, and the most bytes of one run.
const RUNS_PER_BATCH: usize = 128;
const LONGEST_RUN: u64 = 128 << 10;

/// The key of each MR, and how many of its bytes are done.
#[derive(Default)]
pub(crate) struct Prefaults(VecDeque<(u32, u64)>);

/// Some pages of one MR, to be mapped with no lock held.
pub struct PrefaultBatch {
    pub ram: GuestRam,
    /// The address of a page, and how many adjacent ones start there.
    pub runs: Vec<(u64, usize)>,
    key: u32,
    end: u64,
}

impl Device {
    pub(crate) fn queue_prefault(&mut self, id: MrId) {
        let (mr, waiting) = (&self.objects.mrs[id], &mut self.prefaults.0);
        if mr.is_valid && mr.page_limit * PAGE_SIZE >= SMALLEST_MR {
            if waiting.len() == MOST_WAITING {
                waiting.pop_front();
            }
            waiting.push_back((mr.key, 0));
        }
    }

    /// The same pages come again until [`Self::finish_prefault`].
    pub fn next_prefault(&mut self) -> Option<PrefaultBatch> {
        while !self.objects.is_frozen {
            let &(key, done) = self.prefaults.0.front()?;
            match self.prefault_batch(key, done) {
                None => self.prefaults.0.pop_front(),
                batch => return batch,
            };
        }
        None
    }

    pub fn finish_prefault(&mut self, batch: &PrefaultBatch) {
        if let Some((key, done)) = self.prefaults.0.front_mut()
            && *key == batch.key
        {
            *done = batch.end;
        }
    }

    fn prefault_batch(&self, key: u32, done: u64) -> Option<PrefaultBatch> {
        let ram = &self.objects.ram;
        let mut region = self.objects.mr_with_key(key)?.whole_pages()?;
        region.skip(done);
        let spans = std::iter::from_fn(|| region.next_span::<Readable>(ram, LONGEST_RUN));
        let runs = (spans
            .take(RUNS_PER_BATCH)
            .take_while(|span| !span.is_empty()))
        .map_while(|span| Some((ram.address_of(&span)?, span.len() / PAGE_SIZE as usize)));
        let runs = Vec::from_iter(runs);
        let pages: usize = runs.iter().map(|&(_, count)| count).sum();
        (pages > 0).then(|| PrefaultBatch {
            ram: ram.clone(),
            runs,
            key,
            end: done + pages as u64 * PAGE_SIZE,
        })
    }
}
