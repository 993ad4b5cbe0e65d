//! Where one ring's entries and counters lie in guest RAM.

use std::marker::PhantomData;
use std::mem::offset_of;

use getset::CopyGetters;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::extension::word;
use crate::abi::{Cqe, Event, PAGE_SIZE, RecvHeader, SendHeader};
use crate::{Error, GuestRam, Result, Span};

/// How the two ends of a ring tell each other of their progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The stock driver's: a shared tail and head that count modulo twice the size.
    Stock,
    /// Ours: a stamp in each entry, and a free-running head on a cache line of its own.
    Stamped,
}

/// The fixed start of a ring's entries, which also tells which words of page 0 the ring uses.
pub trait Entry: FromBytes + IntoBytes + Immutable + Copy {
    /// The offset of the stock tail. The stock head follows it.
    const STOCK_TAIL: u64 = 8;
    /// The offset of the fast head, and that of the stamp within an entry. Rings that only the
    /// stock driver has use neither.
    const FAST_HEAD: u64 = 0;
    const STAMP: usize = 0;
}

impl Entry for SendHeader {
    const STOCK_TAIL: u64 = 0;
    const FAST_HEAD: u64 = word::SEND_HEAD;
    const STAMP: usize = offset_of!(SendHeader, stamp);
}

impl Entry for RecvHeader {
    const FAST_HEAD: u64 = word::RECV_HEAD;
    const STAMP: usize = offset_of!(RecvHeader, stamp);
}

impl Entry for Cqe {
    const FAST_HEAD: u64 = word::CQ_HEAD;
    const STAMP: usize = offset_of!(Cqe, stamp);
}

/// The stock driver's ring of async events.
impl Entry for Event {}

/// The stock driver's ring of CQ notifications, each a CQ's handle.
impl Entry for u32 {}

/// A ring whose entries are known to fit its pages.
#[derive(Clone, Debug, CopyGetters)]
pub struct Ring<T> {
    #[getset(get_copy = "pub")]
    layout: Layout,
    /// The guest address of page 0.
    #[getset(get_copy = "pub")]
    state_page: u64,
    pages: Box<[u64]>,
    #[getset(get_copy = "pub")]
    entries: u32,
    #[getset(get_copy = "pub")]
    stride: u32,
    entry: PhantomData<T>,
}

impl<T: Entry> Ring<T> {
    /// Surplus `data_pages` are ignored.
    pub fn new(
        layout: Layout,
        state_page: u64,
        data_pages: &[u64],
        entries: u32,
        stride: u64,
    ) -> Result<Self> {
        if !entries.is_power_of_two() || entries > 1 << 30 {
            return Err(Error::EntryCount(entries));
        }
        // A power of two within a page, so that no entry straddles two pages.
        if !stride.is_power_of_two() || !(size_of::<T>() as u64..=PAGE_SIZE).contains(&stride) {
            return Err(Error::Stride(stride));
        }
        let needed = (u64::from(entries) * stride).div_ceil(PAGE_SIZE);
        let given = data_pages.len() as u64;
        let pages = data_pages
            .get(..needed as usize)
            .ok_or(Error::TooFewPages { needed, given })?;
        if let Some(&odd) = pages
            .iter()
            .chain([&state_page])
            .find(|page| !page.is_multiple_of(PAGE_SIZE))
        {
            return Err(Error::Misaligned(odd));
        }
        Ok(Self {
            layout,
            state_page,
            pages: pages.into(),
            entries,
            stride: stride as u32,
            entry: PhantomData,
        })
    }

    /// One of the stock driver's two device rings, from all of its pages.
    ///
    /// The driver offers three data pages, but its index arithmetic wraps within the first.
    pub fn for_device(pages: &[u64]) -> Result<Self> {
        let (state_page, data_pages) = pages.split_first().ok_or(Error::PageCount(0))?;
        let stride = size_of::<T>() as u64;
        let entries = (PAGE_SIZE / stride) as u32;
        Self::new(Layout::Stock, *state_page, data_pages, entries, stride)
    }

    pub fn data_pages(&self) -> &[u64] {
        &self.pages
    }

    /// How many data pages it keeps the addresses of.
    pub fn page_count(&self) -> u64 {
        self.pages.len() as u64
    }

    /// The slot of entry number `n`.
    #[inline]
    pub fn slot<'a>(&self, ram: &'a GuestRam, n: u32) -> Result<Span<'a>> {
        ram.span(self.slot_address(n), self.stride.into())
    }

    #[inline]
    pub fn slot_address(&self, n: u32) -> u64 {
        let offset = u64::from(n & (self.entries - 1)) * u64::from(self.stride);
        self.pages[(offset / PAGE_SIZE) as usize] + offset % PAGE_SIZE
    }

    #[inline]
    pub(crate) fn stock_tail_address(&self) -> u64 {
        self.state_page + T::STOCK_TAIL
    }

    #[inline]
    pub(crate) fn head_address(&self) -> u64 {
        match self.layout {
            Layout::Stock => self.stock_tail_address() + 4,
            Layout::Stamped => self.state_page + T::FAST_HEAD,
        }
    }

    /// The bits of a free-running count that the guest sees.
    #[inline]
    pub(crate) fn counter_mask(&self) -> u32 {
        match self.layout {
            Layout::Stock => 2 * self.entries - 1,
            Layout::Stamped => u32::MAX,
        }
    }
}
