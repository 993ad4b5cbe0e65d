//! A VMM that fails takes down only its own device.

use std::fs::{self, File};
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use pvrdma_driver::abi::command::{Command, CreateCq};
use pvrdma_driver::abi::{PAGE_SIZE, Status};
use pvrdma_driver::link::{Link, MemoryChange, VfioUser, VhostUser};
use pvrdma_driver::{Memory, Mr, Node, Placement, RecvWr, SendWr, pattern, wait_for};
use pvrdma_testkit::{Objects, expect_errno};
use pvrdmad::config::Transport;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryRegion, GuestRegionMmap};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use crate::{Scene, TRANSPORTS, boot_culprit, connect_impatiently, run};

const MESSAGE_SIZE: usize = 1 << 20;
const HUGE_PAGE: u64 = 2 << 20;

/// After `fault`, a peer's writes end in an error, others work, and a new VMM is served.
fn expect_containment(
    transport: Transport,
    fault: impl FnOnce(&mut Scene) -> Result<()>,
) -> Result<Scene> {
    let mut scene = Scene::new(transport)?;
    let (culprit, peer) = (&mut scene.culprit, &mut scene.bystanders[0]);
    let qp = connect_impatiently(peer, culprit)?;
    let (_, from) = peer.registered(MESSAGE_SIZE, Placement::Scattered)?;
    let (_, into) = culprit.registered(MESSAGE_SIZE, Placement::Scattered)?;
    let write = SendWr::write(from.sge(0, MESSAGE_SIZE), into.remote(0));
    assert_eq!(run(peer, qp, write)?, Status::SUCCESS);

    fault(&mut scene)?;
    let failure = wait_for("an error completion", || {
        let status = run(&mut scene.bystanders[0], qp, write).expect("a completion");
        Ok((status != Status::SUCCESS).then_some(status))
    })?;
    assert_eq!(failure, Status::RETRIES_EXCEEDED);
    scene.expect_bystanders_work()?;
    wait_for("the VMM's objects to be freed", || {
        let objects = scene.daemon.status(0).expect("a status").objects;
        Ok((objects == Objects::default()).then_some(()))
    })?;
    (scene.culprit, scene.socket) = boot_culprit(&scene.daemon, transport)?;
    scene.expect_all_work()?;
    Ok(scene)
}

/// After this the test must not touch that RAM either.
fn shrink_ram(node: &mut Node) -> Result<()> {
    let mapping = node.guest.memory().mapping(Memory::BOOT_REGION)?;
    Ok(mapping
        .file_offset()
        .context("no file")?
        .file()
        .set_len(0)?)
}

/// Shares `size` bytes of a huge-page file, empties it, and has the device read there. The host
/// needs no free huge pages for this, since none is ever touched.
fn lose_huge_pages(node: &mut Node, transport: Transport, size: u64) -> Result<()> {
    const START: u64 = 1 << 40;
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_HUGETLB | MFdFlags::MFD_HUGE_2MB;
    let file = File::from(memfd_create("huge-ram", flags).context("no hugetlbfs")?);
    file.set_len(size.next_multiple_of(HUGE_PAGE))?;
    let backing = Some(FileOffset::new(file.try_clone()?, 0));
    let region = GuestRegionMmap::from_range(GuestAddress(START), size as usize, backing)?;
    let ram = node.guest.ram().clone();
    let link: &mut dyn Link = match transport {
        Transport::VhostUser => node.guest.link::<VhostUser>().context("another link")?,
        Transport::VfioUser => node.guest.link::<VfioUser>().context("another link")?,
    };
    link.change_memory(MemoryChange::Plugged(&region))?;
    file.set_len(0)?;
    let request = CreateCq {
        pdir_dma: START + size - PAGE_SIZE,
        ctx_handle: node.context.handle,
        cqe: 2,
        nchunks: 2,
        reserved: 0,
    };
    let outcome = link.command(&ram, Command::CREATE_CQ, request.as_bytes(), &mut []);
    // The device reads zeros there, and its refusal races with its hanging up.
    if !matches!(outcome, Err(pvrdma_driver::Error::Disconnected)) {
        expect_errno(outcome, libc::EFAULT);
    }
    Ok(())
}

#[test]
fn vmm_is_killed() -> Result<()> {
    for transport in TRANSPORTS {
        expect_containment(transport, |scene| {
            Ok(scene.socket.shutdown(Shutdown::Both)?)
        })?;
    }
    Ok(())
}

#[test]
fn vmm_shrinks_its_memory_file() -> Result<()> {
    for transport in TRANSPORTS {
        let scene = expect_containment(transport, |scene| shrink_ram(&mut scene.culprit))?;
        let log = scene.daemon.log();
        assert_eq!(log.matches("its memory is gone").count(), 1, "{log}");
    }
    Ok(())
}

/// Cuts off the end of the culprit's RAM, from the last page of a new region that holds `bytes`.
fn region_with_a_hole(node: &mut Node, bytes: &[u8]) -> Result<Mr> {
    let (buffer, mr) = node.registered(bytes.len(), Placement::Adjacent)?;
    node.guest.write(&buffer, 0, bytes)?;
    let mapping = node.guest.memory().mapping(Memory::BOOT_REGION)?;
    let end = buffer.physical(bytes.len() - 1) / PAGE_SIZE * PAGE_SIZE - mapping.start_addr().0;
    mapping
        .file_offset()
        .context("no file")?
        .file()
        .set_len(end)?;
    Ok(mr)
}

#[test]
fn no_request_succeeds_with_memory_that_is_gone() -> Result<()> {
    const LAST: usize = MESSAGE_SIZE - 8;
    let requests: [fn(Mr, Mr) -> SendWr<'static>; 5] = [
        |own, lost| SendWr::write(own.sge(0, MESSAGE_SIZE), lost.remote(0)),
        |own, lost| SendWr::write(own.sge(0, 8), lost.remote(LAST)),
        |own, lost| SendWr::read(own.sge(0, MESSAGE_SIZE), lost.remote(0)),
        |own, lost| SendWr::read(own.sge(0, 8), lost.remote(LAST)),
        |own, lost| SendWr::fetch_add(own.sge(0, 8), lost.remote(LAST), 1),
    ];
    for transport in TRANSPORTS {
        for request in requests {
            let mut scene = Scene::new(transport)?;
            let (culprit, peer) = (&mut scene.culprit, &mut scene.bystanders[0]);
            let qp = connect_impatiently(peer, culprit)?;
            let (_, own) = peer.registered(MESSAGE_SIZE, Placement::Adjacent)?;
            let lost = region_with_a_hole(culprit, &pattern(1, MESSAGE_SIZE))?;
            // The rest are for pages that the file still has.
            let intact = SendWr::read(own.sge(0, 8), lost.remote(0));
            peer.guest
                .post_sends(qp, [request(own, lost), intact, intact])?;
            for expected in [Status::RETRIES_EXCEEDED, Status::FLUSHED, Status::FLUSHED] {
                assert_eq!(peer.guest.wait_completion(peer.cq)?.status, expected);
            }
        }
    }
    Ok(())
}

#[test]
fn no_message_arrives_from_memory_that_is_gone() -> Result<()> {
    for len in [8, MESSAGE_SIZE] {
        let mut scene = Scene::new(Transport::VhostUser)?;
        let (culprit, peer) = (&mut scene.culprit, &mut scene.bystanders[0]);
        let (sender, receiver) = culprit.pair_with(peer, |config| config)?;
        let (_, into) = peer.registered(MESSAGE_SIZE, Placement::Adjacent)?;
        peer.guest
            .post_recv(receiver, RecvWr::new(into.sge(0, len)))?;
        let lost = region_with_a_hole(culprit, &pattern(1, MESSAGE_SIZE))?;
        culprit
            .guest
            .post_send(sender, SendWr::send(lost.sge(MESSAGE_SIZE - len, len)))?;
        wait_for("the VMM to be dropped", || {
            Ok(scene
                .daemon
                .log()
                .contains("its memory is gone")
                .then_some(()))
        })?;
        assert_eq!(peer.guest.poll(peer.cq)?, None);
    }
    Ok(())
}

#[test]
fn core_dump_would_leave_out_guest_ram() -> Result<()> {
    for transport in TRANSPORTS {
        let scene = Scene::new(transport)?;
        let smaps = fs::read_to_string(scene.daemon.proc_path("smaps"))?;
        let flags = smaps
            .lines()
            .filter_map(|line| line.strip_prefix("VmFlags:"));
        let shared = Vec::from_iter(flags.filter(|flags| flags.contains(" sh")));
        assert!(
            shared.len() >= 3,
            "each of three guests has RAM: {shared:?}"
        );
        assert!(
            shared.iter().all(|flags| flags.contains(" dd")),
            "{shared:?}"
        );
    }
    Ok(())
}

#[test]
fn vmm_shrinks_a_file_of_huge_pages() -> Result<()> {
    for transport in TRANSPORTS {
        for size in [2 * HUGE_PAGE, HUGE_PAGE + PAGE_SIZE] {
            let fault = |scene: &mut Scene| lose_huge_pages(&mut scene.culprit, transport, size);
            let Scene { daemon, .. } = expect_containment(transport, fault)?;
            let log = daemon.log();
            assert_eq!(log.matches("its memory is gone").count(), 1, "{log}");
            assert!(!fs::read_to_string(daemon.proc_path("maps"))?.contains("huge-ram"));
        }
    }
    Ok(())
}

#[test]
fn vmm_sends_noise() -> Result<()> {
    for transport in TRANSPORTS {
        expect_containment(transport, |scene| {
            Ok(scene.socket.write_all(&[0xa5; 64])?)
        })?;
    }
    Ok(())
}

#[test]
fn vmm_stalls_in_mid_message() -> Result<()> {
    let set_features = [2u32, 1, 8];
    let region_read = [9u32 << 16, 32, 0, 0];
    for (transport, header) in TRANSPORTS
        .into_iter()
        .zip([&set_features[..], &region_read])
    {
        for cut in [5, size_of_val(header)] {
            let mut scene = Scene::new(transport)?;
            scene.socket.write_all(&header.as_bytes()[..cut])?;
            scene.expect_bystanders_work()?;
            assert_eq!(scene.daemon.status(0)?.state, "running");
            assert!(scene.daemon.process.stop(Signal::SIGTERM)?.success());
        }
    }
    Ok(())
}

/// The parser is a dependency's, so it has no fuzz target. Each message is well framed.
#[test]
fn vmm_sends_senseless_vhost_user_requests() -> Result<()> {
    const VERSION_1: u32 = 1;
    const WORDS: [u64; 8] = [0, 1, 2, 1 << 12, 1 << 30, 1 << 32 | 1, !0xfff, u64::MAX];
    let mut scene = Scene::new(Transport::VhostUser)?;
    let mut random = fastrand::Rng::with_seed(1);
    let file = tempfile::tempfile()?;
    file.set_len(1 << 12)?;
    for request in 0..48 {
        for words in [0, 1, 1, 1, 2, 3, 5, 5] {
            let body: Vec<u64> = (0..words).map(|_| WORDS[random.usize(..8)]).collect();
            let header = [request, VERSION_1, 8 * words];
            let fds = &[file.as_raw_fd()][..random.usize(..2)];
            scene
                .socket
                .send_with_fds(&[header.as_bytes(), body.as_bytes()], fds)?;
            scene.socket.shutdown(Shutdown::Write)?;
            (scene.culprit, scene.socket) = boot_culprit(&scene.daemon, Transport::VhostUser)?;
        }
    }
    scene.expect_all_work()
}
