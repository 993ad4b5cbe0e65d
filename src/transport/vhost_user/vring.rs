//! The vring of `vhost-user-backend`, with the hooks that it lacks.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard, OnceLock};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use vhost_user_backend::{VringMutex, VringState, VringStateGuard, VringStateMutGuard, VringT};
use virtio_queue::{Error, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};

use super::dirty_log::LogReceiver;

pub(super) type Mappings = GuestMemoryMmap<LogReceiver>;
pub(super) type Memory = GuestMemoryAtomic<Mappings>;
type Hook = Box<dyn Fn(bool) + Send + Sync>;
type Guard<'a> = MutexGuard<'a, VringState<Memory>>;

#[derive(Clone)]
pub(super) struct Vring {
    inner: VringMutex<Memory>,
    pub memory: Memory,
    on_change: Arc<OnceLock<Hook>>,
}

impl Vring {
    /// Calls `hook` before the VMM is answered: with false when the ring is stopped or disabled,
    /// and with true when it is started or enabled.
    /// cloud-hypervisor pauses by disabling alone, of which the crate tells a backend nothing.
    pub fn on_change(&self, hook: impl Fn(bool) + Send + Sync + 'static) {
        let _ = self.on_change.set(Box::new(hook));
    }

    /// The ring's state, if it may be used.
    pub fn running(&self) -> Option<Guard<'_>> {
        Some(self.inner.get_mut()).filter(|state| state.is_enabled() && state.get_queue().ready())
    }

    /// Whether the guest has offered a buffer that is not taken yet. None unless the ring may be used.
    pub fn has_buffer(&self) -> Option<bool> {
        let state = self.running()?;
        let queue = state.get_queue();
        let offered = queue.avail_idx(&*self.memory.memory(), Ordering::Acquire);
        Some(offered.ok()?.0 != queue.next_avail())
    }

    fn report(&self, running: bool) {
        if let Some(hook) = self.on_change.get() {
            hook(running);
        }
    }
}

/// Nothing that a VMM passes as an eventfd may block a worker.
fn nonblocking(file: Option<File>) -> Option<File> {
    file.filter(|file| fcntl(file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).is_ok())
}

impl<'a> VringStateGuard<'a, Memory> for Vring {
    type G = Guard<'a>;
}

impl<'a> VringStateMutGuard<'a, Memory> for Vring {
    type G = Guard<'a>;
}

macro_rules! delegate {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&self, $($argument: $type),*) $(-> $result)? {
            self.inner.$name($($argument),*)
        }
    )*};
}

impl VringT<Memory> for Vring {
    fn new(memory: Memory, max_queue_size: u16) -> Result<Self, Error> {
        Ok(Self {
            inner: VringMutex::new(memory.clone(), max_queue_size)?,
            memory,
            on_change: Arc::default(),
        })
    }

    fn set_enabled(&self, enabled: bool) {
        self.inner.set_enabled(enabled);
        self.report(enabled);
    }

    fn set_queue_ready(&self, ready: bool) {
        if ready {
            // The device keeps no buffer over a stop, so all that are not used are new. The
            // base that cloud-hypervisor sends would skip those offered before the start.
            let mut state = self.inner.get_mut();
            let queue = state.get_queue_mut();
            queue.set_next_avail(queue.next_used());
        }
        self.inner.set_queue_ready(ready);
        self.report(ready);
    }

    fn set_queue_next_used(&self, index: u16) {
        // A VMM names a running ring's addresses again to start its dirty log. The crate then
        // passes on the used index, which the device may have moved since the crate has read it.
        let mut state = self.inner.get_mut();
        if !state.get_queue().ready() {
            state.get_queue_mut().set_next_used(index);
        }
    }

    fn set_kick(&self, file: Option<File>) {
        self.inner.set_kick(nonblocking(file));
    }

    fn read_kick(&self) -> io::Result<bool> {
        match self.inner.read_kick() {
            // A kick that a restart has replaced. An error would end the crate's event loop.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
            result => result,
        }
    }

    fn set_call(&self, file: Option<File>) {
        self.inner.set_call(nonblocking(file));
        // QEMU swaps this descriptor on a running ring, and an interrupt sent to the old is lost.
        if let Some(state) = self.running() {
            let _ = state.signal_used_queue();
        }
    }

    delegate! {
        fn get_ref() -> Guard<'_>;
        fn get_mut() -> Guard<'_>;
        fn add_used(desc_index: u16, len: u32) -> Result<(), Error>;
        fn signal_used_queue() -> io::Result<()>;
        fn enable_notification() -> Result<bool, Error>;
        fn disable_notification() -> Result<(), Error>;
        fn needs_notification() -> Result<bool, Error>;
        fn set_queue_info(desc_table: u64, avail_ring: u64, used_ring: u64) -> Result<(), Error>;
        fn queue_next_avail() -> u16;
        fn set_queue_next_avail(base: u16);
        fn queue_used_idx() -> Result<u16, Error>;
        fn set_queue_size(num: u16);
        fn set_queue_event_idx(enabled: bool);
        fn set_err(file: Option<File>);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stopped_ring_takes_a_used_index() -> Result<(), Error> {
        let vring = Vring::new(Memory::new(Mappings::new()), 8)?;
        vring.set_queue_next_used(5);
        vring.set_queue_ready(true);
        vring.set_queue_next_used(4);
        assert_eq!(vring.get_ref().get_queue().next_used(), 5);
        Ok(())
    }
}
