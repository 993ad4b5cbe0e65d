//! Completion queues, and when they interrupt the guest.

use pvrdma_ring::abi::extension::word;
use pvrdma_ring::abi::{Cqe, EventType, Status};
use pvrdma_ring::handshake::ArmWatch;
use pvrdma_ring::{GuestRam, Layout, Producer, Ring};

use super::Objects;

#[derive(Debug)]
enum Arming {
    /// By doorbell. While armed, holds whether only solicited completions count.
    Stock(Option<bool>),
    /// By a word in page 0.
    Fast(ArmWatch),
}

#[derive(Debug)]
pub struct Cq {
    pub context: u32,
    pub ring: Producer<Cqe>,
    pub dependents: u32,
    /// It overran, or its ring is corrupt. It takes no more entries.
    pub broken: bool,
    arming: Arming,
    /// Set from a new entry until the next check for arming: whether any entry was solicited.
    fresh: Option<bool>,
}

impl Cq {
    pub fn new(context: u32, ring: Ring<Cqe>) -> Self {
        Self {
            context,
            arming: match ring.layout() {
                Layout::Stock => Arming::Stock(None),
                Layout::Fast => Arming::Fast(ArmWatch::default()),
            },
            ring: Producer::new(ring),
            dependents: 0,
            broken: false,
            fresh: None,
        }
    }

    /// The stock arm doorbell. It never narrows an earlier request.
    pub fn arm(&mut self, solicited_only: bool) {
        if let Arming::Stock(armed) = &mut self.arming {
            *armed = Some(solicited_only && armed.unwrap_or(true));
        }
    }

    #[inline]
    fn fire(&mut self, ram: &GuestRam, solicited: bool) -> pvrdma_ring::Result<bool> {
        Ok(match &mut self.arming {
            Arming::Stock(armed) => armed.take_if(|only| solicited || !*only).is_some(),
            Arming::Fast(watch) => {
                let page = self.ring.ring().state_page();
                let (arm, fired) = (
                    ram.word(page + word::CQ_ARM)?,
                    ram.word(page + word::CQ_FIRED)?,
                );
                watch.fire(arm, fired, solicited)
            }
        })
    }
}

impl Objects {
    /// Publishes an entry. False if the CQ cannot take it.
    #[inline(always)]
    pub(super) fn push_cqe(&mut self, handle: u32, cqe: Cqe, solicited: bool) -> bool {
        let cq = &mut self.cqs[handle];
        if cq.broken {
            return false;
        }
        if let Err(error) = cq.ring.push(&self.ram, cqe, &[]) {
            self.break_cq(handle, error);
            return false;
        }
        cq.ring.prefetch(&self.ram, 2, size_of::<Cqe>());
        let failed = cqe.status != Status::SUCCESS;
        self.counters.error_completions += u64::from(failed);
        if cq.fresh.is_none() {
            self.fresh_cqs.push(handle);
        }
        cq.fresh = Some(solicited || failed || cq.fresh == Some(true));
        true
    }

    #[cold]
    pub fn break_cq(&mut self, handle: u32, cause: impl std::fmt::Display) {
        log::warn!(target: &self.name, "CQ {handle} takes no more completions: {cause}");
        self.cqs[handle].broken = true;
        self.raise(EventType::CQ_ERROR, handle);
    }

    /// Notifies the armed CQs among those that got entries. Call it before unlocking the device.
    #[inline]
    pub fn notify(&mut self) {
        for index in 0..self.fresh_cqs.len() {
            let handle = self.fresh_cqs[index];
            let Some(cq) = self.cqs.get_mut(handle) else {
                continue;
            };
            let solicited = cq.fresh.take() == Some(true);
            match cq.fire(&self.ram, solicited) {
                Ok(true) => self.raise(EventType::CQ_NOTIFICATION, handle),
                Ok(false) => {}
                Err(error) => self.break_cq(handle, error),
            }
        }
        self.fresh_cqs.clear();
    }
}
