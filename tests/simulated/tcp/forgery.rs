//! Frames that no honest daemon sends, from one that has the key.

use pvrdma_backend::tcp::frame::{Addressee, Frame, MAX_SLICE, QpName, Route, Slice};
use pvrdma_device::{Destination, Lane, Op, Remote};
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Layout, Mr, Node, Placement, Qp, Result, SendWr};
use pvrdma_testkit::two_hosts::encode;

use super::{MOMENT, connect, outcomes, two_guests};

/// As the daemon of the guest with the number `guest` would name it.
fn route(guest: u32, (from, to): (Qp, Qp), target: &Node) -> Frame {
    let qp = QpName {
        guest,
        handle: from.handle,
    };
    Frame::Route(Route {
        requester: Addressee { qp, attempt: 0 },
        destination: Destination {
            gid: target.gid,
            mac: [0; 6],
        },
        to: to.number,
        from: from.number,
        is_reliable: true,
    })
}

fn whole(op: Op, len: u32) -> Slice {
    Slice {
        psn: 0,
        packets: 1,
        op,
        is_solicited: false,
        is_repeat: false,
        total: len,
        offset: 0,
        len,
    }
}

fn start_of(mr: Mr) -> Remote {
    Remote {
        addr: mr.address,
        rkey: mr.rkey,
    }
}

#[test]
fn a_request_gets_in_only_as_the_guest_that_the_qp_is_connected_to() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let _others = [hosts.boot(0, "red")?, hosts.boot(0, "blue")?];
    let (qps, (buffer, mr)) = (
        connect(&mut a, &mut b, |it| it)?,
        b.registered(8, Placement::Adjacent)?,
    );
    let write = Frame::Request(whole(
        Op::Write {
            to: start_of(mr),
            immediate: None,
        },
        8,
    ));
    for (guest, expected) in [(1, 0), (2, 0), (3, 0), (0, 0xff)] {
        hosts
            .inject(1, Lane::Express, &encode(&[route(guest, qps, &b), write]))
            .unwrap();
        assert_eq!(b.guest.read(&buffer, 0, 8)?, [expected; 8], "guest {guest}");
    }
    Ok(())
}

#[test]
fn a_reply_that_does_not_fit_its_request_changes_no_memory() -> Result<()> {
    type Request = fn(Mr) -> SendWr<'static>;
    let (send, read): (Request, Request) = (
        |mr| SendWr::send(mr.sge(0, 8)),
        |mr| SendWr::read(mr.sge(0, 8), mr.remote(0)),
    );
    let cases = [
        (send, Frame::Data(8)),
        (send, Frame::Original(!0)),
        (send, Frame::Part(8)),
        (read, Frame::Data(9)),
        (read, Frame::Original(!0)),
        (read, Frame::Done(1)),
    ];
    for (request, reply) in cases {
        let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
        let ((qa, _), (buffer, mr)) = (
            connect(&mut a, &mut b, |it| it)?,
            a.registered(16, Placement::Adjacent)?,
        );
        hosts.is_deaf[1] = true;
        a.guest.post_send(qa, request(mr))?;
        hosts.pass(MOMENT);
        let frames = encode(&[Frame::Addressee(hosts.latest_requester.unwrap()), reply]);
        // Only the stream that carried the request is believed.
        for (lane, expected) in [
            (Lane::Bulk, &[][..]),
            (Lane::Express, &[(0, Status::BAD_RESPONSE)]),
        ] {
            hosts.inject(0, lane, &frames).unwrap();
            assert_eq!(outcomes(&mut a)?, expected, "{reply:?}");
        }
        assert_eq!(a.guest.read(&buffer, 0, 16)?, [0; 16]);
    }
    Ok(())
}

#[test]
fn a_peer_that_reads_and_takes_no_replies_loses_its_connection() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let (qps, (_, mr)) = (
        connect(&mut a, &mut b, |it| it)?,
        b.registered(MAX_SLICE as usize, Placement::Adjacent)?,
    );
    let read = Slice {
        is_repeat: true,
        ..whole(Op::Read { from: start_of(mr) }, MAX_SLICE)
    };
    let frames = encode(&[route(0, qps, &b), Frame::Request(read)]);
    let refused =
        (1..=1000).find_map(|count| Some((count, hosts.inject(1, Lane::Express, &frames).err()?)));
    let (count, error) = refused.expect("the replies pile up without end");
    assert_eq!(
        (count, error.to_string().as_str()),
        (32, "it sent more requests than it takes replies to")
    );
    Ok(())
}

#[test]
fn the_wire_format_of_version_1_stays_as_it_is() {
    let write = Op::Write {
        to: Remote {
            addr: 0x1000,
            rkey: 0x0102_0304,
        },
        immediate: Some(5),
    };
    let qp = QpName {
        guest: 1,
        handle: 2,
    };
    let frames = [
        Frame::Request(Slice {
            psn: 300,
            ..whole(write, 2)
        }),
        Frame::Addressee(Addressee { qp, attempt: 3 }),
        Frame::Done(4),
        Frame::Credit(64),
        Frame::Probe,
    ];
    let request = [
        1, 0xac, 2, 1, 1, 0, 0x10, 0, 0, 0, 0, 0, 0, 4, 3, 2, 1, 1, 5, 0, 0, 2, 0, 2, 0xff, 0xff,
    ];
    assert_eq!(
        encode(&frames),
        [&request[..], &[3, 1, 2, 3], &[4, 4], &[9, 64], &[13]].concat()
    );
}
