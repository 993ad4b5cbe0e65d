//! Which CPU a worker runs on, and how much it has had of it.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;

pub(super) fn pin_this_thread(cpu: usize) -> io::Result<()> {
    let mut cpus = CpuSet::new();
    let pinned = (cpus.set(cpu)).and_then(|()| sched_setaffinity(Pid::from_raw(0), &cpus));
    let complaint =
        format!("CPU {cpu} of --worker-cpus is absent, offline or outside the daemon's cpuset");
    pinned.map_err(|_| io::Error::other(complaint))
}

/// The kernel counts each thread's time anyway, so this costs the worker nothing.
#[allow(unsafe_code)]
pub(super) fn time_used_by(thread: &JoinHandle<()>) -> Option<Duration> {
    let mut clock = 0;
    // SAFETY: the handle shows that the thread has not been joined, and `clock` can be written.
    let found = unsafe { libc::pthread_getcpuclockid(thread.as_pthread_t(), &raw mut clock) } == 0;
    Some(found.then(|| ClockId::from_raw(clock).now().ok())??.into())
}
