//! Surviving a VMM that takes back memory which it has shared, as by shrinking its file.
//!
//! Touching such memory raises SIGBUS. The handler puts zeros in place of the mapping, so that the
//! access goes on, and hangs up on that VMM. Until then this costs nothing.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, Weak};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use parking_lot::Mutex;
use vm_memory::MmapRegion;

use crate::socket::Stopper;

/// A mapping ends at a page boundary, and only trying tells how large its pages are.
const PAGE_SIZES: [usize; 3] = [4 << 10, 2 << 20, 1 << 30];

struct Watched {
    addresses: Range<usize>,
    mapping: Weak<MmapRegion>,
    watch: Arc<Watch>,
}

static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

/// Looks after the memory of one VMM.
pub(super) struct Watch {
    stopper: Stopper,
    is_lost: AtomicBool,
}

impl Watch {
    pub fn new(stopper: &Stopper) -> Arc<Self> {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(|| set_handler(SigHandler::SigAction(on_bus_error)));
        Arc::new(Self {
            stopper: stopper.clone(),
            is_lost: AtomicBool::new(false),
        })
    }

    /// Must be given each mapping before anything touches it.
    pub fn cover(self: &Arc<Self>, mappings: impl IntoIterator<Item = Arc<MmapRegion>>) {
        let mut all = WATCHED.lock();
        all.retain(|watched| watched.mapping.strong_count() > 0);
        for mapping in mappings {
            let (start, weak) = (mapping.as_ptr().addr(), Arc::downgrade(&mapping));
            if !all.iter().any(|watched| watched.mapping.ptr_eq(&weak)) {
                all.push(Watched {
                    addresses: start..start + mapping.size(),
                    mapping: weak,
                    watch: self.clone(),
                });
            }
        }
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
    let found = (WATCHED.lock().iter())
        .filter(|watched| watched.addresses.contains(&address))
        .find_map(|watched| Some((watched.mapping.upgrade()?, watched.watch.clone())));
    found.is_some_and(|(mapping, watch)| {
        watch.is_lost.store(true, Ordering::Release);
        watch.stopper.hang_up();
        let mut attempts = PAGE_SIZES.iter().map(|&size| blank(&mapping, size));
        attempts.find(|&result| result != Err(Errno::EINVAL)) == Some(Ok(()))
    })
}

/// Fails with EINVAL if the mapping has larger pages.
fn blank(mapping: &MmapRegion, page_size: usize) -> nix::Result<()> {
    let len = mapping.size().next_multiple_of(page_size);
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: this replaces only `mapping`, which is alive, and whose bytes may change at any time.
    let start = unsafe { libc::mmap(mapping.as_ptr().cast(), len, mapping.prot(), flags, -1, 0) };
    Errno::result(start).map(drop)
}
