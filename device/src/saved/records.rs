//! Where each thing's record lies.

use std::collections::HashMap;

use pvrdma_ring::abi::Gid;

use crate::objects::{Object, QpId};

/// What has a record.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Object(Object),
    Gid(u32),
    Attachment(QpId, Gid),
}

#[derive(Default)]
pub(super) struct Records {
    /// By kind and handle, or 0. A restore fills these in order, far faster than a hash table.
    objects: [Vec<u64>; 6],
    others: HashMap<Key, u64>,
}

fn place_of(object: Object) -> (usize, usize) {
    let (kind, handle) = match object {
        Object::Context(id) => (0, id.handle()),
        Object::Pd(id) => (1, id.handle()),
        Object::Mr(id) => (2, id.handle()),
        Object::Cq(id) => (3, id.handle()),
        Object::Srq(id) => (4, id.handle()),
        Object::Qp(id) => (5, id.handle()),
    };
    (kind, handle as usize)
}

impl Records {
    pub fn get(&self, key: Key) -> Option<u64> {
        let Key::Object(object) = key else {
            return self.others.get(&key).copied();
        };
        let (kind, handle) = place_of(object);
        (self.objects[kind].get(handle).copied()).filter(|&address| address != 0)
    }

    /// Returns the earlier address.
    pub fn insert(&mut self, key: Key, address: u64) -> Option<u64> {
        let Key::Object(object) = key else {
            return self.others.insert(key, address);
        };
        let (kind, handle) = place_of(object);
        let addresses = &mut self.objects[kind];
        if addresses.len() <= handle {
            addresses.resize(handle + 1, 0);
        }
        Some(std::mem::replace(&mut addresses[handle], address)).filter(|&old| old != 0)
    }

    pub fn remove(&mut self, key: Key) -> Option<u64> {
        match key {
            Key::Object(_) => self.insert(key, 0),
            _ => self.others.remove(&key),
        }
    }
}
