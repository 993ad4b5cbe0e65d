//! MRs that are listed in chunks, and so may be larger than a page directory can list.

use anyhow::Result;
use libc::{EFAULT, EINVAL, ENOMEM};
use pvrdma_driver::abi::command::{Command, CreateMr};
use pvrdma_driver::abi::{PAGE_SIZE, Status};
use pvrdma_driver::{FULL_ACCESS, Mr, Placement, SendWr};

use crate::end::{End, PAGE, expect_health, pair};
use crate::expect_errno;

cases! {
    all_of_64_gibibytes_is_one_region [Device, AllVerbs],
    messages_cross_chunks_of_both_kinds [Device, AllVerbs],
    other_commands_run_during_a_registration [Device, AllVerbs],
    bad_listings_are_refused [Device, AllVerbs],
}

const GIB: u64 = 1 << 30;
const CHUNK: u64 = 2 << 20;
const START: u64 = 0x5000_0000_0000;

/// Writes 8 KiB at `offset` of `mr` and reads them back. `page` says where they must have gone.
#[track_caller]
fn round_trip(
    a: &mut End,
    b: &mut End,
    (mr, page): (Mr, impl Fn(u64) -> u64),
    offset: u64,
) -> Result<()> {
    const LEN: usize = 2 * PAGE;
    let ((qa, _), (from, bytes), into) = (pair(a, b)?, a.source(LEN)?, a.area(LEN)?);
    let place = mr.remote(offset as usize);
    a.run(qa, SendWr::write(from.sge(0, LEN), place), Status::SUCCESS);
    a.run(qa, SendWr::read(into.sge(0, LEN), place), Status::SUCCESS);
    a.expect_bytes(into, &[(0, &bytes)]);
    for (at, byte) in (mr.address % PAGE_SIZE + offset..).zip(bytes) {
        let (address, mut found) = (page(at / PAGE_SIZE) + at % PAGE_SIZE, [0]);
        b.guest().ram().span(address, 1)?.read_bytes(&mut found);
        assert_eq!(found, [byte], "at {at:#x}");
    }
    Ok(())
}

fn all_of_64_gibibytes_is_one_region(a: &mut End, b: &mut End) -> Result<()> {
    const SIZE: u64 = 64 * GIB;
    let (pd, guest) = (b.pd, b.guest());
    let ram = guest.plug(SIZE)?.0;
    // The huge pages are in reverse order.
    let page = |n: u64| ram + SIZE - CHUNK - n / 512 * CHUNK + n % 512 * PAGE_SIZE;
    let listing = guest.list_huge_pages(START, SIZE, |chunk| page(chunk * 512))?;
    let mr = guest.register_chunked(pd, &listing, FULL_ACCESS)?;
    for offset in [
        0,
        GIB - 1,
        4 * GIB - 100,
        33 * GIB + 5,
        SIZE - 2 * PAGE_SIZE,
    ] {
        round_trip(a, b, (mr, page), offset)?;
    }
    let ((qa, _), from) = (pair(a, b)?, a.area(8)?);
    let beyond = SendWr::write(from.sge(0, 8), mr.remote(SIZE as usize - 7));
    a.run(qa, beyond, Status::REMOTE_ACCESS);

    // The default quota is twice the guest's RAM.
    let guest = b.guest();
    guest.register_chunked(pd, &listing, FULL_ACCESS)?;
    expect_errno(guest.register_chunked(pd, &listing, FULL_ACCESS), ENOMEM);
    guest.deregister(mr)?;
    guest.register_chunked(pd, &listing, FULL_ACCESS)?;
    Ok(())
}

fn messages_cross_chunks_of_both_kinds(a: &mut End, b: &mut End) -> Result<()> {
    let (pd, guest) = (b.pd, b.guest());
    let placements = [Placement::Adjacent, Placement::Scattered];
    let [adjacent, scattered] = placements.map(|how| guest.alloc(5 * CHUNK as usize, how));
    let buffers = [adjacent?, scattered?];
    for (first_kind, lead) in [(0, 0), (1, 0), (0, 511), (1, 511), (0, 37), (1, 37)] {
        let page =
            |n: u64| buffers[((n + lead) / 512 + first_kind) as usize % 2].pages()[n as usize];
        let (start, length) = (START + lead * PAGE_SIZE + 100, 3 * CHUNK + 5000);
        let listing = b.guest().list_chunks(start, length, page)?;
        let mr = b.guest().register_chunked(pd, &listing, FULL_ACCESS)?;
        let second = CHUNK - start % CHUNK;
        for offset in [
            0,
            second + CHUNK - 3000,
            second + 2 * CHUNK - 5000,
            length - 2 * PAGE_SIZE,
        ] {
            round_trip(a, b, (mr, page), offset)?;
        }
    }
    Ok(())
}

fn other_commands_run_during_a_registration(a: &mut End, b: &mut End) -> Result<()> {
    let (pd, guest) = (b.pd, b.guest());
    let buffer = guest.alloc(CHUNK as usize, Placement::Scattered)?;
    let page = |n: u64| buffer.pages()[n as usize % 512];
    let listing = guest.list_chunks(START, GIB + PAGE_SIZE, page)?;
    let mr = guest.begin_chunked(pd, &listing, FULL_ACCESS)?;
    let mut steps = 0;
    while !b.guest().load_mr(mr)? {
        let ((qa, _), from) = (pair(a, b)?, a.area(8)?);
        let too_early = SendWr::write(from.sge(0, 8), mr.remote(0));
        a.run(qa, too_early, Status::REMOTE_ACCESS);
        steps += 1;
    }
    assert!(steps >= 4, "1 GiB of small pages took only {steps} steps");
    expect_errno(b.guest().load_mr(mr), EINVAL);
    round_trip(a, b, (mr, page), GIB - PAGE_SIZE)
}

fn bad_listings_are_refused(a: &mut End, b: &mut End) -> Result<()> {
    let (pd, guest) = (b.pd, b.guest());
    let ram = guest.plug(CHUNK)?.0;
    let listing = guest.list_huge_pages(START, CHUNK, |_| ram)?;
    let spoilers: [(_, fn(&mut CreateMr)); 6] = [
        (EINVAL, |mr| mr.length = 0),
        (EINVAL, |mr| mr.length = u64::MAX),
        (EINVAL, |mr| mr.length = 1 << 60),
        (ENOMEM, |mr| mr.length = 1 << 45),
        (EINVAL, |mr| mr.nchunks = 512),
        (EINVAL, |mr| mr.pdir_dma += 8),
    ];
    for (errno, spoil) in spoilers {
        let mut request = listing.request(pd, FULL_ACCESS);
        spoil(&mut request);
        expect_errno(guest.command::<()>(Command::CREATE_MR, &request), errno);
    }
    let last = 0u64.wrapping_sub(PAGE_SIZE);
    for (errno, first) in [(EFAULT, ram + PAGE_SIZE), (EINVAL, ram + 8), (EFAULT, last)] {
        let listing = guest.list_huge_pages(START, CHUNK, |_| first)?;
        expect_errno(guest.register_chunked(pd, &listing, FULL_ACCESS), errno);
    }
    let with_a_hole = guest.list_chunks(START, CHUNK, |n| if n == 300 { 0 } else { ram })?;
    let refused = guest.register_chunked(pd, &with_a_hole, FULL_ACCESS);
    expect_errno(refused, EFAULT);
    guest.register_chunked(pd, &listing, FULL_ACCESS)?;
    expect_health(a, b)
}
