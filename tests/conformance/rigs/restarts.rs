//! A guest of the verbs backend keeps its device through a restart, a crash and a migration.

use anyhow::Result;
use nix::sys::signal::Signal;
use pvrdma_conformance::end::{End, PAGE, QKEY, join, pair, usual};
use pvrdma_conformance::endpoint::resume_from_saved_state;
use pvrdma_conformance::news::await_route;
use pvrdma_driver::abi::command::Command;
use pvrdma_driver::abi::{Access, EventType, GRH_SIZE, PAGE_SIZE, QpState, QpType, Status};
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{Memory, Payload, QpConfig, RecvWr, SendWr, datagram_transitions};
use pvrdma_testkit::linked::Peering;
use pvrdma_testkit::{Daemon, expect_errno};

use super::host_limits::Check;
use super::paths::{FOR_THE_PEER, Place, expect_paths, expect_traffic, linked};

#[rustfmt::skip]
pub const CHECKS: &[(&str, Check)] = &[
    ("device_outlives_its_daemon", device_outlives_its_daemon),
    ("srq_keeps_the_receives_that_are_left", srq_keeps_the_receives_that_are_left),
    ("device_migrates", device_migrates),
    ("dirty_log_has_what_the_adapter_wrote", dirty_log_has_what_the_adapter_wrote),
    ("restored_names_are_not_given_again", restored_names_are_not_given_again),
];

const VERBS: &[&str] = &["--backend=verbs"];
const ON_THE_ADAPTER: [&str; 2] = ["verbs: --backend verbs"; 2];

fn neighbours() -> Result<(Daemon, End, End)> {
    let daemon = Daemon::start(2, VERBS)?;
    let (a, b) = (Place(&daemon, 0).boot(0)?, Place(&daemon, 1).boot(1)?);
    Ok((daemon, a, b))
}

fn restart(daemon: &mut Daemon, signal: Signal, ends: [&mut End; 2]) -> Result<()> {
    daemon.restart(signal)?;
    let mut ends = ends.into_iter().enumerate();
    Ok(ends.try_for_each(|(device, end)| end.guest().reconnect(daemon.socket(device)))?)
}

fn renew_pd(end: &mut End) -> Result<()> {
    end.pd = end.create_pd()?;
    Ok(())
}

fn device_outlives_its_daemon(_: &str) -> Result<()> {
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let (mut daemon, mut a, mut b) = neighbours()?;
        let ((qa, qb), datagrams) = (pair(&mut a, &mut b)?, b.ud()?);
        let (unconnected, unready) = (b.qp(usual)?, b.qp(|it| QpConfig::ud(it.send_cq))?);
        let ((from, bytes), into) = (a.source(100)?, b.area(GRH_SIZE + 100)?);
        expect_traffic((&mut a, qa), (&mut b, qb))?;
        // The first send completes, and the adapter has the next two when the daemon ends.
        b.post_recvs(qb, &[RecvWr::new(Payload::EMPTY).id(1)])?;
        a.post_recvs(qa, &[4, 5].map(|id| RecvWr::new(Payload::EMPTY).id(id)))?;
        a.post_sends(qa, &[1, 2, 3].map(|id| SendWr::send(Payload::EMPTY).id(id)))?;
        a.succeeds(1);
        b.succeeds(1);
        let before = [daemon.status(0)?, daemon.status(1)?].map(|it| (it.objects, it.gids));

        restart(&mut daemon, signal, [&mut a, &mut b])?;
        a.expect_event(EventType::QP_FATAL, qa.handle);
        b.expect_event(EventType::QP_FATAL, qb.handle);
        b.expect_event(EventType::QP_FATAL, datagrams.handle);
        a.expect_all(&[2, 3, 4, 5].map(|id| (id, Status::FLUSHED)));
        a.expect_state(qa, QpState::ERR);
        for end in [&mut a, &mut b] {
            end.expect_no_completion();
            end.expect_no_event();
        }
        let after = [daemon.status(0)?, daemon.status(1)?].map(|it| (it.objects, it.gids));
        assert_eq!(after, before);

        // The old keys hold, on a new QP and on one that had not run.
        let fresh = a.qp(usual)?;
        join((&mut a, fresh), (&mut b, unconnected), usual)?;
        let write = SendWr::write(from.sge(0, 100), into.remote(0));
        a.run(fresh, write, Status::SUCCESS);
        b.expect_bytes(into, &[(0, &bytes)]);
        let (here, there) = (Place(&daemon, 0), Place(&daemon, 1));
        assert_eq!(here.path_of(fresh)?, "local: restored");

        let (ua, ub) = (a.ud()?, b.ud()?);
        b.receive(ub, into, 6)?;
        let send =
            SendWr::send(from.sge(0, 100)).to(a.address_handle(b.address()), ub.number, QKEY);
        a.run(ua, send, Status::SUCCESS);
        b.succeeds(6);
        assert_eq!(b.bytes(into.address + GRH_SIZE as u64, 100), bytes);
        let transitions = datagram_transitions(QpType::UD, QKEY);
        expect_errno(b.apply(unready, &transitions), libc::EINVAL);

        renew_pd(&mut a).and(renew_pd(&mut b))?;
        expect_paths((&mut a, here), (&mut b, there), ON_THE_ADAPTER)?;
        for (device, end) in [&mut a, &mut b].into_iter().enumerate() {
            let context = end.pd.context;
            end.guest().destroy_context(context)?;
            assert_eq!(daemon.status(device)?.objects, Default::default());
        }
    }
    Ok(())
}

fn srq_keeps_the_receives_that_are_left(_: &str) -> Result<()> {
    let (mut daemon, mut a, mut b) = neighbours()?;
    let pd = b.pd;
    let srq = b.create_srq(pd, 4, 1)?;
    b.post_srq_recvs(srq, &[0, 1, 2].map(|id| RecvWr::new(Payload::EMPTY).id(id)))?;
    for id in 0..3 {
        let (qa, qb) = (a.qp(usual)?, b.qp(|config| config.sharing(srq))?);
        join((&mut a, qa), (&mut b, qb), usual)?;
        a.run(qa, SendWr::send(Payload::EMPTY), Status::SUCCESS);
        b.succeeds(id);
        if id == 0 {
            restart(&mut daemon, Signal::SIGKILL, [&mut a, &mut b])?;
            b.expect_event(EventType::QP_FATAL, qb.handle);
            b.expect_event(EventType::LAST_WQE_REACHED, qb.handle);
        }
    }
    Ok(())
}

fn device_migrates(_: &str) -> Result<()> {
    let [source, target] = linked(&Peering::new()?, [VERBS; 2])?;
    let (here, there) = (Place(&target, 0), Place(&source, 1));
    let (mut a, mut b) = (Place(&source, 0).boot(0)?, there.boot(1)?);
    let ((qa, _), (from, bytes), into) = (pair(&mut a, &mut b)?, a.source(100)?, b.area(100)?);
    a.post_recvs(qa, &[RecvWr::new(Payload::EMPTY).id(1)])?;
    a.guest().pause()?;
    a.guest().reconnect(target.socket(0))?;
    a.expect_event(EventType::QP_FATAL, qa.handle);
    a.expect(1, Status::FLUSHED);

    await_route(&mut b, &mut a)?;
    let expected = ["tcp: restored", FOR_THE_PEER];
    let (_, qb) = expect_paths((&mut a, here), (&mut b, there), expected)?;
    let read = SendWr::read(into.sge(0, 100), from.remote(0));
    b.run(qb, read, Status::SUCCESS);
    b.expect_bytes(into, &[(0, &bytes)]);
    renew_pd(&mut a)?;
    expect_paths((&mut a, here), (&mut b, there), ON_THE_ADAPTER).map(drop)
}

fn dirty_log_has_what_the_adapter_wrote(_: &str) -> Result<()> {
    let (_daemon, mut a, mut b) = neighbours()?;
    let ((qa, _), (from, _)) = (pair(&mut a, &mut b)?, a.source(2 * PAGE)?);
    let (kept, given_up) = (b.area(2 * PAGE)?, b.area(2 * PAGE)?);
    let read_only = b.area_in(b.pd, 0, 2 * PAGE, Access::REMOTE_READ)?;
    let ram = b.guest().ram().clone();
    let link = b
        .guest()
        .link::<VhostUser>()
        .expect("the link is vhost-user");
    let log = link.start_dirty_log(&ram)?;
    for area in [kept, given_up] {
        let write = SendWr::write(from.sge(0, from.len), area.remote(0));
        a.run(qa, write, Status::SUCCESS);
    }
    b.deregister(given_up.mr)?;
    b.guest().pause()?;
    for (area, expected) in [(kept, true), (given_up, true), (read_only, false)] {
        let (buffer, start) = b.inner().locate(area.address)?;
        for offset in [start, start + PAGE] {
            assert_eq!(is_marked(&log, buffer.physical(offset))?, expected);
        }
    }
    Ok(())
}

/// Whether a dirty log has the page at `address`.
pub fn is_marked(log: &Memory, address: u64) -> Result<bool> {
    let page = address / PAGE_SIZE;
    let word: u32 = log.ram().read(Memory::BOOT_REGION.0 + page / 32 * 4)?;
    Ok(word >> (page % 32) & 1 != 0)
}

/// rxe counts its names up, so the saved ones are changed to those that it will choose next.
fn restored_names_are_not_given_again(_: &str) -> Result<()> {
    const COUNT: u32 = 5;
    const NAME: u64 = 8;
    let (daemon, mut a, mut b) = neighbours()?;
    let (mut last_number, mut last_key) = (0, 0);
    for _ in 0..COUNT {
        last_number = a.qp(usual)?.number + COUNT;
        last_key = (a.area(8)?.rkey >> 8) + COUNT;
    }
    let guest = a.guest();
    guest.pause()?;
    for page in &guest.saved_pages()[2..] {
        for record in (*page..page + PAGE_SIZE).step_by(1024) {
            let step = match guest.ram().read(record)? {
                Command::CREATE_QP => COUNT,
                Command::CREATE_MR => COUNT << 8,
                _ => continue,
            };
            let name: u32 = guest.ram().read(record + NAME)?;
            guest.ram().write(record + NAME, &(name + step))?;
        }
    }
    resume_from_saved_state(guest)?;
    renew_pd(&mut a)?;
    assert!(a.qp(usual)?.number > last_number);
    assert!(a.area(8)?.rkey >> 8 > last_key);
    let ends = ((&mut a, Place(&daemon, 0)), (&mut b, Place(&daemon, 1)));
    expect_paths(ends.0, ends.1, ON_THE_ADAPTER).map(drop)
}
