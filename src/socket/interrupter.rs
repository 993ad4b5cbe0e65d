//! Getting a thread out of a blocking read, without closing the socket or polling before each read.

use std::ffi::{c_int, c_void};
use std::os::unix::net::UnixStream;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::pthread::{Pthread, pthread_kill, pthread_self};
use nix::sys::signal::Signal;
use vmm_sys_util::signal::register_signal_handler;

/// Ignored by default, so handling it changes nothing else.
const SIGNAL: Signal = Signal::SIGURG;

pub struct Interrupter {
    thread: Pthread,
    has_interrupted: AtomicBool,
}

impl Interrupter {
    /// The thread must not be joined while [`Self::interrupt`] can still be called.
    pub fn for_this_thread() -> Self {
        extern "C" fn do_nothing(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {}
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(|| {
            register_signal_handler(SIGNAL as c_int, do_nothing).expect("it can be handled");
        });
        Self {
            thread: pthread_self(),
            has_interrupted: AtomicBool::new(false),
        }
    }

    /// The thread's calls on `socket` no longer block, and one that does now returns.
    pub fn interrupt(&self, socket: &UnixStream) -> std::io::Result<()> {
        self.has_interrupted.store(true, Ordering::Release);
        socket.set_nonblocking(true)?;
        Ok(pthread_kill(self.thread, SIGNAL)?)
    }

    pub fn has_interrupted(&self) -> bool {
        self.has_interrupted.load(Ordering::Acquire)
    }
}
