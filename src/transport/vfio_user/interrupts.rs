//! The two device rings and the MSI-X vectors, which the device uses from whichever thread runs it.

use std::os::fd::OwnedFd;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use pvrdma_backend::SharedDevice;
use pvrdma_device::GuestChannel;
use pvrdma_ring::abi::{Event, EventType, pci};
use pvrdma_ring::{Entry, GuestRam, Producer, Ring};

use super::handover::{Files, format};
use crate::transport::backlog::Backlog;

pub(super) const VECTORS: usize = 3;

const FIRST_RETRY: Duration = Duration::from_millis(1);
const SLOWEST_RETRY: Duration = Duration::from_millis(128);

#[derive(Default)]
pub(super) struct Vectors {
    eventfds: [Option<OwnedFd>; VECTORS],
    /// A bit per vector in each.
    unmasked: u32,
    pending: u32,
}

impl Vectors {
    /// `eventfd` must not block.
    pub fn assign(&mut self, vector: usize, eventfd: Option<OwnedFd>) {
        self.eventfds[vector] = eventfd;
        self.send_pending();
    }

    pub fn mask(&self) -> u32 {
        !self.unmasked
    }

    pub fn set_mask(&mut self, mask: u32) {
        self.unmasked = !mask;
        self.send_pending();
    }

    pub fn pending(&self) -> u32 {
        self.pending
    }

    pub fn raise(&mut self, vector: usize) {
        self.pending |= 1 << vector;
        self.send_pending();
    }

    pub fn describe(&self, files: &mut Files) -> std::io::Result<format::Vectors> {
        let mut eventfds = [None; VECTORS];
        for (index, eventfd) in eventfds.iter_mut().zip(&self.eventfds) {
            *index = eventfd.as_ref().map(|fd| files.add(fd)).transpose()?;
        }
        Ok(format::Vectors {
            eventfds,
            mask: self.mask(),
            pending: self.pending,
        })
    }

    /// Those that were raised since the start stay pending too.
    pub fn resume(&mut self, vectors: &format::Vectors, files: &Files) -> anyhow::Result<()> {
        for (eventfd, index) in self.eventfds.iter_mut().zip(vectors.eventfds) {
            *eventfd = index.map(|index| files.get(index)).transpose()?;
        }
        self.pending |= vectors.pending;
        self.set_mask(vectors.mask);
        Ok(())
    }

    fn send_pending(&mut self) {
        for (vector, eventfd) in self.eventfds.iter().enumerate() {
            if self.pending & self.unmasked & 1 << vector != 0
                && let Some(eventfd) = eventfd
            {
                self.pending &= !(1 << vector);
                // An eventfd that is full is signalled already.
                let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
            }
        }
    }
}

struct DeviceRing<T> {
    producer: Producer<T>,
    backlog: Backlog,
    encode: fn(Event) -> T,
    vector: usize,
}

impl<T: Entry> DeviceRing<T> {
    fn new(ring: Ring<T>, vector: usize, encode: fn(Event) -> T) -> Self {
        Self {
            producer: Producer::new(ring),
            backlog: Backlog::default(),
            encode,
            vector,
        }
    }

    fn describe(&self) -> format::DeviceRing {
        let ring = self.producer.ring();
        let waiting = self.backlog.iter();
        format::DeviceRing {
            pages: [&[ring.state_page()], ring.data_pages()].concat(),
            position: self.producer.position(),
            backlog: waiting.map(|event| [event.kind.0, event.info]).collect(),
        }
    }

    fn resume(&mut self, ring: &format::DeviceRing) {
        self.producer.resume_at(ring.position);
        for &[kind, info] in &ring.backlog {
            let kind = EventType(kind);
            self.backlog.push(Event { kind, info });
        }
    }

    /// Moves waiting events into the ring, and then `new`.
    fn deliver(&mut self, ram: &GuestRam, new: Option<Event>, vectors: &mut Vectors) {
        let before = self.producer.position();
        let mut push = |event| self.producer.push(ram, (self.encode)(event), &[]).is_ok();
        while self.backlog.front().is_some_and(&mut push) {
            self.backlog.pop();
        }
        if let Some(event) = new
            && (self.backlog.front().is_some() || !push(event))
        {
            self.backlog.push(event);
        }
        if self.producer.position() != before {
            vectors.raise(self.vector);
        }
    }
}

#[derive(Default)]
struct State {
    vectors: Vectors,
    /// Async events and CQ notifications, from the driver's start to the next reset.
    rings: Option<(DeviceRing<Event>, DeviceRing<u32>)>,
    closed: bool,
}

impl State {
    fn has_backlog(&self) -> bool {
        self.rings.as_ref().is_some_and(|(events, notifications)| {
            events.backlog.front().is_some() || notifications.backlog.front().is_some()
        })
    }

    fn deliver(&mut self, ram: &GuestRam, new: Option<Event>) {
        let Some((events, notifications)) = &mut self.rings else {
            return;
        };
        let is_notification = |event: &Event| event.kind == EventType::CQ_NOTIFICATION;
        let vectors = &mut self.vectors;
        events.deliver(ram, new.filter(|event| !is_notification(event)), vectors);
        notifications.deliver(ram, new.filter(is_notification), vectors);
    }
}

/// The lock of `state` is taken after the device's, never before.
#[derive(Default)]
pub(super) struct MsixInterrupts {
    state: Mutex<State>,
    needs_retry: Condvar,
}

impl MsixInterrupts {
    pub fn with_vectors<T>(&self, use_vectors: impl FnOnce(&mut Vectors) -> T) -> T {
        use_vectors(&mut self.state.lock().vectors)
    }

    pub fn start(&self, events: Ring<Event>, notifications: Ring<u32>) {
        self.state.lock().rings = Some((
            DeviceRing::new(events, pci::VECTOR_EVENT, |event| event),
            DeviceRing::new(notifications, pci::VECTOR_CQ, |event| event.info),
        ));
    }

    /// The ring of events, and that of notifications.
    pub fn describe_rings(&self) -> Option<(format::DeviceRing, format::DeviceRing)> {
        let state = self.state.lock();
        let (events, notifications) = state.rings.as_ref()?;
        Some((events.describe(), notifications.describe()))
    }

    pub fn resume_rings(&self, driver: &format::Driver) -> pvrdma_ring::Result<()> {
        self.start(
            Ring::for_device(&driver.events.pages)?,
            Ring::for_device(&driver.notifications.pages)?,
        );
        if let Some((events, notifications)) = &mut self.state.lock().rings {
            events.resume(&driver.events);
            notifications.resume(&driver.notifications);
        }
        self.needs_retry.notify_one();
        Ok(())
    }

    /// The event waits like any other that has found no room, until the device may use memory.
    pub fn report_lost_objects(&self) {
        if let Some((events, _)) = &mut self.state.lock().rings {
            let (kind, info) = (EventType::DEVICE_FATAL, 0);
            events.backlog.push(Event { kind, info });
        }
        self.needs_retry.notify_one();
    }

    /// The guest does not say when it has made room in a ring, so this keeps looking for as long
    /// as events wait, and sleeps otherwise.
    pub fn retry_until_closed(&self, device: &SharedDevice) {
        let mut state = self.state.lock();
        let mut pause = FIRST_RETRY;
        while !state.closed {
            if state.has_backlog() {
                self.needs_retry.wait_for(&mut state, pause);
                pause = SLOWEST_RETRY.min(2 * pause);
                MutexGuard::unlocked(&mut state, || {
                    device.with_memory(|ram| self.state.lock().deliver(ram, None))
                });
            } else {
                self.needs_retry.wait(&mut state);
                pause = FIRST_RETRY;
            }
        }
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.needs_retry.notify_one();
    }
}

impl GuestChannel for MsixInterrupts {
    fn raise(&self, ram: &GuestRam, event: Event) {
        let mut state = self.state.lock();
        let had_backlog = state.has_backlog();
        state.deliver(ram, Some(event));
        if state.has_backlog() && !had_backlog {
            self.needs_retry.notify_one();
        }
    }

    /// The rings go too: after a reset the driver frees them.
    fn discard_events(&self) {
        let mut state = self.state.lock();
        state.rings = None;
        state.vectors.pending = 0;
    }
}
