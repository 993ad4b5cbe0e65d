//! The vhost-user messages of cloud-hypervisor 52 and 53's generic device, in its order, under a
//! guest that acts as Linux does with our module.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Duration;

use pvrdma_driver::abi::Event;
use pvrdma_driver::abi::command::Command;
use pvrdma_driver::abi::extension::{Doorbell, QUEUE_COUNT};
use pvrdma_driver::link::{DeviceInfo, Link, MemoryChange, VhostUser};
use pvrdma_driver::{Error, GuestRam, Memory, Result};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag};
use vhost::vhost_user::{
    Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures,
};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use virtio_bindings::virtio_config::{
    VIRTIO_F_IN_ORDER, VIRTIO_F_NOTIFICATION_DATA, VIRTIO_F_ORDER_PLATFORM, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vm_memory::GuestMemoryBackend;

/// No other bit reaches the guest.
pub const FEATURE_MASK: u64 = 1 << VIRTIO_RING_F_INDIRECT_DESC
    | 1 << VIRTIO_RING_F_EVENT_IDX
    | 1 << VIRTIO_F_VERSION_1
    | 1 << VIRTIO_F_IN_ORDER
    | 1 << VIRTIO_F_ORDER_PLATFORM
    | 1 << VIRTIO_F_NOTIFICATION_DATA
    | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    | VhostUserVirtioFeatures::LOG_ALL.bits();

/// Those of its protocol features that this model has the messages for.
pub const MODELLED: Protocol = Protocol::CONFIG
    .union(Protocol::MQ)
    .union(Protocol::CONFIGURE_MEM_SLOTS)
    .union(Protocol::REPLY_ACK);
const PROTOCOL_MASK: Protocol = MODELLED
    .union(Protocol::INFLIGHT_SHMFD)
    .union(Protocol::LOG_SHMFD)
    .union(Protocol::DEVICE_STATE)
    .union(Protocol::BACKEND_REQ);

/// Where a queue's available ring starts, after its descriptors.
const AVAILABLE_RING: u64 = 4096;

pub struct CloudHypervisor {
    socket: PathBuf,
    frontend: Frontend,
    pub offered_features: u64,
    pub protocol: Protocol,
    is_active: bool,
    /// The guest's half. It has a socket of its own, on which nothing is ever said.
    pub driver: VhostUser,
    _far_end: UnixStream,
}

impl CloudHypervisor {
    /// What it does before the guest boots.
    pub fn create(socket: &Path, memory: &mut Memory) -> Result<Self> {
        let mut frontend = Frontend::connect(socket, QUEUE_COUNT as u64)?;
        frontend.set_owner()?;
        let offered_features = frontend.get_features()?;
        let protocol = frontend.get_protocol_features()? & PROTOCOL_MASK;
        frontend.set_protocol_features(protocol)?;
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        assert!(frontend.get_queue_num()? >= QUEUE_COUNT as u64);
        let (near_end, _far_end) = UnixStream::pair()?;
        Ok(Self {
            socket: socket.into(),
            frontend,
            offered_features,
            protocol,
            is_active: false,
            driver: VhostUser::silent(near_end, memory)?,
            _far_end,
        })
    }

    /// Each of a guest's accesses is passed on as it is. An error would panic the real one.
    pub fn read_config(&mut self, offset: u32, size: usize) -> Result<Vec<u8>> {
        let (blank, flags) = (vec![0; size], VhostUserConfigFlags::empty());
        Ok((self.frontend)
            .get_config(offset, size as u32, flags, &blank)?
            .1)
    }

    pub fn write_config(&mut self, offset: u32, bytes: &[u8]) -> Result<()> {
        let flags = VhostUserConfigFlags::WRITABLE;
        Ok(self.frontend.set_config(offset, flags, bytes)?)
    }

    /// What it does after a hang-up, of which the guest learns nothing.
    pub fn reconnect(&mut self, ram: &GuestRam) -> Result<()> {
        self.frontend = Frontend::connect(&self.socket, QUEUE_COUNT as u64)?;
        self.frontend.set_owner()?;
        self.frontend.get_features()?;
        self.frontend.set_protocol_features(self.protocol)?;
        self.frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        self.activate(ram)
    }

    /// What it does when the guest sets DRIVER_OK.
    fn activate(&mut self, ram: &GuestRam) -> Result<()> {
        let (frontend, queues) = (&mut self.frontend, self.driver.queues());
        frontend.set_features(self.offered_features & FEATURE_MASK)?;
        let table = ram.memory().iter();
        let table = table.map(VhostUserMemoryRegionInfo::from_guest_region);
        frontend.set_mem_table(&table.collect::<vhost::Result<Vec<_>>>()?)?;
        for (index, queue) in queues.iter().enumerate() {
            frontend.set_vring_num(index, queue.addresses(ram)?.queue_size)?;
        }
        for (index, queue) in queues.iter().enumerate() {
            frontend.set_vring_addr(index, &queue.addresses(ram)?)?;
            // It sends the available index, as if all that was offered had been used.
            let header = ram.word(queue.base + AVAILABLE_RING)?;
            frontend.set_vring_base(index, (header.load(Ordering::Acquire) >> 16) as u16)?;
            frontend.set_vring_call(index, &queue.call)?;
            frontend.set_vring_kick(index, &queue.kick)?;
        }
        self.is_active = true;
        self.enable_queues(true)
    }

    fn enable_queues(&mut self, enable: bool) -> Result<()> {
        let mut queues = 0..QUEUE_COUNT;
        Ok(queues.try_for_each(|index| self.frontend.set_vring_enable(index, enable))?)
    }
}

impl Link for CloudHypervisor {
    fn start(&mut self, ram: &GuestRam) -> Result<DeviceInfo> {
        self.reset(ram)?;
        self.driver.clear_queues(ram)?;
        self.driver.offer_event_buffers(ram)?;
        self.activate(ram)?;
        self.driver.start(ram)
    }

    fn stop(&mut self, ram: &GuestRam) -> Result<()> {
        self.driver.stop(ram)?;
        self.reset(ram)
    }

    fn command(
        &mut self,
        ram: &GuestRam,
        command: Command,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<()> {
        self.driver.command(ram, command, request, response)
    }

    fn ring(&mut self, ram: &GuestRam, doorbell_page: u32, doorbell: Doorbell) -> Result<()> {
        self.driver.ring(ram, doorbell_page, doorbell)
    }

    fn next_event(&mut self, ram: &GuestRam, patience: Duration) -> Result<Option<Event>> {
        self.driver.next_event(ram, patience)
    }

    fn change_memory(&mut self, change: MemoryChange<'_>) -> Result<()> {
        let MemoryChange::Plugged(region) = change else {
            return Err(Error::Unsupported("remove memory"));
        };
        let region = VhostUserMemoryRegionInfo::from_guest_region(region)?;
        self.frontend.add_mem_region(&region)?;
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        self.enable_queues(false)
    }

    fn resume(&mut self, _: &GuestRam) -> Result<()> {
        self.enable_queues(true)
    }

    fn reset(&mut self, _: &GuestRam) -> Result<()> {
        if std::mem::take(&mut self.is_active) {
            for index in 0..QUEUE_COUNT {
                self.frontend.set_vring_enable(index, false)?;
                self.frontend.get_vring_base(index)?;
            }
        }
        Ok(())
    }
}
