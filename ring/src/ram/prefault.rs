//! Mapping a guest's pages into the daemon's page tables before a copy has to.

use std::os::unix::fs::MetadataExt;

use super::{GuestRam, Readable};
use crate::abi::PAGE_SIZE;

const PAGE: usize = PAGE_SIZE as usize;
const PAGES_PER_CALL: usize = 64;

impl GuestRam {
    /// Whether the kernel says which pages of the guest's files exist. To a process that could not
    /// open a file for writing, it says that all do.
    pub fn shows_existing_pages(&self) -> bool {
        // SAFETY: this call has no argument, and cannot fail.
        let user = unsafe { libc::geteuid() };
        self.mappings().all(|mapping| {
            let file = mapping
                .file_offset()
                .map(|backing| backing.file().metadata());
            matches!(file, Some(Ok(file)) if file.uid() == user || file.mode() & 0o222 == 0o222)
        })
    }

    /// Maps those of `count` adjacent pages that exist, and allocates none. A failure only leaves
    /// the work to the first access. See [`Self::shows_existing_pages`].
    pub fn prefault(&self, address: u64, count: usize) {
        let Ok(mut rest) = self.span_up_to::<Readable>(address, (count * PAGE) as u64) else {
            return;
        };
        while rest.len >= PAGE {
            let (pages, later) = rest.split_at(PAGES_PER_CALL * PAGE);
            let exists = &mut [0; PAGES_PER_CALL][..pages.len / PAGE];
            // SAFETY: the pages are mapped, and `exists` has a byte for each.
            if unsafe {
                libc::mincore(pages.start.cast(), exists.len() * PAGE, exists.as_mut_ptr())
            } != 0
            {
                return;
            }
            let mut start = pages.start;
            for run in exists.chunk_by(|x, y| x & 1 == y & 1) {
                if run[0] & 1 != 0 {
                    // SAFETY: this advice changes no contents and no rights.
                    unsafe {
                        libc::madvise(start.cast(), run.len() * PAGE, libc::MADV_POPULATE_READ)
                    };
                }
                start = start.wrapping_add(run.len() * PAGE);
            }
            rest = later;
        }
    }
}
