//! A VMM's memory as the device is to see it: guarded, and logged while the guest migrates.

use std::io;
use std::sync::Arc;

use pvrdma_backend::SharedDevice;
use pvrdma_ring::GuestRam;
use vhost_user_backend::bitmap::MmapLogReg;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::anchor::used_ring;
use super::dirty_log::DirtyLog;
use super::views;
use super::vring::{Mappings, Vring};
use crate::transport::lost_memory::LossGuard;

pub(super) struct VmmMemory {
    loss_guard: Arc<LossGuard>,
    mappings: Mappings,
    /// Without the log.
    ram: GuestRam,
    /// The VMM's latest log, and whether it has asked for that to be kept.
    offered_log: Option<Arc<MmapLogReg>>,
    wants_log: bool,
    log: Option<Arc<DirtyLog>>,
}

impl VmmMemory {
    pub fn new(loss_guard: Arc<LossGuard>) -> Self {
        Self {
            loss_guard,
            mappings: Mappings::new(),
            ram: GuestRam::default(),
            offered_log: None,
            wants_log: false,
            log: None,
        }
    }

    /// For what is read while the device is frozen, or stored outside any migration.
    pub fn ram(&self) -> &GuestRam {
        &self.ram
    }

    pub fn is_logged(&self) -> bool {
        self.log.is_some()
    }

    pub fn set_mappings(&mut self, mappings: Mappings, device: &SharedDevice) -> io::Result<()> {
        self.ram = self.loss_guard.cover(views::ram_of(&mappings)?);
        self.mappings = mappings;
        self.hand_to(device);
        Ok(())
    }

    pub fn offer_log(&mut self, log: Arc<MmapLogReg>, device: &SharedDevice) {
        if !self
            .offered_log
            .as_ref()
            .is_some_and(|old| Arc::ptr_eq(old, &log))
        {
            self.offered_log = Some(log);
            self.hand_to(device);
        }
    }

    pub fn want_log(&mut self, wants_log: bool, device: &SharedDevice) {
        if std::mem::replace(&mut self.wants_log, wants_log) != wants_log {
            log::info!(target: device.name(), "the VMM has {} its dirty log", if wants_log { "begun" } else { "ended" });
            self.offered_log.take_if(|_| !wants_log);
            self.hand_to(device);
        }
    }

    fn hand_to(&mut self, device: &SharedDevice) {
        let offered = self.offered_log.as_ref().filter(|_| self.wants_log);
        let new = offered.and_then(|log| {
            let made = DirtyLog::new(log, &self.mappings).inspect_err(|error| {
                log::warn!(target: device.name(), "dropping the VMM for its dirty log: {error}");
                // A migration that went on would lose what the device writes.
                self.loss_guard.hang_up();
            });
            made.ok().map(Arc::new)
        });
        let mut ram = self.ram.clone();
        if let Some(log) = &new {
            self.loss_guard.cover_mapping(log.mapping());
            ram = ram.with_store_log(log.clone());
        }
        device.set_memory(ram);
        if let Some(old) = std::mem::replace(&mut self.log, new) {
            old.settle();
        }
    }

    /// The device has been frozen, and the VMM is about to read its log for the last time.
    pub fn finish_log(&self, vrings: &[Vring]) {
        if let Some(log) = &self.log {
            log.settle();
            // `virtio-queue` stores to these by itself.
            for ring in vrings.iter().map(used_ring) {
                log.after_store(ring.start, ring.end - ring.start);
            }
        }
    }

    /// An earlier daemon may have ended between a store and its mark.
    pub fn mark_everything(&self) {
        if let Some(log) = &self.log {
            for region in self.mappings.iter() {
                log.after_store(region.start_addr().0, region.len());
            }
        }
    }
}
