//! Ending a world's devices, in good order or by a crash, and bringing them back from saved state.

use std::sync::Arc;

use anyhow::{Context, Result};
use pvrdma_device::Resumed;
use pvrdma_ring::{GuestRam, Layout, PartialMapping};
use vm_memory::MmapRegion;

use super::World;

impl World {
    /// The device loses its VMM and all objects. Returns the address of its saved state.
    pub fn unplug(&self, index: usize) -> u64 {
        let device = self.device(index);
        let root = device.saved_root().expect("the guest has given pages");
        let queues = self.guests.lock()[index].0.clone();
        // The guest keeps the events that it has had.
        let events = queues.events.lock().clone();
        device.disconnect();
        *queues.events.lock() = events;
        root
    }

    pub fn replug(&self, index: usize, root: u64) -> Resumed {
        let (device, (queues, ram)) = (self.device(index), self.guests.lock()[index].clone());
        let earlier_events = std::mem::take(&mut *queues.events.lock());
        device.connect(queues.clone());
        device.freeze();
        device.set_memory(ram);
        let resumed = device.resume(root, self.now());
        let mut events = queues.events.lock();
        *events = earlier_events.into_iter().chain(events.drain(..)).collect();
        resumed
    }

    pub fn restart(&self, index: usize) -> Resumed {
        self.replug(index, self.unplug(index))
    }

    /// Whether its guests have the stock driver, and [`Self::hand_over`] keeps their objects.
    pub fn can_hand_over(&self) -> bool {
        self.layout == Layout::Stock && self.adapter.is_none()
    }

    /// The device exports its state, loses all objects, and imports what `change` makes of it.
    pub fn hand_over(&self, index: usize, change: impl FnOnce(&mut [u8])) -> Result<()> {
        let (device, (queues, ram)) = (self.device(index), self.guests.lock()[index].clone());
        device.expect_export();
        while !device.prepare_for_stop() {
            device.run(self.now(), 1 << 20);
        }
        device.freeze();
        let mut bytes = device.export().context("the device has not been started")?;
        change(&mut bytes);
        let state = PartialMapping {
            address: 0,
            mapping: Arc::new(MmapRegion::new(bytes.len())?),
            bytes: 0..bytes.len(),
        };
        (GuestRam::default().with_windows([state.clone()])).write(0, &bytes[..])?;

        device.disconnect();
        device.connect(queues);
        device.set_memory(ram);
        device.start(self.abi())?;
        Ok(device.import(state, self.now())?)
    }

    /// The daemon is to be killed after so many more stores to guest RAM. The next one starts at
    /// once, and gets the command that the last one left unanswered.
    pub fn crash_after(&self, stores: u32) {
        for (index, (_, ram)) in self.guests.lock().iter().enumerate() {
            self.device(index).set_memory(self.crash.watch(ram));
        }
        self.crash.after(stores);
    }

    pub fn awaits_crash(&self) -> bool {
        self.crash.is_pending()
    }

    /// Kills the daemon, unless it has crashed already. Returns where each device's state lies.
    pub fn kill(&self) -> Vec<u64> {
        if !self.crash.has_happened() {
            self.crash_after(0);
        }
        let count = self.guests.lock().len();
        let roots = (0..count).map(|index| self.unplug(index)).collect();
        self.crash.undo();
        roots
    }

    /// Returns whether the daemon had crashed.
    pub(super) fn recover(&self) -> bool {
        let has_crashed = self.crash.has_happened();
        for (index, root) in has_crashed
            .then(|| self.kill())
            .into_iter()
            .flatten()
            .enumerate()
        {
            let resumed = self.replug(index, root);
            assert!(matches!(resumed, Resumed::Restored), "{resumed:?}");
        }
        has_crashed
    }

    /// One turn of one device.
    pub fn turn(&self, index: usize, budget: u64) {
        self.device(index).run(self.now(), budget);
        self.recover();
    }
}
