//! The backend's side of guest objects, under the handles that the device gave them.

use std::ops::Index;

pub(super) struct ByHandle<T>(Vec<Option<Box<T>>>);

impl<T> Default for ByHandle<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ByHandle<T> {
    pub fn insert(&mut self, handle: u32, value: T) {
        if self.0.len() <= handle as usize {
            self.0.resize_with(handle as usize + 1, || None);
        }
        self.0[handle as usize] = Some(Box::new(value));
    }

    pub fn remove(&mut self, handle: u32) -> Option<Box<T>> {
        self.0.get_mut(handle as usize)?.take()
    }

    #[inline]
    pub fn get(&self, handle: u32) -> Option<&T> {
        self.0.get(handle as usize)?.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, handle: u32) -> Option<&mut T> {
        self.0.get_mut(handle as usize)?.as_deref_mut()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        (0..)
            .zip(&mut self.0)
            .filter_map(|(handle, value)| Some((handle, value.as_deref_mut()?)))
    }
}

/// For handles that the device knows to be live.
impl<T> Index<u32> for ByHandle<T> {
    type Output = T;

    fn index(&self, handle: u32) -> &T {
        self.get(handle).expect("a live handle")
    }
}
