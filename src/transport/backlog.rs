//! Events for which the guest has no room yet.

use std::collections::{HashSet, VecDeque};

use pvrdma_ring::abi::Event;

/// First in, first out. An event that is already waiting is not added again, so the backlog is
/// bounded by the number of handles, however long a guest leaves it.
#[derive(Debug, Default)]
pub struct Backlog {
    order: VecDeque<Event>,
    waiting: HashSet<Event>,
}

impl Backlog {
    pub fn push(&mut self, event: Event) {
        if self.waiting.insert(event) {
            self.order.push_back(event);
        }
    }

    pub fn front(&self) -> Option<Event> {
        self.order.front().copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = Event> {
        self.order.iter().copied()
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.order.pop_front().inspect(|event| {
            self.waiting.remove(event);
        })
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}
