//! How long the oldest entry of each queue has waited.
//!
//! The data path stamps nothing. An entry's age runs from the first look that found it the oldest,
//! so it is never too high, and too low by up to the time between two looks.

use std::time::{Duration, Instant};

use pvrdma_ring::abi::QpState;
use pvrdma_ring::{Consumer, Entry, GuestRam, Layout};

use crate::objects::{CqId, Objects, QpId, Receives};

/// An entry: the epoch of its ring, and its number there.
type Oldest = (u32, u32);

/// By handle.
#[derive(Default)]
struct Sightings(Vec<Option<(Oldest, Instant)>>);

impl Sightings {
    fn note(&mut self, handle: u32, oldest: Option<Oldest>, now: Instant) -> Option<Duration> {
        let index = handle as usize;
        if oldest.is_some() && self.0.len() <= index {
            self.0.resize(index + 1, None);
        }
        let sighting = self.0.get_mut(index)?;
        if sighting.map(|(seen, _)| seen) != oldest {
            *sighting = oldest.map(|oldest| (oldest, now));
        }
        sighting.map(|(_, since)| now - since)
    }
}

/// What earlier looks at one device have found.
#[derive(Default)]
pub struct Ages {
    sends: Sightings,
    receives: Sightings,
    completions: Sightings,
}

fn oldest_posted<T: Entry>(ring: &Consumer<T>, ram: &GuestRam) -> Option<u32> {
    let has_one = ring.in_flight() > 0
        || match ring.ring().layout() {
            Layout::Stamped => ring.is_published(ram, 0),
            Layout::Stock => ring.waiting(ram).is_ok_and(|count| count > 0),
        };
    has_one.then(|| ring.position().wrapping_sub(ring.in_flight()))
}

impl Ages {
    /// Those of the oldest send and the oldest receive.
    pub(crate) fn of_qp(
        &mut self,
        objects: &Objects,
        id: QpId,
        now: Instant,
    ) -> [Option<Duration>; 2] {
        let (qp, ram) = (&objects.qps[id], &objects.ram);
        let (send, receive) = match &qp.receives {
            _ if qp.state() == QpState::RESET => (None, None),
            Receives::Own(queue) => (
                oldest_posted(&qp.send, ram),
                oldest_posted(&queue.ring, ram),
            ),
            Receives::Shared(_) => (oldest_posted(&qp.send, ram), None),
        };
        [(&mut self.sends, send), (&mut self.receives, receive)].map(|(sightings, number)| {
            sightings.note(id.handle(), number.map(|number| (qp.epoch, number)), now)
        })
    }

    /// That of the oldest completion that the guest has not polled.
    pub(crate) fn of_cq(&mut self, objects: &Objects, id: CqId, now: Instant) -> Option<Duration> {
        let (ring, epoch) = (&objects.cqs[id].ring, objects.cqs[id].epoch);
        let unpolled = ring
            .unconsumed(&objects.ram)
            .ok()
            .filter(|&count| count > 0);
        let oldest = unpolled.map(|count| (epoch, ring.position().wrapping_sub(count)));
        self.completions.note(id.handle(), oldest, now)
    }
}
