//! The guest as a machine: its RAM, its link, and what a VMM can do to it.

mod commands;
mod data_path;
mod queues;
mod regions;
mod resize;
mod saved;
mod waiting;

use std::any::Any;
use std::collections::{BTreeSet, VecDeque};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::Event;

use self::queues::{CqQueue, QpQueues, RecvQueue, Table};
pub use self::regions::{ChunkListing, MrChange};
use crate::link::{DeviceInfo, Link, MemoryChange, VfioUser, VhostUser};
use crate::{Buffer, Cq, Memory, Placement, Region, Result, TIMEOUT};

/// A VM with one device. Dropping it is what the exit of a VMM looks like.
pub struct Guest {
    link: Box<dyn Link>,
    memory: Memory,
    device: DeviceInfo,
    saved: saved::SavedState,
    timeout: Duration,
    doorbell_pages: BTreeSet<u32>,
    /// By context, for those that have one.
    send_bitmaps: Table<()>,
    cqs: Table<CqQueue>,
    qps: Table<QpQueues>,
    srqs: Table<RecvQueue>,
    events: VecDeque<Event>,
    notifications: VecDeque<Cq>,
}

impl Guest {
    /// Boots a guest with `ram_size` bytes of RAM on a vhost-user socket.
    pub fn connect(socket: impl AsRef<Path>, ram_size: u64) -> Result<Self> {
        Self::over_vhost_user(UnixStream::connect(socket)?, ram_size)
    }

    pub fn over_vhost_user(socket: UnixStream, ram_size: u64) -> Result<Self> {
        let mut memory = Memory::new(ram_size)?;
        let link = VhostUser::new(socket, &mut memory)?;
        Self::new(memory, link)
    }

    /// Boots a guest that behaves as the stock driver does, on a vfio-user socket.
    pub fn connect_stock(socket: impl AsRef<Path>, ram_size: u64) -> Result<Self> {
        let mut memory = Memory::new(ram_size)?;
        let link = VfioUser::new(UnixStream::connect(socket)?, &mut memory)?;
        Self::new(memory, link)
    }

    /// Loads the driver over a link that was made from `memory`.
    pub fn new(memory: Memory, mut link: impl Link) -> Result<Self> {
        let mut guest = Self {
            saved: Default::default(),
            device: link.start(memory.ram())?,
            link: Box::new(link),
            memory,
            timeout: TIMEOUT,
            doorbell_pages: BTreeSet::new(),
            send_bitmaps: Table::new("send bitmap of a context"),
            cqs: Table::new("CQ"),
            qps: Table::new("QP"),
            srqs: Table::new("SRQ"),
            events: VecDeque::new(),
            notifications: VecDeque::new(),
        };
        guest.begin_saved_state()?;
        Ok(guest)
    }

    /// The same guest in another VM, as a snapshot or a migration makes it: with a copy of the RAM,
    /// and with its driver still loaded.
    pub fn copy_to(&self, link: impl Link) -> Result<Self> {
        Ok(Self {
            link: Box::new(link),
            memory: self.memory.duplicate()?,
            device: self.device,
            saved: self.saved.clone(),
            timeout: self.timeout,
            doorbell_pages: self.doorbell_pages.clone(),
            send_bitmaps: self.send_bitmaps.clone(),
            cqs: self.cqs.clone(),
            qps: self.qps.clone(),
            srqs: self.srqs.clone(),
            events: self.events.clone(),
            notifications: self.notifications.clone(),
        })
    }

    pub fn device(&self) -> &DeviceInfo {
        &self.device
    }

    /// The link, if it is an `L`.
    pub fn link<L: Link>(&mut self) -> Option<&mut L> {
        (self.link.as_mut() as &mut dyn Any).downcast_mut()
    }

    /// Sets how long the `wait_…` methods wait.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    #[inline]
    pub fn ram(&self) -> &GuestRam {
        self.memory.ram()
    }

    pub fn memory(&mut self) -> &mut Memory {
        &mut self.memory
    }

    /// Zeroed pages.
    pub fn alloc(&mut self, len: usize, placement: Placement) -> Result<Buffer> {
        self.memory.alloc(len, placement)
    }

    pub fn free(&mut self, buffer: Buffer) {
        self.memory.free(buffer);
    }

    #[inline]
    pub fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        buffer.write(self.ram(), offset, bytes)
    }

    /// See [`Buffer::read`] for a read that does not allocate.
    pub fn read(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        buffer.read(self.ram(), offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Hot-plugs RAM, which only [`Memory::alloc_in`] hands out.
    pub fn plug(&mut self, size: u64) -> Result<Region> {
        let region = self.memory.add_region(size)?;
        let change = MemoryChange::Plugged(self.memory.mapping(region)?);
        self.link.change_memory(change)?;
        Ok(region)
    }

    /// Returns the RAM as it was, through which a test can still watch the region.
    pub fn unplug(&mut self, region: Region) -> Result<GuestRam> {
        let change = MemoryChange::Unplugged(self.memory.mapping(region)?);
        self.link.change_memory(change)?;
        self.memory.remove_region(region)
    }

    pub fn pause(&mut self) -> Result<()> {
        self.link.pause()
    }

    pub fn resume(&mut self) -> Result<()> {
        self.link.resume(self.memory.ram())
    }

    /// What a VMM does when its daemon is back, or when it takes the guest over from another VMM.
    pub fn reconnect(&mut self, socket: impl AsRef<Path>) -> Result<()> {
        (self.link).reconnect(UnixStream::connect(socket)?, self.memory.ram())
    }

    /// Reboots: [`Self::reset_machine`], then [`Self::load_driver`].
    pub fn reset(&mut self) -> Result<()> {
        self.reset_machine()?;
        self.load_driver()
    }

    /// Resets the machine. RAM keeps its contents, and buffers stay allocated.
    pub fn reset_machine(&mut self) -> Result<()> {
        self.link.reset(self.memory.ram())
    }

    pub fn unload_driver(&mut self) -> Result<()> {
        self.link.stop(self.memory.ram())
    }

    /// Starts the device afresh. Every object and GID is gone.
    pub fn load_driver(&mut self) -> Result<()> {
        self.device = self.link.start(self.memory.ram())?;
        self.send_bitmaps.clear(&mut self.memory);
        self.cqs.clear(&mut self.memory);
        self.qps.clear(&mut self.memory);
        self.srqs.clear(&mut self.memory);
        self.doorbell_pages.clear();
        self.events.clear();
        self.notifications.clear();
        self.begin_saved_state()
    }
}
