//! The RAM of this thread's earlier guests.

use std::cell::RefCell;
use std::sync::Arc;

use pvrdma_driver::{Memory, Result};
use vm_memory::GuestRegionMmap;

thread_local! {
    static ALL: RefCell<Vec<Arc<GuestRegionMmap>>> = RefCell::default();
}

/// Every call has the same `size`.
pub fn take(size: u64) -> Result<Memory> {
    ALL.with_borrow_mut(
        |all| match all.iter().find(|it| Arc::strong_count(it) == 1) {
            Some(unused) => Memory::second_hand(unused.clone()),
            None => {
                let memory = Memory::new(size)?;
                all.push(memory.mapping(Memory::BOOT_REGION)?.clone());
                Ok(memory)
            }
        },
    )
}
