//! Asks the scheduler to let this thread in quickly when it wakes.
#![allow(unsafe_code)]

/// For a thread that answers a guest.
pub(crate) fn shorten() {
    set_nanoseconds(300_000);
}

/// For a worker, which thus also preempts the threads that answer guests. Linux grants no shorter slice.
pub(super) fn shorten_most() {
    set_nanoseconds(100_000);
}

/// From Linux 6.12, a waking thread with a shorter slice preempts one with a longer, such as a
/// vCPU that spins for its answer. It gets no larger share, and needs no privilege.
fn set_nanoseconds(slice: u64) {
    const SIZE: u32 = size_of::<libc::sched_attr>() as u32;
    // SAFETY: the structure holds only integers.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes at most `SIZE` bytes to it.
    let read = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) };
    // Any other policy is the operator's choice.
    if read != 0 || attributes.sched_policy != libc::SCHED_OTHER as u32 {
        return;
    }
    attributes.sched_runtime = slice;
    // SAFETY: the kernel only reads the structure, whose size field it has just filled in.
    if unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) } != 0 {
        let error = std::io::Error::last_os_error();
        log::debug!("cannot shorten the time slice: {error}");
    }
}
