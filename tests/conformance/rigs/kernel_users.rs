//! What the adapter adds to a kernel's DMA MR and fast MRs. The conformance cases have the rest.

use std::os::unix::fs::FileExt;

use anyhow::{Context as _, Result};
use pvrdma_conformance::end::{End, PAGE, pair, usual};
use pvrdma_conformance::endpoint::GuestEndpoint;
use pvrdma_driver::abi::{Access, FastRegisterOperands, Gid, PAGE_SIZE, Status};
use pvrdma_driver::link::{Link, MemoryChange, VhostUser};
use pvrdma_driver::{
    Context, FULL_ACCESS, FastMr, Guest, Mr, Node, Placement, RecvWr, SendWr, numbered_gid,
};
use pvrdma_testkit::{Daemon, expect_errno};
use vm_memory::{Bytes, MemoryRegionAddress};

use super::host_limits::{Check, HUGE, START, with_huge_pages};
use super::restarts::is_marked;
use pvrdma_conformance::cases::SMALL_RAM;

#[rustfmt::skip]
pub const CHECKS: &[(&str, Check)] = &[
    ("fast_mr_opens_only_its_bytes", fast_mr_opens_only_its_bytes),
    ("pieces_of_huge_pages_bounce", pieces_of_huge_pages_bounce),
    ("dma_mr_follows_the_memory_map", dma_mr_follows_the_memory_map),
    ("dirty_log_has_only_what_was_exposed", dirty_log_has_only_what_was_exposed),
    ("all_ram_counts_against_the_quota", all_ram_counts_against_the_quota),
];

/// A guest's kernel, and its DMA MR.
pub fn kernel(daemon: &Daemon, device: usize, gid: Gid) -> Result<(End, Mr)> {
    let mut node = Node::new(Guest::connect(daemon.socket(device), SMALL_RAM)?, gid)?;
    node.context = Context::KERNEL;
    let mut end = End::new(Box::new(GuestEndpoint::new(node, None)))?;
    let pd = end.pd;
    let dma = end.guest().create_dma_mr(pd, Access::LOCAL_WRITE)?;
    Ok((end, dma))
}

/// The DMA MR is the second's.
fn kernels() -> Result<(Daemon, End, End, Mr)> {
    let daemon = Daemon::start(2, &["--backend=verbs"])?;
    let (a, _) = kernel(&daemon, 0, numbered_gid(0))?;
    let (b, dma) = kernel(&daemon, 1, numbered_gid(1))?;
    Ok((daemon, a, b, dma))
}

/// Prepares a registration as Linux does, whose address is the first byte's physical one.
pub fn map(
    end: &mut End,
    fast: &mut FastMr,
    pages: &[u64],
    skip: u64,
    length: u32,
) -> Result<FastRegisterOperands> {
    let directory = end.guest().memory().directory(pages)?;
    let rkey = fast.mr.rkey & !0xff | fast.mr.rkey.wrapping_add(1) & 0xff;
    (fast.mr.lkey, fast.mr.rkey, fast.mr.address) = (rkey, rkey, pages[0] + skip);
    Ok(FastRegisterOperands {
        iova_start: fast.mr.address,
        pl_pdir_dma: directory.physical(0),
        page_shift: PAGE_SIZE.ilog2(),
        page_list_len: pages.len() as u32,
        length,
        access_flags: FULL_ACCESS,
        rkey,
        reserved: 0,
    })
}

pub fn fast_mr(end: &mut End) -> Result<FastMr> {
    let pd = end.pd;
    Ok(end.guest().create_fast_mr(pd, 128)?)
}

fn fast_mr_opens_only_its_bytes(_: &str) -> Result<()> {
    let (_daemon, mut a, mut b, _) = kernels()?;
    let (from, bytes) = a.source(5000)?;
    for (offset, len, status) in [
        (0, 5000, Status::SUCCESS),
        (-1, 1, Status::REMOTE_ACCESS),
        (5000, 1, Status::REMOTE_ACCESS),
    ] {
        let ((qa, qb), mut fast) = (pair(&mut a, &mut b)?, fast_mr(&mut b)?);
        let buffer = b.guest().alloc(2 * PAGE, Placement::Adjacent)?;
        // Each use is posted without waiting for the one before.
        let mut requests = Vec::new();
        for _ in 0..3 {
            let register =
                SendWr::fast_register(map(&mut b, &mut fast, buffer.pages(), 100, 5000)?);
            requests.extend([register, SendWr::local_invalidate(fast.mr.rkey)]);
        }
        b.post_sends(qb, &requests[..5])?;
        (0..5).for_each(|_| _ = b.succeeds(0));
        let mut target = fast.mr;
        target.address = target.address.wrapping_add_signed(offset);
        a.run(
            qa,
            SendWr::write(from.sge(0, len), target.remote(0)),
            status,
        );
        let mut expected = vec![0; 2 * PAGE];
        if status == Status::SUCCESS {
            expected[100..5100].copy_from_slice(&bytes);
        }
        assert!(b.guest().read(&buffer, 0, 2 * PAGE)? == expected);
        b.destroy_qp(qb)?;
    }
    Ok(())
}

fn pieces_of_huge_pages_bounce(_: &str) -> Result<()> {
    with_huge_pages(|file, region| {
        let (_daemon, mut a, mut b, _) = kernels()?;
        let link = b.guest().link::<VhostUser>().context("another link")?;
        link.change_memory(MemoryChange::Plugged(region))?;
        let ((qa, qb), mut fast) = (pair(&mut a, &mut b)?, fast_mr(&mut b)?);
        let ((from, bytes), back) = (a.source(100)?, a.area(PAGE)?);
        let offsets = [HUGE + PAGE_SIZE, 0];
        for offset in offsets {
            region.write_slice(&[7; PAGE], MemoryRegionAddress(offset))?;
        }
        let pages = offsets.map(|offset| START + offset);
        let register = SendWr::fast_register(map(&mut b, &mut fast, &pages, 4000, 200)?);
        b.run(qb, register, Status::SUCCESS);
        let write = SendWr::write(from.sge(0, 100), fast.mr.remote(50));
        a.run(qa, write, Status::SUCCESS);
        let read = SendWr::read(back.sge(0, 200), fast.mr.remote(0));
        a.run(qa, read, Status::SUCCESS);
        b.run(qb, SendWr::local_invalidate(fast.mr.rkey), Status::SUCCESS);

        let mut expected = vec![7; 2 * PAGE];
        expected[4050..4150].copy_from_slice(&bytes);
        a.expect_bytes(back, &[(0, &expected[4000..4200])]);
        let mut found = vec![0; 2 * PAGE];
        for (page, offset) in found.chunks_mut(PAGE).zip(offsets) {
            file.read_exact_at(page, offset)?;
        }
        assert!(found == expected);
        Ok(())
    })
}

fn dma_mr_follows_the_memory_map(_: &str) -> Result<()> {
    let (_daemon, mut a, mut b, dma) = kernels()?;
    let ((qa, qb), (from, bytes)) = (pair(&mut a, &mut b)?, a.source(100)?);
    let region = b.guest().plug(1 << 20)?;
    let buffer = (b.guest().memory()).alloc_in(region, PAGE, Placement::Adjacent)?;
    let receive = |at| RecvWr::new(dma.sge(buffer.physical(at) as usize, 100));
    b.post_recvs(qb, &[receive(0), receive(100)])?;
    a.run(qa, SendWr::send(from.sge(0, 100)), Status::SUCCESS);
    b.succeeds(0);
    let old_ram = b.guest().unplug(region)?;
    a.post(qa, SendWr::send(from.sge(0, 100)))?;
    assert_ne!(a.next_completion(a.cq).status, Status::SUCCESS);
    let mut found = [0; 200];
    buffer.read(&old_ram, 0, &mut found)?;
    assert_eq!((&found[..100], &found[100..]), (&bytes[..], &[0; 100][..]));
    Ok(())
}

fn dirty_log_has_only_what_was_exposed(_: &str) -> Result<()> {
    let (_daemon, mut a, mut b, dma) = kernels()?;
    let ((qa, qb), mut fast) = (pair(&mut a, &mut b)?, fast_mr(&mut b)?);
    let ((from, _), buffer) = (
        a.source(8)?,
        b.guest().alloc(5 * PAGE, Placement::Adjacent)?,
    );
    let page = |index: usize| dma.sge(buffer.pages()[index] as usize, 8);
    let ram = b.guest().ram().clone();
    let link = b.guest().link::<VhostUser>().context("another link")?;
    let log = link.start_dirty_log(&ram)?;
    b.post_recvs(qb, &[RecvWr::new(page(0))])?;
    a.run(qa, SendWr::send(from.sge(0, 8)), Status::SUCCESS);
    b.succeeds(0);
    b.run(qb, SendWr::read(page(1), from.remote(0)), Status::SUCCESS);
    for index in [2, 3] {
        let operands = map(&mut b, &mut fast, &buffer.pages()[index..=index], 0, 8)?;
        b.run(qb, SendWr::fast_register(operands), Status::SUCCESS);
        if index == 2 {
            b.run(qb, SendWr::local_invalidate(fast.mr.rkey), Status::SUCCESS);
        }
    }
    b.guest().pause()?;
    let marks = buffer.pages().iter().map(|&page| is_marked(&log, page));
    assert_eq!(
        marks.collect::<Result<Vec<_>>>()?,
        [true, true, true, true, false]
    );
    Ok(())
}

fn all_ram_counts_against_the_quota(_: &str) -> Result<()> {
    let daemon = Daemon::with_devices(&["max-registered=100MiB"], &["--backend=verbs"])?;
    let (mut end, _) = kernel(&daemon, 0, numbered_gid(0))?;
    end.qp(usual)?;
    end.enter(Context::KERNEL)?;
    let pd = end.pd;
    end.guest().create_dma_mr(pd, Access::LOCAL_WRITE)?;
    expect_errno(end.qp(usual), libc::ENOMEM);
    daemon.await_log("max-registered")
}
