//! What goes wrong with etcd, and mends by itself.

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use pvrdma_testkit::send_between;

use crate::rig::{Fleet, await_etcd, await_others, boot, client_of, eventually};

#[test]
fn traffic_carries_on_while_etcd_is_down() -> Result<()> {
    let mut fleet = Fleet::start()?;
    let (a, b) = (fleet.join(1, &["", ""], &[])?, fleet.join(2, &[""], &[])?);
    let (mut x, mut y) = (
        fleet.boot_and_claim(1, &a, 0, 1)?,
        fleet.boot_and_claim(2, &b, 0, 2)?,
    );
    // Whoever knows of this daemon knows of the guests before it.
    let c = fleet.join(3, &[""], &[])?;
    await_others(&a, 2)?;
    await_others(&b, 2)?;
    fleet.kill_etcd()?;
    a.await_log("no connection to etcd")?;
    assert!(a.ask(&["metrics"])?.contains("pvrdmad_etcd_up 0\n"));
    // These hosts have never been connected, and etcd never hears of the third guest.
    send_between(&mut x, &mut y)?;
    let mut newcomer = boot(&a, 1, 3)?;
    send_between(&mut y, &mut newcomer)?;
    let late = fleet.launch(4, &[""], &[])?;

    fleet.restart_etcd()?;
    [&a, &c, &late].into_iter().try_for_each(await_etcd)?;
    await_others(&a, 3)?;
    send_between(&mut boot(&late, 0, 4)?, &mut newcomer)?;
    assert!(!a.log().contains("expired"));
    Ok(())
}

#[test]
fn a_compacted_watch_reads_everything_again() -> Result<()> {
    let fleet = Fleet::start()?;
    let a = fleet.join(1, &[""], &["--etcd-lease=300"])?;
    let leaver = fleet.join(2, &[""], &[])?;
    await_others(&a, 1)?;
    kill(a.process.pid(), Signal::SIGSTOP)?;
    kill(client_of(&a)?, Signal::SIGKILL)?;
    drop(leaver);
    let c = fleet.join(3, &[""], &[])?;
    fleet.etcdctl(&[
        "del",
        "--prefix",
        &format!("/pvrdmad/{}/", fleet.address(2)),
    ])?;
    let mut unheard_of = fleet.boot_and_claim(3, &c, 0, 3)?;
    fleet.etcdctl(&["compact", "--physical", &fleet.revision()?.to_string()])?;
    kill(a.process.pid(), Signal::SIGCONT)?;

    a.await_log("etcd has compacted")?;
    send_between(&mut boot(&a, 0, 1)?, &mut unheard_of)?;
    assert_eq!(a.status_json()?["etcd"]["daemons"], 1);
    Ok(())
}

#[test]
fn an_expired_lease_is_replaced_and_ends_no_connection() -> Result<()> {
    let fleet = Fleet::start()?;
    let (a, b) = (
        fleet.join(1, &[""], &["--etcd-lease=3"])?,
        fleet.join(2, &[""], &[])?,
    );
    let (mut x, mut y) = (
        fleet.boot_and_claim(1, &a, 0, 1)?,
        fleet.boot_and_claim(2, &b, 0, 2)?,
    );
    send_between(&mut x, &mut y)?;
    let keys = fleet.keys()?;
    let client = client_of(&a)?;
    kill(client, Signal::SIGSTOP)?;
    let carried_on = await_others(&b, 0).and_then(|()| send_between(&mut y, &mut x));
    kill(client, Signal::SIGCONT)?;
    carried_on?;
    a.await_log("the lease in etcd has expired")?;
    await_others(&b, 1)?;
    eventually("the keys are back", || Ok(fleet.keys()? == keys))
}

#[test]
fn an_etcd_that_has_lost_its_data_is_filled_again() -> Result<()> {
    let mut fleet = Fleet::start()?;
    let a = fleet.join(1, &[""], &[])?;
    let mut x = fleet.boot_and_claim(1, &a, 0, 1)?;
    fleet.kill_etcd()?;
    std::fs::remove_dir_all(fleet.folder.path().join("default.etcd"))?;
    fleet.restart_etcd()?;
    let b = fleet.join(2, &[""], &[])?;
    await_others(&a, 1)?;
    send_between(&mut boot(&b, 0, 2)?, &mut x)
}
