//! How other threads interrupt the one that sends to a peer.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(super) struct SenderControl {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// A copy of the sender's stream, for a stop to shut down.
    stream: Option<TcpStream>,
    should_redial: bool,
    is_stopped: bool,
}

impl SenderControl {
    /// Lets a stop end the sender's waits for `stream`. Returns false if the stop has come already.
    pub fn note_connected(&self, stream: &TcpStream) -> io::Result<bool> {
        let mut state = self.state.lock();
        state.stream = Some(stream.try_clone()?);
        Ok(!state.is_stopped)
    }

    /// Closes the last stream, and waits for `timeout`, a stop or [`Self::redial`].
    pub fn wait_to_redial(&self, timeout: Duration) {
        let mut state = self.state.lock();
        state.stream = None;
        (self.changed).wait_while_for(&mut state, |state| !state.should_redial, timeout);
        state.should_redial = false;
    }

    /// Ends one wait to redial: the current one, or else the next.
    pub fn redial(&self) {
        self.state.lock().should_redial = true;
        self.changed.notify_one();
    }

    pub fn stop(&self) {
        let mut state = self.state.lock();
        (state.is_stopped, state.should_redial) = (true, true);
        if let Some(stream) = &state.stream {
            let _ = stream.shutdown(Shutdown::Both);
        }
        self.changed.notify_one();
    }

    pub fn is_stopped(&self) -> bool {
        self.state.lock().is_stopped
    }
}
