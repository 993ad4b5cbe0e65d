//! The management datagrams that wait for one guest.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::message::{Datagram, GuestId};
use super::peers::PeerId;
use crate::lock::DeviceLock;

/// So many of a sender's datagrams may wait even when others have filled the backlog.
const SENDER_SHARE: usize = 64;

/// What the directory has of a guest of this daemon.
pub(super) struct Inbox {
    pub name: Arc<str>,
    pub device: Weak<DeviceLock>,
    pub datagrams: Mutex<Backlog>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Inbox {
    pub fn new(
        name: Arc<str>,
        device: Weak<DeviceLock>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self {
            name,
            device,
            datagrams: Mutex::default(),
            wake: Box::new(wake),
        }
    }

    /// `peer` is the daemon that has the sender, unless that is this one.
    pub fn put(&self, peer: Option<PeerId>, sender: GuestId, datagram: Datagram) -> bool {
        let host = peer.map_or(0, |peer| u64::from(peer.0) + 1);
        let mut datagrams = self.datagrams.lock();
        let was_empty = datagrams.is_empty();
        let is_taken = datagrams.push(host << 32 | u64::from(sender), datagram);
        drop(datagrams);
        if was_empty {
            (self.wake)();
        }
        is_taken
    }
}

/// The datagrams that wait for one guest. Their senders are served in turn.
#[derive(Default)]
pub(super) struct Backlog {
    by_sender: HashMap<u64, VecDeque<Datagram>>,
    turns: VecDeque<u64>,
    len: usize,
    /// It was popped, and has found no receive.
    next: Option<Datagram>,
}

impl Backlog {
    /// False if there is no room.
    pub fn push(&mut self, sender: u64, datagram: Datagram) -> bool {
        let own = self.by_sender.get(&sender).map_or(0, VecDeque::len);
        let most = match own < SENDER_SHARE {
            true => 2 * Datagram::BACKLOG,
            false => Datagram::BACKLOG,
        };
        if self.len >= most {
            return false;
        }
        if own == 0 {
            self.turns.push_back(sender);
        }
        self.by_sender
            .entry(sender)
            .or_default()
            .push_back(datagram);
        self.len += 1;
        true
    }

    pub fn put_back(&mut self, datagram: Datagram) {
        self.next = Some(datagram);
    }

    pub fn pop(&mut self) -> Option<Datagram> {
        if self.next.is_some() {
            return self.next.take();
        }
        let sender = self.turns.pop_front()?;
        let own = self.by_sender.get_mut(&sender)?;
        let datagram = own.pop_front();
        if own.is_empty() {
            self.by_sender.remove(&sender);
        } else {
            self.turns.push_back(sender);
        }
        self.len -= 1;
        datagram
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0 && self.next.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_neither_shuts_out_another_sender_nor_goes_before_it() {
        let mut backlog = Backlog::default();
        let mut push = |sender: u32, count| {
            let datagram = Datagram {
                source_qp: sender,
                ..Datagram::default()
            };
            (0..count)
                .filter(|_| backlog.push(sender.into(), datagram.clone()))
                .count()
        };
        assert_eq!(push(1, 100_000), Datagram::BACKLOG);
        assert_eq!(push(2, 100), SENDER_SHARE);
        let senders = [(); 4].map(|()| backlog.pop().unwrap().source_qp);
        assert_eq!(senders, [1, 2, 1, 2]);
        while backlog.pop().is_some() {}
        assert!(backlog.is_empty() && backlog.by_sender.is_empty());
    }
}
