//! Advice on a VMM that is set up wrongly.

use std::collections::HashSet;

pub(super) const POSTED_WRITES: &str = "the VMM does not wait for register writes, so the guest's \
    driver may fail to start or miss completions; add x-no-posted-writes=on to QEMU's \
    vfio-user-pci device";
pub(super) const UNSHARED_RAM: &str = "the guest's RAM is not shared with the daemon; give QEMU \
    -object memory-backend-memfd,id=ram,size=SIZE,share=on -machine memory-backend=ram";

/// Gives each hint once per connection.
#[derive(Default)]
pub(super) struct Hints(HashSet<&'static str>);

impl Hints {
    pub fn give(&mut self, device: &str, hint: &'static str) {
        if self.0.insert(hint) {
            log::warn!(target: device, "{hint}");
        }
    }
}
