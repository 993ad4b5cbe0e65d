//! The guest's RAM, and buffers in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use pvrdma_ring::abi::PAGE_SIZE;
use pvrdma_ring::{GuestRam, StoreLog, guest};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap};

use crate::{Error, Result};

const PAGE: usize = PAGE_SIZE as usize;
/// Keeps virtual addresses apart from physical ones, so that a device cannot mix them up unseen.
const VIRTUAL_BASE: u64 = 0x7000_0000_0000;
/// Address 0 stays unmapped, and so does a gap of this size before each region.
const REGION_GAP: u64 = 1 << 30;
/// Longer runs are zeroed by punching a hole, which keeps the RAM sparse.
const LONGEST_RUN_TO_OVERWRITE: u64 = 2048 * PAGE_SIZE;

/// Where the pages of a buffer lie in RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Adjacent,
    /// Out of order, and no two side by side. Takes twice the address space.
    Scattered,
}

/// One piece of RAM, named by the address at which it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region(pub u64);

/// Pages that are contiguous in the guest's virtual address space.
#[derive(Clone, Debug)]
pub struct Buffer {
    run: Range<u64>,
    pages: Arc<[u64]>,
    len: usize,
}

impl Buffer {
    /// The virtual address of the first byte, which starts a page.
    pub fn address(&self) -> u64 {
        VIRTUAL_BASE + self.run.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The physical address of each page.
    pub fn pages(&self) -> &[u64] {
        &self.pages
    }

    /// The pages that hold the bytes in `range`.
    pub fn pages_of(&self, range: Range<usize>) -> &[u64] {
        &self.pages[range.start / PAGE..range.end.div_ceil(PAGE)]
    }

    /// The physical address of the byte at `offset`.
    #[inline]
    pub fn physical(&self, offset: usize) -> u64 {
        self.pages[offset / PAGE] + (offset % PAGE) as u64
    }

    #[inline]
    pub fn write(&self, ram: &GuestRam, offset: usize, bytes: &[u8]) -> Result<()> {
        self.for_each_piece(offset, bytes.len(), |address, part| {
            ram.write(address, &bytes[part])
        })
    }

    #[inline]
    pub fn read(&self, ram: &GuestRam, offset: usize, into: &mut [u8]) -> Result<()> {
        self.for_each_piece(offset, into.len(), |address, part| {
            ram.span(address, part.len() as u64)?
                .read_payload(0, &mut into[part])
        })
    }

    #[inline]
    fn for_each_piece(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(u64, Range<usize>) -> pvrdma_ring::Result<()>,
    ) -> Result<()> {
        if offset > self.len || len > self.len - offset {
            return Err(pvrdma_ring::Error::OutOfBounds.into());
        }
        let mut done = 0;
        while done < len {
            let piece = (PAGE - (offset + done) % PAGE).min(len - done);
            visit(self.physical(offset + done), done..done + piece)?;
            done += piece;
        }
        Ok(())
    }
}

/// A region's mapping and its free pages.
struct Bank {
    mapping: Arc<GuestRegionMmap>,
    file: Arc<File>,
    /// The end of each free run, by its start.
    free: BTreeMap<u64, u64>,
    /// Pages from here on were never handed out, and so are still zero.
    pristine_from: u64,
}

impl Bank {
    fn new(start: u64, size: u64) -> Result<Self> {
        let file = Arc::new(File::from(memfd_create(
            "guest-ram",
            MFdFlags::MFD_CLOEXEC,
        )?));
        file.set_len(size)?;
        let backing = FileOffset::from_arc(file.clone(), 0);
        let mapping =
            GuestRegionMmap::from_range(GuestAddress(start), size as usize, Some(backing))
                .map_err(io::Error::other)?;
        Ok(Self {
            mapping: Arc::new(mapping),
            file,
            free: BTreeMap::from([(start, start + size)]),
            pristine_from: start,
        })
    }

    fn start(&self) -> u64 {
        self.mapping.start_addr().0
    }

    fn take(&mut self, size: u64) -> Result<Range<u64>> {
        let first_fit = self.free.iter().find(|(start, end)| *end - *start >= size);
        let (&start, &end) = first_fit.ok_or(Error::Exhausted("RAM"))?;
        self.free.remove(&start);
        if start + size < end {
            self.free.insert(start + size, end);
        }
        Ok(start..start + size)
    }

    fn give_back(&mut self, run: Range<u64>) {
        let before = self.free.range(..run.end).next_back();
        assert!(
            before.is_none_or(|(_, &end)| end <= run.start),
            "a buffer was freed twice"
        );
        let start = match before {
            Some((&start, &end)) if end == run.start => start,
            _ => run.start,
        };
        let end = self.free.remove(&run.end).unwrap_or(run.end);
        self.free.insert(start, end);
    }

    fn zero(&mut self, ram: &GuestRam, buffer: &Buffer) -> Result<()> {
        let used = buffer.run.start..buffer.run.end.min(self.pristine_from);
        let used_len = used.end.saturating_sub(used.start);
        self.pristine_from = self.pristine_from.max(buffer.run.end);
        if used_len > LONGEST_RUN_TO_OVERWRITE {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let offset = used.start - self.start();
            return Ok(fallocate(&self.file, punch, offset as _, used_len as _)?);
        }
        for &page in buffer.pages.iter().filter(|page| used.contains(page)) {
            ram.write(page, &[0u8; PAGE])?;
        }
        Ok(())
    }
}

/// Sparse, shareable RAM: a page costs nothing until it is touched.
pub struct Memory {
    ram: GuestRam,
    banks: Vec<Bank>,
    end: u64,
}

impl Memory {
    /// The region that a guest starts with.
    pub const BOOT_REGION: Region = Region(REGION_GAP);

    pub fn new(size: u64) -> Result<Self> {
        let mut memory = Self {
            ram: GuestRam::default(),
            banks: Vec::new(),
            end: 0,
        };
        memory.add_region(size)?;
        Ok(memory)
    }

    /// RAM of one region that another guest has had. Its pages exist already, which saves their
    /// faults, and those that are not handed out hold anything.
    pub fn second_hand(mapping: Arc<GuestRegionMmap>) -> Result<Self> {
        let (start, file) = (mapping.start_addr().0, mapping.file_offset());
        let file = file.ok_or(Error::Unsupported("use RAM with no file"))?;
        let end = start + mapping.len();
        let bank = Bank {
            file: file.arc().clone(),
            mapping,
            free: BTreeMap::from([(start, end)]),
            pristine_from: end,
        };
        let (ram, banks) = (GuestRam::default(), vec![bank]);
        let mut memory = Self { ram, banks, end };
        memory.remap().map(|_| memory)
    }

    #[inline]
    pub fn ram(&self) -> &GuestRam {
        &self.ram
    }

    /// A region's mapping, with the file behind it.
    pub fn mapping(&self, region: Region) -> Result<&Arc<GuestRegionMmap>> {
        Ok(&self.banks[self.position(region)?].mapping)
    }

    pub(crate) fn add_region(&mut self, size: u64) -> Result<Region> {
        let start = self.end.next_multiple_of(REGION_GAP) + REGION_GAP;
        let size = size.next_multiple_of(PAGE_SIZE);
        self.banks.push(Bank::new(start, size)?);
        self.end = start + size;
        self.remap()?;
        Ok(Region(start))
    }

    /// Returns the map as it was.
    pub(crate) fn remove_region(&mut self, region: Region) -> Result<GuestRam> {
        self.banks.remove(self.position(region)?);
        self.remap()
    }

    fn remap(&mut self) -> Result<GuestRam> {
        let mappings = self.banks.iter().map(|bank| bank.mapping.clone()).collect();
        let memory = GuestMemoryMmap::from_arc_regions(mappings).map_err(io::Error::other)?;
        Ok(std::mem::replace(&mut self.ram, GuestRam::new(memory)))
    }

    fn position(&self, region: Region) -> Result<usize> {
        let position = self.banks.iter().position(|bank| bank.start() == region.0);
        Ok(position.ok_or(pvrdma_ring::Error::Unmapped(region.0))?)
    }

    /// Zeroed pages from the boot region.
    pub fn alloc(&mut self, len: usize, placement: Placement) -> Result<Buffer> {
        self.alloc_in(Self::BOOT_REGION, len, placement)
    }

    pub fn alloc_in(&mut self, region: Region, len: usize, placement: Placement) -> Result<Buffer> {
        let count = len.div_ceil(PAGE).max(1) as u64;
        let (spacing, step) = match placement {
            Placement::Adjacent => (PAGE_SIZE, 1),
            // A prime above any page count, so that its multiples visit each page once.
            Placement::Scattered => (2 * PAGE_SIZE, 2_654_435_761),
        };
        let position = self.position(region)?;
        let bank = &mut self.banks[position];
        let run = bank.take(count * spacing)?;
        let pages = (0..count)
            .map(|index| run.start + index * step % count * spacing)
            .collect();
        let buffer = Buffer { run, pages, len };
        bank.zero(&self.ram, &buffer)?;
        Ok(buffer)
    }

    /// The pages keep their contents until they are handed out again.
    pub fn free(&mut self, buffer: Buffer) {
        let start = GuestAddress(buffer.run.start);
        let mut banks = self.banks.iter_mut();
        if let Some(bank) = banks.find(|bank| bank.mapping.to_region_addr(start).is_some()) {
            bank.give_back(buffer.run);
        }
    }

    /// Of each region, the address and the bytes of all that was ever handed out.
    pub fn snapshot(&self) -> Result<Vec<(u64, Vec<u8>)>> {
        let copy = |bank: &Bank| {
            let mut bytes = vec![0; (bank.pristine_from - bank.start()) as usize];
            (self.ram.span(bank.start(), bytes.len() as u64)?).read_payload(0, &mut bytes)?;
            Ok((bank.start(), bytes))
        };
        self.banks.iter().map(copy).collect()
    }

    /// Other RAM with the same contents, in which the same buffers are handed out.
    pub(crate) fn duplicate(&self) -> Result<Self> {
        let duplicate = |bank: &Bank| {
            Ok(Bank {
                free: bank.free.clone(),
                pristine_from: bank.pristine_from,
                ..Bank::new(bank.start(), bank.mapping.len())?
            })
        };
        let mut memory = Self {
            ram: GuestRam::default(),
            banks: self.banks.iter().map(duplicate).collect::<Result<_>>()?,
            end: self.end,
        };
        memory.remap()?;
        memory.revert(&self.snapshot()?)?;
        Ok(memory)
    }

    /// Tells `log` of the guest's own stores, until the next call or change of the regions.
    pub fn log_stores(&mut self, log: Option<Arc<dyn StoreLog>>) -> Result<()> {
        self.remap()?;
        if let Some(log) = log {
            self.ram = self.ram.clone().with_store_log(log);
        }
        Ok(())
    }

    pub fn revert(&mut self, snapshot: &[(u64, Vec<u8>)]) -> Result<()> {
        let mut regions = snapshot.iter();
        Ok(regions.try_for_each(|(start, bytes)| self.ram.write(*start, &bytes[..]))?)
    }

    /// A page directory that lists `pages`. Its address is that of the buffer's first page.
    pub fn directory(&mut self, pages: &[u64]) -> Result<Buffer> {
        let tables = guest::table_count(pages.len());
        let (root_pages, placement) = match guest::table_count(tables) {
            0 | 1 => (1, Placement::Scattered),
            several => (several, Placement::Adjacent),
        };
        let directory = self.alloc((root_pages + tables) * PAGE, placement)?;
        let (root, tables) = (directory.pages[0], &directory.pages[root_pages..]);
        guest::write_directory(&self.ram, root, tables, pages)?;
        Ok(directory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_pages_are_distinct_and_never_adjacent() {
        let mut memory = Memory::new(1 << 30).unwrap();
        for count in 1..=300 {
            let buffer = memory.alloc(count * PAGE, Placement::Scattered).unwrap();
            let mut pages = buffer.pages().to_vec();
            pages.sort_unstable();
            assert_eq!(pages.len(), count);
            assert!(pages.windows(2).all(|pair| pair[1] - pair[0] > PAGE_SIZE));
        }
    }

    #[test]
    fn freed_pages_merge_and_come_back_zeroed() {
        for third in [PAGE, LONGEST_RUN_TO_OVERWRITE as usize] {
            let mut memory = Memory::new(3 * third as u64).unwrap();
            let [first, second, last] =
                [(); 3].map(|()| memory.alloc(third, Placement::Adjacent).unwrap());
            let one_more = memory.alloc(1, Placement::Adjacent);
            assert!(matches!(one_more, Err(Error::Exhausted("RAM"))));
            for buffer in [first, last, second] {
                buffer.write(memory.ram(), 0, &vec![7; third]).unwrap();
                memory.free(buffer);
            }
            let whole = memory.alloc(3 * third, Placement::Adjacent).unwrap();
            let mut bytes = vec![1; 3 * third];
            whole.read(memory.ram(), 0, &mut bytes).unwrap();
            assert!(bytes.iter().all(|&byte| byte == 0));
        }
    }
}
