//! Surviving a VMM that takes back memory which it has shared, as by shrinking its file.
//!
//! Touching such memory raises SIGBUS. The handler puts zeros in place of the mapping, so that the
//! access goes on, and hangs up on that VMM. It first marks the RAM as lost, which the data path
//! checks after each copy, so that no request succeeds with those zeros.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, Weak};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use parking_lot::Mutex;
use pvrdma_ring::GuestRam;
use vm_memory::MmapRegion;

use crate::socket::Stopper;

/// A mapping ends at a page boundary, and only trying tells how large its pages are.
const PAGE_SIZES: [usize; 3] = [4 << 10, 2 << 20, 1 << 30];

struct GuardedMapping {
    addresses: Range<usize>,
    mapping: Weak<MmapRegion>,
    loss_guard: Arc<LossGuard>,
}

static GUARDED: Mutex<Vec<GuardedMapping>> = Mutex::new(Vec::new());

/// Notices when one VMM's memory is lost, and hangs up on that VMM.
pub(super) struct LossGuard {
    stopper: Stopper,
    is_lost: Arc<AtomicBool>,
}

impl LossGuard {
    pub fn new(stopper: &Stopper) -> Arc<Self> {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(|| set_handler(SigHandler::SigAction(on_bus_error)));
        Arc::new(Self {
            stopper: stopper.clone(),
            is_lost: Arc::default(),
        })
    }

    /// Must be given each memory map before anything touches it. This also keeps the guest's RAM
    /// out of the daemon's core dumps.
    pub fn cover(self: &Arc<Self>, ram: GuestRam) -> GuestRam {
        ram.mappings()
            .for_each(|mapping| self.cover_mapping(&mapping));
        ram.with_loss_flag(self.is_lost.clone())
    }

    pub fn cover_mapping(self: &Arc<Self>, mapping: &Arc<MmapRegion>) {
        let (start, weak) = (mapping.as_ptr().addr(), Arc::downgrade(mapping));
        let mut all = GUARDED.lock();
        all.retain(|guarded| guarded.mapping.strong_count() > 0);
        if !all.iter().any(|guarded| guarded.mapping.ptr_eq(&weak)) {
            if let Err(error) = for_its_page_size(mapping, exclude_from_dumps) {
                log::warn!("a core dump would hold a guest's RAM: madvise: {error}");
            }
            all.push(GuardedMapping {
                addresses: start..start + mapping.size(),
                mapping: weak,
                loss_guard: self.clone(),
            });
        }
    }

    pub fn hang_up(&self) {
        self.stopper.hang_up();
    }

    pub fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            !self.is_lost.load(Ordering::Acquire),
            "a part of its memory is gone; was the file shrunk, or is its file system full?"
        );
        Ok(())
    }
}

fn set_handler(handler: SigHandler) {
    let action = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: `on_bus_error` takes locks only for a fault of its own thread. Code that holds them
    // touches no guest memory, so it cannot be what was interrupted.
    unsafe { sigaction(Signal::SIGBUS, &action) }.expect("SIGBUS can be handled");
}

extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: the kernel passes a valid structure, which has an address for the codes below.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr().addr()) };
    if matches!(code, libc::BUS_ADRERR | libc::BUS_MCEERR_AR) && rescue(address) {
        return Errno::set_raw(errno);
    }
    set_handler(SigHandler::SigDfl);
    let _ = nix::sys::signal::raise(Signal::SIGBUS);
}

fn rescue(address: usize) -> bool {
    let found = (GUARDED.lock().iter())
        .filter(|guarded| guarded.addresses.contains(&address))
        .find_map(|guarded| Some((guarded.mapping.upgrade()?, guarded.loss_guard.clone())));
    found.is_some_and(|(mapping, loss_guard)| {
        loss_guard.is_lost.store(true, Ordering::SeqCst);
        loss_guard.stopper.hang_up();
        for_its_page_size(&mapping, blank).is_ok()
    })
}

/// `change` gets the mapping's length in whole pages, and fails with EINVAL if they are larger.
fn for_its_page_size(
    mapping: &MmapRegion,
    change: fn(&MmapRegion, usize) -> nix::Result<()>,
) -> nix::Result<()> {
    let lengths = PAGE_SIZES.map(|size| mapping.size().next_multiple_of(size));
    let mut attempts = lengths.into_iter().map(|len| change(mapping, len));
    let outcome = attempts.find(|&result| result != Err(Errno::EINVAL));
    outcome.unwrap_or(Err(Errno::EINVAL))
}

fn exclude_from_dumps(mapping: &MmapRegion, len: usize) -> nix::Result<()> {
    // SAFETY: this advice changes no contents and no rights.
    Errno::result(unsafe { libc::madvise(mapping.as_ptr().cast(), len, libc::MADV_DONTDUMP) })
        .map(drop)
}

fn blank(mapping: &MmapRegion, len: usize) -> nix::Result<()> {
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: this replaces only `mapping`, which is alive, and whose bytes may change at any time.
    let start = unsafe { libc::mmap(mapping.as_ptr().cast(), len, mapping.prot(), flags, -1, 0) };
    Errno::result(start)?;
    // The rest of a peer's message still lands here. The access can go on even if this fails.
    let _ = exclude_from_dumps(mapping, len);
    Ok(())
}
