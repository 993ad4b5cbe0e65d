//! Typed handles, and the tables that hand them out.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::ops::{Index, IndexMut, Range};

use crate::error::{Error, Result};

/// The handle of one kind of object. A number from the guest becomes one only by being looked up.
pub trait Id: Copy {
    const NOUN: &str;

    fn new(handle: u32) -> Self;

    fn index(self) -> usize;
}

macro_rules! ids {
    ($($name:ident $noun:literal,)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u32);

        impl $name {
            /// As the guest knows it.
            #[inline]
            pub fn handle(self) -> u32 {
                self.0
            }
        }

        impl Id for $name {
            const NOUN: &str = $noun;

            #[inline]
            fn new(handle: u32) -> Self {
                Self(handle)
            }

            #[inline]
            fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids!(ContextId "context", PdId "PD", MrId "MR", CqId "CQ", SrqId "SRQ", QpId "QP",);

/// Values under the handles of one kind of object.
pub struct ById<I, T>(Vec<Option<Box<T>>>, PhantomData<I>);

impl<I, T> Default for ById<I, T> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<I: Id, T> ById<I, T> {
    pub fn insert(&mut self, id: I, value: T) {
        if self.0.len() <= id.index() {
            self.0.resize_with(id.index() + 1, || None);
        }
        self.0[id.index()] = Some(Box::new(value));
    }

    pub fn remove(&mut self, id: I) -> Option<Box<T>> {
        self.0.get_mut(id.index())?.take()
    }

    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        self.0.get(id.index())?.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, id: I) -> Option<&mut T> {
        self.0.get_mut(id.index())?.as_deref_mut()
    }

    /// Looks up a handle that the guest named, or that was kept while its object could go.
    #[inline]
    pub fn find(&self, handle: u32) -> Result<I> {
        let id = I::new(handle);
        self.get(id)
            .map(|_| id)
            .ok_or(Error::NoSuch(I::NOUN, handle))
    }

    /// No handle from this one on has ever been used.
    pub fn end(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn ids(&self) -> impl Iterator<Item = I> {
        (0..self.end()).filter_map(|handle| self.find(handle).ok())
    }
}

/// For ids that were found under the present hold of the device's lock, or that a live object has.
impl<I: Id, T> Index<I> for ById<I, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: I) -> &T {
        self.get(id)
            .expect("an object outlives those that refer to it")
    }
}

impl<I: Id, T> IndexMut<I> for ById<I, T> {
    #[inline]
    fn index_mut(&mut self, id: I) -> &mut T {
        self.get_mut(id)
            .expect("an object outlives those that refer to it")
    }
}

/// Hands out the longest-free handle, because the stock driver clears its own table only after
/// a destroy command, and could wipe the entry of a handle that was reused at once.
#[derive(derive_more::Deref, derive_more::Index, derive_more::IndexMut)]
pub(crate) struct Table<I, T> {
    #[deref]
    #[index]
    #[index_mut]
    values: ById<I, T>,
    /// Handles below this range are given only through [`Self::add_at`].
    handles: Range<u32>,
    next_unused: u32,
    freed: VecDeque<u32>,
    len: usize,
}

impl<I: Id, T> Table<I, T> {
    pub fn new(handles: Range<u32>) -> Self {
        Self {
            values: ById::default(),
            next_unused: handles.start,
            handles,
            freed: VecDeque::new(),
            len: 0,
        }
    }

    /// The end of its handles, and the first of those that was never used.
    pub fn extent(&self) -> [u32; 2] {
        [self.handles.end, self.next_unused]
    }

    /// Makes an empty table as good as new, with the handles before `end`.
    pub fn start_anew(&mut self, end: u32) {
        *self = Self::new(self.handles.start..end);
    }

    /// Has the free handles below `handle` wait their turn, as if they had just been freed.
    pub fn mark_used_below(&mut self, handle: u32) {
        let skipped = self.next_unused..handle.min(self.handles.end);
        self.next_unused = self.next_unused.max(skipped.end);
        self.freed.extend(skipped);
    }

    /// Has the table hand out its free handles in a secret order.
    pub fn shuffle(&mut self) {
        let free = (self.handles.clone()).filter(|&handle| self.find(handle).is_err());
        let (secret, mut handles) = (RandomState::new(), Vec::from_iter(free));
        for last in 1..handles.len() {
            handles.swap(last, secret.hash_one(last) as usize % (last + 1));
        }
        (self.freed, self.next_unused) = (handles.into(), self.handles.end);
    }

    pub fn add(&mut self, value: T) -> Result<I> {
        let handle = if self.next_unused < self.handles.end {
            self.next_unused += 1;
            self.next_unused - 1
        } else {
            self.freed.pop_front().ok_or(Error::Exhausted(I::NOUN))?
        };
        self.add_at(handle, value)
    }

    /// Makes `handle` the next that a new table hands out, for a restore in the order of handles.
    pub fn skip_to(&mut self, handle: u32) -> Result<()> {
        if !(self.next_unused..self.handles.end).contains(&handle) {
            return Err(Error::Invalid("a handle is out of range, or in use"));
        }
        self.mark_used_below(handle);
        Ok(())
    }

    /// Uses a reserved handle.
    pub fn add_at(&mut self, handle: u32, value: T) -> Result<I> {
        if self.find(handle).is_ok() {
            return Err(Error::Exhausted(I::NOUN));
        }
        self.values.insert(I::new(handle), value);
        self.len += 1;
        Ok(I::new(handle))
    }

    pub fn take(&mut self, id: I) -> Option<Box<T>> {
        let (value, handle) = (self.values.remove(id)?, id.index() as u32);
        self.len -= 1;
        if self.handles.contains(&handle) {
            self.freed.push_back(handle);
        }
        Some(value)
    }

    /// None unless they are two that exist.
    pub fn pair_mut(&mut self, a: I, b: I) -> Option<[&mut T; 2]> {
        let [a, b] = self
            .values
            .0
            .get_disjoint_mut([a.index(), b.index()])
            .ok()?;
        Some([a.as_deref_mut()?, b.as_deref_mut()?])
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuses_the_longest_free_handle() {
        let mut table = Table::<PdId, ()>::new(1..5);
        assert_eq!([(); 3].map(|()| table.add(()).unwrap().handle()), [1, 2, 3]);
        table.take(PdId(3)).unwrap();
        table.take(PdId(1)).unwrap();
        assert!(matches!(table.find(1), Err(Error::NoSuch("PD", 1))));
        assert_eq!([(); 3].map(|()| table.add(()).unwrap().handle()), [4, 3, 1]);
        assert!(matches!(table.add(()), Err(Error::Exhausted("PD"))));
    }

    #[test]
    fn a_shuffle_keeps_each_free_handle_and_has_an_order_of_its_own() {
        let [first, mut second] = [(); 2].map(|()| {
            let mut table = Table::<QpId, ()>::new(2..100);
            table.add(()).unwrap();
            table.shuffle();
            Vec::from_iter(std::iter::from_fn(|| table.add(()).ok().map(QpId::handle)))
        });
        assert_ne!(first, second);
        second.sort_unstable();
        assert_eq!(second, Vec::from_iter(3..100));
    }

    #[test]
    fn never_hands_out_a_reserved_handle() {
        let mut table = Table::<QpId, ()>::new(2..3);
        let reserved = table.add_at(1, ()).unwrap();
        assert!(matches!(table.add_at(1, ()), Err(Error::Exhausted("QP"))));
        table.take(reserved).unwrap();
        assert_eq!(table.add(()).unwrap(), QpId(2));
        assert!(matches!(table.add(()), Err(Error::Exhausted("QP"))));
    }
}
