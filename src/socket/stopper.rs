//! How serving a socket is stopped.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

type HangUp = Box<dyn FnOnce() + Send>;

/// Ends a thread that serves one connection after another.
#[derive(Clone)]
pub struct Stopper(Arc<Mutex<State>>);

struct State {
    /// Taken by the stop, so that a `Stopper` which outlives its thread holds no descriptor.
    alarm: Option<Arc<EventFd>>,
    /// How to end the current connection.
    hang_up: Option<HangUp>,
    /// Set from before a connection is accepted until nothing of it is left.
    is_busy: bool,
    stops_when_idle: bool,
}

impl State {
    fn sound_alarm(&mut self) {
        if let Some(alarm) = self.alarm.take() {
            let _ = alarm.write(1);
        }
    }
}

impl Stopper {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(State {
            alarm: Some(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?.into()),
            hang_up: None,
            is_busy: false,
            stops_when_idle: false,
        }))))
    }

    pub fn stop(&self) {
        self.0.lock().sound_alarm();
        self.hang_up();
    }

    /// Stops now if there is no connection, and else at its end, unless that is called off.
    pub fn set_stop_when_idle(&self, stop: bool) {
        let mut state = self.0.lock();
        state.stops_when_idle = stop;
        if stop && !state.is_busy {
            state.sound_alarm();
        }
    }

    pub fn stops_when_idle(&self) -> bool {
        self.0.lock().stops_when_idle
    }

    /// Runs `serve` for one connection, unless the stop has come.
    pub fn unless_stopped(&self, serve: impl FnOnce()) {
        match &mut *self.0.lock() {
            State { alarm: None, .. } => return,
            state => state.is_busy = true,
        }
        serve();
        let mut state = self.0.lock();
        state.is_busy = false;
        if state.stops_when_idle {
            state.sound_alarm();
        }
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

    /// The eventfd that a stop writes, or none if the stop has come already.
    pub fn alarm(&self) -> Option<Arc<EventFd>> {
        self.0.lock().alarm.clone()
    }

    /// Waits until `listener` has a connection to accept. False if stopped instead.
    pub fn await_connection(&self, listener: &UnixListener) -> io::Result<bool> {
        while let Some(alarm) = self.alarm() {
            let fds = [listener.as_fd(), alarm.as_fd()];
            match poll(
                &mut fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
                PollTimeout::NONE,
            ) {
                Err(nix::Error::EINTR) => {}
                polled => return Ok(polled.map(|_| !self.is_stopped())?),
            }
        }
        Ok(false)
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
