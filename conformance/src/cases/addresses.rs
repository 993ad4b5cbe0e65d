//! Binding GIDs, and who can reach whom.

use anyhow::Result;
use pvrdma_driver::abi::{AddressVector, Gid, Mac, PortState, Status};
use pvrdma_driver::{Connection, Payload, Qp, SendWr};

use super::datagrams::deliver_along;
use super::retries::expect_silence;
use crate::end::{End, QKEY, expect_delivery, expect_health, impatient, pair, pair_with, usual};
use crate::expect_errno;
use crate::news::spread_news;

cases! {
    second_address_works_for_both_qp_types [Device],
    addresses_come_and_go_under_traffic [Device],
    removed_address_is_unreachable [Device],
    first_claimant_keeps_a_gid [Device, OwnDaemon],
    first_claimant_keeps_a_gid_across_a_reboot [Device, OwnDaemon],
    released_gid_is_lent_until_it_is_bound_again [Device, OwnDaemon],
    resolved_mac_decides_who_receives [Device, OwnDaemon],
    mac_stays_with_its_device_across_a_reboot [Device, OwnDaemon],
    nothing_moves_while_the_link_is_down [Device, OwnDaemon, OwnDriver],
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
    spread_news(a, b)?;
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
    spread_news(a, b)?;
    a.connect(qa, impatient(from_index_1(there, qb)))?;
    expect_silence(a, qa, b)
}

/// Both bind one GID at index 1, `a` first. `b` also has one of its own, at index 2.
fn clash(a: &mut End, b: &mut End) -> Result<Gid> {
    let (contested, own) = (add_address(a)?, b.spare_address(2));
    b.guest().bind_gid(1, contested)?;
    b.guest().bind_gid(2, own)?;
    spread_news(a, b)?;
    let (qa, qb, mut address) = (a.ud()?, b.ud()?, b.address_handle(contested));
    address.gid_index = 2;
    deliver_along((b, qb), (a, qa), (own, address))?;
    let warns = |line: &str| line.contains("WARN") && line.contains(&contested.to_string());
    let is_logged = || Ok(b.daemon().0.log().lines().any(warns).then_some(()));
    pvrdma_driver::wait_for("the clash to be logged", is_logged)?;
    for end in [a, b] {
        expect_clash(end, &contested.to_string())?;
    }
    Ok(contested)
}

#[track_caller]
fn expect_clash(end: &mut End, address: &str) -> Result<()> {
    let (daemon, device) = end.daemon();
    let (name, status) = (daemon.field(device, "name")?, daemon.ask(&["status"])?);
    let name: String = serde_json::from_value(name)?;
    let clash = format!("address clash: {address} is also claimed by");
    let shows_it = |line: &str| line.trim_start().starts_with(&name) && line.contains(&clash);
    assert!(status.lines().any(shows_it), "{status}");
    Ok(())
}

/// Checks that a datagram along `address` does not reach `b`.
#[track_caller]
fn expect_no_route(a: &mut End, address: AddressVector, b: &mut End) -> Result<()> {
    let (qa, qb, into) = (a.ud()?, b.ud()?, b.area(100)?);
    b.receive(qb, into, 1)?;
    let datagram = SendWr::send(Payload::EMPTY).to(address, qb.number, QKEY);
    a.run(qa, datagram, Status::SUCCESS);
    b.expect_no_completion();
    Ok(())
}

/// Checks that `end`, sending to `gid` at `dmac`, does not reach itself.
#[track_caller]
fn expect_no_loopback(end: &mut End, gid: Gid, dmac: Mac) -> Result<()> {
    let (qp, into) = (end.ud()?, end.area(100)?);
    let address = AddressVector {
        dmac,
        ..end.address_handle(gid)
    };
    end.receive(qp, into, 1)?;
    end.run(
        qp,
        SendWr::send(Payload::EMPTY).to(address, qp.number, QKEY),
        Status::SUCCESS,
    );
    end.expect_no_completion();
    Ok(())
}

fn first_claimant_keeps_a_gid_across_a_reboot(a: &mut End, b: &mut End) -> Result<()> {
    let contested = clash(a, b)?;
    a.guest().reset_machine()?;
    a.guest().load_driver()?;
    expect_no_loopback(b, contested, Mac::default())?;
    expect_clash(b, &contested.to_string())?;
    b.guest().unbind_gid(1, contested)?;
    b.guest().bind_gid(1, contested)?;
    a.reopen()?;
    a.guest().bind_gid(1, contested)?;
    spread_news(a, b)?;
    let (qa, qb, way) = (a.ud()?, b.ud()?, (b.address(), b.address_handle(contested)));
    deliver_along((b, qb), (a, qa), way)
}

const MACS: [Mac; 2] = [[2, 0, 0, 0, 0, 0xa], [2, 0, 0, 0, 0, 0xb]];

/// Tells the device of a NIC as every Linux guest does, by its default GID.
fn add_nic(end: &mut End, mac: Mac) -> Result<()> {
    Ok(end.guest().bind_gid(3, Gid::default_for(mac))?)
}

/// As when a floating address is added to `b` while `a` still has it.
fn resolved_mac_decides_who_receives(a: &mut End, b: &mut End) -> Result<()> {
    let (floating, [mac_a, mac_b]) = (clash(a, b)?, MACS);
    add_nic(a, mac_a)?;
    add_nic(b, mac_b)?;
    spread_news(a, b)?;
    let at = |end: &End, gid, dmac| AddressVector {
        dmac,
        ..end.address_handle(gid)
    };
    let (qa, qb, router) = (a.ud()?, b.ud()?, [2, 0, 0, 0, 0, 1]);
    let way = (a.address(), at(a, floating, mac_b));
    deliver_along((a, qa), (b, qb), way)?;
    for mac in [mac_a, router] {
        let way = (b.address(), at(b, floating, mac));
        deliver_along((b, qb), (a, qa), way)?;
    }
    // A device gets nothing for an address that it has not bound.
    expect_no_route(a, at(a, b.address(), mac_a), b)?;

    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    a.connect(
        qa,
        Connection {
            peer_mac: mac_b,
            ..a.route(floating, qb)
        },
    )?;
    b.connect(
        qb,
        Connection {
            peer_mac: mac_a,
            ..from_index_1(a.address(), qa)
        },
    )?;
    expect_delivery((a, qa), (b, qb))?;
    expect_delivery((b, qb), (a, qa))
}

fn mac_stays_with_its_device_across_a_reboot(a: &mut End, b: &mut End) -> Result<()> {
    let (contested, [mac, _]) = (clash(a, b)?, MACS);
    add_nic(a, mac)?;
    add_nic(b, mac)?;
    spread_news(a, b)?;
    expect_clash(b, "02:00:00:00:00:0a")?;
    // A clean shutdown removes the addresses first.
    a.guest().unbind_gid(1, contested)?;
    a.guest().unbind_gid(3, Gid::default_for(mac))?;
    a.guest().reset()?;
    expect_no_loopback(b, contested, mac)?;
    a.reopen()?;
    a.guest().bind_gid(1, contested)?;
    add_nic(a, mac)?;
    spread_news(a, b)?;
    let address = AddressVector {
        dmac: mac,
        ..b.address_handle(contested)
    };
    let (qa, qb, source) = (a.ud()?, b.ud()?, b.address());
    deliver_along((b, qb), (a, qa), (source, address))
}

fn nothing_moves_while_the_link_is_down(a: &mut End, b: &mut End) -> Result<()> {
    let (outward, _) = pair_with(a, b, usual, impatient)?;
    let (inward, _) = pair_with(b, a, usual, impatient)?;
    a.guest().set_link(false)?;
    assert_eq!(a.guest().query_port()?.state, PortState::DOWN);
    assert!(
        a.daemon()
            .0
            .ask(&["status"])?
            .contains("the guest's NIC is down")
    );
    expect_no_route(a, a.address_handle(b.address()), b)?;
    expect_no_route(b, b.address_handle(a.address()), a)?;
    expect_silence(b, inward, a)?;
    let ((from, _), into) = (a.source(8)?, b.area(8)?);
    a.post(outward, SendWr::write(from.sge(0, 8), into.remote(0)))?;
    assert_ne!(a.next_completion(a.cq).status, Status::SUCCESS);
    b.expect_untouched(into);

    a.guest().set_link(true)?;
    assert_eq!(a.guest().query_port()?.state, PortState::ACTIVE);
    expect_health(a, b)
}

fn first_claimant_keeps_a_gid(a: &mut End, b: &mut End) -> Result<()> {
    let contested = clash(a, b)?;
    b.guest().unbind_gid(1, contested)?;
    let fresh = add_address(b)?;
    spread_news(a, b)?;
    expect_route(a, contested, b, fresh)?;
    expect_route(b, fresh, a, contested)
}

fn released_gid_is_lent_until_it_is_bound_again(a: &mut End, b: &mut End) -> Result<()> {
    let (contested, fresh) = (clash(a, b)?, a.spare_address(3));
    a.guest().unbind_gid(1, contested)?;
    a.guest().bind_gid(1, fresh)?;
    spread_news(a, b)?;
    expect_route(a, fresh, b, contested)?;
    expect_route(b, contested, a, fresh)?;
    a.guest().bind_gid(1, contested)?;
    spread_news(a, b)?;
    expect_no_loopback(b, contested, Mac::default())
}

fn networks_are_apart(a: &mut End, b: &mut End) -> Result<()> {
    expect_no_route(a, a.address_handle(b.address()), b)?;
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    b.connect(qb, b.route(a.address(), qa))?;
    a.connect(qa, impatient(a.route(b.address(), qb)))?;
    expect_silence(a, qa, b)
}

fn reach_keeps_a_guest_from_its_neighbour(a: &mut End, b: &mut End) -> Result<()> {
    expect_no_route(a, a.address_handle(b.address()), b)?;
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    expect_errno(a.connect(qa, a.route(b.address(), qb)), libc::EACCES);
    Ok(())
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
