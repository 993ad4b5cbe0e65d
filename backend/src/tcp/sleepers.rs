//! The QPs that sleep until a stream has room. Guests take turns, and so do the QPs of each.

use std::collections::{HashMap, HashSet, VecDeque};

use pvrdma_device::Waker;

use super::frame::QpName;
use crate::directory::GuestId;

/// So many QPs that were woken may be on their way at once.
const MAX_WOKEN: usize = 4;

#[derive(Default)]
pub struct Sleepers {
    by_guest: HashMap<GuestId, VecDeque<(u32, Waker)>>,
    turns: VecDeque<GuestId>,
    asleep: HashSet<QpName>,
    /// Each may add one request whether or not there is room, since a QP that never slept will have
    /// taken that by the time it comes.
    woken: VecDeque<QpName>,
}

impl Sleepers {
    pub fn add(&mut self, qp: QpName, waker: Waker) {
        if self.asleep.insert(qp) {
            let own = self.by_guest.entry(qp.guest).or_default();
            self.turns.extend(own.is_empty().then_some(qp.guest));
            own.push_back((qp.handle, waker));
        }
    }

    /// Whether some that were woken have yet to come, and no more should be promised room.
    pub fn are_many_woken(&self) -> bool {
        self.woken.len() == MAX_WOKEN
    }

    /// None if nobody sleeps.
    pub fn wake_next(&mut self) -> Option<()> {
        let guest = self.turns.pop_front()?;
        let own = self.by_guest.get_mut(&guest)?;
        let (handle, waker) = own.pop_front()?;
        match own.is_empty() {
            true => drop(self.by_guest.remove(&guest)),
            false => self.turns.push_back(guest),
        }
        // One that never comes, as after its destruction, makes way in time.
        if self.are_many_woken() {
            self.woken.pop_front();
        }
        self.asleep.remove(&QpName { guest, handle });
        self.woken.push_back(QpName { guest, handle });
        waker.wake();
        Some(())
    }

    /// True once for each time that `qp` was woken.
    #[inline]
    pub fn was_woken(&mut self, qp: QpName) -> bool {
        let place = self.woken.iter().position(|&woken| woken == qp);
        place.and_then(|place| self.woken.remove(place)).is_some()
    }

    pub fn shrink(&mut self) {
        if self.turns.is_empty() {
            *self = Self::default();
        }
    }
}
