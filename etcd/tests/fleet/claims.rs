//! Who gets an address that guests of several hosts claim.

use anyhow::Result;
use nix::sys::signal::Signal;
use pvrdma_driver::numbered_gid;
use pvrdma_testkit::{Daemon, send_between};

use crate::rig::{Fleet, boot, eventually};

const CONTESTED: usize = 7;
const ELSEWHERE: &str = "a guest of another host";

fn await_holder(daemon: &Daemon, holder: &str) -> Result<()> {
    eventually(&format!("{holder} holds the address"), || {
        Ok(daemon.status_json()?["devices"][0]["clashes"][0]["holder"] == holder)
    })
}

#[test]
fn the_first_claim_wins_on_every_host_and_outlasts_a_restart() -> Result<()> {
    let fleet = Fleet::start()?;
    let (mut a, b) = (fleet.join(1, &[""], &[])?, fleet.join(2, &["", ""], &[])?);
    let mut first = fleet.boot_and_claim(1, &a, 0, CONTESTED)?;
    let mut second = fleet.boot_and_claim(2, &b, 0, CONTESTED)?;
    let mut client = boot(&b, 1, 1)?;
    await_holder(&a, "device0")?;
    await_holder(&b, ELSEWHERE)?;
    send_between(&mut client, &mut first)?;

    a.restart(Signal::SIGTERM)?;
    first = boot(&a, 0, CONTESTED)?;
    await_holder(&a, "device0")?;
    await_holder(&b, ELSEWHERE)?;
    send_between(&mut first, &mut client)?;

    fleet.etcdctl(&[
        "del",
        "--prefix",
        &format!("/pvrdmad/{}/", fleet.address(1)),
    ])?;
    await_holder(&a, ELSEWHERE)?;
    await_holder(&b, "device0")?;
    send_between(&mut client, &mut second)
}

#[test]
fn the_latest_granted_claim_wins() -> Result<()> {
    let (fleet, granted) = (
        Fleet::start()?,
        format!("addresses={}", numbered_gid(CONTESTED)),
    );
    let (a, b) = (
        fleet.join(1, &[&granted], &[])?,
        fleet.join(2, &[&granted], &[])?,
    );
    let c = fleet.join(3, &["", ""], &[])?;
    let _squatter = fleet.boot_and_claim(3, &c, 0, CONTESTED)?;
    let mut client = boot(&c, 1, 1)?;
    let mut earlier = fleet.boot_and_claim(1, &a, 0, CONTESTED)?;
    await_holder(&c, ELSEWHERE)?;
    send_between(&mut client, &mut earlier)?;

    let mut later = fleet.boot_and_claim(2, &b, 0, CONTESTED)?;
    await_holder(&a, ELSEWHERE)?;
    await_holder(&b, "device0")?;
    send_between(&mut later, &mut client)?;

    drop(later);
    await_holder(&a, "device0")?;
    send_between(&mut earlier, &mut client)
}
