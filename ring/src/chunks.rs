//! The pages of a large memory region, in chunks of 2 MiB: each is contiguous, or has a table.

use crate::abi::extension::CONTIGUOUS_CHUNK;
use crate::abi::{ADDRESSES_PER_PAGE, PAGE_SIZE};
use crate::pages::{check_pages, page, span_in};
use crate::{Error, GuestRam, Result, Span, SpanKind};

pub const CHUNK_PAGES: u64 = ADDRESSES_PER_PAGE;
const CHUNK_SIZE: u64 = CHUNK_PAGES * PAGE_SIZE;
/// 64 TiB, so that no quota lets one list ask for more memory than a host can reserve.
pub const MAX_CHUNKED_PAGES: u64 = 1 << 34;

/// What one step may read, in table entries, and how many of those any chunk counts as.
const STEP_BUDGET: u64 = 1 << 16;
const CHUNK_COST: u64 = 2;

#[derive(Debug)]
enum Chunk {
    /// The address that its page 0 has, or would have if the region began there.
    Contiguous(u64),
    /// By the page's place in the chunk.
    Table(Box<[u64]>),
}

/// Where a guest lists a region's chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkDirectory {
    root: u64,
    lead: u64,
    pages: u64,
}

/// Some of a region's chunks, read and checked.
pub struct ChunkBatch {
    directory: ChunkDirectory,
    first: usize,
    chunks: Vec<Chunk>,
}

impl ChunkDirectory {
    /// The region has `pages` pages, and starts `lead` pages into its first chunk.
    pub fn new(root: u64, lead: u32, pages: u64) -> Result<Self> {
        let lead = u64::from(lead);
        if !root.is_multiple_of(PAGE_SIZE) {
            Err(Error::Misaligned(root))
        } else if lead >= CHUNK_PAGES {
            Err(Error::OutOfBounds)
        } else if !(1..=MAX_CHUNKED_PAGES).contains(&pages) {
            Err(Error::PageCount(pages))
        } else {
            Ok(Self { root, lead, pages })
        }
    }

    pub fn root(&self) -> u64 {
        self.root
    }

    pub fn lead(&self) -> u32 {
        self.lead as u32
    }

    pub fn pages(&self) -> u64 {
        self.pages
    }

    fn chunk_count(&self) -> usize {
        (self.lead + self.pages).div_ceil(CHUNK_PAGES) as usize
    }

    /// Reads from chunk number `first` on, for a fraction of a millisecond.
    pub fn read_batch(self, ram: &GuestRam, first: usize) -> Result<ChunkBatch> {
        let left = self.chunk_count().saturating_sub(first) as u64;
        let mut chunks = Vec::with_capacity(left.min(STEP_BUDGET / CHUNK_COST) as usize);
        let (mut index, mut cost) = (first as u64, 0);
        let end = index + left;
        while index < end && cost < STEP_BUDGET {
            let at = self.root.wrapping_add(index / ADDRESSES_PER_PAGE * 8);
            let entries = page(ram, ram.read(at)?)?.double_words()?;
            for entry in entries.skip((index % ADDRESSES_PER_PAGE) as usize) {
                if index == end || cost >= STEP_BUDGET {
                    break;
                }
                let chunk = self.read_chunk(ram, index, entry)?;
                cost += match &chunk {
                    Chunk::Contiguous(_) => CHUNK_COST,
                    Chunk::Table(_) => CHUNK_PAGES,
                };
                chunks.push(chunk);
                index += 1;
            }
        }
        Ok(ChunkBatch {
            directory: self,
            first,
            chunks,
        })
    }

    #[inline]
    fn read_chunk(&self, ram: &GuestRam, index: u64, entry: u64) -> Result<Chunk> {
        let start = if index == 0 { self.lead } else { 0 };
        let end = CHUNK_PAGES.min(self.lead + self.pages - index * CHUNK_PAGES);
        if entry & CONTIGUOUS_CHUNK == 0 {
            let table = page(ram, entry)?.part(0, end as usize * 8)?;
            let table: Box<[u64]> = table.double_words()?.collect();
            check_pages(ram, &table[start as usize..])?;
            return Ok(Chunk::Table(table));
        }
        let first = entry - CONTIGUOUS_CHUNK;
        if !first.is_multiple_of(PAGE_SIZE) {
            return Err(Error::Misaligned(first));
        }
        let (mut checked, bytes) = (0, (end - start) * PAGE_SIZE);
        while checked < bytes {
            let address = first.checked_add(checked).ok_or(Error::OutOfBounds)?;
            let span: Span<'_> = ram.span_up_to(address, bytes - checked)?;
            checked += span.len() as u64;
        }
        Ok(Chunk::Contiguous(first.wrapping_sub(start * PAGE_SIZE)))
    }
}

/// A private copy of a chunk directory, made in batches.
#[derive(Debug)]
pub struct ChunkList {
    directory: ChunkDirectory,
    chunks: Vec<Chunk>,
}

impl ChunkList {
    /// A list with nothing read yet.
    pub fn new(directory: ChunkDirectory) -> Self {
        let chunks = Vec::new();
        Self { directory, chunks }
    }

    pub fn directory(&self) -> ChunkDirectory {
        self.directory
    }

    /// The number of the first chunk that it lacks, unless it has all.
    pub fn first_missing(&self) -> Option<usize> {
        Some(self.chunks.len()).filter(|&read| read < self.directory.chunk_count())
    }

    /// Fails unless the batch starts at [`Self::first_missing`].
    pub fn append(&mut self, mut batch: ChunkBatch) -> Result<()> {
        if (batch.directory, batch.first) != (self.directory, self.chunks.len()) {
            return Err(Error::OutOfBounds);
        }
        if batch.chunks.len() == self.directory.chunk_count() {
            self.chunks = batch.chunks;
        } else {
            (self.chunks).reserve_exact(self.directory.chunk_count() - batch.first);
            self.chunks.append(&mut batch.chunks);
        }
        Ok(())
    }

    /// Like [`PageList::span_up_to`](crate::PageList::span_up_to), within one chunk.
    #[inline(always)]
    pub fn span_up_to<'a, K: SpanKind>(
        &self,
        ram: &'a GuestRam,
        offset: u64,
        len: u64,
    ) -> Result<Span<'a, K>> {
        let offset = offset + self.directory.lead * PAGE_SIZE;
        let within = offset % CHUNK_SIZE;
        match self.chunks.get((offset / CHUNK_SIZE) as usize) {
            Some(Chunk::Contiguous(start)) => {
                ram.span_up_to(start.wrapping_add(within), len.min(CHUNK_SIZE - within))
            }
            Some(Chunk::Table(pages)) => span_in(pages, ram, within, len),
            None => Err(Error::OutOfBounds),
        }
    }
}
