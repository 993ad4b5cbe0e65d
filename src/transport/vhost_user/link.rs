//! The event and wake-up virtqueues, which the device uses from whichever thread runs it.

use std::sync::OnceLock;

use parking_lot::Mutex;
use pvrdma_device::GuestChannel;
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::Event;
use pvrdma_ring::abi::extension::{Doorbell, EVENT_QUEUE, WAKE_QUEUE};
use virtio_queue::QueueT;
use zerocopy::IntoBytes;

use super::virtqueue::{Buffer, interrupt};
use super::vring::Vring;
use crate::transport::backlog::Backlog;

const MAX_EVENTS_PER_BUFFER: usize = 64;
/// Bounds the work on a guest that offers useless buffers without end.
const MAX_BUFFERS_PER_DELIVERY: usize = 1024;

#[derive(Default)]
pub(super) struct Virtqueues {
    /// Set at the first event, before which `vhost-user-backend` does not show them.
    pub vrings: OnceLock<Vec<Vring>>,
    backlog: Mutex<Backlog>,
}

impl Virtqueues {
    fn vring(&self, index: usize) -> Option<&Vring> {
        self.vrings.get()?.get(index)
    }

    /// Moves waiting events into the guest's buffers.
    pub fn deliver_events(&self, ram: &GuestRam) {
        let mut backlog = self.backlog.lock();
        let Some(mut vring) = self.vring(EVENT_QUEUE).and_then(Vring::running) else {
            return;
        };
        let mut used = 0;
        while backlog.front().is_some() && used < MAX_BUFFERS_PER_DELIVERY {
            // New buffers need a kick only while events wait for them.
            let buffer = Buffer::pop(&mut vring, ram).or_else(|| {
                let _ = vring.get_queue_mut().enable_notification(ram.memory());
                Buffer::pop(&mut vring, ram)
            });
            let Some(buffer) = buffer else { break };
            let mut events = [Event::default(); MAX_EVENTS_PER_BUFFER];
            let room = events.iter_mut().take(buffer.room() / size_of::<Event>());
            let count = room
                .map_while(|slot| backlog.pop().map(|event| *slot = event))
                .count();
            buffer.give_back(&mut vring, ram, events[..count].as_bytes());
            used += 1;
        }
        let queue = vring.get_queue_mut();
        let _ = match backlog.front() {
            None => queue.disable_notification(ram.memory()),
            Some(_) => queue.enable_notification(ram.memory()).map(drop),
        };
        if used > 0 {
            interrupt(&vring, ram.memory());
        }
    }
}

impl GuestChannel for Virtqueues {
    fn raise(&self, ram: &GuestRam, event: Event) {
        self.backlog.lock().push(event);
        self.deliver_events(ram);
    }

    fn has_events(&self) -> bool {
        self.backlog.lock().front().is_some()
    }

    fn discard_events(&self) {
        self.backlog.lock().clear();
    }

    fn take_doorbells(&self, ram: &GuestRam, room: &mut [Doorbell]) -> (usize, bool) {
        let Some(mut vring) = self.vring(WAKE_QUEUE).and_then(Vring::running) else {
            return (0, false);
        };
        let (mut taken, mut valid) = (0, 0);
        while taken < room.len()
            && let Some(buffer) = Buffer::pop(&mut vring, ram)
        {
            let read = buffer.read(ram, room[valid].as_mut_bytes());
            buffer.give_back(&mut vring, ram, &[]);
            valid += usize::from(read == size_of::<Doorbell>());
            taken += 1;
        }
        if taken > 0 {
            interrupt(&vring, ram.memory());
        }
        (valid, taken == room.len())
    }
}
