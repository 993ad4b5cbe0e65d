//! Page directories: how a guest lists the pages of a ring or a memory region.

use crate::abi::{ADDRESSES_PER_PAGE, MAX_PAGES, PAGE_SIZE};
use crate::{Error, GuestRam, Result, Span, SpanKind};

/// A private copy of a page directory. Each page was in guest RAM when it was read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PageList(Vec<u64>);

impl PageList {
    /// An empty list that can be reloaded with up to `pages` pages without allocating.
    pub fn with_capacity(pages: usize) -> Self {
        Self(Vec::with_capacity(pages))
    }

    /// Copies the first `count` pages of the directory at `directory`.
    pub fn read(ram: &GuestRam, directory: u64, count: u64) -> Result<Self> {
        Self::read_in_steps(ram, directory, count, || {})
    }

    /// The list of these pages, if they are in guest RAM.
    pub fn copy_of(ram: &GuestRam, pages: &[u64]) -> Result<Self> {
        check_pages(ram, pages).map(|()| Self(pages.into()))
    }

    /// Like [`Self::read`], and calls `pause` between two tables.
    pub fn read_in_steps(
        ram: &GuestRam,
        directory: u64,
        count: u64,
        pause: impl Fn(),
    ) -> Result<Self> {
        let mut list = Self::default();
        list.append(ram, directory, count, pause)?;
        Ok(list)
    }

    /// Like [`Self::read`], in place. After an error the list is empty.
    pub fn reload(&mut self, ram: &GuestRam, directory: u64, count: u64) -> Result<()> {
        self.0.clear();
        self.append(ram, directory, count, || {})
            .inspect_err(|_| self.0.clear())
    }

    fn append(
        &mut self,
        ram: &GuestRam,
        directory: u64,
        count: u64,
        pause: impl Fn(),
    ) -> Result<()> {
        if !(1..=MAX_PAGES).contains(&count) {
            return Err(Error::PageCount(count));
        }
        let tables = count.div_ceil(ADDRESSES_PER_PAGE);
        page(ram, directory)?;
        self.0.reserve_exact(count as usize);
        for table_index in 0..tables {
            if table_index > 0 {
                pause();
            }
            let table = page(ram, ram.read(directory.wrapping_add(table_index * 8))?)?;
            let listed = ADDRESSES_PER_PAGE.min(count - table_index * ADDRESSES_PER_PAGE);
            let start = self.0.len();
            self.0
                .extend(table.part(0, listed as usize * 8)?.double_words()?);
            check_pages(ram, &self.0[start..])?;
        }
        Ok(())
    }

    pub fn addresses(&self) -> &[u64] {
        &self.0
    }

    /// Up to `len` bytes from byte `offset` of the listed pages: as many as are adjacent in RAM.
    #[inline(always)]
    pub fn span_up_to<'a, K: SpanKind>(
        &self,
        ram: &'a GuestRam,
        offset: u64,
        len: u64,
    ) -> Result<Span<'a, K>> {
        span_in(&self.0, ram, offset, len)
    }
}

#[inline(always)]
pub(crate) fn span_in<'a, K: SpanKind>(
    pages: &[u64],
    ram: &'a GuestRam,
    offset: u64,
    len: u64,
) -> Result<Span<'a, K>> {
    const GROUP: usize = 8;
    let pages = pages.get((offset / PAGE_SIZE) as usize..);
    let (first, mut later) = pages
        .and_then(<[u64]>::split_first)
        .ok_or(Error::OutOfBounds)?;
    let start = first + offset % PAGE_SIZE;
    let mut adjacent = PAGE_SIZE - offset % PAGE_SIZE;
    // A long run is compared in groups, which the compiler turns into vector instructions.
    while adjacent + GROUP as u64 * PAGE_SIZE <= len
        && let Some((group, rest)) = later.split_first_chunk::<GROUP>()
        && let expected = start.wrapping_add(adjacent)
        && group[0] == expected
        && let places = (0..).map(|index| expected.wrapping_add(index * PAGE_SIZE))
        && (group.iter().zip(places)).fold(0, |odd, (page, place)| odd | page ^ place) == 0
    {
        (adjacent, later) = (adjacent + GROUP as u64 * PAGE_SIZE, rest);
    }
    for &next in later {
        if adjacent >= len || next != start.wrapping_add(adjacent) {
            break;
        }
        adjacent += PAGE_SIZE;
    }
    ram.span_up_to(start, adjacent.min(len))
}

pub(crate) fn check_pages(ram: &GuestRam, addresses: &[u64]) -> Result<()> {
    // Most tables lie within one region, which their extremes show at a fraction of the cost.
    let (low, high, bits) = addresses
        .iter()
        .fold((u64::MAX, 0, 0), |(low, high, bits), &page| {
            (page.min(low), page.max(high), bits | page)
        });
    let extent = high.saturating_sub(low).saturating_add(PAGE_SIZE);
    if bits.is_multiple_of(PAGE_SIZE) && ram.span(low, extent).is_ok() {
        return Ok(());
    }
    addresses
        .iter()
        .try_for_each(|&address| page(ram, address).map(drop))
}

#[inline]
pub(crate) fn page(ram: &GuestRam, address: u64) -> Result<Span<'_>> {
    if !address.is_multiple_of(PAGE_SIZE) {
        return Err(Error::Misaligned(address));
    }
    ram.span(address, PAGE_SIZE)
}
