//! Flush and atomic write.

use anyhow::Result;
use libc::EOPNOTSUPP;
use pvrdma_driver::abi::{Access, CqeOpcode, FlushFlags, QpState, Status};
use pvrdma_driver::{Connection, FULL_ACCESS, Qp, Remote, SendWr};

use crate::end::{End, pair_with, usual};
use crate::expect_errno;

cases! {
    atomic_write_stores_one_word [Device, AllVerbs],
    atomic_write_is_checked [Device, AllVerbs],
    flush_follows_earlier_writes [Device, AllVerbs],
    flush_is_checked [Device, AllVerbs],
}

const FLUSHABLE: Access = FULL_ACCESS.union(Access::FLUSH_GLOBAL);

fn pair_allowing(a: &mut End, b: &mut End, access: Access) -> Result<(Qp, Qp)> {
    pair_with(a, b, usual, |connection| Connection {
        access,
        ..connection
    })
}

fn atomic_write_stores_one_word(a: &mut End, b: &mut End) -> Result<()> {
    const VALUE: u64 = 0x0102_0304_0506_0708;
    let ((qa, _), pd) = (pair_allowing(a, b, Access::REMOTE_WRITE)?, b.pd);
    let target = b.area_in(pd, 0, 24, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    let cqe = a.run(
        qa,
        SendWr::atomic_write(target.remote(8), VALUE),
        Status::SUCCESS,
    );
    assert_eq!((cqe.opcode, cqe.byte_len), (CqeOpcode::ATOMIC_WRITE, 8));
    b.expect_bytes(target, &[(8, &VALUE.to_ne_bytes())]);
    Ok(())
}

fn atomic_write_is_checked(a: &mut End, b: &mut End) -> Result<()> {
    let (pd, target) = (b.pd, b.area(20)?);
    let unwritable = b.area_in(pd, 0, 8, FULL_ACCESS - Access::REMOTE_WRITE)?;
    for (access, word, status) in [
        (
            FULL_ACCESS,
            target.remote(4),
            Status::REMOTE_INVALID_REQUEST,
        ),
        (FULL_ACCESS, target.remote(16), Status::REMOTE_ACCESS),
        (FULL_ACCESS, unwritable.remote(0), Status::REMOTE_ACCESS),
        (
            Access::REMOTE_ATOMIC,
            target.remote(0),
            Status::REMOTE_INVALID_REQUEST,
        ),
    ] {
        let (qa, qb) = pair_allowing(a, b, access)?;
        a.run(qa, SendWr::atomic_write(word, 1), status);
        b.expect_state(qb, QpState::ERR);
    }
    b.expect_untouched(target);
    b.expect_untouched(unwritable);
    Ok(())
}

fn flush_follows_earlier_writes(a: &mut End, b: &mut End) -> Result<()> {
    const LEN: usize = 3 << 20;
    let ((qa, _), (from, bytes), pd) = (pair_allowing(a, b, FLUSHABLE)?, a.source(LEN)?, b.pd);
    let target = b.area_in(pd, 0, LEN, FLUSHABLE)?;
    a.post(
        qa,
        SendWr::write(from.sge(0, LEN), target.remote(0)).unsignalled(),
    )?;
    let range = SendWr::flush(target.remote(0), LEN as u32, FlushFlags::GLOBAL);
    assert_eq!(a.run(qa, range, Status::SUCCESS).opcode, CqeOpcode::FLUSH);
    b.expect_bytes(target, &[(0, &bytes)]);
    let anywhere = Remote {
        address: 0,
        ..target.remote(0)
    };
    let whole = SendWr::flush(
        anywhere,
        u32::MAX,
        FlushFlags::GLOBAL | FlushFlags::WHOLE_MR,
    );
    a.run(qa, whole, Status::SUCCESS);
    Ok(())
}

fn flush_is_checked(a: &mut End, b: &mut End) -> Result<()> {
    let (pd, plain) = (b.pd, b.area(8)?.remote(0));
    expect_errno(b.area_in(pd, 0, 8, Access::FLUSH_PERSISTENT), EOPNOTSUPP);
    let target = b.area_in(pd, 0, 8, FLUSHABLE)?.remote(0);
    let (global, any) = (FlushFlags::GLOBAL, FLUSHABLE | Access::FLUSH_PERSISTENT);
    for (access, flush, status) in [
        (any, SendWr::flush(target, 9, global), Status::REMOTE_ACCESS),
        (any, SendWr::flush(plain, 8, global), Status::REMOTE_ACCESS),
        (
            any,
            SendWr::flush(plain, 0, global | FlushFlags::WHOLE_MR),
            Status::REMOTE_ACCESS,
        ),
        (
            any,
            SendWr::flush(target, 8, FlushFlags::PERSISTENT),
            Status::REMOTE_ACCESS,
        ),
        (
            any,
            SendWr::flush(target, 8, FlushFlags::empty()),
            Status::REMOTE_INVALID_REQUEST,
        ),
        (
            FULL_ACCESS,
            SendWr::flush(target, 8, global),
            Status::REMOTE_INVALID_REQUEST,
        ),
    ] {
        let (qa, _) = pair_allowing(a, b, access)?;
        a.run(qa, flush, status);
    }
    Ok(())
}
