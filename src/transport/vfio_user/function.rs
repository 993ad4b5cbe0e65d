//! What lies behind the BARs: registers, the shared region, the command slot and doorbells.

use std::mem::offset_of;
use std::time::Instant;

use anyhow::{Context, ensure};
use pvrdma_backend::SharedDevice;
use pvrdma_device::{NegotiatedAbi, StockDoorbell};
use pvrdma_ring::abi::command::{MAX_REQUEST_SIZE, ResponseHeader};
use pvrdma_ring::abi::pci::{self, Control, DeviceRingInfo, Register, SharedRegion, doorbell};
use pvrdma_ring::abi::{self, PAGE_SIZE};
use pvrdma_ring::{Entry, GuestRam, Layout, PageList, Ring};
use zerocopy::IntoBytes;

use super::dma::map_whole;
use super::handover::{Files, format};
use super::hints::{Hints, UNSHARED_RAM};
use super::interrupts::{MsixInterrupts, Vectors};
use crate::transport::log_restored;

/// What every driver gives each of the two device rings. Their sizes follow from it.
const DEVICE_RING_PAGES: u32 = 4;
const NOT_STARTED: u32 = libc::ENODEV as u32;
const BAD_SLOT: u32 = libc::EFAULT as u32;
const BAD_CONTROL: u32 = libc::EINVAL as u32;

/// What the device has taken from the shared region.
#[derive(Clone, Copy)]
struct Driver {
    version: u32,
    doorbell_frame: u64,
    command_slot: u64,
    response_slot: u64,
}

impl Driver {
    fn abi(&self) -> NegotiatedAbi {
        NegotiatedAbi {
            layout: Layout::Stock,
            version: self.version,
            doorbell_frame: Some(self.doorbell_frame),
        }
    }
}

pub(super) struct Function<'a> {
    device: &'a SharedDevice,
    interrupts: &'a MsixInterrupts,
    pub hints: Hints,
    shared_region_low: u32,
    error: u32,
    /// Set from the driver's start to the next reset.
    driver: Option<Driver>,
    /// Whether the next daemon gets the guest's objects.
    expects_handover: bool,
}

impl<'a> Function<'a> {
    pub fn new(
        device: &'a SharedDevice,
        interrupts: &'a MsixInterrupts,
        expects_handover: bool,
    ) -> Self {
        Self {
            device,
            interrupts,
            hints: Hints::default(),
            shared_region_low: 0,
            error: 0,
            driver: None,
            expects_handover,
        }
    }

    pub fn reset(&mut self) {
        self.device.reset();
        self.interrupts.with_vectors(|vectors| vectors.set_mask(!0));
        (self.driver, self.error) = (None, 0);
    }

    pub fn read_register(&self, register: Register) -> u32 {
        let of_vectors = |read: fn(&Vectors) -> u32| self.interrupts.with_vectors(|v| read(v));
        match register {
            Register::VERSION => abi::VERSION,
            Register::ERROR => self.error,
            Register::INTERRUPT_CAUSE => of_vectors(Vectors::pending),
            Register::INTERRUPT_MASK => of_vectors(Vectors::mask),
            _ => 0,
        }
    }

    pub fn write_register(&mut self, register: Register, value: u32) {
        match register {
            Register::DSR_LOW => self.shared_region_low = value,
            Register::DSR_HIGH => {
                self.restart(u64::from(value) << 32 | u64::from(self.shared_region_low));
            }
            Register::CONTROL => self.control(Control(value)),
            Register::REQUEST => self.error = self.run_command().err().unwrap_or(0),
            Register::INTERRUPT_MASK => self.interrupts.with_vectors(|v| v.set_mask(value)),
            _ => {}
        }
    }

    pub fn write_doorbell(&self, offset: u64, value: u32) {
        let (page, handle) = ((offset / PAGE_SIZE) as u32, value & doorbell::HANDLE_MASK);
        let doorbell = match (offset % PAGE_SIZE, value & !doorbell::HANDLE_MASK) {
            (doorbell::QP, doorbell::QP_SEND) => StockDoorbell::Send,
            (doorbell::QP, doorbell::QP_RECV) => StockDoorbell::Recv,
            (doorbell::SRQ, doorbell::SRQ_RECV) => StockDoorbell::SrqRecv,
            (doorbell::CQ, doorbell::CQ_POLL) => StockDoorbell::EmptyPoll,
            (doorbell::CQ, bit @ (doorbell::CQ_ARM | doorbell::CQ_ARM_SOLICITED)) => {
                let solicited_only = bit == doorbell::CQ_ARM_SOLICITED;
                StockDoorbell::Arm { solicited_only }
            }
            _ => return,
        };
        self.device
            .ring_stock(page, doorbell, handle, Instant::now());
    }

    fn control(&mut self, control: Control) {
        match control {
            Control::RESET => self.reset(),
            Control::ACTIVATE | Control::UNQUIESCE => {
                self.error = self.driver.map_or(NOT_STARTED, |_| 0);
            }
            _ => self.error = BAD_CONTROL,
        }
    }

    /// Resets the device first, since a failed driver or a replaced kernel has not done so.
    fn restart(&mut self, shared_region: u64) {
        self.reset();
        let name = self.device.name();
        match self.start(shared_region) {
            Ok(version) => {
                log::info!(target: name, "the guest's driver has started, at ABI version {version}");
            }
            Err(error) => log::warn!(target: name, "refused the guest's driver: {error:#}"),
        }
    }

    fn start(&mut self, address: u64) -> anyhow::Result<u32> {
        let ram = self.device.with_memory(GuestRam::clone);
        let ram = ram.context("it has not enabled bus mastering")?;
        let shared = ram.read::<SharedRegion>(address);
        // Behind RAM that the VMM maps privately, the file stays blank.
        if shared.is_err() || shared == Ok(SharedRegion::default()) {
            self.hints.give(self.device.name(), UNSHARED_RAM);
        }
        let shared = shared.context("its shared region")?;
        let events = device_ring(&ram, shared.event_ring).context("its event ring")?;
        let notifications =
            device_ring(&ram, shared.notification_ring).context("its notification ring")?;
        let driver = Driver {
            version: shared.driver_version.min(abi::VERSION),
            doorbell_frame: shared.uar_pfn,
            command_slot: shared.cmd_slot_dma,
            response_slot: shared.resp_slot_dma,
        };
        let capabilities = self.device.start(driver.abi())?;
        let place = offset_of!(SharedRegion, capabilities) as u64;
        ram.write(address + place, &capabilities)?;
        self.interrupts.start(events, notifications);
        if self.expects_handover {
            self.device.expect_export();
        }
        self.driver = Some(driver);
        Ok(driver.version)
    }

    pub fn describe(&self, files: &mut Files) -> std::io::Result<format::Function> {
        let objects = self.device.export();
        let objects = objects.map(|bytes| files.add_bytes(&bytes)).transpose()?;
        let started = self.driver.zip(self.interrupts.describe_rings());
        Ok(format::Function {
            shared_region_low: self.shared_region_low,
            error: self.error,
            driver: started.map(|(driver, (events, notifications))| format::Driver {
                abi_version: driver.version,
                doorbell_frame: driver.doorbell_frame,
                command_slot: driver.command_slot,
                response_slot: driver.response_slot,
                events,
                notifications,
                objects,
            }),
        })
    }

    /// A guest whose objects cannot be restored keeps the function, and can load its driver again.
    pub fn resume(&mut self, function: &format::Function, files: &Files) -> anyhow::Result<()> {
        (self.shared_region_low, self.error) = (function.shared_region_low, function.error);
        let Some(saved) = &function.driver else {
            return Ok(());
        };
        let driver = Driver {
            version: saved.abi_version,
            doorbell_frame: saved.doorbell_frame,
            command_slot: saved.command_slot,
            response_slot: saved.response_slot,
        };
        self.driver = Some(driver);
        let Some(objects) = saved.objects else {
            return Ok(self.interrupts.resume_rings(saved)?);
        };
        let (device, start) = (self.device, Instant::now());
        let restore = || {
            let state = map_whole(files.get(objects)?.into())?;
            device.start(driver.abi())?;
            self.interrupts.resume_rings(saved)?;
            anyhow::Ok(device.import(state, start)?)
        };
        if let Err(error) = restore() {
            log::warn!(target: device.name(), "cannot restore the guest's objects: {error:#}");
            self.interrupts.resume_rings(saved)?;
            self.interrupts.report_lost_objects();
        } else {
            log_restored(device, start);
        }
        Ok(())
    }

    /// Fails with the value for the error register.
    fn run_command(&self) -> Result<(), u32> {
        let driver = self.driver.ok_or(NOT_STARTED)?;
        let request: [u8; MAX_REQUEST_SIZE] = self.access(|ram| ram.read(driver.command_slot))?;
        let reply = self.device.execute(&request, Instant::now());
        if reply.errno != 0 {
            // An unquiesce may overwrite the error register before the driver reads it.
            let refusal = ResponseHeader {
                err: reply.errno,
                ..ResponseHeader::default()
            };
            self.access(|ram| ram.write(driver.response_slot, refusal.as_bytes()))?;
            return Err(reply.errno.into());
        }
        self.access(|ram| ram.write(driver.response_slot, reply.bytes()))?;
        if reply.command.is_awaited() {
            self.interrupts
                .with_vectors(|vectors| vectors.raise(pci::VECTOR_RESPONSE));
        }
        Ok(())
    }

    fn access<T>(&self, slot: impl FnOnce(&GuestRam) -> pvrdma_ring::Result<T>) -> Result<T, u32> {
        let outcome = self.device.with_memory(slot);
        outcome.and_then(Result::ok).ok_or(BAD_SLOT)
    }
}

fn device_ring<T: Entry>(ram: &GuestRam, info: DeviceRingInfo) -> anyhow::Result<Ring<T>> {
    let count = info.num_pages;
    ensure!(
        count == DEVICE_RING_PAGES,
        "it has {count} pages instead of {DEVICE_RING_PAGES}"
    );
    let pages = PageList::read(ram, info.pdir_dma, count.into())?;
    Ok(Ring::for_device(pages.addresses())?)
}
