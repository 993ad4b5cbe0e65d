//! The verbs backend over `tests/guest/adapters/layer.c`, which makes rxe behave as an adapter does.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pvrdma_conformance::end::{
    End, PAGE, QKEY, expect_delivery, expect_health, join, pair, pair_with, usual,
};
use pvrdma_conformance::endpoint::{GuestEndpoint, resume_from_saved_state};
use pvrdma_driver::abi::{EventType, Mtu, QpState, Status};
use pvrdma_driver::link::{Link, MemoryChange, VhostUser};
use pvrdma_driver::{
    Connection, Payload, Placement, QpConfig, RecvWr, SendWr, numbered_gid, pattern, wait_for,
};
use pvrdma_testkit::{Daemon, expect_errno, verbs_args};
use tempfile::TempDir;
use vm_memory::{FileOffset, GuestAddress, GuestRegionMmap};

use super::host_limits::Check;
use super::kernel_users::{fast_mr, kernel, map};

#[rustfmt::skip]
pub const CHECKS: &[(&str, Check)] = &[
    ("firmware_leaves_the_device_unlocked", firmware_leaves_the_device_unlocked),
    ("traffic_leaves_the_device_unlocked", traffic_leaves_the_device_unlocked),
    ("all_limits_hold_together", all_limits_hold_together),
    ("receive_goes_before_a_later_send", receive_goes_before_a_later_send),
    ("traffic_class_is_the_operators", traffic_class_is_the_operators),
    ("larger_mtu_connects", larger_mtu_connects),
    ("srq_keeps_its_depth_with_no_last_wqe", srq_keeps_its_depth_with_no_last_wqe),
    ("restored_srq_gives_no_buffer_twice", restored_srq_gives_no_buffer_twice),
    ("adjacent_pages_are_registered_with_no_firmware", adjacent_pages_are_registered_with_no_firmware),
    ("fast_registration_needs_windows", fast_registration_needs_windows),
    ("stray_datagram_never_reaches_guest_ram", stray_datagram_never_reaches_guest_ram),
    ("srq_has_one_consumer", srq_has_one_consumer),
    ("refusal_after_reset_is_explained", refusal_after_reset_is_explained),
    ("daemon_waits_for_its_port", daemon_waits_for_its_port),
    ("ram_on_disk_is_named", ram_on_disk_is_named),
];

/// The layer's `$ADAPTER_CONTROL`.
pub struct Layer(TempDir);

impl Layer {
    pub fn new() -> Result<Self> {
        let layer = Self(TempDir::new()?);
        layer.hold("")?;
        layer.forget()?;
        Ok(layer)
    }

    /// The daemon, over the layer.
    pub fn command(&self, adapter: &str) -> Result<Command> {
        let mut command = Command::new(pvrdma_testkit::binary());
        command
            .env("LD_PRELOAD", std::env::var("ADAPTER_LAYER")?)
            .env("ADAPTER", adapter)
            .env("ADAPTER_CONTROL", self.0.path());
        Ok(command)
    }

    /// With two devices, the first with `options`.
    fn launch(&self, device: &str, adapter: &str, options: &str) -> Result<Daemon> {
        let mut command = self.command(adapter)?;
        command.args(verbs_args(device));
        Daemon::launch(command, &[options, ""], &[])
    }

    /// The same, with their guests.
    fn start(&self, device: &str, adapter: &str, options: &str) -> Result<(Arc<Daemon>, End, End)> {
        let daemon = Arc::new(self.launch(device, adapter, options)?);
        let end = |index| {
            let endpoint = GuestEndpoint::new(daemon.node(index)?, Some((daemon.clone(), index)));
            End::new(Box::new(endpoint))
        };
        Ok((daemon.clone(), end(0)?, end(1)?))
    }

    /// The held call goes on only once the next is in place.
    pub fn hold(&self, call: &str) -> Result<()> {
        let mut options = fs::File::options();
        let file =
            (options.create(true).truncate(false).write(true)).open(self.0.path().join("hold"))?;
        Ok(file.write_all_at(format!("{call:\0<31}").as_bytes(), 0)?)
    }

    fn forget(&self) -> Result<()> {
        Ok(fs::write(self.0.path().join("trace"), "")?)
    }

    /// The lines of the trace that contain `word`.
    fn lines(&self, word: &str) -> Vec<String> {
        let trace = fs::read_to_string(self.0.path().join("trace")).expect("a trace");
        let lines = trace.lines().filter(|line| line.contains(word));
        lines.map(String::from).collect()
    }

    fn await_held(&self, call: &str, times: usize) -> Result<()> {
        let is_held = || self.lines(&format!("held {call}")).len() >= times;
        wait_for("a held call", || Ok(is_held().then_some(()))).context(call.to_owned())
    }
}

/// `status` takes the device's lock.
fn firmware_leaves_the_device_unlocked(device: &str) -> Result<()> {
    let calls = "alloc_pd reg_mr_iova create_srq create_cq create_qp modify_qp destroy_qp \
                 destroy_srq destroy_cq dereg_mr dealloc_pd";
    let calls = Vec::from_iter(calls.split(' '));
    let layer = Layer::new()?;
    let (daemon, mut a, _b) = layer.start(device, "mlx5", "")?;
    layer.hold(calls[0])?;
    std::thread::scope(|scope| {
        let operator = scope.spawn(|| {
            calls.iter().enumerate().try_for_each(|(index, call)| {
                layer.await_held(call, 1)?;
                daemon.status(0)?;
                layer.hold(calls.get(index + 1).unwrap_or(&""))
            })
        });
        let pd = a.create_pd()?;
        let area = a.area_in(pd, 0, 8, pvrdma_driver::FULL_ACCESS)?;
        let srq = a.create_srq(pd, 4, 1)?;
        let qp = a.qp(usual)?;
        let connection = a.route(a.address(), qp);
        a.connect(qp, connection)?;
        a.destroy_qp(qp)?;
        a.guest().destroy_srq(srq)?;
        a.deregister(area.mr)?;
        a.guest().destroy_pd(pd)?;
        operator.join().expect("no panic")
    })?;
    ensure!(layer.lines("gave up").is_empty());
    Ok(())
}

/// For a first datagram, a QP that fails, and a pause.
fn traffic_leaves_the_device_unlocked(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    let (daemon, mut a, mut b) = layer.start(device, "mlx5", "")?;
    let ((qa, _), datagrams, area) = (pair(&mut a, &mut b)?, a.ud()?, a.area(8)?);
    let mut hold_during = |call, action: &dyn Fn(&mut End) -> Result<()>| {
        layer.forget().and(layer.hold(call))?;
        std::thread::scope(|scope| {
            let operator = scope.spawn(|| {
                layer.await_held(call, 1)?;
                daemon.status(0).and(layer.hold(""))
            });
            action(&mut a)?;
            operator.join().expect("no panic")
        })?;
        ensure!(layer.lines("gave up").is_empty(), "{call}");
        Ok(())
    };
    hold_during("create_ah", &|a| {
        let send =
            SendWr::send(Payload::EMPTY).to(a.address_handle(a.address()), datagrams.number, QKEY);
        a.run(datagrams, send, Status::SUCCESS);
        Ok(())
    })?;
    hold_during("modify_qp", &|a| {
        a.receive(qa, area, 1)?;
        a.run(qa, SendWr::send(area.sge(0, 9)), Status::LOCAL_PROTECTION);
        a.expect(1, Status::FLUSHED);
        Ok(())
    })?;
    hold_during("modify_qp", &|a| Ok(a.guest().pause()?))
}

fn all_limits_hold_together(device: &str) -> Result<()> {
    for (adapter, expected, post) in [
        ("mlx5", (4096, 16, 432), "post_send"),
        ("bnxt_re", (16384, 6, 96), "post_inline"),
        ("irdma", (16384, 13, 96), "post_inline"),
    ] {
        let layer = Layer::new()?;
        let (_daemon, mut a, mut b) = layer.start(device, adapter, "")?;
        let info = *a.guest().device();
        let (depth, sges) = (info.capabilities.max_qp_wr, info.capabilities.max_sge);
        assert_eq!((depth, sges, info.max_inline_data), expected, "{adapter}");
        let qa = a.qp(|it| it.depth(depth).sges(sges).inline(info.max_inline_data))?;
        let qb = b.qp(usual)?;
        join((&mut a, qa), (&mut b, qb), usual)?;
        let len = info.max_inline_data as usize;
        let (bytes, into) = (pattern(1, 2 * len), b.area(2 * len)?);
        let write = |at| SendWr::write(Payload::Inline(&bytes[at..][..len]), into.remote(at));
        a.post_sends(qa, &[write(0).unsignalled(), write(len)])?;
        a.succeeds(0);
        b.expect_bytes(into, &[(0, &bytes)]);
        assert_eq!(layer.lines("post_")[0], post);
    }
    Ok(())
}

/// The guest posts both while the daemon is between a turn's receives and its sends.
fn receive_goes_before_a_later_send(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    let (_daemon, mut a, mut b) = layer.start(device, "mlx5", "")?;
    let ((qa, _), into) = (pair(&mut a, &mut b)?, b.area(8)?);
    layer.hold("post_recv")?;
    a.post_recvs(qa, &[RecvWr::new(Payload::EMPTY)])?;
    layer.await_held("post_recv", 1)?;
    a.post_recvs(qa, &[RecvWr::new(Payload::EMPTY)])?;
    a.post(qa, SendWr::write(Payload::EMPTY, into.remote(0)))?;
    layer.hold("")?;
    a.succeeds(0);
    assert_eq!(
        layer.lines("post_"),
        ["held post_recv", "post_recv", "post_send"]
    );

    // A peer that is no guest of this daemon gets a second chance.
    let (qp, nobody) = (a.qp(usual)?, a.spare_address(9));
    let connection = Connection {
        rnr_retry: 0,
        ..a.route(nobody, qp)
    };
    layer.forget()?;
    a.connect(qp, connection)?;
    assert_eq!(layer.lines("rnr_retry"), ["rnr_retry 1"]);
    Ok(())
}

fn traffic_class_is_the_operators(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    let (_daemon, mut a, mut b) = layer.start(device, "mlx5", "traffic-class=106")?;
    for (end, expected) in [(&mut a, "class 106 level 3"), (&mut b, "class 0 level 0")] {
        layer.forget()?;
        let (connected, datagrams) = (end.qp(usual)?, end.ud()?);
        let mut transitions = end.route(end.address(), connected).transitions();
        transitions[1].attributes.path.traffic_class = 224;
        end.apply(connected, &transitions)?;
        let mut address = end.address_handle(end.address());
        address.class_and_flow = 224 << 20;
        let send = SendWr::send(Payload::EMPTY).to(address, datagrams.number, QKEY);
        end.run(datagrams, send, Status::SUCCESS);
        assert_eq!(layer.lines("class"), [expected; 2]);
    }
    Ok(())
}

fn larger_mtu_connects(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    let (daemon, mut a, mut b) = layer.start(device, "mlx5", "")?;
    let jumbo = |connection| Connection {
        mtu: Mtu::BYTES_4096,
        ..connection
    };
    let ((qa, qb), port) = (pair_with(&mut a, &mut b, usual, jumbo)?, a.mtu()?);
    assert_eq!(layer.lines("mtu"), vec![format!("mtu {port}"); 2]);
    daemon.await_log(&format!("4096 is lowered to the host port's {port}"))?;
    let ((from, bytes), into) = (a.source(10_000)?, b.area(10_000)?);
    b.receive(qb, into, 1)?;
    a.run(qa, SendWr::send(from.sge(0, 10_000)), Status::SUCCESS);
    b.succeeds(1);
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

fn srq_keeps_its_depth_with_no_last_wqe(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    let (_daemon, mut a, mut b) = layer.start(device, "bnxt_re", "")?;
    crate::host_cases::host_device::srq_keeps_its_depth_as_qps_come_and_go(&mut a, &mut b)
}

/// Of three receives, the adapter completes the second while the first is still being filled.
fn restored_srq_gives_no_buffer_twice(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    let (_daemon, mut a, mut b) = layer.start(device, "mlx5", "")?;
    let pd = b.pd;
    let srq = b.create_srq(pd, 4, 1)?;
    let receives = [1, 2, 3, 4].map(|id| RecvWr::new(Payload::EMPTY).id(id));
    let send = SendWr::send(Payload::EMPTY);
    let (qa, qb) = (a.qp(usual)?, b.qp(|config| config.sharing(srq))?);
    join((&mut a, qa), (&mut b, qb), usual)?;
    b.post_srq_recvs(srq, &receives[..3])?;
    layer.hold("receive")?;
    a.run(qa, send, Status::SUCCESS);
    layer.await_held("receive", 1)?;
    layer.hold("")?;
    a.run(qa, send, Status::SUCCESS);
    b.succeeds(2);

    b.guest().pause()?;
    resume_from_saved_state(b.guest())?;
    b.expect_event(EventType::SRQ_ERROR, srq.handle);
    b.expect_event(EventType::QP_FATAL, qb.handle);
    let (qa, qb) = (a.qp(usual)?, b.qp(|config| config.sharing(srq))?);
    join((&mut a, qa), (&mut b, qb), usual)?;
    b.post_srq_recvs(srq, &receives[3..])?;
    a.run(qa, send, Status::SUCCESS);
    b.succeeds(4);
    Ok(())
}

fn adjacent_pages_are_registered_with_no_firmware(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    layer.hold("vendor")?;
    let daemon = layer.launch(device, "mlx5", "")?;
    let (mut a, _) = kernel(&daemon, 0, numbered_gid(0))?;
    let (mut b, _) = kernel(&daemon, 1, numbered_gid(1))?;
    let ((qa, qb), mut fast) = (pair(&mut a, &mut b)?, fast_mr(&mut b)?);
    let (from, bytes) = a.source(5000)?;
    for (placement, registrations) in [(Placement::Adjacent, 0), (Placement::Scattered, 1)] {
        let buffer = b.guest().alloc(2 * PAGE, placement)?;
        layer.forget()?;
        let operands = map(&mut b, &mut fast, buffer.pages(), 100, 5000)?;
        b.run(qb, SendWr::fast_register(operands), Status::SUCCESS);
        let write = SendWr::write(from.sge(0, 5000), fast.mr.remote(0));
        a.run(qa, write, Status::SUCCESS);
        b.run(qb, SendWr::local_invalidate(fast.mr.rkey), Status::SUCCESS);
        assert!(b.guest().read(&buffer, 100, 5000)? == bytes);
        assert_eq!(layer.lines("reg_mr_iova").len(), registrations);
    }
    Ok(())
}

fn fast_registration_needs_windows(device: &str) -> Result<()> {
    for (adapter, pages) in [("irdma", 128), ("bnxt_re", 0)] {
        let daemon = Layer::new()?.launch(device, adapter, "")?;
        let capabilities = daemon.guest(0)?.device().capabilities;
        assert_eq!(capabilities.max_fast_reg_page_list_len, pages);
    }
    Ok(())
}

/// As when its QP's number has passed to another network while it was on its way.
fn stray_datagram_never_reaches_guest_ram(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    let (daemon, mut a, mut b) = layer.start(device, "mlx5", "network=other")?;
    let (ua, ub, (from, _), into) = (a.ud()?, b.ud()?, a.source(100)?, b.area(200)?);
    b.receive(ub, into, 1)?;
    layer.hold(&format!("to {}", ub.number))?;
    let send = SendWr::send(from.sge(0, 100)).to(a.address_handle(a.address()), ua.number, QKEY);
    a.run(ua, send, Status::SUCCESS);
    let dropped =
        |status: serde_json::Value| status["devices"][1]["counters"]["dropped_datagrams"] == 1;
    wait_for("the drop", || {
        Ok(daemon.status_json().is_ok_and(dropped).then_some(()))
    })?;
    b.expect_no_completion();
    b.expect_untouched(into);
    Ok(())
}

fn srq_has_one_consumer(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    let (_daemon, mut a, mut b) = layer.start(device, "mlx5", "")?;
    let pd = b.pd;
    let [of_rc, of_ud] = [b.create_srq(pd, 4, 1)?, b.create_srq(pd, 4, 1)?];
    b.qp(|config| config.sharing(of_rc))?;
    let datagrams = |srq| QpConfig::ud(b.cq).sharing(srq);
    let [refused, accepted] = [of_rc, of_ud].map(datagrams);
    expect_errno(b.qp(|_| refused), libc::EINVAL);
    b.qp(|_| accepted)?;
    let (qa, qb) = (a.qp(usual)?, b.qp(|config| config.sharing(of_ud))?);
    join((&mut a, qa), (&mut b, qb), usual)?;
    b.post_srq_recvs(of_ud, &[RecvWr::new(Payload::EMPTY).id(1)])?;
    a.run(qa, SendWr::send(Payload::EMPTY), Status::SUCCESS);
    b.succeeds(1);
    Ok(())
}

fn refusal_after_reset_is_explained(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    let (daemon, mut a, mut b) = layer.start(device, "irdma", "")?;
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    a.set_state(qa, QpState::RESET)?;
    join((&mut a, qa), (&mut b, qb), usual)?;
    expect_delivery((&mut a, qa), (&mut b, qb))?;
    a.set_state(qa, QpState::RESET)?;
    let connection = a.route(b.address(), qb);
    ensure!(a.connect(qa, connection).is_err());
    daemon.await_log("some adapters cannot after RESET")?;
    expect_health(&mut a, &mut b)
}

fn daemon_waits_for_its_port(device: &str) -> Result<()> {
    let layer = Layer::new()?;
    layer.hold("port")?;
    let (daemon, mut a, mut b) = std::thread::scope(|scope| {
        scope.spawn(|| layer.await_held("port", 3).and_then(|()| layer.hold("")));
        layer.start(device, "mlx5", "")
    })?;
    assert_eq!(daemon.log().matches("port 1 is down").count(), 1);
    expect_health(&mut a, &mut b)
}

/// A lab guest's `/var/tmp` is on an overlay, which is no more tmpfs than a disk is.
fn ram_on_disk_is_named(device: &str) -> Result<()> {
    const LEN: usize = 1 << 20;
    let layer = Layer::new()?;
    let (daemon, mut a, _b) = layer.start(device, "mlx5", "")?;
    ensure!(!daemon.log().contains("a file on disk"));
    let file = tempfile::tempfile_in("/var/tmp")?;
    file.set_len(LEN as u64)?;
    let backing = Some(FileOffset::new(file, 0));
    let region = GuestRegionMmap::from_range(GuestAddress(1 << 40), LEN, backing)?;
    let link = a.guest().link::<VhostUser>().context("another link")?;
    link.change_memory(MemoryChange::Plugged(&region))?;
    daemon.await_log("a file on disk")
}
