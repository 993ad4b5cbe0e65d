//! A vhost-user front end like QEMU's vhost-user-blk, and the virtio half of our guest driver.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use pvrdma_ring::abi::command::{Command, MAX_RESPONSE_SIZE, ResponseHeader};
use pvrdma_ring::abi::extension::{
    CARRIER_CONFIG_OFFSET, COMMAND_QUEUE, CONFIG_MAGIC, Config, Doorbell, EVENT_QUEUE, Features,
    Hello, HelloResponse, QUEUE_COUNT, WAKE_QUEUE,
};
use pvrdma_ring::abi::{Event, PAGE_SIZE};
use pvrdma_ring::{GuestRam, Layout};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag};
use vhost::vhost_user::{
    Frontend, VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use vhost::{VhostBackend, VhostUserDirtyLogRegion, VhostUserMemoryRegionInfo};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::EventFd;
use zerocopy::{FromBytes, IntoBytes};

use super::virtqueue::{self, Virtqueue};
use super::{DeviceInfo, Link, MemoryChange, relax};
use crate::{Error, Memory, Result, TIMEOUT};

const FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
const PROTOCOL_FEATURES: VhostUserProtocolFeatures = VhostUserProtocolFeatures::CONFIG
    .union(VhostUserProtocolFeatures::MQ)
    .union(VhostUserProtocolFeatures::REPLY_ACK)
    .union(VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS);
/// How much config space QEMU's vhost-user-blk reads.
const BLOCK_CONFIG_SIZE: usize = 57;
/// Most commands are answered sooner than a thread could sleep and wake again.
const POLL_TIME: Duration = Duration::from_micros(20);
const EVENT_BUFFER_SIZE: usize = 8 * size_of::<Event>();
/// Follows the queues' indices among the epoll tokens.
const HANG_UP: u64 = QUEUE_COUNT as u64;

pub struct VhostUser {
    /// What the next start of the driver asks for.
    pub wanted_features: Features,
    frontend: Frontend,
    socket: UnixStream,
    config: Config,
    /// Those of virtio and vhost, which change for a dirty log.
    features: u64,
    queues: [Virtqueue; QUEUE_COUNT],
    interrupts: Epoll,
    /// Where each queue stopped, while the machine is paused.
    stopped_at: Option<[u16; QUEUE_COUNT]>,
    commands_sent: u64,
    free_doorbells: Vec<u16>,
    events: VecDeque<Event>,
}

impl VhostUser {
    /// Shares `memory` over `socket` and starts the virtqueues.
    pub fn new(socket: UnixStream, memory: &mut Memory) -> Result<Self> {
        let mut link = Self::silent(socket, memory)?;
        link.config = link.converse(|frontend, _| negotiate(frontend, memory.ram()))?;
        link.reset(memory.ram())?;
        Ok(link)
    }

    /// For tests that play a VMM of their own: it has said nothing on `socket`.
    pub fn silent(socket: UnixStream, memory: &mut Memory) -> Result<Self> {
        let queues = [
            Virtqueue::new(memory, MAX_RESPONSE_SIZE)?,
            Virtqueue::new(memory, EVENT_BUFFER_SIZE)?,
            Virtqueue::new(memory, size_of::<Doorbell>())?.without_interrupts(),
        ];
        let interrupts = Epoll::new()?;
        // Edge-triggered, so that the eventfds need no reading.
        let signalled = EventSet::IN | EventSet::EDGE_TRIGGERED;
        for (token, queue) in (0..).zip(&queues) {
            let event = EpollEvent::new(signalled, token);
            interrupts.ctl(ControlOperation::Add, queue.call.as_raw_fd(), event)?;
        }
        let hang_up = EpollEvent::new(EventSet::READ_HANG_UP, HANG_UP);
        interrupts.ctl(ControlOperation::Add, socket.as_raw_fd(), hang_up)?;

        Ok(Self {
            wanted_features: Features::FAST_RINGS
                | Features::SEND_BITMAP
                | Features::SAVED_STATE
                | Features::VERBS,
            frontend: Frontend::from_stream(socket.try_clone()?, QUEUE_COUNT as u64),
            socket,
            config: Config::default(),
            features: FEATURES,
            queues,
            interrupts,
            stopped_at: Some([0; QUEUE_COUNT]),
            commands_sent: 0,
            free_doorbells: Vec::new(),
            events: VecDeque::new(),
        })
    }

    pub fn is_paused(&self) -> bool {
        self.stopped_at.is_some()
    }

    pub fn queues(&self) -> &[Virtqueue] {
        &self.queues
    }

    /// Empties the virtqueues, which must be stopped.
    pub fn clear_queues(&mut self, ram: &GuestRam) -> Result<()> {
        self.events.clear();
        self.free_doorbells = (0..virtqueue::SIZE).collect();
        (self.queues.iter_mut()).try_for_each(|queue| queue.clear(ram))
    }

    pub fn offer_event_buffers(&mut self, ram: &GuestRam) -> Result<()> {
        let events = &mut self.queues[EVENT_QUEUE];
        for id in 0..virtqueue::SIZE {
            events.describe(ram, id, EVENT_BUFFER_SIZE, VRING_DESC_F_WRITE)?;
            events.offer(ram, id)?;
        }
        events.notify(ram)
    }

    /// The device's config space.
    pub fn config(&self) -> Config {
        self.config
    }

    /// Begins a migration. The log has a bit for each page of `ram`, and fills the result's boot region.
    pub fn start_dirty_log(&mut self, ram: &GuestRam) -> Result<Memory> {
        let size = ram.memory().last_addr().0 / PAGE_SIZE / 8 + 1;
        let log = Memory::new(size)?;
        let file = log.mapping(Memory::BOOT_REGION)?.file_offset();
        let region = file.map(|file| VhostUserDirtyLogRegion {
            mmap_size: size,
            mmap_offset: 0,
            mmap_handle: file.file().as_raw_fd(),
        });
        self.features |= VhostUserVirtioFeatures::LOG_ALL.bits();
        let features = self.features;
        self.converse(|frontend, _| {
            frontend.set_log_base(0, region)?;
            Ok(frontend.set_features(features)?)
        })?;
        Ok(log)
    }

    /// For tests that play a VMM that misbehaves.
    pub fn frontend(&mut self) -> &mut Frontend {
        &mut self.frontend
    }

    /// For tests that corrupt a virtqueue: where its descriptors are, and its kick. The available
    /// and used rings have the next two pages.
    pub fn virtqueue(&self, index: usize) -> Result<(u64, EventFd)> {
        let queue = &self.queues[index];
        Ok((queue.base, queue.kick.try_clone()?))
    }

    /// Puts any bytes on the command queue, and returns what the device wrote in answer.
    pub fn exchange(&mut self, ram: &GuestRam, request: &[u8]) -> Result<Vec<u8>> {
        self.submit(ram, request)?;
        let (start, queue) = (Instant::now(), &self.queues[COMMAND_QUEUE]);
        while !queue.has_used(ram)? && start.elapsed() < POLL_TIME {
            std::hint::spin_loop();
        }
        self.next_response(ram, TIMEOUT)?
            .ok_or(Error::Timeout("the response to a command"))
    }

    /// The first half of [`Self::exchange`]. Up to 128 commands can await their responses.
    pub fn submit(&mut self, ram: &GuestRam, request: &[u8]) -> Result<()> {
        let queue = &mut self.queues[COMMAND_QUEUE];
        if queue.outstanding() == virtqueue::SIZE / 2 {
            return Err(Error::QueueFull { posted: 0 });
        }
        // Commands finish in order, so their pairs of descriptors are used in turn.
        let id = (2 * self.commands_sent % u64::from(virtqueue::SIZE)) as u16;
        ram.span_mut(queue.buffer(id), MAX_RESPONSE_SIZE as u64)?
            .write(0, request)?;
        queue.describe(ram, id, request.len(), VRING_DESC_F_NEXT)?;
        queue.describe(ram, id + 1, MAX_RESPONSE_SIZE, VRING_DESC_F_WRITE)?;
        queue.offer(ram, id)?;
        self.commands_sent += 1;
        queue.notify(ram)
    }

    /// The second half of [`Self::exchange`], if the response comes within `timeout`.
    pub fn next_response(&mut self, ram: &GuestRam, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let Some((id, len)) = self.collect(ram, COMMAND_QUEUE, timeout)? else {
            return Ok(None);
        };
        let mut response = vec![0; len];
        ram.span(self.queues[COMMAND_QUEUE].buffer(id + 1), len as u64)?
            .read_payload(0, &mut response)?;
        Ok(Some(response))
    }

    /// Sleeps until the device returns a buffer on `queue`, or `timeout` runs out.
    fn collect(
        &mut self,
        ram: &GuestRam,
        queue: usize,
        timeout: Duration,
    ) -> Result<Option<(u16, usize)>> {
        let start = Instant::now();
        let mut hung_up = false;
        loop {
            if let Some(used) = self.queues[queue].collect(ram)? {
                return Ok(Some(used));
            }
            if hung_up {
                return Err(Error::Disconnected);
            }
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Ok(None);
            }
            let milliseconds = left.as_micros().div_ceil(1000).try_into();
            let mut ready = [EpollEvent::default(); QUEUE_COUNT + 1];
            match self.interrupts.wait(milliseconds.unwrap_or(-1), &mut ready) {
                Ok(count) => hung_up = ready[..count].iter().any(|e| e.data() == HANG_UP),
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Exchanges vhost-user messages. The front end retries a read that times out, so a silent
    /// daemon is cut off from another thread.
    fn converse<T>(
        &mut self,
        talk: impl FnOnce(&mut Frontend, &[Virtqueue]) -> Result<T>,
    ) -> Result<T> {
        let (talking, done) = mpsc::channel::<()>();
        let socket = &self.socket;
        std::thread::scope(|scope| {
            let timer = scope.spawn(move || {
                done.recv_timeout(TIMEOUT) == Err(RecvTimeoutError::Timeout)
                    && socket.shutdown(Shutdown::Both).is_ok()
            });
            let result = talk(&mut self.frontend, &self.queues);
            drop(talking);
            match timer.join() {
                Ok(false) => result,
                _ => Err(Error::Timeout("a vhost-user reply")),
            }
        })
    }
}

fn negotiate(frontend: &mut Frontend, ram: &GuestRam) -> Result<Config> {
    frontend.set_owner()?;
    let offered = frontend.get_features()?;
    if offered & FEATURES != FEATURES {
        return Err(Error::Protocol(format!("it offers features {offered:#x}")));
    }
    let offered = frontend.get_protocol_features()?;
    if !offered.contains(PROTOCOL_FEATURES) {
        return Err(Error::Protocol(format!("it offers only {offered:?}")));
    }
    let log = offered & VhostUserProtocolFeatures::LOG_SHMFD;
    frontend.set_protocol_features(PROTOCOL_FEATURES | log)?;
    frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    frontend.set_features(FEATURES)?;

    let regions = ram.memory().iter();
    let table = regions.map(VhostUserMemoryRegionInfo::from_guest_region);
    frontend.set_mem_table(&table.collect::<vhost::Result<Vec<_>>>()?)?;

    let blank = [0; BLOCK_CONFIG_SIZE];
    let flags = VhostUserConfigFlags::empty();
    let (_, space) = frontend.get_config(0, blank.len() as u32, flags, &blank)?;
    Config::read_from_prefix(&space[CARRIER_CONFIG_OFFSET..])
        .ok()
        .map(|(config, _)| config)
        .filter(|config| config.magic == CONFIG_MAGIC)
        .ok_or_else(|| Error::Protocol(format!("its config space is {space:02x?}")))
}

impl Link for VhostUser {
    fn start(&mut self, ram: &GuestRam) -> Result<DeviceInfo> {
        let features = self.wanted_features;
        let mut answer = HelloResponse::default();
        let hello = Hello { features };
        self.command(ram, Command::HELLO, hello.as_bytes(), answer.as_mut_bytes())?;
        Ok(DeviceInfo {
            layout: Layout::Stamped,
            features: answer.features,
            capabilities: answer.capabilities,
            max_inline_data: answer.max_inline_data,
            doorbell_frame: 0,
        })
    }

    fn stop(&mut self, ram: &GuestRam) -> Result<()> {
        self.command(ram, Command::GOODBYE, &[], &mut [])
    }

    fn command(
        &mut self,
        ram: &GuestRam,
        command: Command,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<()> {
        let number = self.commands_sent;
        let answer = self.exchange(ram, &super::with_header(command, number, request))?;
        let malformed = || Error::Protocol(format!("it answered {command:?} with {answer:02x?}"));
        let (status, body) = ResponseHeader::read_from_prefix(&answer).map_err(|_| malformed())?;
        if status.ack != command.ack() || status.response != number {
            return Err(malformed());
        }
        if status.err != 0 {
            let errno = status.err.into();
            return Err(Error::Refused { command, errno });
        }
        response.copy_from_slice(body.get(..response.len()).ok_or_else(malformed)?);
        Ok(())
    }

    fn ring(&mut self, ram: &GuestRam, _doorbell_page: u32, doorbell: Doorbell) -> Result<()> {
        let queue = &mut self.queues[WAKE_QUEUE];
        let mut full_since = None;
        let id = loop {
            if let Some((id, _)) = queue.collect(ram)? {
                break id;
            }
            if let Some(id) = self.free_doorbells.pop() {
                break id;
            }
            let waited = full_since.get_or_insert_with(Instant::now).elapsed();
            if waited > TIMEOUT {
                return Err(Error::Timeout("room for a doorbell"));
            }
            relax(waited);
        };
        ram.write(queue.buffer(id), &doorbell)?;
        queue.describe(ram, id, size_of::<Doorbell>(), 0)?;
        queue.offer(ram, id)?;
        queue.notify(ram)
    }

    fn next_event(&mut self, ram: &GuestRam, timeout: Duration) -> Result<Option<Event>> {
        while self.events.is_empty() {
            let Some((id, len)) = self.collect(ram, EVENT_QUEUE, timeout)? else {
                break;
            };
            let queue = &mut self.queues[EVENT_QUEUE];
            for offset in (0..len as u64).step_by(size_of::<Event>()) {
                self.events.push_back(ram.read(queue.buffer(id) + offset)?);
            }
            queue.offer(ram, id)?;
            queue.notify(ram)?;
        }
        Ok(self.events.pop_front())
    }

    fn change_memory(&mut self, change: MemoryChange<'_>) -> Result<()> {
        let describe = VhostUserMemoryRegionInfo::from_guest_region;
        self.converse(|frontend, _| {
            match change {
                MemoryChange::Plugged(new) => _ = frontend.add_mem_region(&describe(new)?)?,
                MemoryChange::Unplugged(old) => frontend.remove_mem_region(&describe(old)?)?,
            }
            Ok(())
        })
    }

    fn pause(&mut self) -> Result<()> {
        if self.stopped_at.is_none() {
            self.stopped_at = Some(self.converse(|frontend, _| {
                let mut bases = [0; QUEUE_COUNT];
                for index in 0..QUEUE_COUNT {
                    frontend.set_vring_enable(index, false)?;
                }
                for (index, base) in bases.iter_mut().enumerate() {
                    *base = frontend.get_vring_base(index)? as u16;
                }
                Ok(bases)
            })?);
        }
        Ok(())
    }

    fn resume(&mut self, ram: &GuestRam) -> Result<()> {
        let Some(bases) = self.stopped_at.take() else {
            return Ok(());
        };
        let features = self.features;
        self.converse(|frontend, queues| {
            frontend.set_features(features)?;
            for (index, queue) in queues.iter().enumerate() {
                frontend.set_vring_num(index, virtqueue::SIZE)?;
                frontend.set_vring_base(index, bases[index])?;
                frontend.set_vring_addr(index, &queue.addresses(ram)?)?;
                frontend.set_vring_kick(index, &queue.kick)?;
                frontend.set_vring_call(index, &queue.call)?;
            }
            for index in 0..QUEUE_COUNT {
                frontend.set_vring_enable(index, true)?;
            }
            Ok(())
        })
    }

    fn reconnect(&mut self, socket: UnixStream, ram: &GuestRam) -> Result<()> {
        let hang_up = EpollEvent::new(EventSet::READ_HANG_UP, HANG_UP);
        (self.interrupts).ctl(ControlOperation::Delete, self.socket.as_raw_fd(), hang_up)?;
        (self.interrupts).ctl(ControlOperation::Add, socket.as_raw_fd(), hang_up)?;
        self.frontend = Frontend::from_stream(socket.try_clone()?, QUEUE_COUNT as u64);
        (self.socket, self.features) = (socket, FEATURES);
        self.config = self.converse(|frontend, _| negotiate(frontend, ram))?;
        // The device goes by the used rings.
        self.stopped_at.get_or_insert([0; QUEUE_COUNT]);
        self.resume(ram)
    }

    fn reset(&mut self, ram: &GuestRam) -> Result<()> {
        self.pause()?;
        self.stopped_at = Some([0; QUEUE_COUNT]);
        self.clear_queues(ram)?;
        self.resume(ram)?;
        self.offer_event_buffers(ram)
    }
}
