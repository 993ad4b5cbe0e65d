//! UD QPs.

use std::net::IpAddr;

use anyhow::Result;
use pvrdma_driver::abi::{AddressVector, Cqe, CqeFlags, CqeOpcode, GRH_SIZE, Gid, QpState, Status};
use pvrdma_driver::{Payload, Qp, QpConfig, SendWr};

use super::operation::IMMEDIATE;
use crate::end::{Area, End, QKEY, pair};

cases! {
    every_size_arrives_behind_its_header,
    immediate_data,
    inline_data [Inline],
    one_qp_talks_with_many,
    wrong_qkey_is_dropped,
    privileged_qkey_stands_for_the_senders_own,
    no_receive_means_dropped,
    absent_or_connected_qp_gets_nothing,
    datagram_that_is_too_long_costs_only_its_receive,
    failed_send_stops_only_the_send_queue,
    longer_than_the_mtu,
    rdma_is_refused [Device],
}

/// The protocol number of UDP, which carries RoCE v2.
const UDP: u8 = 17;

/// Checks that `area` holds a network header with these addresses, then `payload`.
#[track_caller]
pub fn expect_datagram(end: &mut End, area: Area, cqe: Cqe, route: [Gid; 2], payload: &[u8]) {
    assert_eq!(cqe.opcode, CqeOpcode::RECV);
    assert_eq!(cqe.byte_len as usize, GRH_SIZE + payload.len());
    assert!(cqe.wc_flags.contains(CqeFlags::GRH));
    let header = end.bytes(area.address, GRH_SIZE);
    end.expect_bytes(area, &[(0, &header), (GRH_SIZE, payload)]);
    if let [IpAddr::V4(source), IpAddr::V4(destination)] = route.map(Gid::ip) {
        let ipv4 = &header[20..];
        assert_eq!((ipv4[0], ipv4[9]), (0x45, UDP));
        assert_eq!(ipv4[12..], [source.octets(), destination.octets()].concat());
        let words = ipv4.as_chunks().0.iter();
        let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
        let is_unsummed = end.on_rxe && ipv4[10..12] == [0, 0];
        assert!(
            sum.is_multiple_of(0xffff) || is_unsummed,
            "the checksum of {ipv4:02x?}"
        );
    } else {
        assert_eq!((header[0] >> 4, header[6]), (6, UDP));
        assert_eq!(header[8..], [route[0].0, route[1].0].concat());
    }
}

/// Sends a datagram along `address` from the GID `source`, and checks its arrival.
#[track_caller]
pub fn deliver_along(
    (a, qa): (&mut End, Qp),
    (b, qb): (&mut End, Qp),
    (source, address): (Gid, AddressVector),
) -> Result<()> {
    let ((from, bytes), into) = (a.source(100)?, b.area(200)?);
    b.receive(qb, into, 0xd2)?;
    let send = SendWr::send(from.sge(0, 100)).to(address, qb.number, QKEY);
    a.run(qa, send.id(0xd1), Status::SUCCESS);
    let cqe = b.succeeds(0xd2);
    assert_eq!((cqe.src_qp, cqe.qp_number), (qa.number, qb.number));
    expect_datagram(b, into, cqe, [source, address.dgid], &bytes);
    Ok(())
}

#[track_caller]
fn deliver((a, qa): (&mut End, Qp), (b, qb): (&mut End, Qp)) -> Result<()> {
    let way = (a.address(), a.address_handle(b.address()));
    deliver_along((a, qa), (b, qb), way)
}

/// A send from `a` to `qp` at `b`.
fn datagram<'a>(
    a: &End,
    payload: impl Into<Payload<'a>>,
    b: &End,
    qp: Qp,
    qkey: u32,
) -> SendWr<'a> {
    SendWr::send(payload).to(a.address_handle(b.address()), qp.number, qkey)
}

fn every_size_arrives_behind_its_header(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb, mtu) = (a.ud()?, b.ud()?, a.mtu()?);
    let (from, bytes) = a.source(mtu + 1)?;
    for size in [0, 1, 255, mtu - 1, mtu] {
        let into = b.area_in(b.pd, 4090, GRH_SIZE + size, pvrdma_driver::FULL_ACCESS)?;
        b.receive(qb, into, 1)?;
        let sent = a.run(
            qa,
            datagram(a, from.sge(1, size), b, qb, QKEY),
            Status::SUCCESS,
        );
        assert_eq!(sent.opcode, CqeOpcode::SEND);
        let cqe = b.succeeds(1);
        assert!(!cqe.wc_flags.contains(CqeFlags::IMMEDIATE));
        expect_datagram(
            b,
            into,
            cqe,
            [a.address(), b.address()],
            &bytes[1..][..size],
        );
    }
    Ok(())
}

fn immediate_data(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb, into) = (a.ud()?, b.ud()?, b.area(GRH_SIZE)?);
    b.receive(qb, into, 1)?;
    a.post(
        qa,
        datagram(a, Payload::EMPTY, b, qb, QKEY).with_immediate(IMMEDIATE),
    )?;
    let cqe = b.succeeds(1);
    assert!(cqe.wc_flags.contains(CqeFlags::IMMEDIATE));
    assert_eq!(cqe.immediate, IMMEDIATE);
    Ok(())
}

fn inline_data(a: &mut End, b: &mut End) -> Result<()> {
    let qa = a.datagram_qp(QpConfig::ud(a.cq).inline(128), QKEY)?;
    let (qb, into, bytes) = (b.ud()?, b.area(200)?, pvrdma_driver::pattern(1, 128));
    b.receive(qb, into, 1)?;
    a.post(qa, datagram(a, Payload::Inline(&bytes), b, qb, QKEY))?;
    let cqe = b.succeeds(1);
    expect_datagram(b, into, cqe, [a.address(), b.address()], &bytes);
    Ok(())
}

fn one_qp_talks_with_many(a: &mut End, b: &mut End) -> Result<()> {
    let hub = a.ud()?;
    for _ in 0..3 {
        let spoke = b.ud()?;
        deliver((a, hub), (b, spoke))?;
        deliver((b, spoke), (a, hub))?;
    }
    let into = a.area(GRH_SIZE)?;
    a.receive(hub, into, 1)?;
    a.post(hub, datagram(a, Payload::EMPTY, a, hub, QKEY).unsignalled())?;
    assert_eq!(a.succeeds(1).src_qp, hub.number);
    Ok(())
}

/// Sends with `qkey` to a QP whose Q_Key is [`QKEY`], and leaves the receive for the caller.
fn send_with_qkey(a: &mut End, b: &mut End, qkey: u32) -> Result<()> {
    let (qa, qb, into) = (a.ud()?, b.ud()?, b.area(GRH_SIZE)?);
    b.receive(qb, into, 1)?;
    a.run(
        qa,
        datagram(a, Payload::EMPTY, b, qb, qkey),
        Status::SUCCESS,
    );
    Ok(())
}

fn wrong_qkey_is_dropped(a: &mut End, b: &mut End) -> Result<()> {
    send_with_qkey(a, b, QKEY + 1)?;
    b.expect_no_completion();
    Ok(())
}

fn privileged_qkey_stands_for_the_senders_own(a: &mut End, b: &mut End) -> Result<()> {
    send_with_qkey(a, b, 1 << 31)?;
    b.succeeds(1);
    Ok(())
}

fn no_receive_means_dropped(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = (a.ud()?, b.ud()?);
    a.run(
        qa,
        datagram(a, Payload::EMPTY, b, qb, QKEY),
        Status::SUCCESS,
    );
    b.expect_no_completion();
    deliver((a, qa), (b, qb))
}

fn absent_or_connected_qp_gets_nothing(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, gone, (_, connected)) = (a.ud()?, b.ud()?, pair(a, b)?);
    let into = b.area(100)?;
    b.destroy_qp(gone)?;
    b.receive(connected, into, 1)?;
    for (qp, qkey) in [(gone, QKEY), (connected, QKEY), (connected, 0)] {
        a.run(
            qa,
            datagram(a, Payload::EMPTY, b, qp, qkey),
            Status::SUCCESS,
        );
    }
    b.expect_no_completion();
    b.expect_untouched(into);
    Ok(())
}

fn datagram_that_is_too_long_costs_only_its_receive(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = (a.ud()?, b.ud()?);
    let (from, into) = (a.area(100)?, b.area(100 + GRH_SIZE - 1)?);
    b.receive(qb, into, 1)?;
    a.run(
        qa,
        datagram(a, from.sge(0, 100), b, qb, QKEY),
        Status::SUCCESS,
    );
    b.expect(1, Status::LOCAL_LENGTH);
    a.expect_state(qa, QpState::RTS);
    b.expect_state(qb, QpState::RTS);
    b.expect_untouched(into);
    deliver((a, qa), (b, qb))
}

fn failed_send_stops_only_the_send_queue(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb, from) = (a.ud()?, b.ud()?, a.area(8)?);
    let send = |len| datagram(a, from.sge(0, len), b, qb, QKEY);
    let requests = [send(9).id(1), send(8).id(2)];
    a.post_sends(qa, &requests)?;
    a.expect(1, Status::LOCAL_PROTECTION);
    a.expect(2, Status::FLUSHED);
    a.expect_state(qa, QpState::SQE);
    deliver((b, qb), (a, qa))?;
    a.set_state(qa, QpState::RTS)?;
    deliver((a, qa), (b, qb))
}

fn longer_than_the_mtu(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb, size) = (a.ud()?, b.ud()?, a.mtu()? + 1);
    let (from, into) = (a.area(size)?, b.area(GRH_SIZE + size)?);
    b.receive(qb, into, 1)?;
    a.run(
        qa,
        datagram(a, from.sge(0, size), b, qb, QKEY),
        Status::LOCAL_LENGTH,
    );
    b.expect_no_completion();
    Ok(())
}

fn rdma_is_refused(a: &mut End, b: &mut End) -> Result<()> {
    let (from, into) = (a.area(8)?, b.area(8)?);
    for operation in super::operation::Operation::ONE_SIDED {
        let (qa, request) = (a.ud()?, operation.request(from.sge(0, 8), into.remote(0)));
        a.run(qa, request, Status::LOCAL_QP_OPERATION);
    }
    Ok(())
}
