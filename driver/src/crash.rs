//! A daemon that is killed between two stores to guest RAM, for devices in this process.
//!
//! The devices run on, and all that they store from that moment is undone afterwards.

use std::sync::Arc;

use parking_lot::Mutex;
use pvrdma_ring::{GuestRam, StoreLog};

#[derive(Default)]
struct State {
    stores_left: Option<u32>,
    /// From the crash on: the old bytes of each store.
    undo: Option<Vec<(GuestRam, u64, Vec<u8>)>>,
}

#[derive(Default)]
pub struct Crash(Mutex<State>);

impl Crash {
    pub fn after(&self, stores: u32) {
        self.0.lock().stores_left = Some(stores);
    }

    pub fn is_pending(&self) -> bool {
        self.0.lock().stores_left.is_some()
    }

    pub fn has_happened(&self) -> bool {
        self.0.lock().undo.is_some()
    }

    /// Leaves all guests' RAM as the crash did. One that has yet to happen is called off.
    pub fn undo(&self) {
        let stores = std::mem::take(&mut *self.0.lock()).undo.unwrap_or_default();
        for (ram, address, bytes) in stores.into_iter().rev() {
            ram.write(address, &bytes[..])
                .expect("they were read from there");
        }
    }

    /// `ram` as a device is to have it.
    pub fn watch(self: &Arc<Self>, ram: &GuestRam) -> GuestRam {
        (ram.clone()).with_store_log(Arc::new(Watcher(self.clone(), ram.clone())))
    }
}

struct Watcher(Arc<Crash>, GuestRam);

impl StoreLog for Watcher {
    fn before_store(&self, address: u64, len: u64) {
        let (mut state, ram) = (self.0.0.lock(), &self.1);
        if let Some(left) = state.stores_left {
            state.stores_left = left.checked_sub(1);
            state.undo = (left == 0).then(Vec::new);
        }
        if let Some(undo) = &mut state.undo {
            let mut bytes = vec![0; len as usize];
            (ram.span(address, len)
                .and_then(|span| span.read_payload(0, &mut bytes)))
            .expect("the device has found them");
            undo.push((ram.clone(), address, bytes));
        }
    }

    fn stores_have_ended(&self) {}
}
