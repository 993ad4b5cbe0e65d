//! The vhost-user server over a real socket: messages, descriptors, the dirty log and virtqueues.

use std::io::Read;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use pvrdma_driver::abi::PAGE_SIZE;
use pvrdma_driver::abi::extension::{Doorbell, QUEUE_COUNT};
use pvrdma_driver::link::{Link, VhostUser};
use pvrdma_driver::{Guest, GuestRam, Memory, Node, numbered_gid};
use vhost::VhostUserMemoryRegionInfo;
use vhost::vhost_user::message::FrontendReq::{self, *};
use vhost::vhost_user::message::VhostUserVirtioFeatures as Features;
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use crate::commands;
use crate::input::Input;
use crate::served::{MESSAGES, RAM_SIZE, Served, hang_up, with_receive};

const VERSION: u32 = 1;
const VIRTIO_1: u64 = 1 << 32;
/// For the device's thread to take a buffer, so that later messages meet its effect.
const MOMENT: Duration = Duration::from_micros(1);

pub fn run(bytes: &[u8]) -> Result<()> {
    let device = Served::new("vhost-user")?;
    device.serve(|socket| play_vmm(&mut Input(bytes), socket))?;
    device
        .serve(|socket| Ok(Node::new(boot(socket)?, numbered_gid(0)).map(drop)?))
        .context("the next VMM is not served")
}

fn boot(socket: UnixStream) -> Result<Guest> {
    let mut memory = Memory::new(RAM_SIZE)?;
    let link = VhostUser::new(socket, &mut memory)?;
    Ok(Guest::new(memory, link)?)
}

fn play_vmm(input: &mut Input<'_>, mut socket: UnixStream) -> Result<()> {
    if input.one_in(32) {
        let _ = socket.send_with_fds(&[input.0], &[]);
        return hang_up(&mut socket);
    }
    let mut node = with_receive(input, boot(socket.try_clone()?)?)?;
    let directory = commands::scratch_directory(&mut node.guest)?;
    let ram = node.guest.ram().clone();
    let link = node.guest.link::<VhostUser>().context("it was booted so")?;
    let file = tempfile::tempfile()?;
    file.set_len(RAM_SIZE)?;

    for _ in 0..MESSAGES {
        // The driver fails only over what was done to its rings or its socket.
        let outcome = match input.below(8) {
            _ if input.is_empty() => break,
            0 | 1 => (link.submit(&ram, &commands::request(input, directory)))
                .and_then(|()| link.next_response(&ram, MOMENT).map(drop)),
            2 if link.queues().iter().all(|queue| queue.outstanding() < 128) => {
                link.ring(&ram, 0, input.any::<Doorbell>())
            }
            2 | 3 => Ok(scribble(input, link, &ram)?),
            4 if link.is_paused() => link.resume(&ram),
            4 => link.pause(),
            5 if input.one_in(4) => link.start_dirty_log(&ram).map(drop),
            _ => {
                let message = message(input, link, &ram, file.as_raw_fd())?;
                match exchange(input, &socket, message) {
                    Some(()) => Ok(()),
                    None => break,
                }
            }
        };
        if outcome.is_err() {
            break;
        }
    }
    hang_up(&mut socket)
}

/// Changes the first descriptors of a virtqueue, or the start of one of its rings, and kicks it.
fn scribble(input: &mut Input<'_>, link: &VhostUser, ram: &GuestRam) -> Result<()> {
    let (base, kick) = link.virtqueue(input.below(QUEUE_COUNT))?;
    let address = base + input.below(3) as u64 * PAGE_SIZE + 4 * input.below(160) as u64;
    ram.write(address, &input.instead_of(ram.read(address)?))?;
    Ok(kick.write(1)?)
}

struct Message {
    request: FrontendReq,
    body: Vec<u8>,
    descriptor: Option<RawFd>,
}

/// A valid one, for the guest's own RAM and queues or for `file`.
fn message(
    input: &mut Input<'_>,
    link: &VhostUser,
    ram: &GuestRam,
    file: RawFd,
) -> Result<Message> {
    let index = input.below(QUEUE_COUNT);
    let (queue, number) = (&link.queues()[index], index as u64);
    let rings = queue.addresses(ram)?;
    let boot_region = ram.memory().iter().next().context("no RAM")?;
    let own = VhostUserMemoryRegionInfo::from_guest_region(boot_region)?;
    let (start, memory) = input.pick(&[(own.guest_phys_addr, own.mmap_handle), (1 << 30, file)]);
    let region = [1, start, own.memory_size, own.userspace_addr, 0];
    let pair = |value: usize| number | (value as u64) << 32;
    let features = VIRTIO_1 | Features::PROTOCOL_FEATURES.bits();
    let log_size = input.pick(&[RAM_SIZE, 64, 1]);
    let choices: &[(FrontendReq, &[u64], Option<RawFd>)] = &[
        (SET_FEATURES, &[features], None),
        (SET_FEATURES, &[features | Features::LOG_ALL.bits()], None),
        (SET_LOG_BASE, &[log_size, 0], Some(file)),
        (SET_MEM_TABLE, &region, Some(memory)),
        (ADD_MEM_REG, &region, Some(memory)),
        (REM_MEM_REG, &region, None),
        (SET_VRING_NUM, &[pair(1 << input.below(10))], None),
        (SET_VRING_BASE, &[pair(input.below(256))], None),
        (GET_VRING_BASE, &[number], None),
        (SET_VRING_ENABLE, &[pair(input.below(2))], None),
        (SET_VRING_KICK, &[number], Some(queue.kick.as_raw_fd())),
        (SET_VRING_CALL, &[number], Some(queue.call.as_raw_fd())),
        (
            SET_VRING_ADDR,
            &[
                number,
                rings.desc_table_addr,
                rings.used_ring_addr,
                rings.avail_ring_addr,
                0,
            ],
            None,
        ),
        // An offset, a size of 4, no flags, and room for the answer.
        (GET_CONFIG, &[number | 4 << 32, 0], None),
        (
            input.pick(&[RESET_OWNER, RESET_DEVICE, SET_OWNER, GET_FEATURES]),
            &[],
            None,
        ),
    ];
    let (request, body, descriptor) = input.pick(choices);
    let descriptor = match input.one_in(16) {
        true => input.pick(&[None, Some(file), Some(queue.call.as_raw_fd())]),
        false => descriptor,
    };
    let mut body = body.as_bytes().to_vec();
    input.spoil(&mut body[..]);
    Ok(Message {
        request,
        body,
        descriptor,
    })
}

/// None once the server has hung up, or the stream's framing may be lost.
fn exchange(input: &mut Input<'_>, mut socket: &UnixStream, message: Message) -> Option<()> {
    let valid = [message.request.into(), VERSION, message.body.len() as u32];
    let mut header = valid;
    if input.one_in(16) {
        input.spoil(&mut header);
    }
    let parts = [header.as_bytes(), &message.body];
    let sent = socket.send_with_fds(&parts, message.descriptor.as_slice());
    sent.ok().filter(|_| header == valid)?;

    // Some messages have a reply. This one always does, and so shows where they end.
    let last = [GET_QUEUE_NUM.into(), VERSION, 0];
    socket.send_with_fds(&[last.as_bytes()], &[]).ok()?;
    loop {
        socket.read_exact(header.as_mut_bytes()).ok()?;
        socket.read_exact(&mut vec![0; header[2] as usize]).ok()?;
        if header[0] == last[0] {
            return Some(());
        }
    }
}
