//! Each case runs once for every store that the devices make in it, with a crash before that store.

use std::time::Duration;

use anyhow::Result;
use pvrdma_driver::abi::command::MrKind;
use pvrdma_driver::abi::{
    Access, EventType, GSI_QKEY, Gid, MULTICAST_QPN, QpState, QpType, Status,
};
use pvrdma_driver::{
    Connection, Context, FULL_ACCESS, MrChange, Placement, QpConfig, RecvWr, SendWr,
    datagram_transitions, pattern,
};

use super::{completions, scene, successes};
use crate::scene::{MOMENT, NOTHING, Scene};

/// `case` calls its second argument once it has set itself up.
fn at_every_store(
    least: u32,
    mut case: impl FnMut(&mut Scene, &dyn Fn()) -> Result<()>,
) -> Result<()> {
    for stores in 0.. {
        println!("a crash after {stores} stores");
        let mut scene = scene()?;
        let world = scene.world.clone();
        case(&mut scene, &|| world.crash_after(stores))?;
        if world.awaits_crash() {
            assert!(stores >= least, "only {stores} stores");
            break;
        }
    }
    Ok(())
}

#[test]
fn messages_arrive_once_and_complete_once() -> Result<()> {
    at_every_store(40, |scene, arm| {
        let Scene {
            world,
            ours,
            peer,
            qp,
            peer_qp,
        } = scene;
        let (source, from) = ours.registered(32768, Placement::Scattered)?;
        let (target, to) = peer.registered(32768, Placement::Scattered)?;
        let (sent, old) = (pattern(1, 16384), pattern(2, 64));
        ours.guest.write(&source, 0, &sent)?;
        peer.guest.write(&target, 30000, &old)?;
        let receives = [
            to.sge(0, 64),
            to.sge(100, 9000),
            to.sge(0, 0),
            to.sge(10000, 64),
        ];
        peer.guest.post_recvs(
            *peer_qp,
            (10..)
                .zip(receives)
                .map(|(id, sge)| RecvWr::new(sge).id(id)),
        )?;
        ours.guest.arm(ours.cq, false)?;
        peer.guest.arm(peer.cq, false)?;
        let sends = [
            SendWr::send(from.sge(0, 64)).id(1),
            SendWr::send(from.sge(64, 9000)).unsignalled(),
            SendWr::write(from.sge(0, 8), to.remote(20000)).unsignalled(),
            SendWr::write(from.sge(8, 8), to.remote(20000))
                .with_immediate(7)
                .id(2),
            SendWr::read(from.sge(30000, 64), to.remote(30000)).id(3),
            SendWr::write(from.sge(0, 64), to.remote(30000))
                .fenced()
                .id(4),
        ];
        ours.guest.post_sends(*qp, sends)?;
        arm();
        world.pass(MOMENT);
        assert_eq!(
            (successes(ours), successes(peer)),
            (vec![1, 2, 3, 4], vec![10, 11, 12])
        );
        for node in [&mut *ours, &mut *peer] {
            assert_eq!(node.guest.next_notification(Duration::ZERO)?, Some(node.cq));
        }
        assert!(peer.guest.read(&target, 0, 64)? == sent[..64]);
        assert!(peer.guest.read(&target, 100, 9000)? == sent[64..9064]);
        assert_eq!(peer.guest.read(&target, 20000, 8)?, sent[8..16]);
        assert_eq!(ours.guest.read(&source, 30000, 64)?, old);

        ours.guest
            .post_send(*qp, SendWr::send(from.sge(0, 64)).id(5))?;
        world.pass(MOMENT);
        assert_eq!((successes(ours), successes(peer)), (vec![5], vec![13]));
        Ok(())
    })
}

#[test]
fn a_snapshot_from_before_the_daemon_was_back_confirms_only_what_had_begun() -> Result<()> {
    at_every_store(5, |scene, arm| {
        let Scene {
            world,
            ours,
            peer,
            qp,
            ..
        } = scene;
        let (source, from) = ours.registered(8, Placement::Adjacent)?;
        let (target, to) = peer.registered(16, Placement::Adjacent)?;
        let write = |id, offset| SendWr::write(from.sge(0, 8), to.remote(offset)).id(id);
        ours.guest.post_send(*qp, write(1, 0))?;
        arm();
        world.device(0).run(world.now(), 1 << 20);
        if world.awaits_crash() {
            return Ok(());
        }
        let roots = world.kill();
        ours.guest.write(&source, 0, b"restored")?;
        ours.guest.post_send(*qp, write(2, 8))?;
        let snapshot = ours.guest.memory().snapshot()?;
        // This stands for another message, posted after the snapshot.
        ours.guest.write(&source, 0, b"replaced")?;
        let _ = [0, 1].map(|index| world.replug(index, roots[index]));
        world.pass(MOMENT);
        assert_eq!(peer.guest.read(&target, 8, 8)?, b"replaced");

        world.unplug(0);
        ours.guest.memory().revert(&snapshot)?;
        world.replug(0, roots[0]);
        world.pass(Duration::from_secs(2));
        let last = completions(ours)?.pop().expect("both have ended");
        assert_eq!(last.wr_id, 2);
        assert_ne!(last.status, Status::SUCCESS);
        Ok(())
    })
}

#[test]
fn an_atomic_counts_once_or_fails_only_its_own_connection() -> Result<()> {
    let mut failures = 0;
    at_every_store(20, |scene, arm| {
        let Scene {
            world,
            ours,
            peer,
            qp,
            peer_qp,
        } = scene;
        let (other, _) = ours.pair_with(peer, |config| config)?;
        let (results, into) = ours.registered(64, Placement::Adjacent)?;
        let (counter, word) = peer.registered(64, Placement::Adjacent)?;
        let add = |n: usize| SendWr::fetch_add(into.sge(8 * n, 8), word.remote(0), 1);
        ours.guest.post_sends(*qp, (0..3).map(add))?;
        arm();
        world.pass(Duration::from_secs(5));
        let statuses = Vec::from_iter(completions(ours)?.iter().map(|cqe| cqe.status));
        let done = statuses
            .iter()
            .take_while(|&&status| status == Status::SUCCESS)
            .count();
        assert_eq!(statuses.len(), 3);
        for n in 0..done {
            assert_eq!(
                ours.guest.read(&results, 8 * n, 8)?,
                (n as u64).to_le_bytes()
            );
        }
        let sum = usize::from(peer.guest.read(&counter, 0, 1)?[0]);
        if done == 3 {
            assert_eq!(sum, 3);
        } else {
            failures += 1;
            assert!(sum <= done + 1, "{sum} additions, and {done} completions");
            assert_eq!(peer.guest.query_qp(*peer_qp)?.qp_state, QpState::ERR);
            let event = peer
                .guest
                .next_event(Duration::ZERO)?
                .expect("the peer is told");
            assert_eq!(
                (event.kind, event.info),
                (EventType::QP_FATAL, peer_qp.handle)
            );
        }
        ours.guest
            .post_send(other, SendWr::write(into.sge(0, 8), word.remote(8)).id(9))?;
        world.pass(MOMENT);
        assert_eq!(successes(ours), [9]);
        Ok(())
    })?;
    // For each atomic: before it, before its result, before their count and before the cursor.
    assert_eq!(failures, 3 * 4);
    Ok(())
}

#[test]
fn a_shared_receive_stays_with_its_message_when_its_slot_is_used_again() -> Result<()> {
    const LONG: usize = 100_000;
    at_every_store(30, |scene, arm| {
        let Scene {
            world, ours, peer, ..
        } = scene;
        let srq = peer.guest.create_srq(peer.pd, 2, 1)?;
        let mut connect = || -> Result<_> {
            let sender = ours.guest.create_qp(ours.pd, &QpConfig::rc(ours.cq))?;
            let receiver = peer
                .guest
                .create_qp(peer.pd, &QpConfig::rc(peer.cq).sharing(srq))?;
            ours.guest
                .connect_qp(sender, &Connection::to(peer.gid, receiver.number))?;
            peer.guest
                .connect_qp(receiver, &Connection::to(ours.gid, sender.number))?;
            Ok(sender)
        };
        let (slow, quick) = (connect()?, connect()?);
        let (source, from) = ours.registered(LONG, Placement::Adjacent)?;
        let (target, to) = peer.registered(3 * LONG, Placement::Adjacent)?;
        let sent = pattern(3, LONG);
        ours.guest.write(&source, 0, &sent)?;
        let receive = |n: usize| RecvWr::new(to.sge(n * LONG, LONG)).id(n as u64);
        peer.guest.post_srq_recvs(srq, [receive(0), receive(1)])?;
        world.pass(MOMENT);
        ours.guest
            .post_send(slow, SendWr::send(from.sge(0, LONG)).id(1))?;
        ours.guest
            .post_send(quick, SendWr::send(from.sge(0, 8)).id(2))?;
        arm();
        let mut received = Vec::new();
        for _ in 0..100 {
            world.turn(0, 1 << 15);
            for cqe in completions(peer)? {
                if received.is_empty() {
                    peer.guest.post_srq_recvs(srq, [receive(2)])?;
                }
                let (at, len) = (cqe.wr_id as usize * LONG, cqe.byte_len as usize);
                assert!(peer.guest.read(&target, at, len)? == sent[..len]);
                received.push((cqe.wr_id, len));
            }
        }
        received.sort_unstable();
        assert!(
            received == [(0, LONG), (1, 8)] || received == [(0, 8), (1, LONG)],
            "{received:?}"
        );
        assert_eq!(successes(ours).len(), 2);
        ours.guest.post_send(quick, SendWr::send(NOTHING))?;
        world.pass(MOMENT);
        assert_eq!(successes(peer), [2]);
        Ok(())
    })
}

#[test]
fn no_datagram_arrives_twice_and_at_most_one_is_lost() -> Result<()> {
    at_every_store(20, |scene, arm| {
        let Scene {
            world, ours, peer, ..
        } = scene;
        let [sender, receiver] = [&mut *ours, &mut *peer].map(|node| {
            let qp = node
                .guest
                .create_qp(node.pd, &QpConfig::ud(node.cq))
                .unwrap();
            node.guest
                .apply(qp, &datagram_transitions(QpType::UD, 5))
                .unwrap();
            qp
        });
        let (_, to) = peer.registered(64, Placement::Adjacent)?;
        peer.guest
            .post_recvs(receiver, [RecvWr::new(to.sge(0, 64)); 8])?;
        let address = ours.pd.address_of(peer.gid);
        let send = |n| {
            SendWr::send(NOTHING)
                .with_immediate(n)
                .to(address, receiver.number, 5)
        };
        ours.guest.post_sends(sender, (0..3).map(send))?;
        arm();
        world.pass(MOMENT);
        assert_eq!(successes(ours).len(), 3);
        let arrived = completions(peer)?;
        assert!(
            arrived.len() >= 2 && arrived.is_sorted_by(|a, b| a.immediate < b.immediate),
            "{arrived:?}"
        );
        Ok(())
    })
}

#[test]
fn an_unreliable_connection_loses_nothing_and_repeats_nothing() -> Result<()> {
    at_every_store(20, |scene, arm| {
        let Scene {
            world, ours, peer, ..
        } = scene;
        let sender = ours
            .guest
            .create_qp(ours.pd, &QpConfig::new(QpType::UC, ours.cq))?;
        let receiver = peer
            .guest
            .create_qp(peer.pd, &QpConfig::new(QpType::UC, peer.cq))?;
        ours.guest.apply(
            sender,
            &Connection::to(peer.gid, receiver.number).unreliable_transitions(),
        )?;
        peer.guest.apply(
            receiver,
            &Connection::to(ours.gid, sender.number).unreliable_transitions(),
        )?;
        let ((_, from), (_, to)) = (
            ours.registered(8, Placement::Adjacent)?,
            peer.registered(8, Placement::Adjacent)?,
        );
        peer.guest
            .post_recvs(receiver, [RecvWr::new(to.sge(0, 8)); 8])?;
        ours.guest.post_sends(
            sender,
            (0..3).map(|n| SendWr::send(from.sge(0, 8)).with_immediate(n)),
        )?;
        arm();
        world.pass(MOMENT);
        assert_eq!(successes(ours).len(), 3);
        assert_eq!(
            Vec::from_iter(completions(peer)?.iter().map(|cqe| cqe.immediate)),
            [0, 1, 2]
        );
        Ok(())
    })
}

#[test]
fn keys_are_registered_and_invalidated_once() -> Result<()> {
    at_every_store(40, |scene, arm| {
        let Scene {
            world, ours, peer, ..
        } = scene;
        ours.pd = ours.guest.create_pd(Context::KERNEL)?;
        ours.cq = ours.guest.create_cq(Context::KERNEL, 16)?;
        let (qp, peer_qp) = ours.pair_with(peer, |config| config)?;
        let buffer = ours.guest.alloc(8192, Placement::Scattered)?;
        let (source, from) = peer.registered(8192, Placement::Scattered)?;
        peer.guest.write(&source, 0, &pattern(4, 8192))?;
        let [mut spent, mut fast] =
            [(); 2].map(|()| ours.guest.create_fast_mr(ours.pd, 2).unwrap());
        let first = ours
            .guest
            .map_fast_mr(&mut spent, &buffer, 0..8192, FULL_ACCESS)?;
        let second = ours
            .guest
            .map_fast_mr(&mut fast, &buffer, 0..8192, FULL_ACCESS)?;
        ours.guest.post_recv(qp, RecvWr::new(NOTHING).id(5))?;
        let sends = [
            SendWr::fast_register(first).id(1),
            SendWr::write(spent.mr.sge(0, 0), from.remote(0)).id(2),
            SendWr::local_invalidate(spent.mr.rkey).id(3),
            SendWr::fast_register(second).id(4),
        ];
        ours.guest.post_sends(qp, sends)?;
        arm();
        world.pass(MOMENT);
        let write = SendWr::write(from.sge(0, 8192), fast.mr.remote(0));
        peer.guest.post_sends(
            peer_qp,
            [
                write.id(6),
                SendWr::send(NOTHING).invalidating(fast.mr.rkey).id(7),
            ],
        )?;
        world.pass(MOMENT);
        assert_eq!(
            (successes(ours), successes(peer)),
            (vec![1, 2, 3, 4, 5], vec![6, 7])
        );
        assert!(ours.guest.read(&buffer, 0, 8192)? == pattern(4, 8192));

        if !world.awaits_crash() {
            world.restart(0);
            peer.guest.post_send(peer_qp, write)?;
            world.pass(MOMENT);
            assert_eq!(completions(peer)?[0].status, Status::REMOTE_ACCESS);
        }
        Ok(())
    })
}

#[test]
fn each_command_takes_effect_once() -> Result<()> {
    at_every_store(150, |scene, arm| {
        let Scene {
            world, ours, peer, ..
        } = scene;
        let before = world.device(0).status().objects;
        let group = Gid::from(std::net::IpAddr::from([239, 0, 0, 1]));
        let (small, large) = (
            ours.guest.alloc(4096, Placement::Scattered)?,
            ours.guest.alloc(40 * 4096, Placement::Scattered)?,
        );
        let (source, from) = peer.registered(64, Placement::Adjacent)?;
        peer.guest.write(&source, 0, &pattern(5, 64))?;
        arm();

        let context = ours.guest.create_context()?;
        (ours.pd, ours.cq) = (
            ours.guest.create_pd(context)?,
            ours.guest.create_cq(context, 4)?,
        );
        let (qp, peer_qp) = ours.pair_with(peer, |config| config)?;
        let (guest, pd) = (&mut ours.guest, ours.pd);
        let srq = guest.create_srq(pd, 4, 1)?;
        guest.set_srq_limit(srq, 3)?;
        guest.resize_srq(srq, 8)?;
        guest.resize_cq(ours.cq, 4096)?;
        let mr = guest.register(pd, &small, Access::empty())?;
        let donor = guest.register(pd, &large, Access::empty())?;
        let change = MrChange {
            access: Some(Access::LOCAL_WRITE | Access::MW_BIND),
            donor: Some(donor),
            pd: None,
        };
        let mr = guest.reregister(mr, change)?;
        guest.deregister(donor)?;
        let mut window = guest.create_window(pd, MrKind::WINDOW_2)?;
        let bind = window.aim_at(mr, 100_000..100_064, Access::REMOTE_WRITE);
        guest.post_send(qp, SendWr::bind(bind).id(1))?;
        let member = guest.create_qp(pd, &QpConfig::ud(ours.cq))?;
        guest.apply(member, &datagram_transitions(QpType::UD, GSI_QKEY))?;
        guest.attach_to_group(member, group)?;
        guest.post_recv(member, RecvWr::new(mr.sge(0, 64)).id(2))?;
        world.pass(MOMENT);

        peer.guest.post_send(
            peer_qp,
            SendWr::write(from.sge(0, 64), window.remote(0)).id(3),
        )?;
        world.pass(MOMENT);
        assert_eq!(successes(peer), [3]);
        assert_eq!(guest.read(&large, 100_000, 64)?, pattern(5, 64));
        let attributes = guest.query_srq(srq)?;
        assert_eq!((attributes.max_wr, attributes.srq_limit), (8, 3));
        guest.post_send(
            member,
            SendWr::send(NOTHING)
                .to(pd.address_of(group), MULTICAST_QPN, GSI_QKEY)
                .unsignalled(),
        )?;
        world.pass(MOMENT);
        let done = successes(ours);
        // A crash may cost the datagram.
        assert!(done == [1, 2] || done == [1], "{done:?}");
        ours.guest.detach_from_group(member, group)?;
        ours.guest.attach_to_group(member, group)?;
        ours.guest.destroy_context(context)?;
        assert_eq!(world.device(0).status().objects, before);
        if !world.awaits_crash() {
            world.restart(0);
            assert_eq!(world.device(0).status().objects, before);
        }
        Ok(())
    })
}

#[test]
fn more_pages_are_given_as_objects_need_them() -> Result<()> {
    at_every_store(30, |scene, arm| {
        let (guest, context) = (&mut scene.ours.guest, scene.ours.context);
        let (pages, before) = (
            guest.saved_pages().len(),
            scene.world.device(0).status().objects.pds,
        );
        for n in 0..22 {
            if n == 16 {
                arm();
            }
            guest.create_pd(context)?;
        }
        assert!(guest.saved_pages().len() > pages);
        if !scene.world.awaits_crash() {
            scene.restart_both();
        }
        assert_eq!(scene.world.device(0).status().objects.pds, before + 22);
        Ok(())
    })
}
