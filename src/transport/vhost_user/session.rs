//! One VMM's connection: the virtio device's description, its commands, and pause versus reset.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pvrdma_device::{GuestChannel, Resumed};
use pvrdma_ring::abi::command::{Command, MAX_REQUEST_SIZE};
use pvrdma_ring::abi::extension::{
    COMMAND_QUEUE, CONFIG_MAGIC, CONFIG_VERSION, Config, MAX_QUEUE_SIZE, QUEUE_COUNT, WAKE_QUEUE,
};
use pvrdma_ring::abi::{Event, EventType};
use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackend, VringEpollHandler, VringT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_queue::QueueT;
use vm_memory::{GuestAddressSpace, GuestMemoryBackend, MmapRegion};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{EventConsumer, EventNotifier};
use zerocopy::IntoBytes;

use super::anchor;
use super::blame::Suspect;
use super::block::{self, Screened};
use super::command_watch::CommandWatch;
use super::dirty_log::LogReceiver;
use super::link::Virtqueues;
use super::memory::VmmMemory;
use super::virtqueue::{Buffer, interrupt};
use super::vring::{Memory, Vring};
use crate::config::DeviceConfig;
use crate::transport::log_restored;
use crate::transport::lost_memory::LossGuard;
use crate::worker::DeviceSlot;

type EventLoop = VringEpollHandler<Arc<Session>>;

/// Where each virtqueue is and how far it has got.
type Positions = Vec<(u64, u16)>;

enum Phase {
    /// Holds the positions at which the queues stopped, if they ever ran.
    Stopped(Option<Positions>),
    Running,
    /// The VMM has left.
    Over,
}

pub(super) struct Session {
    this: Weak<Self>,
    slot: Arc<DeviceSlot>,
    /// Taken after `phase`.
    memory: Mutex<VmmMemory>,
    suspect: Arc<Suspect>,
    /// Whether the device can take its guest's connections along.
    can_migrate: bool,
    config: Config,
    had_handshake: AtomicBool,
    queues: Arc<Virtqueues>,
    event_loop: OnceLock<Weak<EventLoop>>,
    /// Held through each command, so that a stop or a new memory map waits for it.
    phase: Mutex<Phase>,
    command_watch: Mutex<CommandWatch>,
    /// The wake-up queue's kick, while the worker listens to it.
    wake_kick: Mutex<Option<EventConsumer>>,
    /// Kept here until `vhost-user-backend` takes it for its one event loop.
    exit_event: Mutex<Option<(EventConsumer, EventNotifier)>>,
}

impl Session {
    pub fn new(
        config: &DeviceConfig,
        slot: Arc<DeviceSlot>,
        loss_guard: Arc<LossGuard>,
        exit_event: (EventConsumer, EventNotifier),
    ) -> Arc<Self> {
        let queues = Arc::new(Virtqueues::default());
        slot.device.connect(queues.clone());
        slot.device.freeze();
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            command_watch: Mutex::new(CommandWatch::new(slot.device.spin_time())),
            memory: Mutex::new(VmmMemory::new(loss_guard)),
            suspect: Suspect::new(slot.clone()),
            can_migrate: slot.device.can_save(),
            slot,
            config: Config {
                magic: CONFIG_MAGIC,
                version: CONFIG_VERSION,
                mac: config.mac.unwrap_or_default().into_array(),
                ..Config::default()
            },
            had_handshake: AtomicBool::new(false),
            queues,
            event_loop: OnceLock::new(),
            phase: Mutex::new(Phase::Stopped(None)),
            wake_kick: Mutex::default(),
            exit_event: Mutex::new(Some(exit_event)),
        })
    }

    pub fn set_event_loop(&self, event_loop: &Arc<EventLoop>) {
        let _ = self.event_loop.set(Arc::downgrade(event_loop));
    }

    /// Ends all use of the VMM's memory and descriptors.
    pub fn stop(&self) {
        let mut phase = self.phase.lock();
        // cloud-hypervisor hangs up before its target connects.
        if matches!(*phase, Phase::Stopped(_)) && self.memory.lock().is_logged() {
            self.slot.device.depart();
        }
        self.freeze();
        self.hand_kick_to_worker(None);
        *phase = Phase::Over;
    }

    fn freeze(&self) {
        self.slot.device.freeze();
        let memory = self.memory.lock();
        self.suspect.set_state(memory.ram(), None);
        memory.finish_log(self.queues.vrings.get().map_or(&[], Vec::as_slice));
    }

    /// Freezes or thaws the device as a virtqueue stops or starts, before the VMM is answered.
    fn follow_vring(&self, has_started: bool) {
        let mut phase = self.phase.lock();
        let Some(vrings) = self.queues.vrings.get() else {
            return;
        };
        if has_started {
            self.resume(&mut phase, vrings);
        } else if let Phase::Running = *phase {
            self.freeze();
            *phase = Phase::Stopped(Some(positions(vrings)));
            log::debug!(target: self.slot.device.name(), "the virtqueues have stopped");
        }
    }

    /// Thaws the device once all queues run: as it was, as its saved state describes it, or empty.
    fn resume(&self, phase: &mut Phase, vrings: &[Vring]) {
        let (Phase::Stopped(stopped_at), device) = (&phase, &self.slot.device) else {
            return;
        };
        if !vrings.iter().all(|vring| vring.running().is_some()) {
            return;
        }
        let root = anchor::read(vrings, self.memory.lock().ram());
        if let Some(root) = root {
            self.resume_from(root, vrings);
        } else {
            let has_moved = stopped_at
                .as_ref()
                .is_some_and(|old| *old != positions(vrings));
            if has_moved || device.saved_root().is_some() {
                log::debug!(target: device.name(), "the guest has reset the device");
                device.reset();
            }
            device.thaw();
            if stopped_at.is_none() && vrings[COMMAND_QUEUE].queue_next_avail() != 0 {
                log::info!(target: device.name(), "the guest's driver has lost its daemon, and its objects");
                self.report_lost_objects();
            }
        }
        self.publish_root();
        *phase = Phase::Running;
    }

    fn resume_from(&self, root: u64, vrings: &[Vring]) {
        let (device, start) = (&self.slot.device, Instant::now());
        match device.resume(root, start) {
            Resumed::Unchanged => return,
            Resumed::Restored => log_restored(device, start),
            Resumed::Lost(error) => {
                log::warn!(target: device.name(), "cannot restore the guest's objects: {error}");
                self.report_lost_objects();
            }
        }
        self.memory.lock().mark_everything();
        // An earlier daemon may have ended between a buffer and its interrupt.
        for state in vrings.iter().filter_map(Vring::running) {
            let _ = state.signal_used_queue();
        }
    }

    /// Says where the device's state lies now, to a later daemon and to the panic hook.
    fn publish_root(&self) {
        let (device, vrings) = (&self.slot.device, self.queues.vrings.get());
        let root = device.saved_root();
        device.with_memory(|ram| anchor::write(vrings.map_or(&[], Vec::as_slice), ram, root));
        self.suspect.set_state(self.memory.lock().ram(), root);
    }

    /// The driver's next heartbeat would tell it too, but seconds later.
    fn report_lost_objects(&self) {
        let fatal = Event {
            kind: EventType::DEVICE_FATAL,
            info: 0,
        };
        self.slot
            .device
            .with_memory(|ram| self.queues.raise(ram, fatal));
    }

    fn change_memory<T>(&self, change: impl FnOnce(&mut VmmMemory) -> T) -> T {
        let (phase, mut memory) = (self.phase.lock(), self.memory.lock());
        let result = change(&mut memory);
        if let Phase::Running = *phase {
            self.suspect
                .set_state(memory.ram(), self.slot.device.saved_root());
        }
        result
    }

    /// Takes the wake-up queue's kick from the crate's thread, so that it wakes the worker alone.
    fn divert_wake_kick(&self, vring: &Vring) -> io::Result<()> {
        let state = vring.get_ref();
        let event_loop = self.event_loop.get().and_then(Weak::upgrade);
        if let (Some(kick), Some(event_loop)) = (state.get_kick(), event_loop) {
            // The token is only checked to be no queue's; removal goes by the descriptor.
            let _ = event_loop.unregister_listener(kick.as_raw_fd(), EventSet::IN, u64::MAX);
            let kick = kick.try_clone()?;
            // The worker may be waiting for this virtqueue, and is about to be waited for.
            drop(state);
            self.hand_kick_to_worker(Some(kick));
        }
        Ok(())
    }

    fn hand_kick_to_worker(&self, kick: Option<EventConsumer>) {
        let mut current = self.wake_kick.lock();
        if let Some(old) = current.take() {
            self.slot.stop_listening(&old);
        }
        *current = kick.filter(|kick| {
            let listening = self.slot.listen(kick).inspect_err(|error| {
                log::warn!(target: self.slot.device.name(), "the VMM's kick is no eventfd: {error}");
            });
            listening.is_ok()
        });
    }

    /// Runs commands for as long as they follow each other. In the gaps it maps the pages of new
    /// MRs. Each command has also kicked, so this is called again for any that it leaves.
    fn serve_commands(&self, vring: &Vring) {
        let (device, mut watch) = (&self.slot.device, self.command_watch.lock());
        loop {
            device.with_memory(|ram| self.queues.deliver_events(ram));
            let mut was_served = false;
            while self.run_command(vring) {
                was_served = true;
            }
            let is_needed = || vring.has_buffer() != Some(false);
            if !(was_served && watch.awaits_next(is_needed) || device.prefault(is_needed)) {
                return;
            }
        }
    }

    /// Runs the next command, or refuses a block request. Returns false if there is neither.
    fn run_command(&self, vring: &Vring) -> bool {
        let phase = self.phase.lock();
        let memory = self.memory.lock();
        // A block driver starts only this queue, so the device is still frozen for it.
        let screened = match (&*phase, vring.running()) {
            (Phase::Over, _) | (_, None) => Screened::Nothing,
            (_, Some(mut state)) => block::screen(&mut state, memory.ram()),
        };
        drop(memory);
        if screened != Screened::Command {
            parking_lot::MutexGuard::unlock_fair(phase);
            return screened == Screened::BlockRequest;
        }
        let device = &self.slot.device;
        let mut request = [0; MAX_REQUEST_SIZE];
        let popped = device.with_memory(|ram| {
            let buffer = Buffer::pop(&mut *vring.running()?, ram)?;
            let len = buffer.read(ram, &mut request);
            Some((buffer, len))
        });
        let Some((buffer, len)) = popped.flatten() else {
            return false;
        };
        let reply = device.execute(&request[..len], Instant::now());
        if matches!(
            reply.command,
            Command::HELLO | Command::GOODBYE | Command::KEEP_STATE
        ) {
            self.publish_root();
        }
        // The ring may be marked stopped by now, but the VMM is not told until we are done.
        device.with_memory(|ram| {
            let mut vring = vring.get_mut();
            buffer.give_back(&mut vring, ram, reply.bytes());
            interrupt(&vring, ram.memory());
        });
        parking_lot::MutexGuard::unlock_fair(phase);
        true
    }
}

fn positions(vrings: &[Vring]) -> Positions {
    let position = |vring: &Vring| {
        let state = vring.get_ref();
        (
            state.get_queue().desc_table(),
            state.get_queue().next_avail(),
        )
    };
    vrings.iter().map(position).collect()
}

impl VhostUserBackend for Session {
    type Bitmap = LogReceiver;
    type Vring = Vring;

    fn num_queues(&self) -> usize {
        QUEUE_COUNT
    }

    fn max_queue_size(&self) -> usize {
        MAX_QUEUE_SIZE
    }

    fn features(&self) -> u64 {
        let mut log = VhostUserVirtioFeatures::empty();
        log.set(VhostUserVirtioFeatures::LOG_ALL, self.can_migrate);
        1 << VIRTIO_F_VERSION_1
            | log.bits()
            | block::FEATURES
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        self.had_handshake.store(true, Ordering::Relaxed);
        let mut log = VhostUserProtocolFeatures::empty();
        log.set(VhostUserProtocolFeatures::LOG_SHMFD, self.can_migrate);
        log | VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS
    }

    fn acked_features(&self, features: u64) {
        let wants_log = features & VhostUserVirtioFeatures::LOG_ALL.bits() != 0;
        self.change_memory(|memory| memory.want_log(wants_log, &self.slot.device));
        let has_protocol = features & VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits() != 0;
        if has_protocol && !self.had_handshake.swap(true, Ordering::Relaxed) {
            log::warn!(
                target: self.slot.device.name(),
                "the VMM has skipped its handshake, as QEMU before 9.1 does if it lost its daemon \
                 while the device was stopped; plug the device again, or restart the VM"
            );
        }
    }

    fn set_event_idx(&self, _enabled: bool) {}

    /// Any range can be read, because a failure would panic cloud-hypervisor.
    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        let space = if block::is_config_read(offset, size) {
            block::config_space(&self.config)
        } else {
            self.config.as_bytes().into()
        };
        let padded = space
            .into_iter()
            .skip(offset as usize)
            .chain(std::iter::repeat(0));
        padded.take(size as usize).collect()
    }

    fn update_memory(&self, memory: Memory) -> io::Result<()> {
        let mappings = (*memory.memory()).clone();
        for region in mappings.iter() {
            let session = self.this.clone();
            MmapRegion::bitmap(region).on_log(move |log| {
                if let Some(session) = session.upgrade() {
                    session.change_memory(|memory| memory.offer_log(log, &session.slot.device));
                }
            });
        }
        self.change_memory(|memory| memory.set_mappings(mappings, &self.slot.device))?;
        crate::limits::check_spare()
    }

    fn exit_event(&self, _thread: usize) -> Option<(EventConsumer, EventNotifier)> {
        self.exit_event.lock().take()
    }

    fn handle_event(
        &self,
        queue: u16,
        _: EventSet,
        vrings: &[Vring],
        _thread: usize,
    ) -> io::Result<()> {
        self.queues.vrings.get_or_init(|| {
            crate::worker::time_slice::shorten();
            for vring in vrings {
                let session = self.this.clone();
                vring.on_change(move |has_started| {
                    if let Some(session) = session.upgrade() {
                        session.follow_vring(has_started);
                    }
                });
            }
            vrings.to_vec()
        });
        {
            let mut phase = self.phase.lock();
            if usize::from(queue) == WAKE_QUEUE && !matches!(*phase, Phase::Over) {
                self.divert_wake_kick(&vrings[WAKE_QUEUE])?;
                self.slot.device.kick_and_wake();
            }
            // The first start comes before the hooks.
            self.resume(&mut phase, vrings);
        }
        self.serve_commands(&vrings[COMMAND_QUEUE]);
        Ok(())
    }
}
