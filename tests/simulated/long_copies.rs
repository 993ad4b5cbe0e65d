//! Long messages: copies that run with no lock held, that go past the caches, and whose pages are
//! mapped ahead.

use std::os::unix::fs::MetadataExt;
use std::sync::mpsc;
use std::time::Duration;

use pvrdma_device::{Activity, Tuning};
use pvrdma_driver::abi::{QpState, Status};
use pvrdma_driver::{
    Buffer, Context, FULL_ACCESS, Layout, Memory, Mr, Placement, RecvWr, Result, SendWr, pattern,
};
use pvrdma_ring::CopyPlan;
use vm_memory::GuestMemoryRegion;

use crate::scene::{MOMENT, Scene};

const UNLOCKED_FROM: u32 = 32 << 10;
const SIZE: usize = 200_000;

/// A source full of a pattern in our guest, and a zeroed target in the peer.
struct Transfer {
    scene: Scene,
    from: (Buffer, Mr),
    into: (Buffer, Mr),
    payload: Vec<u8>,
}

impl Transfer {
    fn new(placement: Placement) -> Result<Self> {
        let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
        let (from, payload) = (scene.ours.registered(SIZE, placement)?, pattern(1, SIZE));
        scene.ours.guest.write(&from.0, 0, &payload)?;
        Ok(Self {
            into: scene.peer.registered(SIZE, placement)?,
            scene,
            from,
            payload,
        })
    }

    fn write(&self, from: usize, to: usize, len: usize) -> SendWr<'static> {
        SendWr::write(self.from.1.sge(from, len), self.into.1.remote(to))
    }

    /// One turn of a device, and the copy that it leaves.
    fn turn(&self, device: usize) -> (Activity, CopyPlan) {
        let (world, mut plan) = (&self.scene.world, CopyPlan::default());
        let device = world.device(device);
        let activity = device.run_and_plan(world.now(), 1 << 20, Some(UNLOCKED_FROM), &mut plan);
        (activity, plan)
    }

    fn plan(&self, device: usize) -> CopyPlan {
        let mut plans = (0..3).map(|_| self.turn(device).1);
        plans.find(CopyPlan::is_begun).expect("a copy is planned")
    }

    /// Gives a device turns until it has nothing to do. Returns how many bytes they planned.
    fn finish(&self, device: usize) -> u64 {
        let mut planned = 0;
        for _ in 0..20 {
            let mut plan = self.turn(device).1;
            planned += plan.bytes();
            plan.run();
        }
        planned
    }

    fn arrived(&self) -> Result<Vec<u8>> {
        self.scene.peer.guest.read(&self.into.0, 0, SIZE)
    }
}

#[test]
fn the_last_byte_and_the_completions_follow_an_unlocked_copy() -> Result<()> {
    for placement in [Placement::Adjacent, Placement::Scattered] {
        for kind in ["write", "send", "read"] {
            let mut it = Transfer::new(placement)?;
            let (source, target) = (it.from.1.sge(0, SIZE), it.into.1.sge(0, SIZE));
            let (write, read) = (
                it.write(0, 0, SIZE),
                SendWr::read(target, it.from.1.remote(0)),
            );
            let Scene {
                ours,
                peer,
                qp,
                peer_qp,
                ..
            } = &mut it.scene;
            peer.guest.post_recv(*peer_qp, RecvWr::new(target))?;
            match kind {
                "write" => ours.guest.post_send(*qp, write)?,
                "send" => ours.guest.post_send(*qp, SendWr::send(source))?,
                _ => peer.guest.post_send(*peer_qp, read)?,
            }
            let requester = usize::from(kind == "read");
            let mut plan = it.plan(requester);
            assert!(it.arrived()?.iter().all(|&byte| byte == 0));
            // Neither device is locked.
            assert_eq!(it.turn(1 - requester).0, Activity::Asleep(None));
            (0..7).rev().for_each(|share| plan.run_share(share, 7));
            plan.clear();
            let arrived = it.arrived()?;
            assert!(arrived[..SIZE - 64] == it.payload[..SIZE - 64] && arrived[SIZE - 1] == 0);
            let poll = |scene: &mut Scene| -> Result<_> {
                let cqes = [&mut scene.ours, &mut scene.peer].map(|it| it.guest.poll(it.cq));
                let [ours, theirs] = cqes.map(|cqe| Ok(cqe?.map(|cqe| cqe.status)));
                ours.and_then(|ours| Ok([ours, theirs?]))
            };
            assert_eq!(poll(&mut it.scene)?, [None; 2]);

            assert_eq!(it.finish(requester), 0);
            assert!(it.arrived()? == it.payload, "{kind}");
            let expected =
                [kind != "read", kind != "write"].map(|it| it.then_some(Status::SUCCESS));
            assert_eq!(poll(&mut it.scene)?, expected);
        }
    }
    Ok(())
}

/// Checks that `end_access` does not return before the copy in `plan` has run.
fn assert_waits_for(mut plan: CopyPlan, end_access: impl FnOnce() -> Result<()> + Send) {
    let (report, ended) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || report.send(end_access()));
        let early = ended.recv_timeout(Duration::from_millis(30));
        plan.run();
        assert!(early.is_err(), "it did not wait: {early:?}");
        ended.recv().unwrap().unwrap();
    });
}

#[test]
fn commands_and_pauses_wait_for_an_unlocked_copy_at_both_ends() -> Result<()> {
    let endings: [fn(&mut Transfer) -> Result<()>; 5] = [
        |it| it.scene.ours.guest.deregister(it.from.1),
        |it| it.scene.peer.guest.deregister(it.into.1),
        |it| (it.scene.peer.guest).set_qp_state(it.scene.peer_qp, QpState::ERR),
        |it| it.scene.ours.guest.pause(),
        |it| it.scene.peer.guest.pause(),
    ];
    for end_access in endings {
        let mut it = Transfer::new(Placement::Adjacent)?;
        let write = it.write(0, 0, SIZE);
        it.scene.ours.guest.post_send(it.scene.qp, write)?;
        assert_waits_for(it.plan(0), || end_access(&mut it));
        let before = it.arrived()?;
        it.finish(0);
        assert!(before[0] != 0 && it.arrived()? == before);
    }
    Ok(())
}

#[test]
fn an_invalidation_and_a_flush_wait_for_an_unlocked_copy() -> Result<()> {
    for is_key_bad in [false, true] {
        let mut it = Transfer::new(Placement::Adjacent)?;
        let Scene { ours, peer, .. } = &mut it.scene;
        peer.pd = peer.guest.create_pd(Context::KERNEL)?;
        peer.cq = peer.guest.create_cq(Context::KERNEL, 16)?;
        let (qp, peer_qp) = ours.pair_with(peer, |config| config)?;
        let mut fast = peer.guest.create_fast_mr(peer.pd, 64)?;
        let pages = (peer.guest).map_fast_mr(&mut fast, &it.into.0, 0..SIZE, FULL_ACCESS)?;
        peer.guest
            .post_send(peer_qp, SendWr::fast_register(pages))?;
        let write = SendWr::write(it.from.1.sge(0, SIZE), fast.mr.remote(0));
        it.scene.world.pass(MOMENT);
        it.scene.ours.guest.post_send(qp, write)?;
        let plan = it.plan(0);
        // A request that fails takes its QP to ERR.
        let key = if is_key_bad { 0 } else { fast.mr.rkey };
        (it.scene.peer.guest).post_send(peer_qp, SendWr::local_invalidate(key))?;
        let (device, now) = (it.scene.world.device(1), it.scene.world.now());
        assert_waits_for(plan, || {
            device.run(now, 1 << 20);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn writes_that_share_one_unlocked_copy_land_in_order_and_once() -> Result<()> {
    const LEN: usize = 70_001;
    for placement in [Placement::Adjacent, Placement::Scattered] {
        let mut it = Transfer::new(placement)?;
        let (places, mut expected) = ([(5, 100), (9000, 3), (77, 50_000)], vec![0; SIZE]);
        let writes = places.map(|(from, to)| it.write(from, to, LEN).unsignalled());
        for (from, to) in places {
            expected[to..][..LEN].copy_from_slice(&it.payload[from..][..LEN]);
        }
        let last = it.write(0, SIZE - 8, 0);
        (it.scene.ours.guest).post_sends(it.scene.qp, writes.into_iter().chain([last]))?;
        let mut plan = it.plan(0);
        assert_eq!(plan.bytes(), 3 * LEN as u64);
        plan.run();
        assert!(it.arrived()? == expected);

        // The receiver has seen the last bytes, and uses its buffer for something else.
        it.scene.peer.guest.write(&it.into.0, 0, &[7; SIZE])?;
        it.scene.peer.guest.pause()?;
        it.scene.world.pass(MOMENT);
        it.scene.peer.guest.resume()?;
        it.scene.world.pass(10 * MOMENT);
        assert_eq!(it.scene.drain()?, [Status::SUCCESS]);
        assert!(it.arrived()? == [7; SIZE]);
        let counters = it.scene.world.device(1).status().counters;
        assert_eq!(counters.bytes_received, 3 * LEN as u64);
    }
    Ok(())
}

#[test]
fn a_long_write_arrives_whole_whether_its_target_is_new_or_in_use() -> Result<()> {
    for placement in [Placement::Adjacent, Placement::Scattered] {
        let mut it = Transfer::new(placement)?;
        for (from, to, len) in [(0, 0, 65536), (3, 4097, 150_001), (70, 4097, 150_001)] {
            let (write, mut expected) = (it.write(from, to, len), it.arrived()?);
            expected[to..][..len].copy_from_slice(&it.payload[from..][..len]);
            it.scene.ours.guest.post_send(it.scene.qp, write)?;
            assert_eq!(it.scene.drain()?, [Status::SUCCESS]);
            assert!(it.arrived()? == expected);
        }
    }
    Ok(())
}

#[test]
fn mapping_a_new_mr_allocates_no_page_and_ends_with_the_mr() -> Result<()> {
    const MIB: usize = 1 << 20;
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    let (device, node) = (scene.world.device(0), &mut scene.ours);
    let batches = || (0..).take_while(|_| device.prefault(|| false)).count();
    let (buffer, _) = node.registered(40 * MIB, Placement::Adjacent)?;
    node.guest.write(&buffer, 5 * MIB + 4096, &[1; 100_000])?;
    let mapping = node.guest.memory().mapping(Memory::BOOT_REGION)?;
    let file = mapping.file_offset().unwrap().file().try_clone()?;
    let blocks = file.metadata()?.blocks();
    assert!(!device.prefault(|| true));
    assert_eq!(batches(), 3);
    assert_eq!(file.metadata()?.blocks(), blocks);

    let mr = node.guest.register(node.pd, &buffer, FULL_ACCESS)?;
    node.guest.pause()?;
    assert_eq!(batches(), 0);
    node.guest.resume()?;
    assert!(device.prefault(|| false));
    node.guest.deregister(mr)?;
    assert_eq!(batches(), 0);
    Ok(())
}
