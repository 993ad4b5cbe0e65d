//! Counting a panic against the saved state of the guest that its thread was serving.
//!
//! Otherwise state that makes the daemon panic would be restored, and end the next daemon too.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pvrdma_ring::GuestRam;

use crate::worker::DeviceSlot;

static ALL: Mutex<Vec<Weak<Suspect>>> = Mutex::new(Vec::new());

/// Where a device's state lies, for a thread that cannot take that device's lock.
pub(super) struct Suspect {
    slot: Arc<DeviceSlot>,
    state: Mutex<Option<(GuestRam, u64)>>,
}

impl Suspect {
    pub fn new(slot: Arc<DeviceSlot>) -> Arc<Self> {
        let suspect = Arc::new(Self {
            slot,
            state: Mutex::default(),
        });
        let mut all = ALL.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&suspect));
        suspect
    }

    pub fn set_state(&self, ram: &GuestRam, root: Option<u64>) {
        *self.state.lock() = root.map(|root| (ram.clone(), root));
    }
}

/// For the panic hook.
pub fn blame_served_guest() {
    let all = ALL.lock().clone();
    for suspect in all.iter().filter_map(Weak::upgrade) {
        if suspect.slot.device.is_served_by_this_thread()
            && let Some(Some((ram, root))) = suspect.state.try_lock().as_deref()
        {
            pvrdma_device::blame_saved_state(ram, *root);
        }
    }
}
