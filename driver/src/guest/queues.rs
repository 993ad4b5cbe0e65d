//! The guest's ends of the rings, kept by handle.

use pvrdma_ring::abi::extension::{Doorbell, DoorbellKind, word};
use pvrdma_ring::abi::{Cqe, PAGE_SIZE, RecvHeader, SendHeader};
use pvrdma_ring::guest::{Armer, Ringer, is_unwatched};
use pvrdma_ring::{Consumer, Entry, GuestRam, Layout, Producer, Ring, SendBitmap};

use crate::link::Link;
use crate::{Buffer, Context, Cq, Error, Memory, Payload, Result};

/// Marks the CQEs of a QP that was destroyed or reset.
pub const DISCARDED: u32 = u32::MAX;
/// No device has this many objects of one kind.
const HANDLE_LIMIT: u32 = 1 << 24;

/// The fence after a post waits for its slot, so slots are claimed this many posts early.
const POST_LOOK_AHEAD: u32 = 4;

/// Objects that own ring pages.
#[derive(Clone)]
pub struct Table<T> {
    kind: &'static str,
    slots: Vec<Option<(T, Buffer)>>,
}

impl<T> Table<T> {
    pub fn new(kind: &'static str) -> Self {
        let slots = Vec::new();
        Self { kind, slots }
    }

    #[inline]
    pub fn get(&mut self, handle: u32) -> Result<&mut T> {
        Ok(&mut self.slot(handle)?.0)
    }

    pub fn pages(&mut self, handle: u32) -> Result<Buffer> {
        Ok(self.slot(handle)?.1.clone())
    }

    #[inline]
    fn slot(&mut self, handle: u32) -> Result<&mut (T, Buffer)> {
        match self.slots.get_mut(handle as usize) {
            Some(Some(slot)) => Ok(slot),
            _ => Err(Error::NoSuchObject(self.kind, handle)),
        }
    }

    pub fn insert(
        &mut self,
        memory: &mut Memory,
        handle: u32,
        object: T,
        pages: Buffer,
    ) -> Result<()> {
        if handle >= HANDLE_LIMIT {
            let kind = self.kind;
            return Err(Error::Protocol(format!("it gave out {kind} {handle}")));
        }
        // An earlier holder of the handle went with an object that it depended on.
        self.remove(memory, handle);
        let index = handle as usize;
        self.slots
            .resize_with(self.slots.len().max(index + 1), || None);
        self.slots[index] = Some((object, pages));
        Ok(())
    }

    pub fn replace_pages(&mut self, memory: &mut Memory, handle: u32, pages: Buffer) -> Result<()> {
        memory.free(std::mem::replace(&mut self.slot(handle)?.1, pages));
        Ok(())
    }

    pub fn remove(&mut self, memory: &mut Memory, handle: u32) {
        if let Some((_, pages)) = self.slots.get_mut(handle as usize).and_then(Option::take) {
            memory.free(pages);
        }
    }

    pub fn clear(&mut self, memory: &mut Memory) {
        for (_, pages) in self.slots.drain(..).flatten() {
            memory.free(pages);
        }
    }
}

#[derive(Clone)]
pub struct WorkQueue<T> {
    producer: Producer<T>,
    ringer: Ringer,
    wake_word: u64,
    send_bitmap: Option<u64>,
    doorbell: Doorbell,
    doorbell_page: u32,
}

pub type RecvQueue = WorkQueue<RecvHeader>;

impl<T: Entry> WorkQueue<T> {
    pub fn new(ring: Ring<T>, context: Context, kind: DoorbellKind, handle: u32) -> Self {
        let wake_offset = match kind {
            DoorbellKind::SEND => word::SEND_WAKE,
            _ => word::RECV_WAKE,
        };
        Self {
            wake_word: ring.state_page() + wake_offset,
            send_bitmap: None,
            producer: Producer::new(ring),
            ringer: Ringer::default(),
            doorbell: Doorbell { kind, handle },
            doorbell_page: context.doorbell_page,
        }
    }

    pub fn marking_in(self, send_bitmap: Option<u64>) -> Self {
        Self {
            send_bitmap,
            ..self
        }
    }

    /// Posts as many requests as fit, and rings once for them all.
    #[inline]
    pub fn post<'a>(
        &mut self,
        ram: &GuestRam,
        link: &mut dyn Link,
        requests: impl IntoIterator<Item = (T, Payload<'a>)>,
    ) -> Result<()> {
        let mut posted = 0;
        let outcome = requests.into_iter().try_for_each(|(header, payload)| {
            self.producer.push(ram, header, payload.as_bytes())?;
            let written = size_of::<T>() + payload.as_bytes().len();
            self.producer.prefetch(ram, POST_LOOK_AHEAD, written);
            posted += 1;
            Ok(())
        });
        let must_ring = posted > 0
            && match (self.producer.ring().layout(), self.send_bitmap) {
                (Layout::Stock, _) => true,
                (Layout::Stamped, None) => self.ringer.after_post(ram.word(self.wake_word)?),
                (Layout::Stamped, Some(page)) => {
                    is_unwatched(ram.word(self.wake_word)?) && {
                        let bitmap = SendBitmap::at(ram, page)?;
                        bitmap.mark(self.doorbell.handle);
                        self.ringer.claim(bitmap.wake)
                    }
                }
            };
        if must_ring {
            link.ring(ram, self.doorbell_page, self.doorbell)?;
        }
        outcome.map_err(|error| match error {
            pvrdma_ring::Error::Full => Error::QueueFull { posted },
            other => other.into(),
        })
    }

    pub fn producer(&self) -> &Producer<T> {
        &self.producer
    }

    /// Goes on in a ring that has the last `posted` entries.
    pub fn move_to(&mut self, ring: Ring<T>, posted: u32) {
        self.wake_word = self.wake_word % PAGE_SIZE + ring.state_page();
        self.producer.move_to(ring, posted);
    }

    fn restart(&mut self) {
        self.producer = Producer::new(self.producer.ring().clone());
    }
}

#[derive(Clone)]
pub struct QpQueues {
    pub number: u32,
    pub cqs: [Cq; 2],
    pub send: WorkQueue<SendHeader>,
    /// None on an SRQ.
    pub recv: Option<RecvQueue>,
}

impl QpQueues {
    /// The guest's part of a move to RESET: stock rings start over, while fast ones carry on.
    pub fn after_reset(&mut self, ram: &GuestRam) -> Result<()> {
        let ring = self.send.producer.ring();
        if ring.layout() == Layout::Stock {
            ram.write(ring.state_page(), &[0u32; 4])?;
            self.send.restart();
            self.recv.iter_mut().for_each(WorkQueue::restart);
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct CqQueue {
    pub consumer: Consumer<Cqe>,
    pub context: Context,
    pub armer: Armer,
    pub ringer: Ringer,
    pub empty_polls: u32,
}

impl CqQueue {
    pub fn new(ring: Ring<Cqe>, context: Context) -> Self {
        Self {
            consumer: Consumer::new(ring),
            context,
            armer: Armer::default(),
            ringer: Ringer::default(),
            empty_polls: 0,
        }
    }

    /// Marks a QP's unconsumed CQEs, so that polls skip them.
    pub fn discard(&self, ram: &GuestRam, qp_handle: u32) -> Result<()> {
        const OFFSET: usize = std::mem::offset_of!(Cqe, qp_handle);
        for ahead in 0..self.consumer.waiting(ram)? {
            let number = self.consumer.position().wrapping_add(ahead);
            let field = self.consumer.ring().slot_address(number) + OFFSET as u64;
            if ram.read::<u32>(field)? == qp_handle {
                ram.write(field, &DISCARDED)?;
            }
        }
        Ok(())
    }
}
