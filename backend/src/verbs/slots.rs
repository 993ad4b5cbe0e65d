//! The receives that the host holds, by the id that their completions will carry.
//!
//! There are `2 × depth + 1` slots, and a freed one waits behind all other free ones. With the
//! slot's generation in the id, a late or repeated completion cannot pass for a newer receive's.

use std::collections::VecDeque;

/// Set in the id of every receive, and of no send.
pub(super) const RECEIVE_BIT: u64 = 1 << 63;
const GENERATION_SHIFT: u32 = 32;

#[derive(Default)]
struct Slot<T> {
    generation: u32,
    /// While it is in use: how many receives came before it.
    sequence: Option<u64>,
    /// Outlives its use, so that its allocations do.
    value: T,
}

pub(super) struct Slots<T> {
    depth: usize,
    slots: Vec<Slot<T>>,
    cooling: VecDeque<u32>,
    filled: u64,
}

impl<T: Default> Slots<T> {
    pub fn new(depth: u32) -> Self {
        Self {
            depth: depth as usize,
            slots: Vec::new(),
            cooling: VecDeque::new(),
            filled: 0,
        }
    }

    #[inline]
    pub fn in_use(&self) -> usize {
        self.slots.len() - self.cooling.len()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.in_use() >= self.depth
    }

    /// An id, and the value to fill in for it. The slots must not be full.
    #[inline]
    pub fn claim(&mut self) -> (u64, &mut T) {
        let cooled = match self.slots.len() > 2 * self.depth {
            true => self.cooling.pop_front(),
            false => None,
        };
        let index = cooled.unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        self.slots[index as usize].sequence = Some(self.filled);
        self.filled += 1;
        (self.id_of(index), &mut self.slots[index as usize].value)
    }

    /// Frees the slot that `id` names, unless the id is stale.
    #[inline]
    pub fn release(&mut self, id: u64) -> Option<&mut T> {
        let index = id as u32;
        self.slots.get(index as usize)?.sequence?;
        if self.id_of(index) != id {
            return None;
        }
        self.cooling.push_back(index);
        let slot = &mut self.slots[index as usize];
        (slot.generation, slot.sequence) = (slot.generation.wrapping_add(1), None);
        Some(&mut slot.value)
    }

    /// The ids in use, oldest first.
    pub fn outstanding(&self) -> Vec<u64> {
        let in_use = (0..).zip(&self.slots);
        let mut ids: Vec<_> = in_use
            .filter_map(|(index, slot)| Some((slot.sequence?, self.id_of(index))))
            .collect();
        ids.sort_unstable();
        ids.into_iter().map(|(_, id)| id).collect()
    }

    #[inline]
    fn id_of(&self, index: u32) -> u64 {
        let generation = u64::from(self.slots[index as usize].generation);
        RECEIVE_BIT | generation << GENERATION_SHIFT | u64::from(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(slots: &mut Slots<u32>, value: u32) -> u64 {
        let (id, room) = slots.claim();
        *room = value;
        id
    }

    #[test]
    fn a_slot_rests_for_more_than_a_queues_depth_even_under_full_load() {
        let mut slots = Slots::new(4);
        let mut ids: Vec<_> = (0..4).map(|value| claim(&mut slots, value)).collect();
        for value in 4..40 {
            assert!(slots.is_full());
            let oldest = ids[value as usize - 4];
            assert_eq!(slots.release(oldest).copied(), Some(value - 4));
            assert!(!slots.is_full());
            ids.push(claim(&mut slots, value));
        }
        let indices: Vec<_> = ids.iter().map(|&id| id as u32).collect();
        assert_eq!(indices, (0..40).map(|n| n % 9).collect::<Vec<_>>());
    }

    #[test]
    fn a_late_or_repeated_completion_is_never_taken_for_a_newer_receive() {
        let mut slots = Slots::new(1);
        let first = claim(&mut slots, 0);
        assert!(slots.release(first).is_some());
        for value in 1..10 {
            assert!(slots.release(first).is_none());
            let id = claim(&mut slots, value);
            assert!(slots.release(first).is_none());
            assert_eq!(slots.release(id).copied(), Some(value));
        }
        assert!(slots.release(RECEIVE_BIT | 1000).is_none());
    }

    #[test]
    fn outstanding_receives_are_listed_in_the_order_of_posting() {
        let mut slots = Slots::new(2);
        for value in 0..4 {
            let id = claim(&mut slots, value);
            slots.release(id);
        }
        let ids = [4, 5].map(|value| claim(&mut slots, value));
        assert_eq!(ids.map(|id| id as u32), [4, 0]);
        assert_eq!(slots.outstanding(), ids);
    }
}
