//! Where guests wait for each other. A wait that cannot end fails instead of hanging.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Meeting {
    Barrier,
    /// The end of a check. A guest that is here has given up on that check's barriers,
    /// so one failure does not put the guests out of step for the checks that follow.
    Checkpoint,
}

pub struct Barriers<T> {
    guests: usize,
    waiting: Vec<(Meeting, u8, T)>,
    ended: BTreeSet<u8>,
}

impl<T> Barriers<T> {
    pub fn new(guests: usize) -> Self {
        Self {
            guests,
            waiting: Vec::new(),
            ended: BTreeSet::new(),
        }
    }

    pub fn enter(&mut self, meeting: Meeting, guest: u8, caller: T) {
        self.waiting.push((meeting, guest, caller));
    }

    /// Notes that `guest` will never enter again.
    pub fn end(&mut self, guest: u8) {
        self.ended.insert(guest);
    }

    /// Takes the callers whose wait is over, with what to tell each.
    pub fn release(&mut self) -> Vec<(T, Result<()>)> {
        let mut released = Vec::new();
        for meeting in [Meeting::Barrier, Meeting::Checkpoint] {
            let mut gone = self.ended.clone();
            if meeting == Meeting::Barrier {
                gone.extend(self.present(Meeting::Checkpoint));
            }
            let absent = match gone.first() {
                None if self.present(meeting).len() < self.guests => continue,
                absent => absent,
            };
            let verdict = || match absent {
                Some(guest) => Err(anyhow!("guest{guest} ended without reaching the barrier")),
                None => Ok(()),
            };
            let callers = self.waiting.extract_if(.., |(at, ..)| *at == meeting);
            released.extend(callers.map(|(.., caller)| (caller, verdict())));
        }
        released
    }

    fn present(&self, meeting: Meeting) -> BTreeSet<u8> {
        let waiting = self.waiting.iter().filter(|(at, ..)| *at == meeting);
        waiting.map(|&(_, guest, _)| guest).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Meeting::{Barrier, Checkpoint};
    use super::*;

    fn release(barriers: &mut Barriers<char>) -> Vec<(char, bool)> {
        let released = barriers.release().into_iter();
        released.map(|(who, how)| (who, how.is_ok())).collect()
    }

    #[test]
    fn waits_for_every_guest_rather_than_for_a_number_of_calls() {
        let mut barriers = Barriers::new(2);
        barriers.enter(Barrier, 1, 'a');
        barriers.enter(Barrier, 1, 'b');
        assert_eq!(release(&mut barriers), []);
        barriers.enter(Barrier, 2, 'c');
        assert_eq!(
            release(&mut barriers),
            [('a', true), ('b', true), ('c', true)]
        );
        assert_eq!(release(&mut barriers), []);
    }

    #[test]
    fn fails_once_a_guest_has_ended() {
        let mut barriers = Barriers::new(3);
        barriers.enter(Barrier, 1, 'a');
        barriers.end(2);
        assert_eq!(release(&mut barriers), [('a', false)]);
    }

    #[test]
    fn a_checkpoint_brings_guests_back_into_step() {
        let mut barriers = Barriers::new(2);
        barriers.enter(Barrier, 1, 'a');
        barriers.enter(Checkpoint, 2, 'b');
        assert_eq!(release(&mut barriers), [('a', false)]);
        barriers.enter(Checkpoint, 1, 'c');
        assert_eq!(release(&mut barriers), [('b', true), ('c', true)]);
        barriers.enter(Barrier, 1, 'd');
        assert_eq!(release(&mut barriers), []);
    }
}
