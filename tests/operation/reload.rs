//! SIGHUP and `pvrdmad reload`.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::getgid;
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Guest, Payload, QpConfig, RecvWr, SendWr, numbered_gid, wait_for};
use pvrdma_testkit::holdings::Holdings;
use pvrdma_testkit::{Daemon, RAM_SIZE, expect_errno, send_between};
use serde_json::json;
use tempfile::TempDir;

/// Each is a device's number, and then its other keys with `;` between them.
fn devices(all: &[&str]) -> String {
    let table = |device: &&str| {
        let (number, keys) = device.split_at(1);
        format!(
            "[[device]]\nname = 'device{number}'{}\n",
            keys.replace(';', "\n")
        )
    };
    all.iter().map(table).collect()
}

fn reload(daemon: &Daemon, text: &str) -> Result<String> {
    fs::write(daemon.file("a.toml"), text)?;
    daemon.ask(&["reload"])
}

#[test]
fn sighup_adds_removes_and_changes_devices_beside_a_connection() -> Result<()> {
    let mut daemon = Daemon::with_config(&devices(&["0", "1; max-qps = 1", "2"]))?;
    let (mut from, mut to) = (daemon.node(0)?, daemon.node(1)?);
    let (sender, receiver) = from.pair_with(&mut to, |config| config)?;
    to.guest.post_recv(receiver, RecvWr::new(Payload::EMPTY))?;
    expect_errno(
        to.guest.create_qp(to.pd, &QpConfig::rc(to.cq)),
        libc::ENOMEM,
    );
    to.guest.bind_gid(1, numbered_gid(100))?;

    let elsewhere = TempDir::new()?;
    let socket = elsewhere.path().join("a.sock");
    let changed = format!("1; max-qps = 2; addresses = '{}'", to.gid.ip());
    let text = devices(&["0", &changed, &format!("3; socket = {socket:?}")]);
    fs::write(daemon.file("a.toml"), text)?;
    kill(daemon.process.pid(), Signal::SIGHUP)?;
    daemon.await_log("reloaded: device1: changed; device2: removed; device3: added")?;

    from.guest.post_send(sender, SendWr::send(Payload::EMPTY))?;
    assert_eq!(to.guest.wait_completion(to.cq)?.status, Status::SUCCESS);
    to.guest.create_qp(to.pd, &QpConfig::rc(to.cq))?;
    expect_errno(to.guest.bind_gid(2, numbered_gid(101)), libc::EACCES);
    assert_eq!(daemon.status(1)?.gids, [to.gid.to_string()]);
    assert!(!daemon.socket(2).exists());
    Guest::connect(&socket, RAM_SIZE)?.query_port()?;
    assert_eq!(daemon.ask(&["reload"])?, "no change\n");

    assert!(daemon.process.stop(Signal::SIGTERM)?.success());
    assert!(!socket.exists() && !daemon.socket(0).exists());
    Ok(())
}

#[test]
fn what_would_disturb_a_guest_waits_until_its_vmm_leaves() -> Result<()> {
    const MAC: &str = "mac = '52:54:00:00:00:01'";
    let daemon = Daemon::with_config(&devices(&[&format!("0; {MAC}"), "1", "2"]))?;
    let (mut going, mut moving) = (daemon.node(0)?, daemon.node(1)?);
    let new = [
        "1; transport = 'vfio-user'",
        "2; network = 'red'",
        &format!("3; {MAC}"),
    ];
    let report = reload(&daemon, &devices(&new))?;
    let expected = [
        "device0: will go when its VMM leaves",
        "device1: transport will change when its VMM leaves",
        "device2: changed",
        "device3: not served: device0 has its socket, MAC or host-gid, until the VMM of device0 leaves",
    ];
    assert_eq!(Vec::from_iter(report.lines()), expected);
    send_between(&mut going, &mut moving)?;
    assert!(
        daemon
            .ask(&["status"])?
            .contains("(will go when its VMM leaves)")
    );

    drop((going, moving));
    Guest::connect_stock(daemon.socket(1), RAM_SIZE)?.query_port()?;
    wait_for("the successor", || Ok(daemon.guest(3).ok()))?.query_port()?;
    let networks = [0, 1, 2].map(|index| daemon.status(index).map(|it| it.network).ok());
    assert_eq!(
        networks.map(Option::unwrap_or_default),
        ["default", "red", "default"]
    );
    assert!(!daemon.socket(0).exists());
    Ok(())
}

#[test]
fn a_device_that_is_put_back_in_time_stays() -> Result<()> {
    let daemon = Daemon::with_config(&devices(&["0"]))?;
    let guest = daemon.guest(0)?;
    reload(&daemon, "")?;
    reload(&daemon, &devices(&["0"]))?;
    let commands = daemon.status(0)?.counters.commands;
    drop(guest);
    daemon.guest(0)?.query_port()?;
    assert!(daemon.status(0)?.counters.commands > commands);
    Ok(())
}

#[test]
fn a_bad_file_changes_nothing_and_names_its_line() -> Result<()> {
    let daemon = Daemon::with_config(&devices(&["0", "1"]))?;
    daemon.ask(&["add", "added", "mac=52:54:00:00:00:01"])?;
    fs::write(daemon.file("precious"), "")?;
    let before = daemon.status_json()?["devices"].take();
    let holdings = Holdings::of(&daemon)?;
    // The good part would change one device, remove one and add one.
    let good = format!("0; socket-group = {}; max-qps = 5", getgid());
    for (mistake, cause) in [
        ("max-qp = 1", "did you mean max-qps?"),
        ("max-qps = 100000", "use at most"),
        (
            "mac = 52:54:00:00:00:02",
            "must be quoted: mac = \"52:54:00:00:00:02\"",
        ),
        ("mac = '52:54:00:00:00:01'", "added has that mac"),
        ("socket = 'added.sock'", "added has that socket"),
        ("socket = 'missing/a'", "cannot listen"),
        ("socket = 'precious'", "is not a socket"),
        ("socket-group = 'no-such-group'", "no such group"),
        ("worker = 1", "there is no worker 1"),
    ] {
        let text = devices(&[&good, "2", &format!("3; {mistake}")]);
        let complaint = reload(&daemon, &text).unwrap_err().to_string();
        assert!(
            complaint.contains("a.toml:9: ") && complaint.contains(cause),
            "{complaint}"
        );
        assert_eq!(daemon.status_json()?["devices"], before);
        assert_eq!(daemon.socket(0).metadata()?.mode() & 0o777, 0o600);
        assert!(!daemon.socket(2).exists());
    }
    holdings.await_no_more(&daemon)?;
    fs::remove_file(daemon.file("a.toml"))?;
    kill(daemon.process.pid(), Signal::SIGHUP)?;
    daemon.await_log("cannot reload: nothing was changed: cannot read the configuration")?;
    assert_eq!(daemon.status_json()?["devices"], before);
    Ok(())
}

#[test]
fn options_change_at_once_or_are_named_as_needing_a_restart() -> Result<()> {
    let daemon = Daemon::with_config(&format!("log-level = 'off'\n{}", devices(&["0"])))?;
    let text = format!(
        "workers = 2\nsocket-group = {}\n{}",
        getgid(),
        devices(&["0"])
    );
    let expected =
        "socket-group: changed\nlog-level: changed\nunchanged until a restart: workers\n";
    assert_eq!(reload(&daemon, &text)?, expected);
    assert_eq!(daemon.socket(0).metadata()?.mode() & 0o777, 0o660);
    assert_eq!(daemon.status_json()?["workers"][1], json!(null));
    daemon.await_log("reloaded")?;
    let complaint = reload(&daemon, &(text + "worker = 1")).unwrap_err();
    assert!(complaint.to_string().contains("there is no worker 1"));
    Ok(())
}

#[test]
fn peers_with_which_the_next_daemon_would_not_start_are_refused() -> Result<()> {
    let daemon = Daemon::with_config(&devices(&["0"]))?;
    let text = format!(
        "peer = ['192.0.2.1']\npeer-key = 'key'\n{}",
        devices(&["0"])
    );
    let complaint = reload(&daemon, &text).unwrap_err().to_string();
    assert!(complaint.contains("cannot use the key file"), "{complaint}");
    fs::write(daemon.file("key"), [7; 32])?;
    fs::set_permissions(daemon.file("key"), fs::Permissions::from_mode(0o600))?;
    assert_eq!(
        reload(&daemon, &text)?,
        "unchanged until a restart: peers\n"
    );
    Ok(())
}

#[test]
fn devices_that_come_and_go_by_reload_leave_nothing_behind() -> Result<()> {
    let daemon = Daemon::with_config(&devices(&["0"]))?;
    let before = Holdings::of(&daemon)?;
    for _ in 0..5 {
        reload(&daemon, &devices(&["0; network = 'red'", "1"]))?;
        let _guests = (daemon.guest(0)?, daemon.guest(1)?);
        reload(&daemon, &devices(&["0"]))?;
    }
    before.await_no_more(&daemon)
}

#[test]
fn without_a_file_sighup_is_harmless() -> Result<()> {
    for daemon in [Daemon::start(1, &[])?, Daemon::extensible(1, &[])?] {
        let mut guest = daemon.guest(0)?;
        kill(daemon.process.pid(), Signal::SIGHUP)?;
        daemon.await_log("started without --config")?;
        guest.query_port()?;
    }
    Ok(())
}
