//! Joining and leaving, and the way to etcd.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pvrdma_testkit::{expect_error, send_between};

use crate::rig::{Fleet, await_others, boot, client_of, eventually, peers};

#[test]
fn daemons_connect_only_when_their_guests_do() -> Result<()> {
    let fleet = Fleet::start()?;
    let join = |host| fleet.join(host, &[""], &["--etcd-lease=5"]);
    let (a, b, bystander) = (join(1)?, join(2)?, join(3)?);
    let (mut x, mut y, _z) = (boot(&a, 0, 1)?, boot(&b, 0, 2)?, boot(&bystander, 0, 3)?);
    for daemon in [&a, &b, &bystander] {
        await_others(daemon, 2)?;
        assert_eq!(peers(daemon)?, [""; 0]);
    }
    send_between(&mut x, &mut y)?;
    send_between(&mut y, &mut x)?;
    assert_eq!(peers(&a)?, [fleet.address(2).to_string()]);
    assert_eq!(peers(&b)?, [fleet.address(1).to_string()]);
    assert_eq!(peers(&bystander)?, [""; 0]);
    let (status, metrics) = (a.ask(&["status"])?, a.ask(&["metrics"])?);
    assert!(
        status.contains("etcd: in step\nOther daemons in the fleet: 2"),
        "{status}"
    );
    assert!(
        metrics.contains("pvrdmad_etcd_up 1\n") && metrics.contains("pvrdmad_etcd_daemons 2\n")
    );

    drop(b);
    await_others(&a, 1)?;
    eventually("the peer is dropped", || Ok(peers(&a)?.is_empty()))?;
    assert!(
        !fleet
            .keys()?
            .concat()
            .contains(&fleet.address(2).to_string())
    );
    Ok(())
}

#[test]
fn a_daemon_with_a_list_of_peers_works_beside_the_fleet() -> Result<()> {
    let fleet = Fleet::start()?;
    let peer = |host| format!("--peer={}", fleet.address(host));
    let (a, b) = (
        fleet.join(1, &[""], &[&peer(2)])?,
        fleet.join(2, &[""], &[&peer(1)])?,
    );
    await_others(&a, 1)?;
    send_between(&mut boot(&a, 0, 1)?, &mut boot(&b, 0, 2)?)?;
    assert_eq!(peers(&a)?, [fleet.address(2).to_string()]);
    Ok(())
}

#[test]
fn a_dead_endpoint_other_fleets_and_strange_keys_are_passed_over() -> Result<()> {
    let fleet = Fleet::start()?;
    let dead = format!("--etcd=http://{}", fleet.address(9));
    let a = fleet.join(1, &[""], &[&dead])?;
    a.await_log("Connection refused")?;
    let _apart = fleet.join(3, &[""], &["--etcd-prefix=/pvrdmad-test"])?;
    for key in [
        "note",
        "192.0.2.300:1/daemon",
        &format!("{}/later", fleet.address(2)),
    ] {
        fleet.etcdctl(&["put", &format!("/pvrdmad/{key}"), r#"{"later":1}"#])?;
    }
    let b = fleet.join(2, &[""], &[])?;
    send_between(&mut boot(&a, 0, 1)?, &mut boot(&b, 0, 2)?)?;
    assert_eq!(a.status_json()?["etcd"]["daemons"], 1);
    Ok(())
}

/// Makes two authorities, and certificates of the first for etcd and for a client.
const MAKE_CERTIFICATES: &str = r#"
make() {
    name=$1; shift
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name \
        -keyout $name.key -out $name.pem "$@"
}
make ca && make other && for leaf in server client; do
    make $leaf -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:$1
done"#;

#[test]
fn both_ends_of_tls_are_checked_and_the_client_is_confined() -> Result<()> {
    let fleet = Fleet::start_with("https", |etcd, ip| {
        let mut shell = Command::new("sh");
        shell.current_dir(etcd.get_current_dir().context("no folder")?);
        let made = shell
            .args(["-ec", MAKE_CERTIFICATES, "sh", &ip.to_string()])
            .output()?;
        ensure!(made.status.success(), "{made:?}");
        etcd.args(["--cert-file=server.pem", "--key-file=server.key"]);
        etcd.args(["--client-cert-auth", "--trusted-ca-file=ca.pem"]);
        Ok(())
    })?;
    let right = [
        "--etcd-cacert=ca.pem",
        "--etcd-cert=client.pem",
        "--etcd-key=client.key",
    ];
    let (a, b) = (fleet.join(1, &[""], &right)?, fleet.join(2, &[""], &right)?);
    send_between(&mut boot(&a, 0, 1)?, &mut boot(&b, 0, 2)?)?;
    let filters = |status: String| {
        status
            .lines()
            .find(|it| it.starts_with("Seccomp_filters"))
            .map(String::from)
    };
    let client = fs::read_to_string(format!("/proc/{}/status", client_of(&a)?))?;
    assert!(filters(client) > filters(fs::read_to_string("/proc/thread-self/status")?));

    for (args, complaint) in [
        (
            &["--etcd-cacert=other.pem", right[1], right[2]][..],
            "UnknownIssuer",
        ),
        (&right[..1], "--etcd-cert"),
    ] {
        let refused = fleet.launch(3, &[""], args)?;
        refused.await_log(complaint)?;
        assert!(refused.ask(&["status"])?.contains("etcd: down: https://"));
    }
    assert_eq!(a.status_json()?["etcd"]["daemons"], 1);
    for (args, complaint) in [
        (
            &["--etcd-cacert=absent.pem"][..],
            "cannot read the etcd-cacert",
        ),
        (&right[..2], "--etcd-cert needs --etcd-key"),
        (
            &[right[0], "--etcd=http://127.0.0.1:9"],
            "needs endpoints that start with https://",
        ),
    ] {
        expect_error(fleet.launch(3, &[""], args).map(drop), complaint);
    }
    Ok(())
}
