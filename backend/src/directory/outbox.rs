//! The messages that wait for one peer.
//!
//! Guests never wait for a peer, and cannot make this grow: when changes outrun the connection
//! they are dropped, and the peer gets the whole table instead.

use std::mem;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::message::{Datagram, Message};

/// Datagrams are counted apart, so that they never cost the peer a whole table.
const MAX_CHANGES: usize = 16384;

#[derive(Default)]
pub(crate) struct Outbox {
    queue: Mutex<Queue>,
    changed: Condvar,
    /// Starts the link, and is there until that has been asked for.
    start: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

#[derive(Default)]
struct Queue {
    messages: Vec<Message>,
    datagrams: usize,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// Datagrams wait for the first connection, since they may be what it is made for.
    #[default]
    New,
    Disconnected,
    InStep,
    Behind,
}

impl Outbox {
    pub fn on_demand(&self, start: impl FnOnce() + Send + 'static) {
        *self.start.lock() = Some(Box::new(start));
    }

    /// Has the link to the peer made, unless it has been. This waits for nothing.
    pub fn demand(&self) {
        if let Some(start) = self.start.lock().take() {
            start();
        }
    }

    pub fn is_demanded(&self) -> bool {
        self.start.lock().is_none()
    }

    /// Returns false if the message was dropped.
    pub fn put(&self, message: Message) -> bool {
        let is_datagram = matches!(message, Message::Datagram(..));
        if is_datagram {
            self.demand();
        }
        let mut queue = self.queue.lock();
        let is_open = queue.phase == Phase::InStep || queue.phase == Phase::New && is_datagram;
        if !is_open || is_datagram && queue.datagrams == Datagram::BACKLOG {
            return false;
        }
        queue.datagrams += usize::from(is_datagram);
        queue.messages.push(message);
        if queue.messages.len() - queue.datagrams > MAX_CHANGES {
            queue.restart(Phase::Behind);
        }
        self.changed.notify_one();
        queue.phase != Phase::Behind
    }

    /// Waits for messages, of which there may be none in the end. `None` asks for the whole table.
    pub fn take(&self, timeout: Duration) -> Option<Vec<Message>> {
        let mut queue = self.queue.lock();
        if queue.phase == Phase::InStep && queue.messages.is_empty() {
            self.changed.wait_for(&mut queue, timeout);
        }
        queue.datagrams = 0;
        (queue.phase == Phase::InStep).then(|| mem::take(&mut queue.messages))
    }

    /// The caller is about to send the whole table, and keeps it from changing meanwhile.
    pub fn connect(&self) {
        let mut queue = self.queue.lock();
        match queue.phase {
            Phase::New => queue.phase = Phase::InStep,
            _ => queue.restart(Phase::InStep),
        }
    }

    pub fn disconnect(&self) {
        self.queue.lock().restart(Phase::Disconnected);
        self.changed.notify_one();
    }
}

impl Queue {
    fn restart(&mut self, phase: Phase) {
        *self = Self {
            phase,
            ..Self::default()
        };
    }
}
