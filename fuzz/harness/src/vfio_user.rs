//! The vfio-user server over a real socket: framing, descriptors, registers and doorbells, and
//! a handover between any two bytes.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use pvrdma_driver::abi::PAGE_SIZE;
use pvrdma_driver::abi::pci::{self, Register, SharedRegion};
use pvrdma_driver::abi::vfio_user::{
    DmaMap, DmaUnmap, Header, IRQ_MSIX, IrqAction, Permissions, REGION_CONFIG, RegionAccess,
    Request, SetIrqs,
};
use pvrdma_driver::link::VfioUser;
use pvrdma_driver::{Guest, Memory, Node, Placement};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use crate::commands;
use crate::input::Input;
use crate::served::{MESSAGES, RAM_SIZE, Served, hang_up, with_receive};
use crate::stage::{PAGE, Watched};

pub fn run(bytes: &[u8]) -> Result<()> {
    let (mut input, device) = (Input(bytes), Served::new("vfio-user")?);
    match input.below(32) {
        1 => device.serve(|mut socket| {
            let _ = socket.send_with_fds(&[input.0], &[]);
            hang_up(&mut socket)
        }),
        2..12 => {
            let play_first = |socket| {
                let mut vmm = Vmm::boot(input, socket)?;
                let count = vmm.input.below(MESSAGES / 4);
                vmm.play(count).map(|()| vmm)
            };
            device.serve_with_handover(&Served::new("vfio-user")?, play_first, Vmm::finish)
        }
        _ => device.serve(|socket| Vmm::boot(input, socket)?.finish()),
    }
}

struct Vmm<'a> {
    input: Input<'a>,
    socket: UnixStream,
    node: Node,
    command_slot: u64,
    directory: u64,
    /// A second shared region, which may be spoilt.
    other_shared: u64,
    unlisted: Watched,
    file: File,
    /// The end of the last message, which goes with the next.
    unsent: Vec<u8>,
    messages_left: usize,
}

impl<'a> Vmm<'a> {
    fn boot(mut input: Input<'a>, socket: UnixStream) -> Result<Self> {
        let mut memory = Memory::new(RAM_SIZE)?;
        let link = VfioUser::new(socket.try_clone()?, &mut memory)?;
        let mut shared: SharedRegion = link.shared_region();
        let command_slot = shared.cmd_slot_dma;
        let mut node = with_receive(&mut input, Guest::new(memory, link)?)?;
        let guest = &mut node.guest;
        let directory = commands::scratch_directory(guest)?;
        input.spoil(&mut shared);
        let other_shared = guest.alloc(PAGE, Placement::Adjacent)?.physical(0);
        guest.ram().write(other_shared, &shared)?;
        // Far from every address that is only a little spoilt.
        guest.alloc(1 << 20, Placement::Adjacent)?;
        guest.alloc(5 * PAGE, Placement::Adjacent)?;
        let unlisted = Watched::new(guest, 1, 1)?;
        let file = tempfile::tempfile()?;
        file.set_len(4 * PAGE_SIZE)?;
        Ok(Self {
            input,
            socket,
            node,
            command_slot,
            directory,
            other_shared,
            unlisted,
            file,
            unsent: Vec::new(),
            messages_left: MESSAGES,
        })
    }

    fn play(&mut self, count: usize) -> Result<()> {
        self.messages_left -= count;
        for _ in 0..count {
            let input = &mut self.input;
            if input.is_empty() {
                break;
            }
            let (request, body) = match input.below(4) {
                0 => {
                    let command = commands::request(input, self.directory);
                    (self.node.guest.ram()).write(self.command_slot, &command[..])?;
                    write(pci::BAR_REGISTERS, Register::REQUEST.0, 0)
                }
                _ => message(input, self.other_shared),
            };
            if self.send(request, body).is_none() {
                break;
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.play(self.messages_left)?;
        hang_up(&mut self.socket)?;
        self.unlisted.check(&self.node.guest, |_| false)
    }

    fn send(&mut self, request: Request, mut body: Vec<u8>) -> Option<usize> {
        let input = &mut self.input;
        input.spoil(&mut body[..]);
        let size = (size_of::<Header>() + body.len()) as u32;
        let mut header = Header {
            request,
            size,
            ..Default::default()
        };
        if input.one_in(8) {
            input.spoil(&mut header);
        }
        let count = match input.one_in(64) {
            true => 9,
            false => input.pick(&[1, 1, 0, 3]),
        };
        let mut bytes = [&self.unsent, header.as_bytes(), &body].concat();
        let held_back = if input.one_in(8) {
            input.below(size as usize)
        } else {
            0
        };
        self.unsent = bytes.split_off(bytes.len() - held_back);
        let fds = vec![self.file.as_raw_fd(); count];
        self.socket.send_with_fds(&[&bytes[..]], &fds).ok()
    }
}

fn write(region: u32, offset: u64, value: u32) -> (Request, Vec<u8>) {
    let access = RegionAccess {
        offset,
        region,
        count: 4,
    };
    (
        Request::REGION_WRITE,
        [access.as_bytes(), value.as_bytes()].concat(),
    )
}

fn message(input: &mut Input<'_>, shared_region: u64) -> (Request, Vec<u8>) {
    let (word, small) = (4 * input.below(32) as u64, input.below(4) as u32);
    let address = input.pick(&[0, PAGE_SIZE, 2 * PAGE_SIZE, Memory::BOOT_REGION.0]);
    let size = input.pick(&[PAGE_SIZE, 2 * PAGE_SIZE, RAM_SIZE]);
    match input.below(12) {
        0 => write(pci::BAR_REGISTERS, word % 32, small),
        1 => write(
            pci::BAR_REGISTERS,
            Register::DSR_LOW.0,
            shared_region as u32,
        ),
        2 => write(pci::BAR_REGISTERS, Register::DSR_HIGH.0, 0),
        3 | 4 => write(
            pci::BAR_DOORBELLS,
            PAGE_SIZE + word % 12,
            small | 1 << (29 + input.below(3)),
        ),
        5 => write(REGION_CONFIG, word, input.instead_of(6)),
        6 => {
            let access = RegionAccess {
                offset: word,
                region: input.below(10) as u32,
                count: 4,
            };
            (Request::REGION_READ, access.as_bytes().into())
        }
        7 => {
            let map = DmaMap {
                permissions: Permissions::all(),
                address,
                size,
                ..Default::default()
            };
            (Request::DMA_MAP, map.as_bytes().into())
        }
        8 => (
            Request::DMA_UNMAP,
            DmaUnmap {
                address,
                size,
                ..Default::default()
            }
            .as_bytes()
            .into(),
        ),
        9 => {
            let action =
                IrqAction::TRIGGER | input.pick(&[IrqAction::EVENTFDS, IrqAction::NO_DATA]);
            let irqs = SetIrqs {
                action,
                index: IRQ_MSIX,
                count: small,
                ..Default::default()
            };
            (Request::SET_IRQS, irqs.as_bytes().into())
        }
        _ => (
            Request(input.below(16) as u16),
            [32, 0, small, 0, 0, 0, 0, 0].as_bytes().into(),
        ),
    }
}
