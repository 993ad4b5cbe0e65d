//! Changing an MR's rights, PD and pages, under the keys that it has.

use anyhow::Result;
use libc::{EINVAL, EOPNOTSUPP};
use pvrdma_driver::abi::command::MrKind;
use pvrdma_driver::abi::{Access, Status};
use pvrdma_driver::{Mr, MrChange, Remote, SendWr};

use crate::end::{End, pair};
use crate::expect_errno;

cases! {
    rights_come_and_go [Device, AllVerbs],
    region_moves_to_another_pd [Device, AllVerbs],
    region_gets_other_pages [Device, AllVerbs],
    refusals_change_nothing [Device, AllVerbs],
}

/// Writes 8 bytes over a new connection, and returns them.
#[track_caller]
pub(super) fn write(a: &mut End, b: &mut End, to: Remote, status: Status) -> Result<Vec<u8>> {
    let ((qa, _), (from, bytes)) = (pair(a, b)?, a.source(8)?);
    a.run(qa, SendWr::write(from.sge(0, 8), to), status);
    Ok(bytes)
}

fn to_access(access: Access) -> MrChange {
    MrChange {
        access: Some(access),
        ..MrChange::default()
    }
}

fn to_pages_of(donor: Mr) -> MrChange {
    MrChange {
        donor: Some(donor),
        ..MrChange::default()
    }
}

fn rights_come_and_go(a: &mut End, b: &mut End) -> Result<()> {
    let area = b.area(8)?;
    b.guest()
        .reregister(area.mr, to_access(Access::LOCAL_WRITE))?;
    write(a, b, area.remote(0), Status::REMOTE_ACCESS)?;
    b.expect_untouched(area);
    b.guest().reregister(
        area.mr,
        to_access(Access::LOCAL_WRITE | Access::REMOTE_WRITE),
    )?;
    let bytes = write(a, b, area.remote(0), Status::SUCCESS)?;
    b.expect_bytes(area, &[(0, &bytes)]);
    Ok(())
}

fn region_moves_to_another_pd(a: &mut End, b: &mut End) -> Result<()> {
    let (area, old, new) = (b.area(8)?, b.pd, b.create_pd()?);
    let change = MrChange {
        pd: Some(new),
        ..MrChange::default()
    };
    b.guest().reregister(area.mr, change)?;
    write(a, b, area.remote(0), Status::REMOTE_ACCESS)?;
    b.guest().destroy_pd(old)?;
    b.pd = new;
    write(a, b, area.remote(0), Status::SUCCESS)?;
    b.guest().destroy_pd(new)?;
    expect_errno(b.deregister(area.mr), EINVAL);
    Ok(())
}

fn region_gets_other_pages(a: &mut End, b: &mut End) -> Result<()> {
    let (old, new) = (b.area(8)?, b.area(10_000)?);
    let moved = b.guest().reregister(old.mr, to_pages_of(new.mr))?;
    b.deregister(new.mr)?;
    write(a, b, old.remote(0), Status::REMOTE_ACCESS)?;
    let bytes = write(a, b, moved.remote(9992), Status::SUCCESS)?;
    b.expect_bytes(new, &[(9992, &bytes)]);
    b.expect_untouched(old);
    Ok(())
}

fn refusals_change_nothing(a: &mut End, b: &mut End) -> Result<()> {
    let (area, other, pd) = (b.area(8)?, b.area(8)?, b.pd);
    let guest = b.guest();
    let window = guest.create_window(pd, MrKind::WINDOW_1)?;
    let stranger = guest.create_context()?;
    let foreign_pd = guest.create_pd(stranger)?;
    let foreign = b.area_in(foreign_pd, 0, 8, Access::empty())?;
    let good = to_pages_of(other.mr);
    for (errno, change) in [
        (
            EINVAL,
            MrChange {
                access: Some(Access::REMOTE_WRITE),
                ..good
            },
        ),
        (
            EOPNOTSUPP,
            MrChange {
                access: Some(Access::FLUSH_PERSISTENT),
                ..good
            },
        ),
        (
            EINVAL,
            MrChange {
                pd: Some(foreign_pd),
                ..good
            },
        ),
        (EINVAL, to_pages_of(foreign.mr)),
        (EINVAL, to_pages_of(area.mr)),
        (EINVAL, to_pages_of(window.0)),
    ] {
        expect_errno(b.guest().reregister(area.mr, change), errno);
    }
    expect_errno(b.guest().reregister(window.0, good), EINVAL);
    let bytes = write(a, b, area.remote(0), Status::SUCCESS)?;
    b.expect_bytes(area, &[(0, &bytes)]);
    Ok(())
}
