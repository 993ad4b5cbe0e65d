//! The ranges of guest memory that the VMM has shared.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use nix::sys::statfs::{HUGETLBFS_MAGIC, fstatfs};
use pvrdma_ring::abi::PAGE_SIZE;
use pvrdma_ring::abi::vfio_user::{DmaMap, DmaUnmap, Permissions, UnmapFlags};
use pvrdma_ring::{GuestRam, PartialMapping};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use super::handover::{Files, format};

/// Each costs a descriptor and a mapping.
pub(super) const MAX_RANGES: usize = 512;

/// Sorted by address, and apart.
#[derive(Default)]
pub(super) struct Ranges(Vec<PartialMapping>);

impl Ranges {
    pub fn ram(&self) -> GuestRam {
        let is_whole = |window: &&PartialMapping| window.bytes.len() == window.mapping.size();
        let regions = self.0.iter().filter(is_whole).filter_map(|window| {
            GuestRegionMmap::with_arc(window.mapping.clone(), GuestAddress(window.address))
        });
        // Sorted ranges are refused only if there are none.
        let memory = GuestMemoryMmap::from_regions(regions.collect()).unwrap_or_default();
        let parts = self.0.iter().filter(|window| !is_whole(window));
        GuestRam::new(memory).with_windows(parts.cloned())
    }

    /// ROMs and other devices' memory come too, without a file or read-only. They are left out.
    pub fn map(&mut self, range: DmaMap, file: Option<OwnedFd>) -> anyhow::Result<()> {
        let Some(file) = file.filter(|_| range.permissions.contains(Permissions::all())) else {
            return Ok(());
        };
        ensure!(
            self.0.len() < MAX_RANGES,
            "{MAX_RANGES} ranges are mapped already"
        );
        ensure!(
            (range.address | range.size | range.file_offset).is_multiple_of(PAGE_SIZE),
            "it is not made of whole pages"
        );
        let place = self.overlapping(&addresses(range.address, range.size)?);
        ensure!(place.is_empty(), "it overlaps another");
        crate::limits::check_spare()?;
        self.0.insert(place.start, open_window(range, file.into())?);
        Ok(())
    }

    /// Removes every range within the given one, which may not cut through any.
    pub fn unmap(&mut self, range: DmaUnmap) -> anyhow::Result<()> {
        if range.flags == UnmapFlags::ALL {
            self.0.clear();
            return Ok(());
        }
        ensure!(range.flags.is_empty(), "dirty pages are not tracked");
        let gone = addresses(range.address, range.size)?;
        let places = self.overlapping(&gone);
        let is_within =
            |window: &PartialMapping| window.address >= gone.start && end(window) <= gone.end;
        ensure!(
            self.0[places.clone()].iter().all(is_within),
            "it is only a part of what was mapped"
        );
        self.0.drain(places);
        Ok(())
    }

    /// QEMU cuts its RAM into many ranges, whose file is added only once.
    pub fn describe(&self, files: &mut Files) -> anyhow::Result<Vec<format::Range>> {
        let mut indices = HashMap::new();
        let describe = |window: &PartialMapping| {
            let backing = (window.mapping.file_offset()).context("a range has no file")?;
            let metadata = backing.file().metadata()?;
            Ok(format::Range {
                address: window.address,
                size: window.bytes.len() as u64,
                file: match indices.entry((metadata.dev(), metadata.ino())) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(new) => *new.insert(files.add(backing.file())?),
                },
                file_offset: backing.start() + window.bytes.start as u64,
            })
        };
        self.0.iter().map(describe).collect()
    }

    pub fn resume(&mut self, ranges: &[format::Range], files: &Files) -> anyhow::Result<()> {
        for range in ranges {
            let request = DmaMap {
                permissions: Permissions::all(),
                file_offset: range.file_offset,
                address: range.address,
                size: range.size,
                ..DmaMap::default()
            };
            self.map(request, Some(files.get(range.file)?))
                .with_context(|| format!("cannot map the range at {:#x}", range.address))?;
        }
        Ok(())
    }

    fn overlapping(&self, addresses: &Range<u64>) -> Range<usize> {
        let first = self.0.partition_point(|w| end(w) <= addresses.start);
        first..self.0.partition_point(|w| w.address < addresses.end)
    }
}

fn addresses(start: u64, size: u64) -> anyhow::Result<Range<u64>> {
    let end = start.checked_add(size).filter(|_| size > 0);
    Ok(start..end.context("it is empty, or wraps around")?)
}

fn end(window: &PartialMapping) -> u64 {
    window.address + window.bytes.len() as u64
}

pub(super) fn map_whole(file: File) -> anyhow::Result<PartialMapping> {
    let size = file.metadata()?.len();
    let range = DmaMap {
        size,
        ..DmaMap::default()
    };
    open_window(range, file)
}

/// Huge pages can only be mapped whole, while QEMU cuts the first megabyte of RAM finely.
fn open_window(range: DmaMap, file: File) -> anyhow::Result<PartialMapping> {
    let metadata = file.metadata()?;
    let wanted = addresses(range.file_offset, range.size)?;
    ensure!(
        metadata.is_file() && wanted.end <= metadata.len(),
        "it does not lie within a regular file"
    );
    let page_size = match fstatfs(&file)?.filesystem_type() {
        HUGETLBFS_MAGIC => metadata.blksize(),
        _ => PAGE_SIZE,
    };
    let start = wanted.start - wanted.start % page_size;
    let size = wanted.end.next_multiple_of(page_size) - start;
    let mapping = MmapRegion::from_file(FileOffset::new(file, start), size.try_into()?)?;
    Ok(PartialMapping {
        address: range.address,
        mapping: Arc::new(mapping),
        bytes: (wanted.start - start) as usize..(wanted.end - start) as usize,
    })
}
