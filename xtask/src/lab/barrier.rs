//! The guests' barrier. It fails rather than hangs once a guest can no longer reach it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use anyhow::{Result, anyhow};

pub struct Barrier<T> {
    guests: usize,
    waiting: BTreeMap<u8, Vec<T>>,
    left: BTreeSet<u8>,
}

impl<T> Barrier<T> {
    pub fn new(guests: usize) -> Self {
        Self {
            guests,
            waiting: BTreeMap::new(),
            left: BTreeSet::new(),
        }
    }

    pub fn enter(&mut self, guest: u8, caller: T) {
        self.waiting.entry(guest).or_default().push(caller);
    }

    /// Notes that `guest` will never enter again.
    pub fn leave(&mut self, guest: u8) {
        self.left.insert(guest);
    }

    /// Takes the callers whose wait is over, if any, with what to tell them.
    pub fn release(&mut self) -> Option<(Vec<T>, Result<()>)> {
        let absent = self.left.iter().find(|g| !self.waiting.contains_key(g));
        let verdict = match absent {
            Some(guest) => Err(anyhow!("guest{guest} ended without reaching the barrier")),
            None if self.waiting.len() == self.guests => Ok(()),
            None => return None,
        };
        let callers = mem::take(&mut self.waiting).into_values().flatten();
        Some((callers.collect(), verdict))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_for_every_guest_rather_than_for_a_number_of_calls() {
        let mut barrier = Barrier::new(2);
        barrier.enter(1, 'a');
        barrier.enter(1, 'b');
        assert!(barrier.release().is_none());
        barrier.enter(2, 'c');
        let (callers, verdict) = barrier.release().unwrap();
        assert_eq!(callers, ['a', 'b', 'c']);
        assert!(verdict.is_ok());
        assert!(barrier.release().is_none());
    }

    #[test]
    fn fails_once_a_guest_has_ended() {
        let mut barrier = Barrier::new(3);
        barrier.enter(1, 'a');
        barrier.leave(2);
        let (callers, verdict) = barrier.release().unwrap();
        assert_eq!(callers, ['a']);
        assert!(verdict.unwrap_err().to_string().contains("guest2"));
    }
}
