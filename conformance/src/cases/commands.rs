//! Commands: what the device says of itself, what it refuses, and what a destroy takes along.

use anyhow::Result;
use libc::{EFAULT, EINVAL, EOPNOTSUPP};
use pvrdma_driver::abi::command::{
    Command, CreateCq, CreateMr, CreateQp, CreateSrq, Handle, MrKind, PkeyResponse, QueryPort,
    SrqAttributes,
};
use pvrdma_driver::abi::{Access, DEFAULT_PKEY, PORT, PortState, QpState, QpType, Status};
use pvrdma_driver::{Context, Error, FULL_ACCESS, Placement, Qp, QpConfig, SendWr, Srq};
use zerocopy::{Immutable, IntoBytes};

use crate::end::{End, PAGE, expect_delivery, expect_health, impatient, pair, pair_with, usual};
use crate::expect_errno;

cases! {
    device_describes_itself [Device],
    unknown_commands_and_handles_change_nothing [Device, OwnDaemon],
    bad_regions_change_nothing [Device, OwnDaemon],
    bad_queues_change_nothing [Device, OwnDaemon],
    processes_cannot_share_objects [Device],
    destroying_a_context_takes_its_objects_along [Device, OwnDaemon],
    destroying_a_cq_takes_its_qps_along [Device, OwnDaemon],
}

const UNKNOWN: u32 = 60_000;
const OUTSIDE_RAM: u64 = 1 << 50;

/// Checks that the objects at `a`, and a connection of theirs, are the same after `abuse`.
fn changes_nothing(
    a: &mut End,
    b: &mut End,
    abuse: impl FnOnce(&mut End) -> Result<()>,
) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let before = a.objects()?;
    abuse(a)?;
    assert_eq!(a.objects()?, before);
    expect_delivery((a, qa), (b, qb))
}

/// The errno that a request earns, and the change that earns it.
type Spoiler<Request> = (i32, fn(&mut Request));

/// Expects that each spoiled copy of `good` is refused, and that `good` itself is not. Word
/// `handle_at` of the response to `create` is the handle to `destroy`.
fn refuses_each<Request: Copy + IntoBytes + Immutable + std::fmt::Debug>(
    end: &mut End,
    (create, handle_at, destroy): (Command, usize, Command),
    good: Request,
    spoilers: &[Spoiler<Request>],
) -> Result<()> {
    for &(errno, spoil) in spoilers {
        let mut bad = good;
        spoil(&mut bad);
        let outcome = end.guest().command::<()>(create, &bad);
        assert!(
            matches!(outcome, Err(Error::Refused { errno: found, .. }) if found == errno),
            "expected errno {errno}, got {outcome:?} for {bad:?}"
        );
    }
    let response: [u32; 2] = end.guest().command(create, &good)?;
    Ok(end.guest().command(destroy, &[response[handle_at], 0])?)
}

/// The address of a directory of `count` fresh pages, followed by null entries.
fn directory(end: &mut End, count: usize) -> Result<u64> {
    let pages = end.guest().alloc(count * PAGE, Placement::Scattered)?;
    Ok(end.guest().memory().directory(pages.pages())?.physical(0))
}

fn device_describes_itself(a: &mut End, b: &mut End) -> Result<()> {
    let (limits, port) = (a.guest().device().capabilities, a.guest().query_port()?);
    assert!(limits.max_sge >= 16 && limits.max_qp_wr >= 16384 && limits.max_srq_wr >= 16384);
    assert!(limits.max_mr_size >= (1 << 30) - PAGE as u64);
    assert_eq!(
        limits.max_res_rd_atom,
        limits.max_qp * limits.max_qp_rd_atom
    );
    assert_ne!(limits.node_guid, [0; 8]);
    assert_ne!(limits.node_guid, b.guest().device().capabilities.node_guid);
    assert_eq!(port.state, PortState::ACTIVE);
    assert!((1..=limits.gid_tbl_len).contains(&port.gid_tbl_len));
    let first_pkey = QueryPort {
        port_num: PORT,
        ..Default::default()
    };
    let PkeyResponse { pkey, .. } = a.guest().command(Command::QUERY_PKEY, &first_pkey)?;
    assert_eq!(pkey, DEFAULT_PKEY);
    Ok(())
}

fn unknown_commands_and_handles_change_nothing(a: &mut End, b: &mut End) -> Result<()> {
    changes_nothing(a, b, |end| {
        let (gid, guest) = (end.spare_address(1), end.guest());
        for command in [Command::RESIZE_CQ, Command(21), Command(u32::MAX)] {
            expect_errno(guest.command::<()>(command, &Handle::default()), EOPNOTSUPP);
        }
        let second_port = QueryPort {
            port_num: PORT + 1,
            ..Default::default()
        };
        expect_errno(
            guest.command::<()>(Command::QUERY_PORT, &second_port),
            EINVAL,
        );
        expect_errno(
            guest.bind_gid(guest.device().capabilities.gid_tbl_len, gid),
            EINVAL,
        );
        for handle in [UNKNOWN, u32::MAX] {
            let (qp, srq) = (Qp { handle, number: 0 }, Srq { handle });
            expect_errno(guest.query_qp(qp), EINVAL);
            expect_errno(guest.set_qp_state(qp, QpState::ERR), EINVAL);
            expect_errno(guest.query_srq(srq), EINVAL);
            expect_errno(guest.set_srq_limit(srq, 1), EINVAL);
            expect_errno(
                guest.command::<()>(Command::CREATE_PD, &[handle, 0]),
                EINVAL,
            );
        }
        Ok(())
    })
}

fn bad_regions_change_nothing(a: &mut End, b: &mut End) -> Result<()> {
    changes_nothing(a, b, |end| {
        let good = CreateMr {
            start: 0x1000,
            length: 2 * PAGE as u64,
            pdir_dma: directory(end, 2)?,
            pd_handle: end.pd.handle,
            access_flags: FULL_ACCESS,
            kind: MrKind::USER,
            nchunks: 2,
        };
        let spoilers: &[Spoiler<CreateMr>] = &[
            (EINVAL, |mr| mr.pd_handle = UNKNOWN),
            (EOPNOTSUPP, |mr| mr.kind = MrKind(3)),
            (EINVAL, |mr| mr.nchunks = 0),
            (EINVAL, |mr| mr.nchunks = u32::MAX),
            (EINVAL, |mr| mr.length += 1),
            (EINVAL, |mr| mr.length = u64::MAX),
            (EINVAL, |mr| mr.start += 1),
            (EINVAL, |mr| mr.start = u64::MAX - 0xfff),
            (EFAULT, |mr| (mr.length, mr.nchunks) = (3 * PAGE as u64, 3)),
            (EFAULT, |mr| mr.pdir_dma = OUTSIDE_RAM),
            (EINVAL, |mr| mr.pdir_dma += 8),
            (EINVAL, |mr| mr.access_flags = Access::REMOTE_WRITE),
            (EINVAL, |mr| mr.access_flags = Access::REMOTE_ATOMIC),
        ];
        refuses_each(
            end,
            (Command::CREATE_MR, 0, Command::DESTROY_MR),
            good,
            spoilers,
        )
    })
}

fn bad_queues_change_nothing(a: &mut End, b: &mut End) -> Result<()> {
    changes_nothing(a, b, |end| {
        bad_cqs(end)?;
        bad_srqs(end)?;
        bad_qps(end)
    })
}

fn bad_cqs(end: &mut End) -> Result<()> {
    let good = CreateCq {
        pdir_dma: directory(end, 2)?,
        ctx_handle: end.pd.context.handle,
        cqe: 64,
        nchunks: 2,
        reserved: 0,
    };
    let spoilers: &[Spoiler<CreateCq>] = &[
        (EINVAL, |cq| cq.ctx_handle = UNKNOWN),
        (EINVAL, |cq| cq.cqe = 0),
        (EINVAL, |cq| cq.cqe = 63),
        (EINVAL, |cq| cq.cqe = 128),
        (EINVAL, |cq| cq.cqe = 1 << 31),
        (EINVAL, |cq| cq.nchunks = 0),
        (EINVAL, |cq| cq.nchunks = 1),
        (EFAULT, |cq| cq.pdir_dma = OUTSIDE_RAM),
    ];
    refuses_each(
        end,
        (Command::CREATE_CQ, 0, Command::DESTROY_CQ),
        good,
        spoilers,
    )
}

fn bad_srqs(end: &mut End) -> Result<()> {
    let good = CreateSrq {
        pdir_dma: directory(end, 2)?,
        pd_handle: end.pd.handle,
        nchunks: 2,
        attributes: SrqAttributes {
            max_wr: 4,
            max_sge: 1,
            ..Default::default()
        },
        ..Default::default()
    };
    let spoilers: &[Spoiler<CreateSrq>] = &[
        (EINVAL, |srq| srq.pd_handle = UNKNOWN),
        (EOPNOTSUPP, |srq| srq.srq_type = 1),
        (EINVAL, |srq| srq.nchunks = 1),
        (EINVAL, |srq| srq.attributes.max_wr = 3),
        (EINVAL, |srq| srq.attributes.max_wr = 256),
        (EINVAL, |srq| srq.attributes.max_sge = 63),
        (EINVAL, |srq| srq.attributes.max_sge = u32::MAX),
    ];
    refuses_each(
        end,
        (Command::CREATE_SRQ, 0, Command::DESTROY_SRQ),
        good,
        spoilers,
    )
}

fn bad_qps(end: &mut End) -> Result<()> {
    let good = CreateQp {
        pdir_dma: directory(end, 3)?,
        pd_handle: end.pd.handle,
        send_cq_handle: end.cq.handle,
        recv_cq_handle: end.cq.handle,
        sizes: QpConfig::rc(end.cq).depth(4).sizes,
        total_chunks: 3,
        send_chunks: 1,
        qp_type: QpType::RC,
        ..Default::default()
    };
    let mut spoilers: Vec<Spoiler<CreateQp>> = vec![
        (EINVAL, |qp| qp.pd_handle = UNKNOWN),
        (EINVAL, |qp| qp.send_cq_handle = UNKNOWN),
        (EINVAL, |qp| qp.recv_cq_handle = UNKNOWN),
        (EINVAL, |qp| (qp.is_srq, qp.srq_handle) = (1, UNKNOWN)),
        (EOPNOTSUPP, |qp| qp.qp_type = QpType(8)),
        (EINVAL, |qp| qp.total_chunks = 0),
        (EINVAL, |qp| qp.total_chunks = 2),
        (EINVAL, |qp| qp.send_chunks = 0),
        (EINVAL, |qp| qp.send_chunks = u16::MAX),
        (EINVAL, |qp| qp.sizes.max_send_wr = 3),
        (EINVAL, |qp| qp.sizes.max_send_wr = 64),
        (EINVAL, |qp| qp.sizes.max_recv_wr = 1 << 31),
        (EINVAL, |qp| qp.sizes.max_send_sge = 59),
        (EINVAL, |qp| qp.sizes.max_recv_sge = u32::MAX),
    ];
    // In the stock ABI that field means nothing.
    if end.guest().device().max_inline_data > 0 {
        spoilers.push((EINVAL, |qp| qp.sizes.max_inline_data = u32::MAX));
    }
    refuses_each(
        end,
        (Command::CREATE_QP, 1, Command::DESTROY_QP),
        good,
        &spoilers,
    )
}

fn processes_cannot_share_objects(a: &mut End, b: &mut End) -> Result<()> {
    let (foreign_pd, foreign_cq, foreign_area) = (a.pd, a.cq, a.area(8)?);
    let foreign_srq = a.create_srq(foreign_pd, 4, 1)?;
    let other_process = a.guest().create_context()?;
    for context in [other_process, Context::KERNEL] {
        a.enter(context)?;
        expect_errno(a.qp(|_| QpConfig::rc(foreign_cq)), EINVAL);
        expect_errno(a.qp(|config| config.receiving_on(foreign_cq)), EINVAL);
        expect_errno(a.qp(|config| config.sharing(foreign_srq)), EINVAL);
        let (qa, _) = pair(a, b)?;
        let write = SendWr::write(foreign_area.sge(0, 8), b.area(8)?.remote(0));
        a.run(qa, write, Status::LOCAL_PROTECTION);
    }
    Ok(())
}

fn destroying_a_context_takes_its_objects_along(a: &mut End, b: &mut End) -> Result<()> {
    let (survivor, before) = (a.pd.context, a.objects()?);
    let doomed = a.guest().create_context()?;
    a.enter(doomed)?;
    let ((_, qb), into, pd) = (pair_with(a, b, usual, impatient)?, a.area(8)?, a.pd);
    a.create_srq(pd, 4, 1)?;
    a.guest().destroy_context(doomed)?;
    assert_eq!(a.objects()?, before);

    let write = SendWr::write(b.source(8)?.0.sge(0, 8), into.remote(0));
    b.run(qb, write, Status::RETRIES_EXCEEDED);
    a.expect_untouched(into);
    a.enter(survivor)?;
    expect_health(a, b)
}

fn destroying_a_cq_takes_its_qps_along(a: &mut End, _: &mut End) -> Result<()> {
    let spared = a.qp(usual)?;
    let before = a.objects()?;
    let cq = a.create_cq(4)?;
    let dependent = a.qp(|config| config.receiving_on(cq))?;
    a.guest().destroy_cq(cq)?;
    assert_eq!(a.objects()?, before);
    expect_errno(a.guest().query_qp(dependent), EINVAL);
    a.expect_state(spared, QpState::RESET);
    Ok(())
}
