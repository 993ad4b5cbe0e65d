//! Ways to interrupt the link's threads.

use std::collections::HashMap;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Ends one wait: the current one, or else the next.
#[derive(Default)]
pub(super) struct Signal {
    raised: Mutex<bool>,
    changed: Condvar,
}

impl Signal {
    pub fn raise(&self) {
        *self.raised.lock() = true;
        self.changed.notify_one();
    }

    pub fn wait(&self, patience: Duration) {
        let mut raised = self.raised.lock();
        self.changed
            .wait_while_for(&mut raised, |raised| !*raised, patience);
        *raised = false;
    }
}

/// A few streams, which another thread can shut down.
#[derive(Default)]
pub(super) struct Connections(Arc<Mutex<Streams>>);

#[derive(Default)]
struct Streams {
    open: HashMap<u64, TcpStream>,
    admitted: u64,
    closed: bool,
}

/// Holds a stream's place.
pub(super) struct Ticket(Arc<Mutex<Streams>>, u64);

impl Connections {
    /// Each costs a thread, before it has shown that it knows the key.
    const MOST: usize = 8;

    pub fn admit(&self, stream: &TcpStream) -> Option<Ticket> {
        let mut streams = self.0.lock();
        if streams.closed || streams.open.len() == Self::MOST {
            return None;
        }
        streams.admitted += 1;
        let number = streams.admitted;
        streams.open.insert(number, stream.try_clone().ok()?);
        Some(Ticket(self.0.clone(), number))
    }

    /// Shuts down every stream, and admits no more.
    pub fn close(&self) {
        let mut streams = self.0.lock();
        streams.closed = true;
        for stream in streams.open.values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().closed
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.lock().open.remove(&self.1);
    }
}
