//! Objects by handle.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::{Index, IndexMut, Range};

use crate::{Error, Result};

struct Slot<T> {
    value: Option<Box<T>>,
    generation: u32,
}

/// Hands out the longest-free handle, because the stock driver clears its own table only after
/// a destroy command, and could wipe the entry of a handle that was reused at once.
pub struct Table<T> {
    noun: &'static str,
    slots: Vec<Slot<T>>,
    /// Handles below this range are given only through [`Self::insert_at`].
    handles: Range<u32>,
    next_unused: u32,
    freed: VecDeque<u32>,
    len: usize,
}

impl<T> Table<T> {
    pub fn new(noun: &'static str, handles: Range<u32>) -> Self {
        Self {
            noun,
            slots: Vec::new(),
            next_unused: handles.start,
            handles,
            freed: VecDeque::new(),
            len: 0,
        }
    }

    /// Starts an empty table afresh.
    pub fn renew(&mut self, handles: Range<u32>) {
        debug_assert!(self.is_empty());
        *self = Self::new(self.noun, handles);
    }

    /// Has a fresh table hand out its handles in a secret order.
    pub fn shuffle(&mut self) {
        let (secret, mut handles) = (RandomState::new(), Vec::from_iter(self.handles.clone()));
        handles.sort_by_cached_key(|handle| secret.hash_one(handle));
        (self.freed, self.next_unused) = (handles.into(), self.handles.end);
    }

    pub fn insert(&mut self, value: T) -> Result<u32> {
        let handle = if self.next_unused < self.handles.end {
            self.next_unused += 1;
            self.next_unused - 1
        } else {
            self.freed.pop_front().ok_or(Error::Exhausted(self.noun))?
        };
        self.insert_at(handle, value)
    }

    /// Uses a reserved handle.
    pub fn insert_at(&mut self, handle: u32, value: T) -> Result<u32> {
        if self.slots.len() <= handle as usize {
            self.slots.resize_with(handle as usize + 1, || Slot {
                value: None,
                generation: 0,
            });
        }
        let slot = &mut self.slots[handle as usize];
        if slot.value.is_some() {
            return Err(Error::Exhausted(self.noun));
        }
        slot.value = Some(Box::new(value));
        self.len += 1;
        Ok(handle)
    }

    pub fn remove(&mut self, handle: u32) -> Option<Box<T>> {
        let slot = self.slots.get_mut(handle as usize)?;
        let value = slot.value.take()?;
        slot.generation = slot.generation.wrapping_add(1);
        self.len -= 1;
        if self.handles.contains(&handle) {
            self.freed.push_back(handle);
        }
        Some(value)
    }

    #[inline]
    pub fn get(&self, handle: u32) -> Option<&T> {
        self.slots.get(handle as usize)?.value.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, handle: u32) -> Option<&mut T> {
        self.slots.get_mut(handle as usize)?.value.as_deref_mut()
    }

    /// Looks up a handle that the guest named.
    pub fn find(&self, handle: u32) -> Result<&T> {
        self.get(handle).ok_or(Error::NoSuch(self.noun, handle))
    }

    /// How many objects have had this handle before.
    pub fn generation(&self, handle: u32) -> u32 {
        self.slots.get(handle as usize).map_or(0, |s| s.generation)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..)
            .zip(&self.slots)
            .filter_map(|(handle, slot)| Some((handle, slot.value.as_deref()?)))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots
            .iter_mut()
            .filter_map(|slot| slot.value.as_deref_mut())
    }

    /// No handle from this one on has ever been used.
    pub fn end(&self) -> u32 {
        self.slots.len() as u32
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// For handles that the device knows to be live, never for one that the guest named.
impl<T> Index<u32> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, handle: u32) -> &T {
        self.get(handle).expect("a live handle")
    }
}

impl<T> IndexMut<u32> for Table<T> {
    #[inline]
    fn index_mut(&mut self, handle: u32) -> &mut T {
        self.get_mut(handle).expect("a live handle")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuses_the_longest_free_handle_and_counts_its_generations() {
        let mut table = Table::new("thing", 1..5);
        assert_eq!([(); 3].map(|()| table.insert(()).unwrap()), [1, 2, 3]);
        table.remove(3).unwrap();
        table.remove(1).unwrap();
        assert_eq!([(); 3].map(|()| table.insert(()).unwrap()), [4, 3, 1]);
        assert_eq!([1, 2, 3, 4].map(|h| table.generation(h)), [1, 0, 1, 0]);
        assert!(matches!(table.insert(()), Err(Error::Exhausted("thing"))));
    }

    #[test]
    fn never_hands_out_a_reserved_handle() {
        let mut table = Table::new("thing", 2..3);
        table.insert_at(1, ()).unwrap();
        assert!(table.insert_at(1, ()).is_err());
        table.remove(1).unwrap();
        assert_eq!(table.insert(()).unwrap(), 2);
        assert!(table.insert(()).is_err());
    }
}
