//! What a VMM does to a guest: pause, reset, and changes of memory.

use anyhow::Result;
use pvrdma_driver::abi::Status;
use pvrdma_driver::{FULL_ACCESS, Guest, Payload, Placement, SendWr, pattern};

use crate::end::{End, PAGE, expect_delivery, expect_health, impatient, pair, pair_with, usual};
use crate::expect_errno;
use crate::witness::Objects;

cases! {
    paused_guest_is_left_alone_then_carries_on [Device, Freeze],
    paused_sender_carries_on [Device, Freeze],
    pauses_under_load_lose_nothing [Device, Freeze],
    impatient_peer_gives_up_on_a_paused_guest [Device, Freeze],
    reset_frees_everything [Device, OwnDaemon],
    reset_of_a_paused_guest_frees_everything [Device, OwnDaemon],
    unloading_the_driver_frees_everything [Device, OwnDaemon],
    loading_a_driver_frees_everything [Device, OwnDaemon],
    plugged_memory_is_usable [Device],
    unplugged_memory_is_out_of_reach [Device],
}

fn paused_guest_is_left_alone_then_carries_on(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, qb), cq) = (pair(a, b)?, b.cq);
    let ((from, bytes), into) = (a.source(100)?, b.area(100)?);
    b.receive(qb, into, 1)?;
    b.arm(cq, false)?;
    b.guest().pause()?;
    a.post(qa, SendWr::send(from.sge(0, 100)))?;
    a.expect_no_completion();
    b.expect_untouched(into);

    b.guest().resume()?;
    a.succeeds(0);
    assert_eq!(b.expect_notification(), cq);
    b.succeeds(1);
    b.expect_bytes(into, &[(0, &bytes)]);
    expect_delivery((b, qb), (a, qa))
}

fn paused_sender_carries_on(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, qb), into) = (pair(a, b)?, b.area(8)?);
    a.post(qa, SendWr::send(Payload::EMPTY))?;
    a.expect_no_completion();
    a.guest().pause()?;
    b.receive(qb, into, 1)?;
    b.expect_no_completion();
    a.guest().resume()?;
    a.succeeds(0);
    b.succeeds(1);
    Ok(())
}

fn pauses_under_load_lose_nothing(a: &mut End, b: &mut End) -> Result<()> {
    const SIZE: usize = 64 * PAGE;
    let (qa, qb) = pair(a, b)?;
    let ((from, bytes), into) = (a.source(SIZE)?, b.area(SIZE)?);
    for round in 0..4 {
        b.wipe(into)?;
        (0..64).try_for_each(|id| b.receive(qb, into, id))?;
        (0..64).try_for_each(|id| a.post(qa, SendWr::send(from.sge(0, SIZE)).id(id)))?;
        let paused = if round % 2 == 0 { &mut *a } else { &mut *b };
        paused.guest().pause()?;
        paused.guest().resume()?;
        for id in 0..64 {
            a.succeeds(id);
            assert_eq!(b.succeeds(id).byte_len as usize, SIZE);
        }
        b.expect_bytes(into, &[(0, &bytes)]);
    }
    Ok(())
}

fn impatient_peer_gives_up_on_a_paused_guest(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, _) = pair_with(a, b, usual, impatient)?;
    let ((from, _), into) = (a.source(8)?, b.area(8)?);
    b.guest().pause()?;
    a.run(
        qa,
        SendWr::write(from.sge(0, 8), into.remote(0)),
        Status::RETRIES_EXCEEDED,
    );
    b.guest().resume()?;
    expect_health(a, b)?;
    b.expect_untouched(into);
    Ok(())
}

/// Checks that `wipe_out` leaves `b` with no objects and out of reach, and that it can start anew.
fn frees_everything(
    a: &mut End,
    b: &mut End,
    wipe_out: fn(&mut Guest) -> pvrdma_driver::Result<()>,
) -> Result<()> {
    let (qa, _) = pair_with(a, b, usual, impatient)?;
    let ((from, _), into) = (a.source(8)?, b.area(8)?);
    wipe_out(b.guest())?;
    a.run(
        qa,
        SendWr::write(from.sge(0, 8), into.remote(0)),
        Status::RETRIES_EXCEEDED,
    );
    b.expect_untouched(into);
    assert_eq!(b.objects()?, Objects::default());
    b.guest().load_driver()?;
    b.reopen()?;
    expect_health(a, b)
}

fn reset_frees_everything(a: &mut End, b: &mut End) -> Result<()> {
    frees_everything(a, b, Guest::reset_machine)
}

fn reset_of_a_paused_guest_frees_everything(a: &mut End, b: &mut End) -> Result<()> {
    frees_everything(a, b, |guest| {
        guest.pause()?;
        guest.reset_machine()
    })
}

fn unloading_the_driver_frees_everything(a: &mut End, b: &mut End) -> Result<()> {
    frees_everything(a, b, Guest::unload_driver)
}

/// As after a kexec, which resets nothing.
fn loading_a_driver_frees_everything(a: &mut End, b: &mut End) -> Result<()> {
    frees_everything(a, b, Guest::load_driver)
}

fn plugged_memory_is_usable(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, qb), pd) = (pair(a, b)?, b.pd);
    let (from, bytes) = a.source(3 * PAGE)?;
    let guest = b.guest();
    let region = guest.plug(1 << 20)?;
    let buffer = guest
        .memory()
        .alloc_in(region, from.len, Placement::Scattered)?;
    let mr = guest.register(pd, &buffer, FULL_ACCESS)?;
    a.run(
        qa,
        SendWr::write(from.sge(0, from.len), mr.remote(0)),
        Status::SUCCESS,
    );
    assert!(guest.read(&buffer, 0, from.len)? == bytes);
    guest.deregister(mr)?;
    guest.unplug(region)?;
    expect_delivery((a, qa), (b, qb))
}

fn unplugged_memory_is_out_of_reach(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, _), pd) = (pair_with(a, b, usual, impatient)?, b.pd);
    let ((from, _), before) = (a.source(PAGE)?, pattern(1, PAGE));
    let guest = b.guest();
    let region = guest.plug(1 << 20)?;
    let buffer = guest.memory().alloc_in(region, PAGE, Placement::Adjacent)?;
    guest.write(&buffer, 0, &before)?;
    let mr = guest.register(pd, &buffer, FULL_ACCESS)?;
    let old_ram = guest.unplug(region)?;

    a.post(qa, SendWr::write(from.sge(0, PAGE), mr.remote(0)))?;
    assert_ne!(a.next_completion(a.cq).status, Status::SUCCESS);
    let mut after = vec![0; PAGE];
    buffer.read(&old_ram, 0, &mut after)?;
    assert!(after == before);
    expect_errno(guest.register(pd, &buffer, FULL_ACCESS), libc::EFAULT);
    expect_health(a, b)
}
