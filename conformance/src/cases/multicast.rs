//! Datagrams to multicast groups.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use libc::{EINVAL, ENOMEM};
use pvrdma_driver::abi::{GRH_SIZE, Gid, MULTICAST_QPN, Status};
use pvrdma_driver::{Qp, QpConfig, SendWr, TIMEOUT};

use crate::end::{Area, End, QKEY};
use crate::expect_errno;

cases! {
    every_member_gets_one_copy [Device, AllVerbs],
    others_get_none [Device, AllVerbs],
    group_ends_at_its_network [Device, AllVerbs, SeparateNetworks],
    members_out_of_reach_get_none [Device, AllVerbs, NarrowReach],
    advertised_limits_hold [Device, AllVerbs],
}

const LEN: usize = 100;

fn group(number: u32) -> Gid {
    IpAddr::from(Ipv6Addr::from_bits(0xff0e << 112 | u128::from(number))).into()
}

/// A QP in `group`, with two receives posted.
fn member(end: &mut End, group: Gid) -> Result<(Qp, Area)> {
    let (qp, into) = (end.ud()?, end.area(GRH_SIZE + LEN)?);
    end.guest().attach_to_group(qp, group)?;
    end.receive(qp, into, qp.number.into())?;
    end.receive(qp, into, qp.number.into())?;
    Ok((qp, into))
}

/// Sends from a new QP that has a CQ of its own. Returns the bytes.
fn send(end: &mut End, group: Gid, qkey: u32) -> Result<Vec<u8>> {
    let (cq, (from, bytes)) = (end.create_cq(1)?, end.source(LEN)?);
    let (qp, address) = (
        end.datagram_qp(QpConfig::ud(cq), QKEY)?,
        end.address_handle(group),
    );
    end.post(
        qp,
        SendWr::send(from.sge(0, LEN)).to(address, MULTICAST_QPN, qkey),
    )?;
    end.expect_on(cq, 0, Status::SUCCESS);
    Ok(bytes)
}

/// Returns once `a` knows of all that `b` has joined, which takes a moment between hosts.
fn await_news(a: &mut End, b: &mut End) -> Result<()> {
    let (usual, start) = (b.cq, std::time::Instant::now());
    let cq = b.create_cq(4)?;
    b.cq = cq;
    let (probe, _) = member(b, group(0xffff))?;
    while b.poll(cq)?.is_none() {
        assert!(start.elapsed() < TIMEOUT, "no multicast arrives");
        send(a, group(0xffff), QKEY)?;
        pvrdma_driver::link::relax(start.elapsed());
    }
    b.cq = usual;
    b.destroy_qp(probe)
}

#[track_caller]
fn expect_copies(end: &mut End, members: &[(Qp, Area)], bytes: &[u8]) {
    let ids = members
        .iter()
        .map(|(qp, _)| (qp.number.into(), Status::SUCCESS));
    end.expect_all(&Vec::from_iter(ids));
    for (_, into) in members {
        assert_eq!(end.bytes(into.address + GRH_SIZE as u64, LEN), bytes);
    }
    end.expect_no_completion();
}

fn every_member_gets_one_copy(a: &mut End, b: &mut End) -> Result<()> {
    for group in [group(1), IpAddr::from([239, 1, 2, 3]).into()] {
        let (near, far) = ([member(a, group)?], [member(b, group)?, member(b, group)?]);
        b.guest().attach_to_group(far[0].0, group)?;
        await_news(a, b)?;
        let bytes = send(a, group, QKEY)?;
        expect_copies(a, &near, &bytes);
        expect_copies(b, &far, &bytes);
        let header = b.bytes(far[0].1.address, GRH_SIZE);
        assert_eq!(header[GRH_SIZE - 4..], group.0[12..]);
    }
    Ok(())
}

fn others_get_none(a: &mut End, b: &mut End) -> Result<()> {
    let [stays, leaves, ends] = [(); 3].map(|()| member(b, group(1)));
    let (stays, (leaves, _), (ends, _)) = (stays?, leaves?, ends?);
    member(b, group(2))?;
    b.guest().detach_from_group(leaves, group(1))?;
    expect_errno(b.guest().detach_from_group(leaves, group(1)), EINVAL);
    b.destroy_qp(ends)?;
    await_news(a, b)?;
    send(a, group(1), QKEY + 1)?;
    send(a, group(3), QKEY)?;
    let bytes = send(a, group(1), QKEY)?;
    expect_copies(b, &[stays], &bytes);
    Ok(())
}

fn group_ends_at_its_network(a: &mut End, b: &mut End) -> Result<()> {
    let (near, _) = (member(a, group(1))?, member(b, group(1))?);
    let bytes = send(a, group(1), QKEY)?;
    expect_copies(a, &[near], &bytes);
    b.expect_no_completion();
    Ok(())
}

fn members_out_of_reach_get_none(a: &mut End, b: &mut End) -> Result<()> {
    group_ends_at_its_network(a, b)
}

fn advertised_limits_hold(a: &mut End, _: &mut End) -> Result<()> {
    let (told, connected, address) = (a.guest().device().capabilities, a.qp(|rc| rc)?, a.address());
    let qps = (0..=told.max_mcast_qp_attach).map(|_| a.ud());
    let qps = qps.collect::<Result<Vec<_>>>()?;
    let guest = a.guest();
    expect_errno(guest.attach_to_group(connected, group(0)), EINVAL);
    expect_errno(guest.attach_to_group(qps[0], address), EINVAL);
    for &qp in &qps[1..] {
        guest.attach_to_group(qp, group(0))?;
    }
    expect_errno(guest.attach_to_group(qps[0], group(0)), ENOMEM);
    for number in 1..told.max_mcast_grp {
        guest.attach_to_group(qps[0], group(number))?;
    }
    let one_more = group(told.max_mcast_grp);
    expect_errno(guest.attach_to_group(qps[1], one_more), ENOMEM);
    guest.destroy_qp(qps[0])?;
    Ok(guest.attach_to_group(qps[1], one_more)?)
}
