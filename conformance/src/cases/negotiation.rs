//! A driver gets the added verbs only if it asks, and is told of them only if it gets them.

use anyhow::Result;
use libc::EOPNOTSUPP;
use pvrdma_driver::abi::command::MrKind;
use pvrdma_driver::abi::extension::Features;
use pvrdma_driver::abi::{FlushFlags, PAGE_SIZE, QpType, Status};
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{FULL_ACCESS, MrChange, QpConfig, SendWr, Window};

use crate::end::{End, expect_health, pair};
use crate::expect_errno;

cases! {
    older_driver_meets_the_device_that_it_knows [Device, OwnDaemon],
}

fn older_driver_meets_the_device_that_it_knows(a: &mut End, b: &mut End) -> Result<()> {
    if let Some(link) = a.guest().link::<VhostUser>() {
        link.wanted_features -= Features::VERBS;
        a.guest().load_driver()?;
        a.reopen()?;
    }
    let told = a.guest().device().capabilities;
    assert_eq!((told.max_mw, told.max_mcast_grp), (0, 0));
    assert!(told.max_mr_size <= 1 << 30);

    let (pd, cq, area, ud, address) = (a.pd, a.cq, a.area(8)?, a.ud()?, a.address());
    let (srq, guest) = (a.create_srq(pd, 4, 1)?, a.guest());
    let listing = guest.list_huge_pages(0, PAGE_SIZE, |_| 0)?;
    for outcome in [
        guest.register_chunked(pd, &listing, FULL_ACCESS).map(drop),
        guest.reregister(area.mr, MrChange::default()).map(drop),
        guest.create_window(pd, MrKind::WINDOW_1).map(drop),
        guest.resize_cq(cq, 2048),
        guest.resize_srq(srq, 8),
        guest
            .create_qp(pd, &QpConfig::new(QpType::UC, cq))
            .map(drop),
        guest.attach_to_group(ud, address),
    ] {
        expect_errno(outcome, EOPNOTSUPP);
    }
    let target = b.area(8)?.remote(0);
    for request in [
        SendWr::atomic_write(target, 1),
        SendWr::flush(target, 8, FlushFlags::GLOBAL),
        SendWr::bind(Window(area.mr).aim_at(area.mr, 0..8, FULL_ACCESS)),
    ] {
        let (qa, _) = pair(a, b)?;
        a.run(qa, request, Status::LOCAL_QP_OPERATION);
    }
    expect_health(a, b)
}
