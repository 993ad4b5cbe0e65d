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
}

#[derive(Default)]
struct Queue {
    messages: Vec<Message>,
    datagrams: usize,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Disconnected,
    InStep,
    Behind,
}

impl Outbox {
    /// Returns false if the message was dropped.
    pub fn put(&self, message: Message) -> bool {
        let mut queue = self.queue.lock();
        let is_datagram = matches!(message, Message::Datagram(..));
        if queue.phase != Phase::InStep || is_datagram && queue.datagrams == Datagram::BACKLOG {
            return false;
        }
        queue.datagrams += usize::from(is_datagram);
        queue.messages.push(message);
        if queue.messages.len() - queue.datagrams > MAX_CHANGES {
            queue.restart(Phase::Behind);
        }
        self.changed.notify_one();
        queue.phase == Phase::InStep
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
        self.queue.lock().restart(Phase::InStep);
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
