//! Completion queues, and when they interrupt the guest.

use pvrdma_ring::abi::extension::word;
use pvrdma_ring::abi::{Cqe, EventType, Status};
use pvrdma_ring::handshake::ArmWatch;
use pvrdma_ring::{GuestRam, Layout, Producer, Ring};

use super::{ContextId, CqId, Objects};

#[derive(Debug)]
enum Arming {
    /// The stock driver's way. While armed, holds whether only solicited completions count.
    ByDoorbell(Option<bool>),
    /// Our driver's way, by a word in page 0.
    ByWord(ArmWatch),
}

#[derive(Debug)]
pub(crate) struct Cq {
    pub context: Option<ContextId>,
    pub epoch: u32,
    pub ring: Producer<Cqe>,
    pub dependents: u32,
    /// It overran, or its ring is corrupt. It takes no more entries.
    pub is_broken: bool,
    arming: Arming,
    /// Set from a new entry until the next check for arming: whether any entry was solicited.
    unnotified: Option<bool>,
}

impl Cq {
    pub fn new(context: Option<ContextId>, epoch: u32, ring: Ring<Cqe>) -> Self {
        Self {
            context,
            epoch,
            arming: match ring.layout() {
                Layout::Stock => Arming::ByDoorbell(None),
                Layout::Stamped => Arming::ByWord(ArmWatch::default()),
            },
            ring: Producer::new(ring),
            dependents: 0,
            is_broken: false,
            unnotified: None,
        }
    }

    /// The stock arm doorbell. It never narrows an earlier request.
    pub fn arm(&mut self, solicited_only: bool) {
        if let Arming::ByDoorbell(armed) = &mut self.arming {
            *armed = Some(solicited_only && armed.unwrap_or(true));
        }
    }

    /// While [`Self::arm`] is in force, whether only solicited completions count.
    pub fn armed_by_doorbell(&self) -> Option<bool> {
        match self.arming {
            Arming::ByDoorbell(armed) => armed,
            Arming::ByWord(_) => None,
        }
    }

    /// For a restored CQ. Returns whether to notify the guest, which `may_have_lost` a notification.
    pub fn resume_arming(
        &mut self,
        ram: &GuestRam,
        may_have_lost: bool,
    ) -> pvrdma_ring::Result<bool> {
        let page = self.ring.ring().state_page();
        if let Arming::ByWord(watch) = &mut self.arming {
            watch.resume(ram.word(page + word::CQ_FIRED)?);
        }
        let is_due = may_have_lost
            && ram.read::<u32>(page + word::CQ_ARM)? != 0
            && self.ring.unconsumed(ram)? > 0;
        if is_due {
            self.fire(ram, true)?;
        }
        Ok(is_due)
    }

    #[inline]
    fn fire(&mut self, ram: &GuestRam, solicited: bool) -> pvrdma_ring::Result<bool> {
        Ok(match &mut self.arming {
            Arming::ByDoorbell(armed) => armed.take_if(|only| solicited || !*only).is_some(),
            Arming::ByWord(watch) => {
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
    pub(crate) fn push_cqe(&mut self, id: CqId, cqe: Cqe, solicited: bool) -> bool {
        let cq = &mut self.cqs[id];
        if cq.is_broken {
            return false;
        }
        if let Err(error) = cq.ring.push(&self.ram, cqe, &[]) {
            self.break_cq(id, error);
            return false;
        }
        cq.ring.prefetch(&self.ram, 2, size_of::<Cqe>());
        let failed = cqe.status != Status::SUCCESS;
        self.counters.error_completions += u64::from(failed);
        if cq.unnotified.is_none() {
            self.unnotified_cqs.push(id);
        }
        cq.unnotified = Some(solicited || failed || cq.unnotified == Some(true));
        true
    }

    #[cold]
    fn break_cq(&mut self, id: CqId, cause: impl std::fmt::Display) {
        log::warn!(target: &self.name, "CQ {} takes no more completions: {cause}", id.handle());
        self.cqs[id].is_broken = true;
        self.raise(EventType::CQ_ERROR, id.handle());
        self.save_broken_cq(id);
    }

    /// Notifies the armed CQs among those that got entries.
    #[inline]
    pub(crate) fn notify(&mut self) {
        for index in 0..self.unnotified_cqs.len() {
            let Ok(id) = self.cqs.find(self.unnotified_cqs[index].handle()) else {
                continue;
            };
            let cq = &mut self.cqs[id];
            let solicited = cq.unnotified.take() == Some(true);
            match cq.fire(&self.ram, solicited) {
                Ok(true) => self.raise(EventType::CQ_NOTIFICATION, id.handle()),
                Ok(false) => {}
                Err(error) => self.break_cq(id, error),
            }
        }
        self.unnotified_cqs.clear();
    }
}
