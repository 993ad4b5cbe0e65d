//! Advice on a VMM that is set up wrongly.

#[derive(Clone, Copy)]
pub(super) enum Hint {
    PostedWrites,
    UnsharedRam,
}

/// Gives each hint once per connection.
#[derive(Default)]
pub(super) struct Hints {
    given: [bool; 2],
}

impl Hints {
    pub fn give(&mut self, device: &str, hint: Hint) {
        if std::mem::replace(&mut self.given[hint as usize], true) {
            return;
        }
        let text = match hint {
            Hint::PostedWrites => {
                "the VMM does not wait for register writes, so the guest's driver may fail to start \
                 or miss completions; add x-no-posted-writes=on to QEMU's vfio-user-pci device"
            }
            Hint::UnsharedRam => {
                "the guest's RAM is not shared with the daemon; give QEMU \
                 -object memory-backend-memfd,id=ram,size=SIZE,share=on -machine memory-backend=ram"
            }
        };
        log::warn!(target: device, "{text}");
    }
}
