//! Maps scattered guest pages side by side, so that one host MR can cover them.

use std::fs::File;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{io, ptr};

use nix::sys::statfs::{HUGETLBFS_MAGIC, fstatfs};
use parking_lot::{Mutex, MutexGuard};
use pvrdma_device::{Error, Result};
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::PAGE_SIZE;
use vm_memory::MmapRegion;

use crate::mappings;

const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Regions that need more mappings than this take turns, so that none fails for another's sake.
const FEW_MAPPINGS: usize = 64;
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Pages that are adjacent in one region of guest RAM.
struct Run<'a> {
    region: &'a MmapRegion,
    offset: u64,
    len: u64,
}

impl Run<'_> {
    fn file(&self) -> Result<(&File, u64)> {
        let file = self.region.file_offset();
        let file = file.ok_or(Error::Unsupported("scattered RAM with no file behind it"))?;
        Ok((file.file(), file.start() + self.offset))
    }
}

fn runs<'a>(ram: &'a GuestRam, pages: &[u64]) -> Result<Vec<Run<'a>>> {
    let mut runs: Vec<Run<'_>> = Vec::new();
    for &page in pages {
        ram.span(page, PAGE_SIZE)?;
        let (region, offset) = ram.mapping_of(page)?;
        match runs.last_mut() {
            Some(run) if ptr::eq(run.region, region) && run.offset + run.len == offset => {
                run.len += PAGE_SIZE;
            }
            _ => runs.push(Run {
                region,
                offset,
                len: PAGE_SIZE,
            }),
        }
    }
    Ok(runs)
}

/// The smallest piece in which all of these runs can be mapped.
fn granule(runs: &[Run<'_>]) -> Result<u64> {
    let mut regions: Vec<&Run<'_>> = Vec::new();
    let mut granule = PAGE_SIZE;
    for run in runs {
        if !regions.iter().any(|seen| ptr::eq(seen.region, run.region)) {
            regions.push(run);
            let found = fstatfs(run.file()?.0)
                .map_err(|errno| Error::host("inspect guest RAM", errno.into()))?;
            if found.filesystem_type() == HUGETLBFS_MAGIC {
                granule = granule.max(found.block_size() as u64);
            }
        }
    }
    Ok(granule)
}

/// Whether runs, each a file offset and a length, meet only at multiples of `granule`.
fn line_up(runs: &[(u64, u64)], granule: u64) -> bool {
    runs.windows(2).all(|pair| {
        (pair[0].0 + pair[0].1).is_multiple_of(granule) && pair[1].0.is_multiple_of(granule)
    })
}

fn out_of_mappings() -> Error {
    Error::host(
        "map the MR's scattered pages (raise vm.max_map_count on the host, or use huge pages in \
         the guest)",
        io::Error::from_raw_os_error(libc::ENOMEM),
    )
}

fn mapping_failed() -> Error {
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::ENOMEM) => out_of_mappings(),
        _ => Error::host("map the MR's pages", error),
    }
}

/// Bytes that are adjacent in the daemon's address space for as long as this lives.
pub struct ContiguousMapping<'a> {
    start: *mut u8,
    len: usize,
    /// The range to unmap. There is none if the pages were adjacent already.
    reserved: Option<(*mut libc::c_void, usize)>,
    turn: Option<MutexGuard<'static, ()>>,
    ram: PhantomData<&'a GuestRam>,
}

impl<'a> ContiguousMapping<'a> {
    /// Zeros that belong to no guest.
    pub fn blank(len: u64) -> Result<Self> {
        Self::reserve(len, READ_WRITE)
    }

    fn reserve(len: u64, protection: i32) -> Result<Self> {
        let len = len as usize;
        // SAFETY: a new mapping, wherever there is room.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, ANONYMOUS, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(mapping_failed());
        }
        Ok(Self {
            start: start.cast(),
            len,
            reserved: Some((start, len)),
            turn: None,
            ram: PhantomData,
        })
    }

    /// `len` bytes of `pages`, from byte `skip` of the first.
    pub fn new(ram: &'a GuestRam, pages: &[u64], skip: u64, len: u64) -> Result<Self> {
        if skip.saturating_add(len) > pages.len() as u64 * PAGE_SIZE {
            return Err(pvrdma_ring::Error::OutOfBounds.into());
        }
        let mut contiguous = match &runs(ram, pages)?[..] {
            [] => return Err(pvrdma_ring::Error::PageCount(0).into()),
            [run] => Self {
                start: run.region.as_ptr().wrapping_add(run.offset as usize),
                len: 0,
                reserved: None,
                turn: None,
                ram: PhantomData,
            },
            runs => Self::map(runs, granule(runs)?)?,
        };
        contiguous.start = contiguous.start.wrapping_add(skip as usize);
        contiguous.len = len as usize;
        Ok(contiguous)
    }

    /// Guest addresses that lie in one region.
    pub fn of_range(ram: &'a GuestRam, range: Range<u64>) -> Result<Self> {
        let len = ram.span(range.start, range.end - range.start)?.len();
        let (region, offset) = ram.mapping_of(range.start)?;
        Ok(Self {
            start: region.as_ptr().wrapping_add(offset as usize),
            len,
            reserved: None,
            turn: None,
            ram: PhantomData,
        })
    }

    fn map(runs: &[Run<'_>], granule: u64) -> Result<Self> {
        let extents = runs.iter().map(|run| Ok((run.file()?.1, run.len)));
        let extents = extents.collect::<Result<Vec<_>>>()?;
        if !line_up(&extents, granule) {
            return Err(Error::Invalid(
                "the MR's pages are scattered within the host's huge pages; use huge pages of \
                 that size in the guest too, or give the VM RAM that is not on hugetlbfs",
            ));
        }
        // What is left of the reservation lies on both sides of the runs.
        let count = runs.len() + 2;
        let turn = (count > FEW_MAPPINGS).then(|| ONE_AT_A_TIME.lock());
        let _claim = mappings::claim_for_region(count).map_err(|_| out_of_mappings())?;
        // Room to align the start, and to round the first run down and the last one up.
        let total: u64 = runs.iter().map(|run| run.len).sum();
        let mut contiguous = Self::reserve(total + 3 * granule, libc::PROT_NONE)?;
        contiguous.turn = turn;
        let padding = contiguous.start.addr().wrapping_neg() % granule as usize;
        let mut next = contiguous.start.wrapping_add(padding);
        contiguous.start = next.wrapping_add((extents[0].0 % granule) as usize);
        for run in runs {
            let (file, offset) = run.file()?;
            let from = offset - offset % granule;
            let len = ((offset + run.len).next_multiple_of(granule) - from) as usize;
            let (flags, fd) = (libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd());
            // SAFETY: the mapping replaces a part of the reservation, which nothing else uses.
            let mapped =
                unsafe { libc::mmap(next.cast(), len, READ_WRITE, flags, fd, from as i64) };
            if mapped == libc::MAP_FAILED {
                return Err(mapping_failed());
            }
            // SAFETY: this advice changes no contents and no rights.
            if unsafe { libc::madvise(mapped, len, libc::MADV_DONTDUMP) } != 0 {
                return Err(mapping_failed());
            }
            next = next.wrapping_add(len);
        }
        Ok(contiguous)
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for ContiguousMapping<'_> {
    fn drop(&mut self) {
        if let Some((start, len)) = self.reserved {
            // SAFETY: the range is ours, and nothing points into it.
            unsafe { libc::munmap(start, len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::memfd::{MFdFlags, memfd_create};
    use pvrdma_ring::PartialMapping;
    use vm_memory::{FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

    use super::*;

    const PAGES: u64 = 16;
    const HIGH: u64 = 1 << 32;

    /// Two regions of one file, in which every page is filled with its number.
    fn ram() -> GuestRam {
        let file = File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC).unwrap());
        let size = PAGES * PAGE_SIZE;
        file.set_len(2 * size).unwrap();
        let regions = [(0, 0), (HIGH, size)].map(|(address, offset)| {
            let file = FileOffset::new(file.try_clone().unwrap(), offset);
            (GuestAddress(address), size as usize, Some(file))
        });
        let ram = GuestRam::new(GuestMemoryMmap::from_ranges_with_files(regions).unwrap());
        for number in 0..2 * PAGES {
            let page = [number as u8; PAGE_SIZE as usize];
            ram.write(address(number), &page).unwrap();
        }
        ram
    }

    fn address(number: u64) -> u64 {
        number / PAGES * HIGH + number % PAGES * PAGE_SIZE
    }

    /// Whether `pages` are refused because the last lies outside `ram`.
    fn is_no_ram(ram: &GuestRam, pages: &[u64]) -> bool {
        let cause = ram.span(pages[pages.len() - 1], PAGE_SIZE).err().unwrap();
        let refused = ContiguousMapping::new(ram, pages, 0, 1);
        refused.is_err_and(|error| error.to_string() == Error::from(cause).to_string())
    }

    fn byte(contiguous: &ContiguousMapping<'_>, offset: u64) -> u8 {
        // SAFETY: the tests stay within what they mapped.
        unsafe { contiguous.start.add(offset as usize).read_volatile() }
    }

    #[test]
    fn scattered_pages_appear_in_order_and_are_the_guests_own() {
        let (ram, numbers) = (ram(), [7, 8, 3, 15, 16, 31, 3]);
        let len = 7 * PAGE_SIZE - 100;
        let contiguous = ContiguousMapping::new(&ram, &numbers.map(address), 100, len).unwrap();
        assert_eq!(contiguous.start.addr() as u64 % PAGE_SIZE, 100);
        for offset in 0..len {
            let number = numbers[((offset + 100) / PAGE_SIZE) as usize];
            assert_eq!(byte(&contiguous, offset), number as u8);
        }
        ram.write(address(7) + 100, &0xee_u8).unwrap();
        assert_eq!(byte(&contiguous, 0), 0xee);
    }

    #[test]
    fn adjacent_pages_need_no_mapping() {
        let ram = ram();
        let contiguous =
            ContiguousMapping::new(&ram, &[18, 19].map(address), 1, PAGE_SIZE).unwrap();
        assert!(contiguous.reserved.is_none());
        assert_eq!([0, PAGE_SIZE - 1].map(|at| byte(&contiguous, at)), [18, 19]);
    }

    #[test]
    fn a_window_serves_like_any_other_ram() {
        let (ram, page) = (ram(), PAGE_SIZE as usize);
        let mapping = ram
            .memory()
            .find_region(GuestAddress(HIGH))
            .unwrap()
            .get_mmap();
        let window = PartialMapping {
            address: 0,
            mapping,
            bytes: 2 * page..5 * page,
        };
        let ram = GuestRam::default().with_windows([window]);
        let contiguous =
            ContiguousMapping::new(&ram, &[2 * PAGE_SIZE, 0], 0, 2 * PAGE_SIZE).unwrap();
        assert_eq!([0, PAGE_SIZE].map(|at| byte(&contiguous, at)), [20, 18]);
        assert!(is_no_ram(&ram, &[3 * PAGE_SIZE]));
    }

    #[test]
    fn larger_host_pages_serve_where_the_runs_line_up() {
        let (ram, granule) = (ram(), 4 * PAGE_SIZE);
        let numbers = [10, 11, 0, 1, 2, 3, 20];
        let contiguous =
            ContiguousMapping::map(&runs(&ram, &numbers.map(address)).unwrap(), granule).unwrap();
        let found: [u64; 7] =
            [0, 1, 2, 3, 4, 5, 6].map(|page| byte(&contiguous, page * PAGE_SIZE).into());
        assert_eq!(numbers, found);
        for numbers in [[10, 0], [11, 1]] {
            let refused =
                ContiguousMapping::map(&runs(&ram, &numbers.map(address)).unwrap(), granule);
            assert!(refused.is_err_and(|error| error.to_string().contains("huge pages")));
        }
    }

    /// No page is touched, so the host need not have any huge ones free.
    #[test]
    fn hugetlbfs_is_mapped_in_huge_pages() {
        const HUGE: u64 = 2 << 20;
        let flags = MFdFlags::MFD_HUGETLB | MFdFlags::MFD_HUGE_2MB;
        let file = File::from(memfd_create("ram", flags).unwrap());
        file.set_len(3 * HUGE).unwrap();
        let region = (
            GuestAddress(0),
            3 * HUGE as usize,
            Some(FileOffset::new(file, 0)),
        );
        let ram = GuestRam::new(GuestMemoryMmap::from_ranges_with_files([region]).unwrap());
        let pages = [3 * HUGE - PAGE_SIZE, HUGE];
        assert_eq!(granule(&runs(&ram, &pages).unwrap()).unwrap(), HUGE);
        let refused = ContiguousMapping::new(&ram, &[0, HUGE], 0, 2 * PAGE_SIZE);
        assert!(refused.is_err_and(|error| error.to_string().contains("huge pages")));
    }

    #[test]
    fn what_is_not_listed_ram_is_refused() {
        let ram = ram();
        assert!(is_no_ram(&ram, &[0, PAGES * PAGE_SIZE]));
        let too_long = ContiguousMapping::new(&ram, &[0], 1, PAGE_SIZE).err();
        assert_eq!(
            too_long.map(|it| it.to_string()),
            Some(Error::from(pvrdma_ring::Error::OutOfBounds).to_string())
        );
    }
}
