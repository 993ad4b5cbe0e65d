//! Memory windows of types 1 and 2.

use anyhow::Result;
use pvrdma_driver::abi::command::MrKind;
use pvrdma_driver::abi::{Access, BindOperands, CqeFlags, CqeOpcode, Sge, Status};
use pvrdma_driver::{FULL_ACCESS, MrChange, Qp, SendWr, Window};

use super::reregistration::write;
use crate::end::{Area, End, pair};
use crate::expect_errno;

cases! {
    window_grants_what_its_region_does_not [Device, AllVerbs],
    window_keeps_to_its_range_and_rights [Device, AllVerbs],
    type_1_is_bound_again_and_unbound [Device, AllVerbs],
    type_2_answers_on_its_own_qp [Device, AllVerbs],
    type_2_is_invalidated_by_either_end [Device, AllVerbs],
    zero_based_window [Device, AllVerbs],
    window_ends_with_its_registration [Device, AllVerbs],
    region_can_wait_for_its_last_window [Device, AllVerbs],
    window_is_no_local_key [Device, AllVerbs],
    bad_binds [Device, AllVerbs],
}

const BINDABLE: Access = Access::LOCAL_WRITE.union(Access::MW_BIND);

/// A window, and 10000 bytes that no peer can reach without it.
fn unbound(end: &mut End, kind: MrKind) -> Result<(Window, Area)> {
    let pd = end.pd;
    let window = end.guest().create_window(pd, kind)?;
    Ok((window, end.area_in(pd, 8, 10_000, BINDABLE)?))
}

/// A window on bytes 1000 to 9000 of such an area.
fn bound(end: &mut End, qp: Qp, kind: MrKind, access: Access) -> Result<(Window, Area)> {
    let (mut window, area) = unbound(end, kind)?;
    let bind = SendWr::bind(window.aim_at(area.mr, 1000..9000, access));
    let cqe = end.run(qp, bind, Status::SUCCESS);
    assert_eq!(cqe.opcode, CqeOpcode::BIND_WINDOW);
    Ok((window, area))
}

fn window_grants_what_its_region_does_not(a: &mut End, b: &mut End) -> Result<()> {
    for kind in [MrKind::WINDOW_1, MrKind::WINDOW_2] {
        let ((qa, qb), (from, mut bytes), into) = (pair(a, b)?, a.source(8000)?, a.area(8000)?);
        let (window, area) = bound(b, qb, kind, FULL_ACCESS)?;
        let start = window.remote(0);
        a.run(qa, SendWr::write(from.sge(0, 8000), start), Status::SUCCESS);
        a.run(qa, SendWr::atomic_write(start, 40), Status::SUCCESS);
        a.run(
            qa,
            SendWr::fetch_add(into.sge(0, 8), start, 2),
            Status::SUCCESS,
        );
        a.run(qa, SendWr::read(into.sge(0, 8000), start), Status::SUCCESS);
        bytes[..8].copy_from_slice(&42u64.to_ne_bytes());
        a.expect_bytes(into, &[(0, &bytes)]);
        write(a, b, area.remote(0), Status::REMOTE_ACCESS)?;
        b.expect_bytes(area, &[(1000, &bytes)]);
    }
    Ok(())
}

fn window_keeps_to_its_range_and_rights(a: &mut End, b: &mut End) -> Result<()> {
    let (_, qb) = pair(a, b)?;
    let (window, area) = bound(b, qb, MrKind::WINDOW_1, Access::REMOTE_WRITE)?;
    let mut before = window.remote(0);
    before.address -= 1;
    write(a, b, before, Status::REMOTE_ACCESS)?;
    write(a, b, window.remote(7993), Status::REMOTE_ACCESS)?;
    let ((qa, _), into) = (pair(a, b)?, a.area(8)?);
    let read = SendWr::read(into.sge(0, 8), window.remote(0));
    a.run(qa, read, Status::REMOTE_ACCESS);
    b.expect_untouched(area);
    b.pd = b.create_pd()?;
    write(a, b, window.remote(0), Status::REMOTE_ACCESS).map(drop)
}

fn type_1_is_bound_again_and_unbound(a: &mut End, b: &mut End) -> Result<()> {
    let (_, qb) = pair(a, b)?;
    let (mut window, area) = bound(b, qb, MrKind::WINDOW_1, FULL_ACCESS)?;
    let old = window.remote(0);
    let again = window.aim_at(area.mr, 1000..1008, FULL_ACCESS);
    b.run(qb, SendWr::bind(again), Status::SUCCESS);
    write(a, b, old, Status::REMOTE_ACCESS)?;
    let bytes = write(a, b, window.remote(0), Status::SUCCESS)?;

    let old = window.remote(0);
    let nothing = window.aim_at(area.mr, 1000..1000, FULL_ACCESS);
    b.run(qb, SendWr::bind(nothing), Status::SUCCESS);
    write(a, b, old, Status::REMOTE_ACCESS)?;
    write(a, b, window.remote(0), Status::REMOTE_ACCESS)?;
    b.expect_bytes(area, &[(1000, &bytes)]);
    b.run(
        qb,
        SendWr::local_invalidate(window.0.rkey),
        Status::MEMORY_BIND,
    );
    Ok(())
}

fn type_2_answers_on_its_own_qp(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, qb), from) = (pair(a, b)?, a.area(8)?);
    let (window, area) = bound(b, qb, MrKind::WINDOW_2, FULL_ACCESS)?;
    write(a, b, window.remote(0), Status::REMOTE_ACCESS)?;
    b.expect_untouched(area);

    let ((other_a, other_b), into) = (pair(a, b)?, b.area(8)?);
    b.receive(other_b, into, 1)?;
    let invalidation = SendWr::send(from.sge(0, 8)).invalidating(window.0.rkey);
    a.run(other_a, invalidation, Status::REMOTE_ACCESS);
    a.run(
        qa,
        SendWr::write(from.sge(0, 8), window.remote(0)),
        Status::SUCCESS,
    );
    Ok(())
}

fn type_2_is_invalidated_by_either_end(a: &mut End, b: &mut End) -> Result<()> {
    let (from, into) = (a.area(8)?, b.area(8)?);
    for is_remote in [false, true] {
        let (qa, qb) = pair(a, b)?;
        let (mut window, area) = bound(b, qb, MrKind::WINDOW_2, FULL_ACCESS)?;
        let key = window.0.rkey;
        if is_remote {
            b.receive(qb, into, 1)?;
            a.run(
                qa,
                SendWr::send(from.sge(0, 8)).invalidating(key),
                Status::SUCCESS,
            );
            let cqe = b.succeeds(1);
            assert_eq!((cqe.wc_flags, cqe.immediate), (CqeFlags::INVALIDATE, key));
        } else {
            let cqe = b.run(qb, SendWr::local_invalidate(key), Status::SUCCESS);
            assert_eq!(cqe.opcode, CqeOpcode::LOCAL_INV);
        }
        let late = SendWr::write(from.sge(0, 8), window.remote(0));
        a.run(qa, late, Status::REMOTE_ACCESS);

        let (qa, qb) = pair(a, b)?;
        let again = window.aim_at(area.mr, 0..8, FULL_ACCESS);
        b.run(qb, SendWr::bind(again), Status::SUCCESS);
        a.run(
            qa,
            SendWr::write(from.sge(0, 8), window.remote(0)),
            Status::SUCCESS,
        );
    }
    Ok(())
}

fn zero_based_window(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, qb), (from, bytes)) = (pair(a, b)?, a.source(8)?);
    let (window, area) = bound(b, qb, MrKind::WINDOW_2, FULL_ACCESS | Access::ZERO_BASED)?;
    assert_eq!(window.remote(50).address, 50);
    a.run(
        qa,
        SendWr::write(from.sge(0, 8), window.remote(50)),
        Status::SUCCESS,
    );
    b.expect_bytes(area, &[(1050, &bytes)]);
    Ok(())
}

fn window_ends_with_its_registration(a: &mut End, b: &mut End) -> Result<()> {
    let (_, qb) = pair(a, b)?;
    for ending in 0..3 {
        let (window, area) = bound(b, qb, MrKind::WINDOW_1, FULL_ACCESS)?;
        match ending {
            0 => b.guest().destroy_window(window)?,
            1 => b.deregister(area.mr)?,
            _ => drop(b.guest().reregister(area.mr, MrChange::default())?),
        }
        write(a, b, window.remote(0), Status::REMOTE_ACCESS)?;
        b.expect_untouched(area);
    }
    Ok(())
}

fn region_can_wait_for_its_last_window(a: &mut End, b: &mut End) -> Result<()> {
    let (_, qb) = pair(a, b)?;
    let (mut moving, area) = bound(b, qb, MrKind::WINDOW_1, FULL_ACCESS)?;
    let (mut invalidated, other) = unbound(b, MrKind::WINDOW_2)?;
    for (window, target) in [(&mut invalidated, area), (&mut moving, other)] {
        expect_errno(b.guest().deregister_unless_bound(area.mr), libc::EBUSY);
        let bind = SendWr::bind(window.aim_at(target.mr, 0..8, FULL_ACCESS));
        b.run(qb, bind, Status::SUCCESS);
    }
    expect_errno(b.guest().deregister_unless_bound(area.mr), libc::EBUSY);
    b.run(
        qb,
        SendWr::local_invalidate(invalidated.0.rkey),
        Status::SUCCESS,
    );
    b.guest().deregister_unless_bound(area.mr)?;
    expect_errno(b.guest().deregister_unless_bound(other.mr), libc::EBUSY);
    write(a, b, moving.remote(0), Status::SUCCESS)?;
    b.guest().destroy_window(moving)?;
    Ok(b.guest().deregister_unless_bound(other.mr)?)
}

fn window_is_no_local_key(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, _), target) = (pair(a, b)?, b.area(8)?);
    let (window, _) = bound(a, qa, MrKind::WINDOW_1, FULL_ACCESS)?;
    let source = Sge {
        lkey: window.0.rkey,
        ..window.0.sge(0, 8)
    };
    a.run(
        qa,
        SendWr::write(source, target.remote(0)),
        Status::LOCAL_PROTECTION,
    );
    Ok(())
}

fn bad_binds(a: &mut End, b: &mut End) -> Result<()> {
    let (pd, other_pd) = (b.pd, b.create_pd()?);
    let (mut window, area) = unbound(b, MrKind::WINDOW_2)?;
    let good = window.aim_at(area.mr, 0..10_000, FULL_ACCESS);
    let of = |area: Area| BindOperands {
        mr_key: area.lkey,
        address: area.address,
        ..good
    };
    let type_1 = b.guest().create_window(pd, MrKind::WINDOW_1)?.0.rkey;
    let foreign = b.guest().create_window(other_pd, MrKind::WINDOW_2)?.0.rkey;
    let refused = |a: &mut End, b: &mut End, operands| -> Result<()> {
        let (_, qb) = pair(a, b)?;
        b.run(qb, SendWr::bind(operands), Status::MEMORY_BIND);
        Ok(())
    };
    for operands in [
        BindOperands {
            length: 10_001,
            ..good
        },
        BindOperands {
            length: u64::MAX,
            ..good
        },
        BindOperands { length: 0, ..good },
        BindOperands {
            address: area.address - 1,
            ..good
        },
        BindOperands {
            rkey: area.rkey,
            ..good
        },
        BindOperands {
            rkey: foreign,
            ..good
        },
        BindOperands {
            mr_key: type_1,
            ..good
        },
        BindOperands {
            rkey: type_1,
            access_flags: Access::ZERO_BASED,
            ..good
        },
        of(b.area(10_000)?),
        of(b.area_in(pd, 0, 10_000, Access::MW_BIND)?),
        of(b.area_in(other_pd, 0, 10_000, BINDABLE)?),
    ] {
        refused(a, b, operands)?;
    }
    let (_, qb) = pair(a, b)?;
    b.run(qb, SendWr::bind(good), Status::SUCCESS);
    refused(a, b, good)
}
