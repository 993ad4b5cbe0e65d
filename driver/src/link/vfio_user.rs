//! The PCI half of a driver that behaves as Linux's own does, over vfio-user.
//!
//! This driver is stricter: an interrupt too many or too few, which Linux might survive, is an error.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use pvrdma_ring::abi::command::{
    Command, CreateQpResponse, LegacyCreateQpResponse, MAX_REQUEST_SIZE, ResponseHeader,
};
use pvrdma_ring::abi::extension::{Doorbell, DoorbellKind};
use pvrdma_ring::abi::pci::{self, Control, DeviceRingInfo, Register, SharedRegion, doorbell};
use pvrdma_ring::abi::vfio_user::{IRQ_MSIX, IrqAction, REGION_CONFIG, Request, SetIrqs};
use pvrdma_ring::abi::{self, Event, EventType, PAGE_SIZE};
use pvrdma_ring::{Consumer, Entry, GuestRam, Layout, Ring};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use zerocopy::IntoBytes;

use super::{DeviceInfo, Link, MemoryChange, VfioClient};
use crate::{Buffer, Error, Memory, Placement, Result};

const PAGE: usize = PAGE_SIZE as usize;
const DOORBELL_FRAME: u64 = 0x3_0000;
/// What follows a command in its slot.
const JUNK: u8 = 0xa5;

/// One of the two rings that the device fills.
struct DeviceRing<T> {
    consumer: Consumer<T>,
    info: DeviceRingInfo,
}

impl<T: Entry> DeviceRing<T> {
    fn new(memory: &mut Memory) -> Result<Self> {
        let buffer = memory.alloc(4 * PAGE, Placement::Scattered)?;
        Ok(Self {
            consumer: Consumer::new(Ring::for_device(buffer.pages())?),
            info: DeviceRingInfo {
                num_pages: buffer.pages().len() as u32,
                reserved: 0,
                pdir_dma: memory.directory(buffer.pages())?.physical(0),
            },
        })
    }

    fn restart(&mut self, ram: &GuestRam) -> Result<()> {
        self.consumer = Consumer::new(self.consumer.ring().clone());
        Ok(ram.write(self.consumer.ring().state_page(), &[0u32; 4])?)
    }

    fn drain(&mut self, ram: &GuestRam, mut each: impl FnMut(T)) -> Result<()> {
        while let Some(slot) = self.consumer.peek(ram)? {
            each(slot.read(0)?);
            self.consumer.take();
            self.consumer.retire(ram, 1)?;
        }
        Ok(())
    }
}

pub struct VfioUser {
    /// For tests that play a VMM that misbehaves.
    pub client: VfioClient,
    /// The ABI version of the driver that the next start loads.
    pub driver_version: u32,
    vectors: [EventFd; 3],
    /// A page each: the shared region, the command slot and the response slot.
    pages: Buffer,
    event_ring: DeviceRing<Event>,
    notification_ring: DeviceRing<u32>,
    events: VecDeque<Event>,
}

impl VfioUser {
    /// Shares `memory` over `socket`.
    pub fn new(socket: UnixStream, memory: &mut Memory) -> Result<Self> {
        let mut client = VfioClient::new(socket)?;
        for region in memory.ram().memory().iter() {
            client.map(region)?;
        }
        let vector = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self {
            client,
            driver_version: abi::VERSION,
            vectors: [vector()?, vector()?, vector()?],
            pages: memory.alloc(3 * PAGE, Placement::Scattered)?,
            event_ring: DeviceRing::new(memory)?,
            notification_ring: DeviceRing::new(memory)?,
            events: VecDeque::new(),
        })
    }

    pub fn read_register(&mut self, register: Register) -> Result<u32> {
        self.client.read(pci::BAR_REGISTERS, register.0)
    }

    pub fn write_register(&mut self, register: Register, value: u32) -> Result<()> {
        self.client.write(pci::BAR_REGISTERS, register.0, value)
    }

    /// Lets the device use memory, or forbids it.
    pub fn set_bus_master(&mut self, enabled: bool) -> Result<()> {
        const COMMAND_REGISTER: u64 = 4;
        const MEMORY_ENABLED: u32 = 1 << 1;
        let command = MEMORY_ENABLED | u32::from(enabled) << 2;
        self.client.write(REGION_CONFIG, COMMAND_REGISTER, command)
    }

    /// How often a vector was raised since the last call.
    pub fn take_interrupts(&self, vector: usize) -> u64 {
        self.vectors[vector].read().unwrap_or(0)
    }

    /// What the driver puts in the shared region.
    pub fn shared_region(&self) -> SharedRegion {
        SharedRegion {
            driver_version: self.driver_version,
            cmd_slot_dma: self.pages.physical(PAGE),
            resp_slot_dma: self.pages.physical(2 * PAGE),
            event_ring: self.event_ring.info,
            notification_ring: self.notification_ring.info,
            uar_pfn: DOORBELL_FRAME,
            ..Default::default()
        }
    }

    /// Hands the device any shared region, and returns it as it is after the register write.
    pub fn offer(&mut self, ram: &GuestRam, shared: &SharedRegion) -> Result<SharedRegion> {
        let address = self.pages.physical(0);
        ram.write(address, shared)?;
        self.write_register(Register::DSR_LOW, address as u32)?;
        self.write_register(Register::DSR_HIGH, (address >> 32) as u32)?;
        Ok(ram.read(address)?)
    }

    /// Returns the error register.
    pub fn control(&mut self, control: Control) -> Result<u32> {
        self.write_register(Register::CONTROL, control.0)?;
        self.read_register(Register::ERROR)
    }

    /// Starts a command, without looking at its outcome.
    pub fn submit(&mut self, ram: &GuestRam, command: Command, request: &[u8]) -> Result<()> {
        let mut bytes = super::with_header(command, 0, request);
        bytes.resize(MAX_REQUEST_SIZE, JUNK);
        self.pages.write(ram, PAGE, &bytes)?;
        self.write_register(Register::REQUEST, 0)
    }

    fn assign_vectors(&mut self) -> Result<()> {
        let request = SetIrqs {
            argsz: size_of::<SetIrqs>() as u32,
            action: IrqAction::TRIGGER | IrqAction::EVENTFDS,
            index: IRQ_MSIX,
            start: 0,
            count: self.vectors.len() as u32,
        };
        let fds = self.vectors.each_ref().map(AsRawFd::as_raw_fd);
        self.client.call(Request::SET_IRQS, &request, &fds)
    }

    fn write_doorbell(&mut self, page: u32, offset: u64, value: u32) -> Result<()> {
        let offset = u64::from(page) * PAGE_SIZE + offset;
        self.client.write(pci::BAR_DOORBELLS, offset, value)
    }

    /// Reads a ring only after its interrupt, so that a lost one shows.
    fn serve_interrupts(&mut self, ram: &GuestRam, timeout: Duration) -> Result<()> {
        let [_, events, notifications] = self.vectors.each_ref().map(AsFd::as_fd);
        let mut fds = [events, notifications, self.client.socket().as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match ppoll(&mut fds, Some(timeout.into()), None) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        if fds[2].any() == Some(true) {
            return Err(Error::Disconnected);
        }
        if self.take_interrupts(pci::VECTOR_EVENT) > 0 {
            self.event_ring
                .drain(ram, |event| self.events.push_back(event))?;
        }
        if self.take_interrupts(pci::VECTOR_CQ) > 0 {
            let kind = EventType::CQ_NOTIFICATION;
            self.notification_ring
                .drain(ram, |info| self.events.push_back(Event { kind, info }))?;
        }
        Ok(())
    }
}

impl Link for VfioUser {
    fn start(&mut self, ram: &GuestRam) -> Result<DeviceInfo> {
        // As a kexec does. A real successor would have other pages for its rings.
        self.set_bus_master(false)?;
        self.event_ring.restart(ram)?;
        self.notification_ring.restart(ram)?;
        self.events.clear();
        self.set_bus_master(true)?;
        let capabilities = self.offer(ram, &self.shared_region())?.capabilities;
        self.assign_vectors()?;
        self.write_register(Register::INTERRUPT_MASK, 0)?;
        match self.control(Control::ACTIVATE)? {
            0 => Ok(DeviceInfo {
                layout: Layout::Stock,
                features: Default::default(),
                capabilities,
                max_inline_data: 0,
                doorbell_frame: DOORBELL_FRAME,
            }),
            errno => Err(std::io::Error::from_raw_os_error(errno as i32).into()),
        }
    }

    fn stop(&mut self, _ram: &GuestRam) -> Result<()> {
        self.write_register(Register::INTERRUPT_MASK, !0)?;
        self.write_register(Register::CONTROL, Control::RESET.0)
    }

    fn command(
        &mut self,
        ram: &GuestRam,
        command: Command,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<()> {
        self.submit(ram, command, request)?;
        let errno = self.read_register(Register::ERROR)? as i32;
        let header: ResponseHeader = ram.read(self.pages.physical(2 * PAGE))?;
        let interrupts = self.take_interrupts(pci::VECTOR_RESPONSE);
        if interrupts != u64::from(errno == 0 && command.is_awaited())
            || errno == 0 && (header.ack, header.err) != (command.ack(), 0)
        {
            return Err(Error::Protocol(format!(
                "{command:?} gave error {errno}, {interrupts} interrupts and {header:?}"
            )));
        }
        if errno != 0 {
            return Err(Error::Refused { command, errno });
        }
        let body = 2 * PAGE + size_of::<ResponseHeader>();
        self.pages.read(ram, body, response)?;
        if command == Command::CREATE_QP && self.driver_version < abi::VERSION_QP_HANDLE {
            let LegacyCreateQpResponse { qpn, sizes } = ram.read(self.pages.physical(body))?;
            let current = CreateQpResponse {
                qpn,
                qp_handle: qpn,
                sizes,
            };
            // A caller that wants less has the QP number already.
            let _ = current.write_to_prefix(response);
        }
        Ok(())
    }

    fn ring(&mut self, _ram: &GuestRam, doorbell_page: u32, rung: Doorbell) -> Result<()> {
        let (offset, bit) = match rung.kind {
            DoorbellKind::SEND => (doorbell::QP, doorbell::QP_SEND),
            DoorbellKind::RECV => (doorbell::QP, doorbell::QP_RECV),
            DoorbellKind::SRQ => (doorbell::SRQ, doorbell::SRQ_RECV),
            DoorbellKind::CQ => (doorbell::CQ, doorbell::CQ_POLL),
            _ => return Err(Error::Unsupported("ring an unknown doorbell")),
        };
        self.write_doorbell(doorbell_page, offset, bit | rung.handle)
    }

    fn arm(&mut self, doorbell_page: u32, cq_handle: u32, solicited_only: bool) -> Result<()> {
        let bit = if solicited_only {
            doorbell::CQ_ARM_SOLICITED
        } else {
            doorbell::CQ_ARM
        };
        self.write_doorbell(doorbell_page, doorbell::CQ, bit | cq_handle)
    }

    fn next_event(&mut self, ram: &GuestRam, timeout: Duration) -> Result<Option<Event>> {
        let start = Instant::now();
        while self.events.is_empty() {
            let left = timeout.saturating_sub(start.elapsed());
            self.serve_interrupts(ram, left)?;
            if left.is_zero() {
                break;
            }
        }
        Ok(self.events.pop_front())
    }

    fn change_memory(&mut self, change: MemoryChange<'_>) -> Result<()> {
        match change {
            MemoryChange::Plugged(region) => self.client.map(region),
            MemoryChange::Unplugged(region) => {
                self.client.unmap(region.start_addr().0, region.len())
            }
        }
    }

    /// vfio-user has no message for this, so the device carries on.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }

    fn resume(&mut self, _ram: &GuestRam) -> Result<()> {
        Ok(())
    }

    fn reset(&mut self, _ram: &GuestRam) -> Result<()> {
        self.client.call(Request::RESET, &(), &[])
    }
}
