//! The ranges of guest memory that the VMM has shared.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, ensure};
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::vfio_user::{DmaMap, DmaUnmap, Permissions, UnmapFlags};
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionMmap,
};

/// Each costs a descriptor and a mapping.
pub(super) const MAX_RANGES: usize = 512;

#[derive(Default)]
pub(super) struct Ranges(GuestMemoryMmap);

impl Ranges {
    pub fn ram(&self) -> GuestRam {
        GuestRam::new(self.0.clone())
    }

    /// ROMs and other devices' memory come too, without a file or read-only. They are left out.
    pub fn map(&mut self, range: DmaMap, file: Option<OwnedFd>) -> anyhow::Result<()> {
        let Some(file) = file.filter(|_| range.permissions.contains(Permissions::all())) else {
            return Ok(());
        };
        ensure!(
            self.0.num_regions() < MAX_RANGES,
            "{MAX_RANGES} ranges are mapped already"
        );
        let file = File::from(file);
        let metadata = file.metadata()?;
        // Touching a mapping beyond the end of its file would kill the daemon.
        let end = range.file_offset.checked_add(range.size);
        ensure!(
            metadata.is_file() && end.is_some_and(|end| end <= metadata.len()),
            "it does not lie within a regular file"
        );
        let region = GuestRegionMmap::from_range(
            GuestAddress(range.address),
            range.size.try_into()?,
            Some(FileOffset::new(file, range.file_offset)),
        )?;
        self.0 = self.0.insert_region(Arc::new(region))?;
        Ok(())
    }

    /// Removes every range within the given one, which may not cut through any.
    pub fn unmap(&mut self, range: DmaUnmap) -> anyhow::Result<()> {
        if range.flags == UnmapFlags::ALL {
            *self = Self::default();
            return Ok(());
        }
        ensure!(range.flags.is_empty(), "dirty pages are not tracked");
        let last = range.size.checked_sub(1);
        let last = last.and_then(|last| range.address.checked_add(last));
        let last = last.context("it is empty, or wraps around")?;
        let mut remaining = self.0.clone();
        for region in self.0.iter() {
            let (start, end) = (region.start_addr(), region.last_addr());
            if start.0 <= last && end.0 >= range.address {
                ensure!(
                    start.0 >= range.address && end.0 <= last,
                    "it is only a part of what was mapped"
                );
                remaining = remaining.remove_region(start, region.len())?.0;
            }
        }
        self.0 = remaining;
        Ok(())
    }
}
