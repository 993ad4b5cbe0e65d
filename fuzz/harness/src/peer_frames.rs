//! The frames of the TCP path, from a daemon that has the key and a guest that is connected to ours.
//!
//! Only what that guest was given may change: the region that takes its writes, our receives, and
//! the buffer of our reads.

use anyhow::{Result, ensure};
use pvrdma_backend::tcp::frame::{
    Addressee, Datagram, Failure, Frame, MAX_SLICE, Members, QpName, Route, Slice,
};
use pvrdma_device::{Destination, Envelope, Lane, Op, Remote, SendExtra};
use pvrdma_driver::abi::{Access, FlushFlags, GSI_QPN, MULTICAST_QPN, QpState};
use pvrdma_driver::{
    Connection, FULL_ACCESS, Mr, Node, Qp, QpConfig, RecvWr, SendWr, datagram_transitions,
    numbered_gid, transition_to,
};
use pvrdma_testkit::two_hosts::encode;

use crate::input::Input;
use crate::stage::{NETWORK, PAGE, Stage, Watched};

const QKEY: u32 = 7;

/// What the peer can name. It knows even the keys and QPs that are not meant for it.
struct Names {
    mrs: Vec<Mr>,
    qps: Vec<Qp>,
    its_qp: Qp,
    /// What the victim's QP expects, if every request so far has succeeded.
    psn: u32,
}

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    let mut stage = Stage::with_two_hosts(input)?;
    let mut hosts = stage.hosts.take().expect("it was made so").into_inner();
    let (mut victim, mut peer) = (hosts.boot(0, NETWORK)?, hosts.boot(1, NETWORK)?);
    let _stranger = hosts.boot(1, "blue")?;
    let (qp, its_qp) = victim.pair_with(&mut peer, |config| config)?;
    let Node { guest, pd, cq, .. } = &mut victim;
    let config = QpConfig::ud(*cq);
    let datagram_qp = guest.create_qp(*pd, &config)?;
    guest.apply(datagram_qp, &datagram_transitions(config.kind, QKEY))?;

    // Pages 0 and 1 are open to the peer. It may only read page 2, and page 3 is the guest's alone.
    let mut memory = Watched::new(guest, 4, 1)?;
    let rights = [
        FULL_ACCESS,
        Access::LOCAL_WRITE,
        Access::REMOTE_READ,
        Access::LOCAL_WRITE,
    ];
    let register = |(page, access)| {
        guest.register_range(*pd, &memory.buffer, page * PAGE..(page + 1) * PAGE, access)
    };
    let mut mrs = (rights.into_iter().enumerate().map(register))
        .collect::<pvrdma_driver::Result<Vec<_>>>()?;
    let (results, private) = (mrs[1], mrs[3]);
    mrs.push(stage.mr);
    let qps = vec![qp, qp, qp, datagram_qp, stage.qp];
    let mut names = Names {
        mrs,
        qps,
        its_qp,
        psn: 0,
    };

    // The victim's requests stay unanswered, but for what the input says.
    hosts.is_deaf[1] = true;
    let route = Route {
        requester: Addressee {
            qp: QpName {
                guest: 0,
                handle: its_qp.handle,
            },
            attempt: 0,
        },
        destination: Destination {
            gid: numbered_gid(1),
            mac: [0; 6],
        },
        to: qp.number,
        from: its_qp.number,
        is_reliable: true,
    };
    while !input.is_empty() {
        let (room, far) = (
            results.sge(0, input.pick(&[8, 100, PAGE])),
            results.remote(0),
        );
        // A queue can be full.
        let _ = match input.below(12) {
            0 => guest.post_recv(input.pick(&[qp, datagram_qp]), RecvWr::new(room)),
            1 => guest.post_send(qp, SendWr::read(room, far)),
            2 => guest.post_send(qp, SendWr::fetch_add(results.sge(0, 8), far, 1)),
            3 => guest.post_send(qp, SendWr::send(private.sge(0, 100))),
            4 | 5 => {
                hosts.step();
                let addressee = hosts.latest_requester.map(Frame::Addressee);
                let frames = Vec::from_iter(addressee.into_iter().chain([reply(input)]));
                Ok(_ = hosts.inject(0, Lane::Express, &encode(&frames)))
            }
            6 | 7 => {
                let len = input.pick(&[8, 100, 4096, 4097]);
                names.psn = guest.query_qp(qp)?.rq_psn;
                let frames = [Frame::Route(route), Frame::Request(names.slice(input, len))];
                Ok(_ = hosts.inject(0, Lane::Express, &encode(&frames)))
            }
            _ => {
                let mut bytes = encode(&Vec::from_iter(
                    (0..=input.below(4)).map(|_| names.frame(input)),
                ));
                if input.one_in(8) {
                    let start = bytes.len().min(64);
                    input.spoil(&mut bytes[..start]);
                }
                Ok(_ = hosts.inject(
                    0,
                    input.pick(&[Lane::Express, Lane::Express, Lane::Bulk]),
                    &bytes,
                ))
            }
        };
        // Most frames end the connection, after which the rest of the input would meet nothing.
        if guest.query_qp(qp)?.qp_state == QpState::ERR && !input.one_in(4) {
            guest.modify_qp(qp, &transition_to(QpState::RESET))?;
            guest.connect_qp(qp, &Connection::to(peer.gid, its_qp.number))?;
        }
        guest.poll_each(*cq, usize::MAX, drop)?;
        memory.check(guest, |offset| offset < 2 * PAGE)?;
        ensure!(hosts.connections() <= 4, "connections pile up");
    }
    stage.finish(3)
}

fn reply(input: &mut Input<'_>) -> Frame {
    let len = input.pick(&[8, 100, 4096, 0, 4, 4097]);
    match input.below(6) {
        0 => Frame::Done(input.instead_of(1)),
        1 | 2 => Frame::Data(len),
        3 => Frame::Part(len),
        4 => Frame::Original(input.any()),
        _ => {
            let not_ready = Failure::NotReady(input.any());
            Frame::Failed(input.pick(&[
                not_ready,
                Failure::Restart,
                Failure::Paused,
                Failure::Access,
            ]))
        }
    }
}

impl Names {
    fn frame(&mut self, input: &mut Input<'_>) -> Frame {
        let qp = QpName {
            guest: input.pick(&[1, 1, 1, 0, 2]),
            handle: input.pick(&self.qps).handle,
        };
        let addressee = Addressee {
            qp,
            attempt: input.below(12) as u32,
        };
        let (sender, len) = (
            input.pick(&[0, 0, 0, 1, 2]),
            input.pick(&[8, 0, 100, 4096, 4097, MAX_SLICE]),
        );
        let destination = Destination {
            gid: numbered_gid(input.pick(&[1, 1, 1, 0, 2])),
            mac: [0; 6],
        };
        match input.below(16) {
            0 | 1 => Frame::Route(Route {
                requester: Addressee {
                    qp: QpName {
                        guest: sender,
                        ..qp
                    },
                    ..addressee
                },
                destination,
                to: input.pick(&self.qps).number,
                from: self.its_qp.number,
                is_reliable: !input.one_in(8),
            }),
            2..=6 => Frame::Request(self.slice(input, len)),
            7 => Frame::Datagram(Datagram {
                sender,
                to: input.pick(&[
                    self.qps[3].number,
                    self.qps[0].number,
                    GSI_QPN,
                    MULTICAST_QPN,
                ]),
                from: input.any(),
                envelope: Envelope {
                    qkey: QKEY,
                    source: numbered_gid(input.pick(&[2, 2, 3, 0])),
                    destination,
                    class_and_flow: input.any(),
                    ..Envelope::default()
                },
                immediate: None,
                is_solicited: false,
                members: Members {
                    first: input.instead_of(0),
                    bits: input.any(),
                },
                len,
            }),
            8 | 9 => Frame::Addressee(addressee),
            10..=13 => reply(input),
            14 => Frame::ReceivePosted(qp),
            _ => input.pick(&[
                Frame::Credit(u64::MAX),
                Frame::Ping,
                Frame::Pong,
                Frame::Probe,
            ]),
        }
    }

    fn slice(&mut self, input: &mut Input<'_>, len: u32) -> Slice {
        let mr = input.pick(&self.mrs);
        let offset = input.pick(&[0, 0, 0, 8, 4090, 4096, u64::MAX]);
        let at = Remote {
            addr: mr.address.wrapping_add(offset),
            rkey: mr.rkey,
        };
        let (op, len) = match input.below(9) {
            0 => (
                Op::Write {
                    to: at,
                    immediate: None,
                },
                len,
            ),
            1 => (
                Op::Write {
                    to: at,
                    immediate: Some(1),
                },
                len,
            ),
            2 => (Op::Read { from: at }, len),
            3 => (Op::Send(SendExtra::None), len),
            4 => (Op::Send(SendExtra::Invalidate(mr.rkey)), len),
            5 => (Op::FetchAdd { at, add: 1 }, 8),
            6 => (Op::CompareSwap { at, old: 0, new: 1 }, 8),
            7 => (Op::AtomicWrite { at, value: 1 }, 8),
            _ => (
                Op::Flush {
                    at,
                    length: len,
                    flags: FlushFlags::from_bits_retain(input.below(9) as u32),
                },
                0,
            ),
        };
        let mut numbers = [self.psn, 1, len, 0];
        input.rarely_spoil(&mut numbers);
        let [psn, packets, total, offset] = numbers;
        self.psn += u32::from(!input.one_in(4));
        Slice {
            psn,
            packets,
            op,
            is_solicited: false,
            is_repeat: input.one_in(3),
            total,
            offset,
            len,
        }
    }
}
