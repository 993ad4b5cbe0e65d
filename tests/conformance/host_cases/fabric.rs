//! What only guests on two hosts can show. The first end's host is this one.

use std::time::Instant;

use anyhow::Result;
use pvrdma_conformance::cases;
use pvrdma_conformance::cases::datagrams::expect_datagram;
use pvrdma_conformance::end::{
    Area, End, QKEY, expect_delivery, expect_health, impatient, pair_with, usual,
};
use pvrdma_driver::abi::{EventType, GRH_SIZE, GSI_QKEY, GSI_QPN, PORT, QpType, Status};
use pvrdma_driver::{Connection, Qp, QpConfig, RecvWr, SendWr, TIMEOUT, wait_for};

use crate::host::{self, Loss, NIC};

cases! {
    connection_managers_set_up_a_connection [Gsi],
    networks_are_apart [SeparateNetworks],
    data_arrives_whole_and_in_order_despite_loss [Loss],
    port_goes_down_under_load,
    device_is_removed_under_load,
}

const MAD_SIZE: usize = 256;

struct Manager {
    qp1: Qp,
    outbox: Area,
    inbox: Area,
}

impl Manager {
    fn new(end: &mut End) -> Result<Self> {
        Ok(Self {
            qp1: end.datagram_qp(QpConfig::new(QpType::GSI, end.cq), GSI_QKEY)?,
            outbox: end.area(MAD_SIZE)?,
            inbox: end.area(GRH_SIZE + MAD_SIZE)?,
        })
    }
}

/// Sends a management datagram that names `qp`, and returns what the other end reads in it.
fn tell((a, from): (&mut End, &Manager), (b, to): (&mut End, &Manager), qp: Qp) -> Result<Qp> {
    let mut message = pvrdma_driver::pattern(qp.number.into(), MAD_SIZE);
    message[..4].copy_from_slice(&qp.number.to_be_bytes());
    a.store(from.outbox.address, &message)?;
    b.receive(to.qp1, to.inbox, 1)?;
    let send = SendWr::send(from.outbox.sge(0, MAD_SIZE));
    let send = send.to(a.address_handle(b.address()), GSI_QPN, GSI_QKEY);
    a.run(from.qp1, send, Status::SUCCESS);
    let cqe = b.succeeds(1);
    assert_eq!(cqe.src_qp, GSI_QPN);
    expect_datagram(b, to.inbox, cqe, [a.address(), b.address()], &message);
    let number = b.bytes(to.inbox.address + GRH_SIZE as u64, 4);
    let number = u32::from_be_bytes(number[..].try_into()?);
    Ok(Qp { handle: 0, number })
}

/// Request, reply and ready-to-use, as the connection manager orders them.
fn connection_managers_set_up_a_connection(a: &mut End, b: &mut End) -> Result<()> {
    let (client, server) = (Manager::new(a)?, Manager::new(b)?);
    for _ in 0..5 {
        let qa = a.qp(usual)?;
        let requested = tell((a, &client), (b, &server), qa)?;
        let qb = b.qp(usual)?;
        b.connect(qb, b.route(a.address(), requested))?;
        let offered = tell((b, &server), (a, &client), qb)?;
        a.connect(qa, a.route(b.address(), offered))?;
        tell((a, &client), (b, &server), qa)?;
        expect_delivery((a, qa), (b, qb))?;
        expect_delivery((b, qb), (a, qa))?;
    }
    Ok(())
}

fn networks_are_apart(a: &mut End, b: &mut End) -> Result<()> {
    let (daemon, _) = a.daemon();
    wait_for("the link", || {
        Ok(daemon.log().contains("linked to").then_some(()))
    })?;
    let (ua, ub, (from, _), into) = (a.ud()?, b.ud()?, a.source(8)?, b.area(100)?);
    b.receive(ub, into, 1)?;
    let host_of_b = host::Host::from_environment()
        .expect("there are two hosts")
        .peer;
    for gid in [b.address(), host_of_b.into()] {
        let send = SendWr::send(from.sge(0, 8)).to(a.address_handle(gid), ub.number, QKEY);
        a.run(ua, send, Status::SUCCESS);
    }
    let (qa, _) = pair_with(a, b, usual, impatient)?;
    let write = SendWr::write(from.sge(0, 8), into.remote(0));
    a.run(qa, write, Status::RETRIES_EXCEEDED);
    b.expect_no_completion();
    b.expect_untouched(into);
    Ok(())
}

fn data_arrives_whole_and_in_order_despite_loss(a: &mut End, b: &mut End) -> Result<()> {
    const MESSAGES: usize = 100;
    const SIZE: usize = 3000;
    let loss = Loss::start()?;
    let retries_soon = |connection| Connection {
        timeout: 15,
        ..connection
    };
    let (qa, qb) = pair_with(a, b, usual, retries_soon)?;
    let total = MESSAGES * SIZE;
    let ((from, bytes), received) = (a.source(total)?, b.area(total)?);
    let (written, read) = (b.area(total)?, a.area(total)?);
    let pieces = || (0..MESSAGES).map(|index| (index as u64, index * SIZE));

    let receives = pieces().map(|(id, at)| RecvWr::new(received.sge(at, SIZE)).id(id));
    b.post_recvs(qb, &Vec::from_iter(receives))?;
    let kinds: [&dyn Fn(usize) -> SendWr<'static>; 3] = [
        &|at| SendWr::send(from.sge(at, SIZE)),
        &|at| SendWr::write(from.sge(at, SIZE), written.remote(at)),
        &|at| SendWr::read(read.sge(at, SIZE), written.remote(at)),
    ];
    for request in kinds {
        a.post_sends(
            qa,
            &Vec::from_iter(pieces().map(|(id, at)| request(at).id(id))),
        )?;
        pieces().for_each(|(id, _)| _ = a.succeeds(id));
    }
    pieces().for_each(|(id, _)| assert_eq!(b.succeeds(id).byte_len as usize, SIZE));
    b.expect_bytes(received, &[(0, &bytes)]);
    b.expect_bytes(written, &[(0, &bytes)]);
    a.expect_bytes(read, &[(0, &bytes)]);
    assert!(loss.dropped()? > 0, "no packet was lost");
    Ok(())
}

/// Keeps a send queue busy with writes while `disturb` runs, until one of them fails.
/// All that was posted must complete.
fn write_until_failure(
    a: &mut End,
    b: &mut End,
    disturb: impl FnOnce() -> Result<()>,
) -> Result<()> {
    const DEPTH: u64 = 16;
    let gives_up = |connection| Connection {
        timeout: 16,
        retry_count: 3,
        ..connection
    };
    let (qa, _) = pair_with(a, b, usual, gives_up)?;
    let (from, into) = (a.area(16384)?, b.area(16384)?);
    let write = |id| SendWr::write(from.sge(0, from.len), into.remote(0)).id(id);
    a.post_sends(qa, &Vec::from_iter((0..DEPTH).map(write)))?;
    a.succeeds(0);
    a.post(qa, write(DEPTH))?;
    disturb()?;
    let (start, cq) = (Instant::now(), a.cq);
    for id in 1.. {
        let cqe = a.next_completion(cq);
        assert_eq!(cqe.wr_id, id);
        if cqe.status != Status::SUCCESS {
            (id + 1..id + DEPTH).for_each(|id| _ = a.expect(id, Status::FLUSHED));
            break;
        }
        assert!(start.elapsed() < TIMEOUT, "the writes go on");
        a.post(qa, write(id + DEPTH))?;
    }
    Ok(())
}

/// Passes over other events.
#[track_caller]
fn await_event(end: &mut End, kind: EventType) -> u32 {
    loop {
        let event = end.next_event(TIMEOUT).expect("the wait works");
        let event = event.unwrap_or_else(|| panic!("{kind:?} did not come"));
        if event.kind == kind {
            return event.info;
        }
    }
}

/// Puts the host right again, even if the case fails.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn port_goes_down_under_load(a: &mut End, b: &mut End) -> Result<()> {
    let set_link = |state| host::run(&["ip", "link", "set", NIC, state]).map(drop);
    let restore = Finally(|| _ = set_link("up"));
    write_until_failure(a, b, || set_link("down"))?;
    assert_eq!(await_event(a, EventType::PORT_ERROR), u32::from(PORT));
    drop(restore);
    assert_eq!(await_event(a, EventType::PORT_ACTIVE), u32::from(PORT));
    expect_health(a, b)
}

fn device_is_removed_under_load(a: &mut End, b: &mut End) -> Result<()> {
    let device = pvrdma_testkit::ib_device().expect("there is a device");
    let mut replacement = None;
    write_until_failure(a, b, || {
        replacement = Some(host::replace_device(&device)?);
        Ok(())
    })?;
    await_event(a, EventType::DEVICE_FATAL);
    // The removal waits for whoever has the device open, so its end shows that the daemon let go.
    let mut replacement = replacement.expect("the writes were disturbed");
    assert!(wait_for("the removal", || Ok(replacement.try_wait()?))?.success());
    Ok(())
}
