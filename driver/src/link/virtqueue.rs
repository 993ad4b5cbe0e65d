//! The driver's side of a split virtqueue in which each descriptor has a buffer of its own.

use std::sync::atomic::{Ordering, fence};

use pvrdma_ring::GuestRam;
use vhost::VringConfigData;
use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use vm_memory::{GuestAddress, GuestMemoryBackend};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};
use zerocopy::{Immutable, IntoBytes};

use crate::{Buffer, Error, Memory, Placement, Result};

pub const SIZE: u16 = 256;

const AVAILABLE: u64 = 4096;
const USED: u64 = 2 * 4096;
const BUFFERS: u64 = 3 * 4096;
/// Both rings start with 16 bits of flags and 16 of index, which are accessed as one word.
const RING_HEADER: u64 = 4;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Descriptor {
    address: u64,
    len: u32,
    flags: u16,
    next: u16,
}

pub struct Virtqueue {
    pages: Buffer,
    pub base: u64,
    buffer_size: u64,
    available_flags: u32,
    offered: u16,
    collected: u16,
    pub kick: EventFd,
    pub call: EventFd,
}

impl Virtqueue {
    pub fn new(memory: &mut Memory, buffer_size: usize) -> Result<Self> {
        let len = BUFFERS as usize + usize::from(SIZE) * buffer_size;
        let pages = memory.alloc(len, Placement::Adjacent)?;
        Ok(Self {
            base: pages.physical(0),
            pages,
            buffer_size: buffer_size as u64,
            available_flags: 0,
            offered: 0,
            collected: 0,
            kick: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
            call: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
        })
    }

    pub fn without_interrupts(mut self) -> Self {
        self.available_flags = VRING_AVAIL_F_NO_INTERRUPT;
        self
    }

    /// Empties the queue, which must be stopped.
    pub fn clear(&mut self, ram: &GuestRam) -> Result<()> {
        (self.offered, self.collected) = (0, 0);
        self.pages.write(ram, 0, &[0; BUFFERS as usize])
    }

    /// Where the rings are, in the VMM's addresses.
    pub fn addresses(&self, ram: &GuestRam) -> Result<VringConfigData> {
        let base = ram.memory().get_host_address(GuestAddress(self.base));
        let base = base.map_err(std::io::Error::other)? as u64;
        Ok(VringConfigData {
            queue_max_size: SIZE,
            queue_size: SIZE,
            desc_table_addr: base,
            avail_ring_addr: base + AVAILABLE,
            used_ring_addr: base + USED,
            ..Default::default()
        })
    }

    /// Chains that were offered and not yet collected.
    pub fn outstanding(&self) -> u16 {
        self.offered.wrapping_sub(self.collected)
    }

    pub fn buffer(&self, id: u16) -> u64 {
        self.base + BUFFERS + u64::from(id) * self.buffer_size
    }

    /// Points descriptor `id` at `len` bytes of its buffer. A chain goes on with `id + 1`.
    pub fn describe(&self, ram: &GuestRam, id: u16, len: usize, flags: u32) -> Result<()> {
        let descriptor = Descriptor {
            address: self.buffer(id),
            len: len as u32,
            flags: flags as u16,
            next: (id + 1) % SIZE,
        };
        let address = self.base + u64::from(id) * size_of::<Descriptor>() as u64;
        Ok(ram.write(address, &descriptor)?)
    }

    /// Hands the chain at `id` to the device.
    pub fn offer(&mut self, ram: &GuestRam, id: u16) -> Result<()> {
        let ring = self.base + AVAILABLE;
        ram.write(ring + RING_HEADER + 2 * u64::from(self.offered % SIZE), &id)?;
        self.offered = self.offered.wrapping_add(1);
        let header = u32::from(self.offered) << 16 | self.available_flags;
        ram.word(ring)?.store(header, Ordering::Release);
        Ok(())
    }

    /// Tells the device of what was offered, unless it asked not to be told.
    pub fn notify(&self, ram: &GuestRam) -> Result<()> {
        fence(Ordering::SeqCst);
        if ram.word(self.base + USED)?.load(Ordering::Acquire) & VRING_USED_F_NO_NOTIFY == 0 {
            self.kick.write(1)?;
        }
        Ok(())
    }

    /// Whether there is a chain to collect.
    pub fn has_used(&self, ram: &GuestRam) -> Result<bool> {
        Ok((ram.word(self.base + USED)?.load(Ordering::Acquire) >> 16) as u16 != self.collected)
    }

    /// The next chain that the device is done with, and how many bytes it wrote.
    pub fn collect(&mut self, ram: &GuestRam) -> Result<Option<(u16, usize)>> {
        let ring = self.base + USED;
        if !self.has_used(ram)? {
            return Ok(None);
        }
        let element = ring + RING_HEADER + 8 * u64::from(self.collected % SIZE);
        let [id, len]: [u32; 2] = ram.read(element)?;
        if id >= SIZE.into() || u64::from(len) > self.buffer_size {
            return Err(Error::Protocol(format!("used {len} bytes of buffer {id}")));
        }
        self.collected = self.collected.wrapping_add(1);
        Ok(Some((id as u16, len as usize)))
    }
}
