//! How serving a socket is stopped.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

type HangUp = Box<dyn FnOnce() + Send>;

/// Ends a thread that serves one connection after another.
#[derive(Clone)]
pub struct Stopper(Arc<Mutex<State>>);

struct State {
    /// A stop takes it, so that a copy which outlives the thread holds no descriptor.
    alarm: Option<Arc<EventFd>>,
    /// How to end the current connection.
    hang_up: Option<HangUp>,
}

impl Stopper {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(State {
            alarm: Some(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?.into()),
            hang_up: None,
        }))))
    }

    pub fn stop(&self) {
        if let Some(alarm) = self.0.lock().alarm.take() {
            let _ = alarm.write(1);
        }
        self.hang_up();
    }

    /// Ends the current connection only.
    pub fn hang_up(&self) {
        let hang_up = self.0.lock().hang_up.take();
        if let Some(hang_up) = hang_up {
            hang_up();
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.0.lock().alarm.is_none()
    }

    /// Waits until `listener` has a connection to accept. False if stopped instead.
    pub fn await_connection(&self, listener: &UnixListener) -> io::Result<bool> {
        self.await_connection_for(listener, Duration::MAX)
    }

    /// The same, and false too once `patience` has passed.
    pub fn await_connection_for(
        &self,
        listener: &UnixListener,
        patience: Duration,
    ) -> io::Result<bool> {
        let Some(alarm) = self.0.lock().alarm.clone() else {
            return Ok(false);
        };
        let timeout = PollTimeout::try_from(patience).unwrap_or(PollTimeout::NONE);
        let mut fds =
            [alarm.as_fd(), listener.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        loop {
            match poll(&mut fds, timeout) {
                Err(nix::Error::EINTR) => {}
                ready => return Ok(ready? > 0 && !self.is_stopped()),
            }
        }
    }

    /// Runs `serve`, which must return soon after `hang_up` is called by a stop.
    pub fn interruptible<T>(
        &self,
        hang_up: impl FnOnce() + Send + 'static,
        serve: impl FnOnce() -> T,
    ) -> T {
        match &mut *self.0.lock() {
            State { alarm: None, .. } => hang_up(),
            state => state.hang_up = Some(Box::new(hang_up)),
        }
        let result = serve();
        self.0.lock().hang_up = None;
        result
    }
}
