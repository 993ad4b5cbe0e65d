//! One VMM's connection: what each of its requests does.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::ensure;
use pvrdma_backend::SharedDevice;
use pvrdma_ring::abi::pci::{self, Register};
use pvrdma_ring::abi::vfio_user::{
    DeviceInfo, DeviceKind, DmaMap, DmaUnmap, IRQ_ERROR, IRQ_KINDS, IRQ_MSIX, IrqAction,
    IrqFeatures, IrqInfo, MAJOR_VERSION, MessageFlags, Permissions, REGION_CONFIG, REGION_COUNT,
    RegionAccess, RegionInfo, Request, SetIrqs, Version,
};
use rustix::io::{Errno, ioctl_fionbio};
use zerocopy::{FromBytes, IntoBytes};

use super::channel::{Channel, MAX_DATA, MAX_FDS, Message};
use super::config_space::{self, ConfigSpace};
use super::dma::{MAX_RANGES, Ranges};
use super::function::Function;
use super::handover::{Files, format};
use super::hints::POSTED_WRITES;
use super::interrupts::{MsixInterrupts, VECTORS};
use crate::socket::Interrupter;
use crate::transport::lost_memory::LossGuard;

type Outcome<T = ()> = Result<T, Errno>;

pub(super) struct Session<'a> {
    device: &'a SharedDevice,
    interrupts: &'a MsixInterrupts,
    loss_guard: &'a Arc<LossGuard>,
    function: Function<'a>,
    config: ConfigSpace,
    ranges: Ranges,
    negotiated: bool,
}

impl<'a> Session<'a> {
    pub fn new(
        device: &'a SharedDevice,
        interrupts: &'a MsixInterrupts,
        loss_guard: &'a Arc<LossGuard>,
        expects_handover: bool,
    ) -> Self {
        device.freeze();
        Self {
            device,
            interrupts,
            loss_guard,
            function: Function::new(device, interrupts, expects_handover),
            config: ConfigSpace::new(device.max_contexts()),
            ranges: Ranges::default(),
            negotiated: false,
        }
    }

    pub fn serve(
        &mut self,
        channel: &mut Channel<'_>,
        interrupter: &Interrupter,
    ) -> anyhow::Result<()> {
        while !interrupter.has_interrupted()
            && channel.answer_next(|message, reply| self.handle(message, reply))?
        {
            ensure!(
                self.negotiated,
                "it did not begin by asking for vfio-user version {MAJOR_VERSION}"
            );
        }
        Ok(())
    }

    pub fn describe(&self, files: &mut Files) -> anyhow::Result<format::Session> {
        let mut config_space = vec![0; config_space::SIZE];
        self.config.read(0, &mut config_space);
        Ok(format::Session {
            is_negotiated: self.negotiated,
            config_space,
            ranges: self.ranges.describe(files)?,
            vectors: (self.interrupts).with_vectors(|vectors| vectors.describe(files))?,
            function: self.function.describe(files)?,
        })
    }

    pub fn resume(&mut self, session: &format::Session, files: &Files) -> anyhow::Result<()> {
        self.negotiated = session.is_negotiated;
        self.ranges.resume(&session.ranges, files)?;
        self.set_memory();
        self.write_config(0, &session.config_space);
        self.function.resume(&session.function, files)?;
        (self.interrupts).with_vectors(|vectors| vectors.resume(&session.vectors, files))
    }

    fn handle(&mut self, message: Message<'_>, reply: &mut Vec<u8>) -> Outcome {
        let Message { header, body, fds } = message;
        match header.request {
            Request::VERSION if !self.negotiated => self.negotiate(parse(body)?, reply)?,
            _ if !self.negotiated => return Err(Errno::INVAL),
            Request::REGION_WRITE => {
                let access: RegionAccess = parse(body)?;
                if header.flags.contains(MessageFlags::NO_REPLY)
                    && access.region == pci::BAR_REGISTERS
                {
                    let hints = &mut self.function.hints;
                    hints.give(self.device.name(), POSTED_WRITES);
                }
                self.write(access, &body[size_of::<RegionAccess>()..])?;
                reply.extend(access.as_bytes());
            }
            Request::REGION_READ => self.read(parse(body)?, reply)?,
            Request::DMA_MAP => {
                let range: DmaMap = parse(body)?;
                let outcome = self.ranges.map(range, fds.into_iter().next());
                self.publish_ranges(outcome, "map", range.address)?;
            }
            Request::DMA_UNMAP => {
                let range: DmaUnmap = parse(body)?;
                let outcome = self.ranges.unmap(range);
                self.publish_ranges(outcome, "unmap", range.address)?;
                reply.extend(range.as_bytes());
            }
            Request::GET_INFO => reply.extend(DEVICE_INFO.as_bytes()),
            Request::GET_REGION_INFO => reply.extend(self.region_info(parse(body)?)?.as_bytes()),
            Request::GET_IRQ_INFO => reply.extend(irq_info(parse(body)?)?.as_bytes()),
            Request::SET_IRQS => self.set_irqs(parse(body)?, fds)?,
            Request::RESET => {
                self.device.freeze();
                self.function.reset();
                self.config = ConfigSpace::new(self.device.max_contexts());
            }
            _ => return Err(Errno::NOTSUP),
        }
        Ok(())
    }

    /// The VMM's own capabilities limit what is sent to it unasked, which is nothing.
    fn negotiate(&mut self, version: Version, reply: &mut Vec<u8>) -> Outcome {
        if version.major != MAJOR_VERSION {
            return Err(Errno::NOTSUP);
        }
        self.negotiated = true;
        // QEMU takes no reply longer than its request, so this is kept short.
        let capabilities = serde_json::json!({ "capabilities": {
            "max_msg_fds": MAX_FDS,
            "max_data_xfer_size": MAX_DATA,
            "max_dma_maps": MAX_RANGES,
        }});
        let minor = 0;
        reply.extend(Version { minor, ..version }.as_bytes());
        reply.extend(capabilities.to_string().bytes().chain([0]));
        Ok(())
    }

    fn publish_ranges(&self, outcome: anyhow::Result<()>, verb: &str, address: u64) -> Outcome {
        outcome.map_err(crate::limits::explain).map_err(|error| {
            log::warn!(target: self.device.name(), "cannot {verb} the range at {address:#x}: {error:#}");
            Errno::INVAL
        })?;
        self.set_memory();
        Ok(())
    }

    fn set_memory(&self) {
        self.device
            .set_memory(self.loss_guard.cover(self.ranges.ram()));
    }

    fn region_size(&self, index: u32) -> u64 {
        match index {
            REGION_CONFIG => config_space::SIZE as u64,
            bar => self.config.bar_size(bar),
        }
    }

    fn region_info(&self, RegionInfo { index, .. }: RegionInfo) -> Outcome<RegionInfo> {
        require(index < REGION_COUNT)?;
        let size = self.region_size(index);
        let mut permissions = Permissions::empty();
        permissions.set(Permissions::all(), size > 0);
        Ok(RegionInfo {
            argsz: size_of::<RegionInfo>() as u32,
            permissions,
            index,
            size,
            ..RegionInfo::default()
        })
    }

    fn check(&self, access: RegionAccess) -> Outcome {
        let end = access.offset.checked_add(access.count.into());
        require(access.count as usize <= MAX_DATA)?;
        require(end.is_some_and(|end| end <= self.region_size(access.region)))
    }

    /// All but the registers and the configuration reads as zero.
    fn read(&self, access: RegionAccess, reply: &mut Vec<u8>) -> Outcome {
        self.check(access)?;
        reply.extend(access.as_bytes());
        let start = reply.len();
        reply.resize(start + access.count as usize, 0);
        match (access.region, &mut reply[start..]) {
            (REGION_CONFIG, data) => self.config.read(access.offset as usize, data),
            (pci::BAR_REGISTERS, data @ [_, _, _, _]) => {
                let value = self.function.read_register(Register(access.offset));
                data.copy_from_slice(value.as_bytes());
            }
            _ => {}
        }
        Ok(())
    }

    /// Writes of the wrong width are ignored, since the VMM would log each refusal.
    fn write(&mut self, access: RegionAccess, data: &[u8]) -> Outcome {
        self.check(access)?;
        require(data.len() == access.count as usize)?;
        match (access.region, u32::read_from_bytes(data)) {
            (pci::BAR_DOORBELLS, Ok(value)) => self.function.write_doorbell(access.offset, value),
            (pci::BAR_REGISTERS, Ok(value)) => {
                self.function.write_register(Register(access.offset), value);
            }
            (REGION_CONFIG, _) => self.write_config(access.offset as usize, data),
            _ => {}
        }
        Ok(())
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.config.write(offset, data);
        if self.config.is_bus_master() {
            self.device.thaw();
        } else {
            self.device.freeze();
        }
    }

    fn set_irqs(&self, request: SetIrqs, fds: Vec<OwnedFd>) -> Outcome {
        let (start, count) = (request.start as usize, request.count as usize);
        let disables = request.action == IrqAction::TRIGGER | IrqAction::NO_DATA && count == 0;
        if request.index != IRQ_MSIX {
            return require(request.index == IRQ_ERROR || disables && request.index < IRQ_KINDS);
        }
        let assigned = if disables {
            0..VECTORS
        } else {
            require(request.action == IrqAction::TRIGGER | IrqAction::EVENTFDS)?;
            require(start < VECTORS && count <= VECTORS - start)?;
            start..start + count
        };
        // Without descriptors, the vectors become unassigned.
        require(fds.is_empty() || fds.len() == count)?;
        fds.iter().try_for_each(|fd| ioctl_fionbio(fd, true))?;
        let mut fds = fds.into_iter();
        self.interrupts
            .with_vectors(|vectors| assigned.for_each(|vector| vectors.assign(vector, fds.next())));
        Ok(())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.device.freeze();
        self.interrupts.close();
    }
}

const DEVICE_INFO: DeviceInfo = DeviceInfo {
    argsz: size_of::<DeviceInfo>() as u32,
    kind: DeviceKind::all(),
    regions: REGION_COUNT,
    irq_kinds: IRQ_KINDS,
};

fn irq_info(IrqInfo { index, .. }: IrqInfo) -> Outcome<IrqInfo> {
    require(index < IRQ_KINDS)?;
    Ok(IrqInfo {
        argsz: size_of::<IrqInfo>() as u32,
        features: IrqFeatures::EVENTFD,
        index,
        count: match index {
            IRQ_MSIX => VECTORS as u32,
            // There are no PCI errors to report, but QEMU warns of a device without this.
            IRQ_ERROR => 1,
            _ => 0,
        },
    })
}

fn parse<T: FromBytes>(body: &[u8]) -> Outcome<T> {
    let (value, _rest) = T::read_from_prefix(body).map_err(|_| Errno::INVAL)?;
    Ok(value)
}

fn require(condition: bool) -> Outcome {
    condition.then_some(()).ok_or(Errno::INVAL)
}
