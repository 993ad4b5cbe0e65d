//! The clocks and the randomness that the standard library gets from the C library.
//!
//! A program that links this crate has these two functions in place of the C library's. On a thread
//! that has [begun](begin) a run they answer from the seed, and so do `Instant`, `SystemTime`, the
//! order of hash maps, and the keys and tokens that come of `RandomState`.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::time::{Duration, Instant};

/// What all clocks show at the start of a run.
const START: Duration = Duration::from_secs(1_000_000_000);

thread_local! {
    static ELAPSED: Cell<Option<Duration>> = const { Cell::new(None) };
    static RANDOM_STATE: Cell<Option<u64>> = const { Cell::new(None) };
}

/// The thread must not have made a hash map yet, since it asks for their keys only once.
pub fn begin(seed: u64) {
    ELAPSED.set(Some(Duration::ZERO));
    RANDOM_STATE.set(Some(seed));
}

/// None outside a run.
pub fn elapsed() -> Option<Duration> {
    ELAPSED.get()
}

/// The clock never goes back.
pub fn advance_to(time: Instant) {
    let step = time.saturating_duration_since(Instant::now());
    ELAPSED.set(elapsed().map(|elapsed| elapsed + step));
}

/// # Safety
///
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    let Some(now) = elapsed().map(|elapsed| START + elapsed) else {
        // SAFETY: the system call has the same contract.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int;
    };
    // SAFETY: the caller has room for the time there.
    unsafe { ((*time).tv_sec, (*time).tv_nsec) = (now.as_secs() as _, now.subsec_nanos().into()) };
    0
}

/// # Safety
///
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, len: usize, flags: c_uint) -> isize {
    let Some(mut random) = RANDOM_STATE.get().map(fastrand::Rng::with_seed) else {
        // SAFETY: the system call has the same contract.
        return unsafe { libc::syscall(libc::SYS_getrandom, buffer, len, flags) } as isize;
    };
    for index in 0..len {
        // SAFETY: the caller has room for `len` bytes there.
        unsafe { buffer.cast::<u8>().add(index).write(random.u8(..)) };
    }
    RANDOM_STATE.set(Some(random.get_seed()));
    len as isize
}
