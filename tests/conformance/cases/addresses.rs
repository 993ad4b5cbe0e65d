//! Binding GIDs, and who can reach whom.

use anyhow::Result;
use pvrdma_driver::abi::{Gid, Status};
use pvrdma_driver::{Connection, Payload, Qp, SendWr};

use super::datagrams::deliver_along;
use super::retries::expect_silence;
use crate::end::{End, QKEY, expect_delivery, impatient, pair, usual};

cases! {
    second_address_works_for_both_qp_types [Device],
    addresses_come_and_go_under_traffic [Device],
    removed_address_is_unreachable [Device],
    first_claimant_keeps_a_gid [Device, OwnDaemon],
    second_claimant_inherits_a_gid [Device, OwnDaemon],
    networks_are_apart [Device, SeparateNetworks],
    reach_keeps_a_guest_from_its_neighbour [Device, OwnDaemon, NarrowReach],
    networks_can_use_the_same_gid [Device, SeparateNetworks],
}

/// Binds a spare IPv6 address at index 1.
fn add_address(end: &mut End) -> Result<Gid> {
    let gid = end.spare_address(1);
    end.guest().bind_gid(1, gid)?;
    Ok(gid)
}

/// Checks that a datagram from the GID `source`, at index 1 of `a`, reaches `b` at `destination`.
#[track_caller]
fn expect_route(a: &mut End, source: Gid, b: &mut End, destination: Gid) -> Result<()> {
    let (qa, qb, mut address) = (a.ud()?, b.ud()?, a.address_handle(destination));
    address.gid_index = 1;
    deliver_along((a, qa), (b, qb), (source, address))
}

fn from_index_1(gid: Gid, qp: Qp) -> Connection {
    Connection {
        gid_index: 1,
        ..Connection::to(gid, qp.number)
    }
}

fn second_address_works_for_both_qp_types(a: &mut End, b: &mut End) -> Result<()> {
    let (here, there) = (add_address(a)?, add_address(b)?);
    expect_route(a, here, b, there)?;
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    a.connect(qa, from_index_1(there, qb))?;
    b.connect(qb, from_index_1(here, qa))?;
    expect_delivery((a, qa), (b, qb))
}

fn addresses_come_and_go_under_traffic(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, _) = pair(a, b)?;
    let ((from, bytes), into) = (a.source(1 << 16)?, b.area(1 << 16)?);
    for _ in 0..10 {
        a.post_sends(
            qa,
            &[SendWr::write(from.sge(0, from.len), into.remote(0)); 8],
        )?;
        for end in [&mut *a, &mut *b] {
            let gid = add_address(end)?;
            end.guest().unbind_gid(1, gid)?;
        }
        a.expect_all(&[(0, Status::SUCCESS); 8]);
    }
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

fn removed_address_is_unreachable(a: &mut End, b: &mut End) -> Result<()> {
    let (here, there) = (add_address(a)?, add_address(b)?);
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    b.connect(qb, from_index_1(here, qa))?;
    b.guest().unbind_gid(1, there)?;
    a.connect(qa, impatient(from_index_1(there, qb)))?;
    expect_silence(a, qa, b)
}

/// Both bind one GID at index 1, `a` first. `b` also has one of its own, at index 2.
fn clash(a: &mut End, b: &mut End) -> Result<Gid> {
    let (contested, own) = (add_address(a)?, b.spare_address(2));
    b.guest().bind_gid(1, contested)?;
    b.guest().bind_gid(2, own)?;
    let (qa, qb, mut address) = (a.ud()?, b.ud()?, b.address_handle(contested));
    address.gid_index = 2;
    deliver_along((b, qb), (a, qa), (own, address))?;
    let log = b.daemon().0.log();
    let warns = |line: &str| line.contains("WARN") && line.contains(&contested.to_string());
    assert!(log.lines().any(warns), "the clash is not logged");
    Ok(contested)
}

fn first_claimant_keeps_a_gid(a: &mut End, b: &mut End) -> Result<()> {
    let contested = clash(a, b)?;
    b.guest().unbind_gid(1, contested)?;
    let fresh = add_address(b)?;
    expect_route(a, contested, b, fresh)?;
    expect_route(b, fresh, a, contested)
}

fn second_claimant_inherits_a_gid(a: &mut End, b: &mut End) -> Result<()> {
    let (contested, fresh) = (clash(a, b)?, a.spare_address(3));
    a.guest().unbind_gid(1, contested)?;
    a.guest().bind_gid(1, fresh)?;
    expect_route(a, fresh, b, contested)?;
    expect_route(b, contested, a, fresh)
}

fn networks_are_apart(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb, into) = (a.ud()?, b.ud()?, b.area(100)?);
    b.receive(qb, into, 1)?;
    let address = a.address_handle(b.address());
    a.run(
        qa,
        SendWr::send(Payload::EMPTY).to(address, qb.number, QKEY),
        Status::SUCCESS,
    );
    b.expect_no_completion();

    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    // A backend may refuse the connection, or let it time out.
    let _ = b.connect(qb, b.route(a.address(), qa));
    match a.connect(qa, impatient(a.route(b.address(), qb))) {
        Ok(()) => expect_silence(a, qa, b),
        Err(error) => {
            assert!(matches!(
                error.downcast()?,
                pvrdma_driver::Error::Refused { .. }
            ));
            Ok(())
        }
    }
}

fn reach_keeps_a_guest_from_its_neighbour(a: &mut End, b: &mut End) -> Result<()> {
    networks_are_apart(a, b)
}

fn networks_can_use_the_same_gid(a: &mut End, b: &mut End) -> Result<()> {
    let shared = add_address(a)?;
    b.guest().bind_gid(1, shared)?;
    for end in [a, b] {
        let (qp, area) = (end.qp(usual)?, end.area(16)?);
        end.connect(qp, from_index_1(shared, qp))?;
        end.run(
            qp,
            SendWr::write(area.sge(0, 8), area.remote(8)),
            Status::SUCCESS,
        );
    }
    Ok(())
}
