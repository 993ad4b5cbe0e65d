//! Telling a VMM that migrates its guest which pages the device has written.
//!
//! The VMM clears a page's bit and then copies the page, so the bit must be set after the store.
//! The device says only where it is about to store. So each such page is marked at once, which is
//! all that a crash leaves, and again when enough have gathered, or when the device stops.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pvrdma_ring::StoreLog;
use pvrdma_ring::abi::PAGE_SIZE;
use vhost_user_backend::bitmap::{AtomicBitmapMmap, BitmapReplace, MemRegionBitmap, MmapLogReg};
use vm_memory::bitmap::{Bitmap, WithBitmapSlice};
use vm_memory::mmap::NewBitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, MmapRegion};

use super::views::LogView;
use super::vring::Mappings;

/// At most these are marked late, and so add to the guest's downtime.
const MOST_UNSETTLED_PAGES: usize = 1024;
/// 64 TiB, which a log covers with 2 GiB.
const MOST_PAGES: u64 = 1 << 34;
/// How many places [`DirtyLog::recent`] has.
const RECENT_PAGES: usize = 4 * MOST_UNSETTLED_PAGES;

pub(super) struct DirtyLog {
    shared: LogView,
    /// How many pages it has bits for.
    pages: u64,
    /// Those that were marked before a store, and not since.
    unsettled: Mutex<Vec<u64>>,
    is_due: AtomicBool,
    /// Some of them, each plus one, by their low bits. Such a page needs no second entry.
    recent: Box<[AtomicU64]>,
}

impl DirtyLog {
    /// It covers as much of `memory` as `log` has room for. A VMM sends a longer one for the rest.
    pub fn new(log: &Arc<MmapLogReg>, memory: &Mappings) -> io::Result<Self> {
        let covered =
            (memory.iter()).filter(|&region| AtomicBitmapMmap::new(region, log.clone()).is_ok());
        let pages = covered
            .map(|region| region.last_addr().0 / PAGE_SIZE + 1)
            .max();
        let pages = pages.filter(|&pages| pages <= MOST_PAGES);
        let pages = pages.ok_or_else(|| io::Error::other("it does not fit the guest's memory"))?;
        Ok(Self {
            shared: LogView::new(log.clone(), pages.div_ceil(8) as usize)?,
            pages,
            unsettled: Mutex::default(),
            is_due: AtomicBool::new(false),
            recent: (0..RECENT_PAGES).map(|_| AtomicU64::new(0)).collect(),
        })
    }

    pub fn mapping(&self) -> &Arc<MmapRegion> {
        &self.shared.view
    }

    #[inline]
    fn pages_of(&self, address: u64, len: u64) -> Range<u64> {
        address / PAGE_SIZE
            ..address
                .saturating_add(len)
                .div_ceil(PAGE_SIZE)
                .min(self.pages)
    }

    #[inline]
    fn mark(&self, page: u64) {
        let (byte, bit) = (&self.shared.log[(page / 8) as usize], 1 << (page % 8));
        if byte.load(Relaxed) & bit == 0 {
            byte.fetch_or(bit, Relaxed);
        }
    }

    /// For stores that were not announced, and have ended.
    pub fn after_store(&self, address: u64, len: u64) {
        fence(SeqCst);
        self.pages_of(address, len).for_each(|page| self.mark(page));
    }

    /// No store that was announced may still be under way.
    pub fn settle(&self) {
        fence(SeqCst);
        let mut unsettled = self.unsettled.lock();
        for page in unsettled.drain(..) {
            self.recent[page as usize % RECENT_PAGES].store(0, Relaxed);
            self.mark(page);
        }
        self.is_due.store(false, Relaxed);
    }
}

impl StoreLog for DirtyLog {
    fn before_store(&self, address: u64, len: u64) {
        let mut unsettled = None;
        for page in self.pages_of(address, len) {
            self.mark(page);
            let recent = &self.recent[page as usize % RECENT_PAGES];
            if recent.load(Relaxed) != page + 1 {
                unsettled
                    .get_or_insert_with(|| self.unsettled.lock())
                    .push(page);
                recent.store(page + 1, Relaxed);
            }
        }
        if unsettled.is_some_and(|pages| pages.len() >= MOST_UNSETTLED_PAGES) {
            self.is_due.store(true, Relaxed);
        }
    }

    fn stores_have_ended(&self) {
        if self.is_due.load(Relaxed) {
            self.settle();
        }
    }
}

type OnLog = Box<dyn Fn(Arc<MmapLogReg>) + Send + Sync>;

/// Stands for the bitmap that `vhost-user-backend` keeps with each region of memory. That is the
/// only place to which it hands the VMM's log.
#[derive(Clone, Default)]
pub(super) struct LogReceiver(Arc<OnceLock<OnLog>>);

impl LogReceiver {
    pub fn on_log(&self, receive: impl Fn(Arc<MmapLogReg>) + Send + Sync + 'static) {
        self.0.get_or_init(|| Box::new(receive));
    }
}

pub(super) struct ReceivedLog(Arc<MmapLogReg>);

impl MemRegionBitmap for ReceivedLog {
    fn new<R: GuestMemoryRegion>(region: &R, log: Arc<MmapLogReg>) -> io::Result<Self> {
        AtomicBitmapMmap::new(region, log.clone()).map(|_fits| Self(log))
    }
}

impl BitmapReplace for LogReceiver {
    type InnerBitmap = ReceivedLog;

    fn replace(&self, ReceivedLog(log): ReceivedLog) {
        if let Some(receive) = self.0.get() {
            receive(log);
        }
    }
}

impl WithBitmapSlice<'_> for LogReceiver {
    type S = ();
}

impl Bitmap for LogReceiver {
    fn mark_dirty(&self, _offset: usize, _len: usize) {}

    fn dirty_at(&self, _offset: usize) -> bool {
        false
    }

    fn slice_at(&self, _offset: usize) {}
}

impl NewBitmap for LogReceiver {
    fn with_len(_len: usize) -> Self {
        Self::default()
    }
}
