//! The 24-bit names that peers use: QP numbers, and the upper bits of keys.
//!
//! Names are a secret permutation of a counter. So none can be worked out from others, and one
//! that was given up comes back only after the counter has gone all the way round.

use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;

use pvrdma_ring::abi::{GSI_QPN, MULTICAST_QPN};

use super::table::Id;

const HALF_BITS: u32 = 12;
const HALF_MASK: u32 = (1 << HALF_BITS) - 1;
const FEISTEL_ROUNDS: u32 = 8;
const FIRST_SLOTS: usize = 16;
/// More than a full table of objects has ever needed.
const MOST_SLOTS: usize = 1 << 18;

#[derive(Clone, Copy, Default)]
struct Slot {
    /// 0 in a free slot.
    name: u32,
    handle: u32,
}

pub(super) struct Names<I> {
    secret: RandomState,
    counter: u32,
    /// By the low bits of the name, so a look-up is one load. Names that would collide are
    /// skipped, and at most half of the slots are in use.
    slots: Vec<Slot>,
    len: usize,
    kind: PhantomData<I>,
}

impl<I> Default for Names<I> {
    fn default() -> Self {
        Self {
            secret: RandomState::new(),
            counter: 0,
            slots: vec![Slot::default(); FIRST_SLOTS],
            len: 0,
            kind: PhantomData,
        }
    }
}

impl<I: Id + PartialEq> Names<I> {
    /// Gives `id` a new name, which is never one of the QP numbers with a meaning.
    pub fn assign(&mut self, id: I) -> u32 {
        let handle = id.index() as u32;
        if 2 * self.len == self.slots.len() {
            self.grow();
        }
        loop {
            self.counter = self.counter.wrapping_add(1);
            let name = self.permute(self.counter);
            let index = self.index(name);
            if name > GSI_QPN && name != MULTICAST_QPN && self.slots[index].name == 0 {
                self.slots[index] = Slot { name, handle };
                self.len += 1;
                return name;
            }
        }
    }

    /// Has `id` take a name from an earlier device or an adapter. False if it must keep the old one.
    pub fn rename(&mut self, id: I, old: u32, new: u32) -> bool {
        self.release(old, id);
        let is_adopted = self.adopt(new, id);
        if !is_adopted {
            self.adopt(old, id);
        }
        is_adopted
    }

    fn adopt(&mut self, name: u32, id: I) -> bool {
        if !(GSI_QPN + 1..MULTICAST_QPN).contains(&name) || self.find(name).is_some() {
            return false;
        }
        while 2 * self.len == self.slots.len() || self.slots[self.index(name)].name != 0 {
            if self.slots.len() >= MOST_SLOTS {
                return false;
            }
            self.grow();
        }
        let (index, handle) = (self.index(name), id.index() as u32);
        self.slots[index] = Slot { name, handle };
        self.len += 1;
        true
    }

    /// Does nothing unless `id` has that name.
    pub fn release(&mut self, name: u32, id: I) {
        if self.find(name) == Some(id) {
            let index = self.index(name);
            self.slots[index] = Slot::default();
            self.len -= 1;
        }
    }

    #[inline(always)]
    pub fn find(&self, name: u32) -> Option<I> {
        let slot = self.slots.get(self.index(name))?;
        (slot.name == name && name != 0).then_some(I::new(slot.handle))
    }

    /// Eight more secret bits for the latest name, which differ when that name comes back.
    pub fn tag(&self) -> u8 {
        self.secret.hash_one(u64::from(self.counter)) as u8
    }

    #[inline(always)]
    fn index(&self, name: u32) -> usize {
        name as usize & (self.slots.len() - 1)
    }

    fn grow(&mut self) {
        let larger = vec![Slot::default(); 2 * self.slots.len()];
        for slot in std::mem::replace(&mut self.slots, larger) {
            if slot.name != 0 {
                let index = self.index(slot.name);
                self.slots[index] = slot;
            }
        }
    }

    fn permute(&self, value: u32) -> u32 {
        let (mut left, mut right) = (value >> HALF_BITS & HALF_MASK, value & HALF_MASK);
        for round in 0..FEISTEL_ROUNDS {
            let mixed = self.secret.hash_one(round << HALF_BITS | right) as u32;
            (left, right) = (right, left ^ mixed & HALF_MASK);
        }
        left << HALF_BITS | right
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::objects::QpId;

    #[test]
    fn names_are_found_until_they_are_released_and_do_not_come_back() {
        let mut names = Names::default();
        let first: Vec<_> = (0..1000)
            .map(|handle| names.assign(QpId::new(handle)))
            .collect();
        let mut seen = HashSet::<u32>::from_iter(first.iter().copied());
        assert_eq!(seen.len(), first.len());
        for _ in 0..20_000 {
            let name = names.assign(QpId::new(1000));
            assert!(seen.insert(name), "{name:#x} came back");
            names.release(name, QpId::new(7));
            assert_eq!(names.find(name), Some(QpId::new(1000)));
            names.release(name, QpId::new(1000));
            assert_eq!(names.find(name), None);
        }
        for (handle, &name) in (0..).zip(&first) {
            assert_eq!(names.find(name), Some(QpId::new(handle)));
        }
        assert_eq!((names.find(0), names.slots.len()), (None, 2048));
    }

    #[test]
    fn a_name_that_is_taken_or_reserved_leaves_the_old_one() {
        let (mut names, [a, b]) = (Names::default(), [0, 1].map(QpId::new));
        let first = names.assign(a);
        assert!(names.rename(a, first, 17));
        let second = names.assign(b);
        for refused in [17, 17 + MOST_SLOTS as u32, GSI_QPN, MULTICAST_QPN] {
            assert!(!names.rename(b, second, refused));
            assert_eq!(
                [17, second].map(|name| names.find(name)),
                [Some(a), Some(b)]
            );
        }
    }
}
