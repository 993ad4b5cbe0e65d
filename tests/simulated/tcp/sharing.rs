//! Many QPs and guests on the same few connections.

use pvrdma_driver::abi::Status;
use pvrdma_driver::{Layout, Payload, Placement, RecvWr, Result, SendWr};

use super::{MOMENT, completions, connect, outcomes, two_guests};

const MIB: usize = 1 << 20;

#[test]
fn connections_open_when_first_needed_and_do_not_grow_with_qps() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let [(_, here), (_, there)] = [
        a.registered(MIB, Placement::Adjacent)?,
        b.registered(MIB, Placement::Adjacent)?,
    ];
    let pairs = (0..100)
        .map(|_| connect(&mut a, &mut b, |it| it))
        .collect::<Result<Vec<_>>>()?;
    hosts.pass(MOMENT);
    assert_eq!(hosts.connections(), 0);
    for (len, connections) in [(8, 1), (40_000, 2)] {
        for &(qa, qb) in &pairs {
            a.guest
                .post_send(qa, SendWr::write(here.sge(0, len), there.remote(0)))?;
            hosts.step();
            b.guest
                .post_send(qb, SendWr::write(there.sge(0, len), here.remote(0)))?;
        }
        hosts.pass(10 * MOMENT);
        assert_eq!(
            [outcomes(&mut a)?, outcomes(&mut b)?],
            [[(0, Status::SUCCESS); 100]; 2]
        );
        assert_eq!(hosts.connections(), connections);
    }
    Ok(())
}

#[test]
fn a_small_message_does_not_wait_behind_large_ones() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let [(_, here), (_, there)] = [
        a.registered(MIB, Placement::Adjacent)?,
        b.registered(MIB, Placement::Adjacent)?,
    ];
    let (small, _) = connect(&mut a, &mut b, |it| it)?;
    for request in [
        SendWr::write(here.sge(0, MIB), there.remote(0)),
        SendWr::read(here.sge(0, MIB), there.remote(0)),
    ] {
        let (large, _) = connect(&mut a, &mut b, |it| it)?;
        a.guest.post_sends(large, [request; 16])?;
    }
    // As on a slow link, megabytes are then on their way.
    hosts.is_deaf = [true; 2];
    hosts.pass(MOMENT);
    hosts.is_deaf = [false; 2];
    a.guest
        .post_send(small, SendWr::write(here.sge(0, 8), there.remote(0)).id(1))?;
    (0..3).for_each(|_| _ = hosts.step());
    assert_eq!(outcomes(&mut a)?, [(1, Status::SUCCESS)]);
    hosts.pass(20 * MOMENT);
    assert_eq!(outcomes(&mut a)?, [(0, Status::SUCCESS); 32]);
    Ok(())
}

#[test]
fn a_guest_with_no_receives_or_in_a_pause_holds_up_nobody_and_is_not_flooded() -> Result<()> {
    for is_paused in [false, true] {
        let (mut hosts, mut a, mut slow) = two_guests(Layout::Stamped)?;
        let mut quick = hosts.boot(1, "red")?;
        let ((to_slow, at_slow), (to_quick, _)) = (
            connect(&mut a, &mut slow, |it| it)?,
            connect(&mut a, &mut quick, |it| it)?,
        );
        let (_, from) = a.registered(MIB, Placement::Adjacent)?;
        let [(_, into), (_, there)] = [
            slow.registered(MIB, Placement::Adjacent)?,
            quick.registered(MIB, Placement::Adjacent)?,
        ];
        let receives = [RecvWr::new(into.sge(0, MIB)); 8];
        if is_paused {
            slow.guest.post_recvs(at_slow, receives)?;
            slow.guest.pause()?;
        }
        a.guest
            .post_sends(to_slow, [SendWr::send(from.sge(0, MIB)).id(1); 8])?;
        a.guest.post_send(
            to_quick,
            SendWr::write(from.sge(0, MIB), there.remote(0)).id(2),
        )?;
        hosts.pass(MOMENT);
        assert_eq!(outcomes(&mut a)?, [(2, Status::SUCCESS)]);

        let before = hosts.bytes_carried;
        hosts.pass(1000 * MOMENT);
        assert!(
            hosts.bytes_carried - before < 2 * MIB,
            "each try is to be one slice"
        );
        match is_paused {
            true => slow.guest.resume()?,
            false => slow.guest.post_recvs(at_slow, receives)?,
        }
        hosts.pass(110 * MOMENT);
        assert_eq!(outcomes(&mut a)?, [(1, Status::SUCCESS); 8]);
    }
    Ok(())
}

#[test]
fn a_receive_wakes_its_sender_at_once() -> Result<()> {
    for layout in [Layout::Stamped, Layout::Stock] {
        let (mut hosts, mut a, mut b) = two_guests(layout)?;
        let (qa, qb) = connect(&mut a, &mut b, |it| it)?;
        a.guest.post_sends(qa, [SendWr::send(Payload::EMPTY); 3])?;
        for _ in 0..3 {
            hosts.pass(10 * MOMENT);
            b.guest.post_recv(qb, RecvWr::new(Payload::EMPTY))?;
            (0..6).for_each(|_| _ = hosts.step());
            assert_eq!(
                [completions(&mut a)?.len(), completions(&mut b)?.len()],
                [1, 1]
            );
        }
    }
    Ok(())
}

#[test]
fn a_guest_with_many_qps_gets_no_more_turns_on_a_full_stream_than_its_neighbour() -> Result<()> {
    let (mut hosts, mut greedy, mut far) = two_guests(Layout::Stamped)?;
    let mut modest = hosts.boot(0, "red")?;
    let (_, there) = far.registered(MIB, Placement::Adjacent)?;
    for (node, qps) in [(&mut greedy, 200), (&mut modest, 1)] {
        let (_, here) = node.registered(MIB, Placement::Adjacent)?;
        for _ in 0..qps {
            let (qp, _) = connect(node, &mut far, |it| it)?;
            node.guest
                .post_send(qp, SendWr::write(here.sge(0, MIB), there.remote(0)))?;
        }
    }
    while outcomes(&mut modest)?.is_empty() {
        hosts.step();
        assert!(hosts.bytes_carried < 24 * MIB, "the neighbour is starved");
    }
    Ok(())
}
