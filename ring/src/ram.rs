//! Bounds-checked access to guest RAM. Every raw pointer into it stays in this module.
//!
//! The guest may write any byte at any time, so no reference to its bytes is ever made (atomics
//! aside), and what the device acts on is read with loads that the compiler cannot repeat.
#![allow(unsafe_code)]

mod prefault;
#[cfg(all(target_arch = "x86_64", not(miri)))]
mod processor;
mod streaming;

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, compiler_fence, fence};

use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap,
    MmapRegion,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::streaming::StreamingStores;
use crate::{Error, Result, StoreLog};

#[derive(Clone, Copy, Debug)]
struct Region {
    start: u64,
    len: u64,
    host: *mut u8,
}

/// A page fault on a load maps all that exists of such a block, and one on a store only its own page.
const FAULT_AROUND: usize = 64 << 10;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Guest RAM that is only a part of its mapping, as when it starts or ends within a huge page.
#[derive(Clone, Debug)]
pub struct PartialMapping {
    pub address: u64,
    pub mapping: Arc<MmapRegion>,
    pub bytes: std::ops::Range<usize>,
}

/// One version of a guest's memory map.
///
/// Objects keep guest addresses and look them up on each use, so replacing the map is all that
/// it takes to follow a hot-plug, and memory that left can never be reached.
#[derive(Clone, Debug, Default)]
pub struct GuestRam {
    /// Sorted by address.
    regions: Box<[Region]>,
    memory: GuestMemoryMmap,
    windows: Vec<PartialMapping>,
    is_lost: Arc<AtomicBool>,
    store_log: Option<Arc<dyn StoreLog>>,
    /// Declared last, so that it goes after the views of its mappings.
    _owner: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: the pointers lead into mappings that `memory` and `windows` keep alive, and which are
// made to be shared between threads.
unsafe impl Send for GuestRam {}
// SAFETY: as for `Send`; `GuestRam` itself is immutable.
unsafe impl Sync for GuestRam {}

impl GuestRam {
    /// Regions that are not both readable and writable are left out.
    pub fn new(memory: GuestMemoryMmap) -> Self {
        let regions = memory
            .iter()
            .filter(|region| region.prot() & READ_WRITE == READ_WRITE)
            .map(|region| Region {
                start: region.start_addr().0,
                len: region.len(),
                host: region.as_ptr(),
            })
            .collect();
        Self {
            regions,
            memory,
            ..Self::default()
        }
    }

    /// Adds RAM at addresses that are still free. A window beyond its mapping is left out too.
    pub fn with_windows(mut self, windows: impl IntoIterator<Item = PartialMapping>) -> Self {
        let mut regions = self.regions.into_vec();
        for window in windows {
            let PartialMapping { mapping, bytes, .. } = &window;
            if mapping.prot() & READ_WRITE == READ_WRITE && bytes.end <= mapping.size() {
                regions.push(Region {
                    start: window.address,
                    len: bytes.len() as u64,
                    host: mapping.as_ptr().wrapping_add(bytes.start),
                });
                self.windows.push(window);
            }
        }
        regions.sort_unstable_by_key(|region| region.start);
        self.regions = regions.into();
        self
    }

    /// `is_lost` must be set before any of the mappings is replaced with blank pages.
    pub fn with_loss_flag(self, is_lost: Arc<AtomicBool>) -> Self {
        Self { is_lost, ..self }
    }

    /// For mappings that are only views of those which `owner` has.
    pub fn kept_alive_by(self, owner: Arc<dyn Any + Send + Sync>) -> Self {
        let _owner = Some(owner);
        Self { _owner, ..self }
    }

    /// `log` is told of each [`SpanMut`] that this map, or a clone of it, hands out.
    pub fn with_store_log(self, log: Arc<dyn StoreLog>) -> Self {
        let store_log = Some(log);
        Self { store_log, ..self }
    }

    #[inline(always)]
    pub fn store_log(&self) -> Option<&dyn StoreLog> {
        self.store_log.as_deref()
    }

    /// Unless this holds, every earlier access of this thread has reached the guest's own pages.
    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        // The flag is set by a signal handler, which one of those accesses may have started.
        compiler_fence(Ordering::SeqCst);
        fence(Ordering::Acquire);
        self.is_lost.load(Ordering::Relaxed)
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.regions.iter().map(|region| region.len).sum()
    }

    /// The addresses of each region, in ascending order.
    pub fn ranges(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        (self.regions.iter()).map(|region| region.start..region.start + region.len)
    }

    /// Every mapping, those of windows included.
    pub fn mappings(&self) -> impl Iterator<Item = Arc<MmapRegion>> {
        let of_windows = self.windows.iter().map(|window| window.mapping.clone());
        (self.memory.iter().map(GuestRegionMmap::get_mmap)).chain(of_windows)
    }

    /// The mappings, with the files behind them. Windows are not among them.
    pub fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    /// The mapping that holds `address`, be it a window's, and the offset into it.
    pub fn mapping_of(&self, address: u64) -> Result<(&MmapRegion, u64)> {
        self.span(address, 1)?;
        if let Some(region) = self.memory.find_region(GuestAddress(address)) {
            return Ok((region, address - region.start_addr().0));
        }
        let found = self.windows.iter().find_map(|window| {
            let offset = address.checked_sub(window.address)?;
            let within = (&*window.mapping, window.bytes.start as u64 + offset);
            (offset < window.bytes.len() as u64).then_some(within)
        });
        found.ok_or(Error::Unmapped(address))
    }

    /// Up to `len` bytes at `address`: fewer where its region ends.
    #[inline(always)]
    pub fn span_up_to<K: SpanKind>(&self, address: u64, len: u64) -> Result<Span<'_, K>> {
        // Most guests have a region or two, where a scan beats a search.
        let candidates = match self.regions.len() {
            0..=4 => &self.regions[..],
            _ => self.last_region_from(address),
        };
        for region in candidates.iter().rev() {
            let offset = address.wrapping_sub(region.start);
            if offset < region.len {
                let len = len.min(region.len - offset);
                if K::IS_WRITABLE
                    && let Some(log) = &self.store_log
                {
                    announce_store(log, address, len);
                }
                return Ok(Span {
                    // SAFETY: the offset lies inside the region's mapping.
                    start: unsafe { region.host.add(offset as usize) },
                    len: len as usize,
                    memory: PhantomData,
                });
            }
        }
        Err(Error::Unmapped(address))
    }

    /// The guest address of a span that came from this map, or from a clone of it.
    #[inline]
    pub fn address_of<K>(&self, span: &Span<'_, K>) -> Option<u64> {
        self.regions.iter().find_map(|region| {
            let offset = span.start.addr().wrapping_sub(region.host.addr()) as u64;
            (offset < region.len).then(|| region.start + offset)
        })
    }

    fn last_region_from(&self, address: u64) -> &[Region] {
        let end = self.regions.partition_point(|r| r.start <= address);
        &self.regions[end.saturating_sub(1)..end]
    }

    /// Exactly `len` bytes at `address`, all in one region.
    #[inline]
    pub fn span(&self, address: u64, len: u64) -> Result<Span<'_>> {
        self.whole_span(address, len)
    }

    #[inline]
    pub fn span_mut(&self, address: u64, len: u64) -> Result<SpanMut<'_>> {
        self.whole_span(address, len)
    }

    #[inline]
    fn whole_span<K: SpanKind>(&self, address: u64, len: u64) -> Result<Span<'_, K>> {
        let span = self.span_up_to(address, len)?;
        if span.len as u64 == len {
            Ok(span)
        } else {
            Err(Error::Unmapped(address.wrapping_add(span.len as u64)))
        }
    }

    /// A word that the device may store to.
    #[inline]
    pub fn word(&self, address: u64) -> Result<&AtomicU32> {
        self.span_mut(address, 4)?.word(0)
    }

    /// Copies a value out, once. See [`Span::read`].
    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        self.span(address, size_of::<T>() as u64)?.read(0)
    }

    #[inline]
    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) -> Result<()> {
        self.span_mut(address, size_of_val(value) as u64)?
            .write(0, value)
    }
}

#[cold]
#[inline(never)]
fn announce_store(log: &Arc<dyn StoreLog>, address: u64, len: u64) {
    log.before_store(address, len);
}

/// [`Readable`] or [`Writable`].
pub trait SpanKind {
    const IS_WRITABLE: bool;
}

impl SpanKind for Readable {
    const IS_WRITABLE: bool = false;
}

impl SpanKind for Writable {
    const IS_WRITABLE: bool = true;
}

/// The kind of [`Span`] that can only be read.
#[derive(Clone, Copy, Debug)]
pub struct Readable;

/// The kind of [`Span`] that can be written too. Every store to guest RAM goes through one.
#[derive(Debug)]
pub struct Writable;

/// Bytes that are adjacent in the daemon's address space.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a, K = Readable> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<(&'a (), K)>,
}

pub type SpanMut<'a> = Span<'a, Writable>;

/// Lets the daemon's own buffers be the source of a copy.
impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::new(bytes.as_ptr().cast_mut(), bytes.len())
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr(), bytes.len())
    }
}

impl<'a> From<&'a [Cell<u8>]> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a [Cell<u8>]) -> Self {
        Self::new(bytes.as_ptr().cast_mut().cast(), bytes.len())
    }
}

impl<'a, K> Span<'a, K> {
    pub const EMPTY: Self = Self::new(ptr::dangling_mut(), 0);

    const fn new(start: *mut u8, len: usize) -> Self {
        let memory = PhantomData;
        Self { start, len, memory }
    }

    /// The first `count` bytes, or as many as there are, and the rest.
    #[inline]
    pub fn split_at(self, count: usize) -> (Self, Self) {
        let count = count.min(self.len);
        let rest = Self::new(self.start.wrapping_add(count), self.len - count);
        (Self::new(self.start, count), rest)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Result<Self> {
        Ok(Self::new(self.pointer(offset, len)?, len))
    }

    #[inline]
    fn pointer(&self, offset: usize, len: usize) -> Result<*mut u8> {
        if offset > self.len || len > self.len - offset {
            return Err(Error::OutOfBounds);
        }
        // SAFETY: the offset lies inside this span, or at its end.
        Ok(unsafe { self.start.add(offset) })
    }

    #[inline]
    fn aligned<T>(&self, offset: usize) -> Result<*mut T> {
        let pointer = self.pointer(offset, size_of::<T>())?.cast::<T>();
        if pointer.is_aligned() {
            Ok(pointer)
        } else {
            Err(Error::Misaligned(offset as u64))
        }
    }

    /// Reads a word that the other side publishes with release ordering.
    #[inline]
    pub fn load_acquire(&self, offset: usize) -> Result<u32> {
        let word = self.aligned::<u32>(offset)?;
        // SAFETY: the word is in bounds and aligned, and a load does not change it.
        Ok(unsafe { AtomicU32::from_ptr(word) }.load(Ordering::Acquire))
    }

    /// Copies a value out, once. Its size is a multiple of 4 bytes, and so must its address be.
    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        const { assert!(size_of::<T>().is_multiple_of(4)) };
        self.pointer(offset, size_of::<T>())?;
        let words = self.aligned::<u32>(offset)?;
        let mut value = T::new_zeroed();
        let bytes = value.as_mut_bytes();
        if size_of::<T>().is_multiple_of(8) && words.cast::<u64>().is_aligned() {
            for (index, chunk) in bytes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                // SAFETY: the source is aligned for this, and as long as `bytes`.
                *chunk = unsafe { words.cast::<u64>().add(index).read_volatile() }.to_ne_bytes();
            }
        } else {
            for (index, chunk) in bytes.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                // SAFETY: the source is aligned for this, and as long as `bytes`.
                *chunk = unsafe { words.add(index).read_volatile() }.to_ne_bytes();
            }
        }
        Ok(value)
    }

    /// Copies out each of its whole `u64`s, once.
    #[inline]
    pub fn double_words(self) -> Result<impl Iterator<Item = u64> + use<'a, K>> {
        let first = self.aligned::<u64>(0)?;
        // SAFETY: each is in bounds, aligned, and valid for `'a`.
        Ok((0..self.len / 8).map(move |index| unsafe { first.add(index).read_volatile() }))
    }

    /// Copies out as many bytes as both have, each once, and returns that number.
    #[inline]
    pub fn read_bytes(&self, into: &mut [u8]) -> usize {
        for (index, byte) in into.iter_mut().take(self.len).enumerate() {
            // SAFETY: the index lies inside this span.
            *byte = unsafe { self.start.add(index).read_volatile() };
        }
        self.len.min(into.len())
    }

    /// Copies out payload, on which the device makes no decision.
    #[inline]
    pub fn read_payload(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let source = Span::new(self.pointer(offset, into.len())?, into.len());
        SpanMut::from(into).copy_from(source);
        Ok(())
    }

    /// Starts taking the cache line at `offset` from other cores, for a store that is to come.
    #[inline]
    pub fn prefetch_for_write(&self, offset: usize) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if offset < self.len {
            // SAFETY: a prefetch cannot fault, and processors without this one skip it.
            unsafe {
                std::arch::asm!(
                    "prefetchw [{}]",
                    in(reg) self.start.add(offset),
                    options(nostack, readonly, preserves_flags),
                );
            }
        }
        #[cfg(not(all(target_arch = "x86_64", not(miri))))]
        let _ = offset;
    }

    /// Starts moving as many of the first lines to this core as can travel at once.
    #[inline]
    pub fn prefetch_start(&self) {
        const BYTES: usize = 768;
        if self.len >= BYTES {
            (0..BYTES / 64).for_each(|line| self.prefetch(64 * line));
        }
    }

    /// Starts moving the cache line at `offset` to this core.
    #[inline]
    pub fn prefetch(&self, offset: usize) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if offset < self.len {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch cannot fault, and the offset lies inside the span.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(self.start.add(offset).cast()) };
        }
        #[cfg(not(all(target_arch = "x86_64", not(miri))))]
        let _ = offset;
    }
}

impl<'a> SpanMut<'a> {
    #[inline]
    pub fn word(&mut self, offset: usize) -> Result<&'a AtomicU32> {
        // SAFETY: the word is in bounds, aligned, and valid for `'a`.
        Ok(unsafe { AtomicU32::from_ptr(self.aligned(offset)?) })
    }

    /// Each of its whole `u32`s.
    #[inline]
    pub fn words(self) -> Result<&'a [AtomicU32]> {
        // SAFETY: they are in bounds, aligned, and valid for `'a`.
        Ok(unsafe { std::slice::from_raw_parts(self.aligned(0)?, self.len / 4) })
    }

    #[inline]
    pub fn double_word(&mut self, offset: usize) -> Result<&'a AtomicU64> {
        // SAFETY: the word is in bounds, aligned, and valid for `'a`.
        Ok(unsafe { AtomicU64::from_ptr(self.aligned(offset)?) })
    }

    #[inline]
    pub fn write<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        offset: usize,
        value: &T,
    ) -> Result<()> {
        let bytes = value.as_bytes();
        let target = self.pointer(offset, bytes.len())?;
        // SAFETY: both are valid for the length, and no reference points into a span.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
        Ok(())
    }

    /// Copies as many bytes as both spans have, and returns that number. They may overlap.
    #[inline]
    pub fn copy_from(&mut self, source: Span<'_>) -> usize {
        let len = self.len.min(source.len);
        // SAFETY: both are valid for the length, and no reference points into a span.
        unsafe { ptr::copy(source.start, self.start, len) };
        len
    }

    /// Like [`Self::copy_from`], and faster in a stream of copies of about a page.
    ///
    /// For those `memmove` uses a string instruction, which most processors are slow to start and to
    /// end. On longer ones it wins, since it need not fetch the lines that it overwrites.
    #[inline(always)]
    pub fn copy_piece(&mut self, source: Span<'_>) -> usize {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        {
            let len = self.len.min(source.len);
            let apart = self.start.addr().abs_diff(source.start.addr()) >= len;
            let is_short = (1024..16 << 10).contains(&len) && apart;
            if is_short && processor::starts_string_copies_at_once() {
                // SAFETY: both are valid for the length, and they do not overlap.
                unsafe { processor::copy_as_string(source.start, self.start, len) };
                return len;
            } else if is_short && is_x86_feature_detected!("avx") {
                // SAFETY: both are valid for the length, they do not overlap, and AVX is there.
                unsafe { processor::copy_by_vectors(source.start, self.start, len) };
                return len;
            }
        }
        self.copy_from(source)
    }

    /// Like [`Self::copy_from`], but whoever sees the last byte also sees all earlier stores.
    #[inline(always)]
    pub fn copy_last_byte_last(&mut self, source: Span<'_>) -> usize {
        let Some(last) = self.len.min(source.len).checked_sub(1) else {
            return 0;
        };
        // SAFETY: `source` is valid for `last + 1` bytes.
        let byte = unsafe { source.start.add(last).read_volatile() };
        if (4..=8).contains(&last) {
            // A flag or a counter, for which calling `memmove` would cost more than the copy.
            // SAFETY: both words lie within the first `last` bytes of both spans.
            unsafe {
                let read = |at: usize| (at, source.start.add(at).cast::<u32>().read_unaligned());
                for (at, word) in [read(0), read(last - 4)] {
                    self.start.add(at).cast::<u32>().write_unaligned(word);
                }
            }
        } else {
            Self::new(self.start, last).copy_piece(source);
        }
        fence(Ordering::Release);
        // SAFETY: this span is valid for `last + 1` bytes, and no reference points into it.
        unsafe { self.start.add(last).write_volatile(byte) };
        last + 1
    }
}
