//! Mapping a guest's pages into the daemon's page tables before a copy has to.

use std::os::unix::fs::MetadataExt;

use super::{FAULT_AROUND, GuestRam, Readable};
use crate::abi::PAGE_SIZE;

const PAGE: usize = PAGE_SIZE as usize;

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

    /// Maps those of `count` adjacent pages that exist, and allocates none. What it leaves out, the
    /// first access does. See [`Self::shows_existing_pages`].
    pub fn prefault(&self, address: u64, count: usize) {
        let Ok(mut rest) = self.span_up_to::<Readable>(address, (count * PAGE) as u64) else {
            return;
        };
        while rest.len >= PAGE {
            let (first, mut exists) = (rest.start.cast(), 0u8);
            // SAFETY: the page is mapped, and `exists` is the byte for it.
            if unsafe { libc::mincore(first, PAGE, &raw mut exists) } == 0 && exists & 1 != 0 {
                // SAFETY: this advice changes no contents and no rights.
                unsafe { libc::madvise(first, PAGE, libc::MADV_POPULATE_READ) };
            }
            rest = rest.split_at(FAULT_AROUND - first.addr() % FAULT_AROUND).1;
        }
    }
}
