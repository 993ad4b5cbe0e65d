//! The socket: framing, descriptors, the memory map, and VMMs that get them wrong.

use std::fs::{self, File};
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::eventfd::EventFd;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use pvrdma_driver::abi::vfio_user::{
    DmaMap, Header, IRQ_MSIX, IrqAction, MessageFlags, Permissions, REGION_CONFIG, RegionAccess,
    Request, SetIrqs,
};
use pvrdma_driver::abi::{PAGE_SIZE, pci};
use pvrdma_driver::link::VfioClient;
use pvrdma_driver::{Error, FULL_ACCESS, Node, TIMEOUT, wait_for};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::holdings::Holdings;
use zerocopy::{FromBytes, IntoBytes};

use crate::{STOCK, boot, expect_health, link, node_on};

/// An address far from the guest's own RAM.
const SPARE: u64 = 1 << 40;

#[track_caller]
fn expect_errno(outcome: pvrdma_driver::Result<()>, errno: i32) {
    match outcome {
        Err(Error::Io(error)) => assert_eq!(error.raw_os_error(), Some(errno)),
        other => panic!("expected errno {errno}, got {other:?}"),
    }
}

fn message(request: Request, flags: MessageFlags, body: &[u8]) -> Vec<u8> {
    let header = Header {
        request,
        flags,
        size: (size_of::<Header>() + body.len()) as u32,
        ..Default::default()
    };
    [header.as_bytes(), body].concat()
}

fn send(socket: &UnixStream, bytes: &[u8], fds: &[RawFd]) -> Result<()> {
    let (parts, rights) = ([IoSlice::new(bytes)], [ControlMessage::ScmRights(fds)]);
    sendmsg::<()>(socket.as_raw_fd(), &parts, &rights, MsgFlags::empty(), None)?;
    Ok(())
}

fn file_of(pages: u64) -> Result<File> {
    let file = tempfile::tempfile()?;
    file.set_len(pages * PAGE_SIZE)?;
    Ok(file)
}

/// Maps `count` pages of a file from page `first`, at the same distance from [`SPARE`].
fn piece(first: u64, count: u64) -> DmaMap {
    DmaMap {
        argsz: size_of::<DmaMap>() as u32,
        permissions: Permissions::all(),
        file_offset: first * PAGE_SIZE,
        address: SPARE + first * PAGE_SIZE,
        size: count * PAGE_SIZE,
    }
}

fn map(node: &mut Node, range: DmaMap, file: &impl AsRawFd) -> pvrdma_driver::Result<()> {
    let client = &mut link(node).client;
    client.call(Request::DMA_MAP, &range, &[file.as_raw_fd()])
}

fn unmap(node: &mut Node, range: DmaMap) -> pvrdma_driver::Result<()> {
    link(node).client.unmap(range.address, range.size)
}

/// Which of the first four pages from [`SPARE`] the device can reach.
fn reachable(node: &mut Node) -> [bool; 4] {
    [0, 1, 2, 3].map(|page| {
        let (guest, pages) = (&mut node.guest, [SPARE + page * PAGE_SIZE]);
        match guest.register_pages(node.pd, &pages, 0, PAGE_SIZE, FULL_ACCESS) {
            Ok(_) => true,
            Err(Error::Refused { errno, .. }) if errno == libc::EFAULT => false,
            Err(error) => panic!("{error}"),
        }
    })
}

fn open_fds(daemon: &Daemon) -> io::Result<usize> {
    Ok(Holdings::of(daemon)?.descriptors)
}

#[test]
fn ram_comes_and_goes_in_pieces() -> Result<()> {
    let ((_daemon, mut node), file) = (boot()?, file_of(4)?);
    let read_only = DmaMap {
        permissions: Permissions::READ,
        ..piece(3, 1)
    };
    for range in [piece(0, 1), piece(1, 2), read_only] {
        map(&mut node, range, &file)?;
    }
    assert_eq!(reachable(&mut node), [true, true, true, false]);
    expect_errno(unmap(&mut node, piece(0, 2)), libc::EINVAL);
    unmap(&mut node, read_only)?;
    unmap(&mut node, piece(1, 2))?;
    assert_eq!(reachable(&mut node), [true, false, false, false]);
    map(&mut node, piece(2, 2), &file)?;
    assert_eq!(reachable(&mut node), [true, false, true, true]);
    unmap(&mut node, piece(0, 4))?;
    assert_eq!(reachable(&mut node), [false; 4]);
    Ok(())
}

/// No page is touched, so the host need not have reserved any.
#[test]
fn ram_may_start_and_end_within_a_huge_page() -> Result<()> {
    let (daemon, mut node) = boot()?;
    let file = File::from(memfd_create("huge-ram", MFdFlags::MFD_HUGETLB)?);
    file.set_len(1 << 30)?;
    map(&mut node, piece(0, 1), &file)?;
    map(&mut node, piece(2, 1), &file)?;
    assert_eq!(reachable(&mut node), [true, false, true, false]);
    unmap(&mut node, piece(0, 4))?;
    assert!(!fs::read_to_string(daemon.proc_path("maps"))?.contains("huge-ram"));
    Ok(())
}

#[test]
fn bad_ranges_are_refused() -> Result<()> {
    let ((_daemon, mut node), file) = (boot()?, file_of(4)?);
    map(&mut node, piece(0, 1), &file)?;
    let wraps = DmaMap {
        address: PAGE_SIZE.wrapping_neg(),
        ..piece(1, 2)
    };
    let misaligned = DmaMap {
        address: SPARE + PAGE_SIZE + 1,
        ..piece(1, 1)
    };
    for range in [piece(0, 2), piece(1, 4), piece(1, 0), wraps, misaligned] {
        expect_errno(map(&mut node, range, &file), libc::EINVAL);
    }
    expect_errno(map(&mut node, piece(1, 1), &EventFd::new()?), libc::EINVAL);
    assert_eq!(reachable(&mut node), [true, false, false, false]);
    Ok(())
}

#[test]
fn ranges_are_bounded_in_number() -> Result<()> {
    let ((daemon, mut node), file) = (boot()?, file_of(600)?);
    // The guest's RAM is one of 512.
    (0..511).try_for_each(|page| map(&mut node, piece(page, 1), &file))?;
    expect_errno(map(&mut node, piece(511, 1), &file), libc::EINVAL);
    daemon.await_log("512 ranges are mapped already")?;
    expect_health(&mut node).map(drop)
}

#[test]
fn refused_requests_keep_the_framing_and_leak_nothing() -> Result<()> {
    let ((daemon, mut node), file) = (boot()?, file_of(1)?);
    let (before, fds) = (open_fds(&daemon)?, [file.as_raw_fd(); 2]);
    let access = |region, offset, count| {
        let access = RegionAccess {
            offset,
            region,
            count,
        };
        access.as_bytes().to_vec()
    };
    let client = &mut link(&mut node).client;
    expect_errno(client.call(Request(99), &[7u8; 999], &fds), libc::ENOTSUP);
    for (request, body) in [
        (Request::DMA_MAP, vec![0; 8]),
        (Request::REGION_READ, access(REGION_CONFIG, 253, 4)),
        (Request::REGION_READ, access(REGION_CONFIG, u64::MAX, 4)),
        (Request::REGION_READ, access(pci::BAR_DOORBELLS, 0, 1 << 20)),
        (Request::REGION_READ, access(99, 0, 4)),
        (Request::REGION_WRITE, access(pci::BAR_REGISTERS, 0, 4)),
        (Request::SET_IRQS, vector(2, 2).as_bytes().to_vec()),
        (Request::SET_IRQS, vector(0, 1).as_bytes().to_vec()),
    ] {
        expect_errno(client.call(request, &body[..], &fds), libc::EINVAL);
    }
    assert_eq!(client.read(pci::BAR_DOORBELLS, 0)?, 0);
    assert_eq!(open_fds(&daemon)?, before);
    expect_health(&mut node).map(drop)
}

fn vector(start: u32, count: u32) -> SetIrqs {
    SetIrqs {
        argsz: size_of::<SetIrqs>() as u32,
        action: IrqAction::TRIGGER | IrqAction::EVENTFDS,
        index: IRQ_MSIX,
        start,
        count,
    }
}

#[test]
fn eventfd_cannot_block_the_device_and_can_be_taken_back() -> Result<()> {
    let ((daemon, mut node), eventfd) = (boot()?, EventFd::new()?);
    let (client, request) = (&mut link(&mut node).client, vector(1, 1));
    client.call::<()>(Request::SET_IRQS, &request, &[eventfd.as_raw_fd()])?;
    let flags = OFlag::from_bits_retain(fcntl(&eventfd, FcntlArg::F_GETFL)?);
    assert!(flags.contains(OFlag::O_NONBLOCK));
    let before = open_fds(&daemon)?;
    client.call::<()>(Request::SET_IRQS, &request, &[])?;
    assert_eq!(open_fds(&daemon)?, before - 1);
    Ok(())
}

#[test]
fn descriptors_stay_with_their_messages_however_the_stream_is_cut() -> Result<()> {
    let ((_daemon, mut node), file) = (boot()?, file_of(4)?);
    let posted = |page| {
        let range = piece(page, 1);
        message(Request::DMA_MAP, MessageFlags::NO_REPLY, range.as_bytes())
    };
    for cut in 1..posted(0).len() {
        let (mut socket, split) = (link(&mut node).client.socket(), posted(1));
        socket.write_all(&posted(0))?;
        send(socket, &split[..cut], &[file.as_raw_fd()])?;
        socket.write_all(&[&split[cut..], &posted(2)].concat())?;
        send(socket, &posted(3), &[file.as_raw_fd()])?;
        assert_eq!(reachable(&mut node), [false, true, false, true]);
        unmap(&mut node, piece(0, 4))?;
    }
    Ok(())
}

#[test]
fn malformed_message_drops_only_its_vmm() -> Result<()> {
    let daemon = Daemon::with_devices(&[STOCK, STOCK], &[])?;
    let (mut bystander, file) = (node_on(&daemon, 1)?, file_of(1)?);
    let before = open_fds(&daemon)?;
    let reset = message(Request::RESET, MessageFlags::empty(), &[]);
    let sized = |size| {
        let header = Header::read_from_bytes(&reset).expect("it has no body");
        Header { size, ..header }.as_bytes().to_vec()
    };
    let reply = message(Request::RESET, MessageFlags::REPLY, &[]);
    let newer = message(Request::VERSION, MessageFlags::empty(), &[1, 0, 0, 0]);
    let cases = [
        (true, sized(15), 0),
        (true, sized(u32::MAX), 1),
        (true, reply, 0),
        (true, reset.clone(), 64),
        (false, reset.clone(), 0),
        (false, newer, 0),
    ];
    for (count, (negotiates, bytes, fds)) in (1..).zip(cases) {
        let mut socket = UnixStream::connect(daemon.socket(0))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        if negotiates {
            VfioClient::new(socket.try_clone()?)?;
        }
        send(&socket, &bytes, &vec![file.as_raw_fd(); fds])?;
        socket.read_to_end(&mut Vec::new())?;
        wait_for("the daemon's complaint", || {
            Ok((daemon.log().matches("dropped the VMM").count() == count).then_some(()))
        })?;
        assert_eq!(open_fds(&daemon)?, before);
        expect_health(&mut bystander)?;
    }
    expect_health(&mut node_on(&daemon, 0)?).map(drop)
}

#[test]
fn signal_ends_the_daemon_while_a_vmm_is_attached() -> Result<()> {
    let (mut daemon, mut node) = boot()?;
    assert_eq!(daemon.process.stop(Signal::SIGTERM)?.code(), Some(0));
    assert!(matches!(node.guest.query_port(), Err(Error::Disconnected)));
    Ok(())
}
