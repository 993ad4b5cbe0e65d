//! One VMM's connection: the virtio device's description, its commands, and pause versus reset.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pvrdma_device::GuestChannel;
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::command::MAX_REQUEST_SIZE;
use pvrdma_ring::abi::extension::{
    COMMAND_QUEUE, CONFIG_MAGIC, CONFIG_VERSION, Config, MAX_QUEUE_SIZE, QUEUE_COUNT, WAKE_QUEUE,
};
use pvrdma_ring::abi::{Event, EventType};
use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackend, VringEpollHandler, VringT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_queue::QueueT;
use vm_memory::GuestAddressSpace;
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{EventConsumer, EventNotifier};
use zerocopy::IntoBytes;

use super::block::{self, Screened};
use super::link::Virtqueues;
use super::virtqueue::{Buffer, interrupt};
use super::vring::{Memory, Vring};
use crate::config::DeviceConfig;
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
    loss_guard: Arc<LossGuard>,
    config: Config,
    had_handshake: AtomicBool,
    queues: Arc<Virtqueues>,
    event_loop: OnceLock<Weak<EventLoop>>,
    /// Held through each command, so that a stop or a new memory map waits for it.
    phase: Mutex<Phase>,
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
            slot,
            loss_guard,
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
        self.slot.device.freeze();
        self.hand_kick_to_worker(None);
        *phase = Phase::Over;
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
            self.slot.device.freeze();
            *phase = Phase::Stopped(Some(positions(vrings)));
            log::debug!(target: self.slot.device.name(), "the virtqueues have stopped");
        }
    }

    /// Thaws the device once all queues run.
    fn resume(&self, phase: &mut Phase, vrings: &[Vring]) {
        if let Phase::Stopped(stopped_at) = phase
            && vrings.iter().all(|vring| vring.running().is_some())
        {
            if stopped_at
                .as_ref()
                .is_some_and(|old| *old != positions(vrings))
            {
                log::debug!(target: self.slot.device.name(), "the guest has reset the device");
                self.slot.device.reset();
            }
            self.slot.device.thaw();
            if stopped_at.is_none() && vrings[COMMAND_QUEUE].queue_next_avail() != 0 {
                self.report_lost_objects();
            }
            *phase = Phase::Running;
        }
    }

    /// For a driver that has had answers from an earlier daemon. Its next heartbeat would tell
    /// it too, but seconds later.
    fn report_lost_objects(&self) {
        let device = &self.slot.device;
        log::info!(target: device.name(), "the guest's driver has lost its daemon, and its objects");
        let fatal = Event {
            kind: EventType::DEVICE_FATAL,
            info: 0,
        };
        device.with_memory(|ram| self.queues.raise(ram, fatal));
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

    /// Runs the next command, or refuses a block request. Returns false if there is neither.
    fn run_command(&self, vring: &Vring) -> bool {
        let phase = self.phase.lock();
        // A block driver starts only this queue, so the device is still frozen for it.
        let screened = match (&*phase, vring.running()) {
            (Phase::Over, _) | (_, None) => Screened::Nothing,
            (_, Some(mut state)) => block::screen(&mut state, &vring.memory.memory()),
        };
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
    type Bitmap = ();
    type Vring = Vring;

    fn num_queues(&self) -> usize {
        QUEUE_COUNT
    }

    fn max_queue_size(&self) -> usize {
        MAX_QUEUE_SIZE
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_F_VERSION_1
            | block::FEATURES
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        self.had_handshake.store(true, Ordering::Relaxed);
        VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS
    }

    fn acked_features(&self, features: u64) {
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
        let _no_command = self.phase.lock();
        let memory = (*memory.memory()).clone();
        (self.slot.device).set_memory(self.loss_guard.cover(GuestRam::new(memory)));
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
        self.slot
            .device
            .with_memory(|ram| self.queues.deliver_events(ram));
        while self.run_command(&vrings[COMMAND_QUEUE]) {}
        Ok(())
    }
}
