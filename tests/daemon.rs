//! The daemon as a program: its flags, signals, sockets, counters and log.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use pvrdma_driver::abi::Status;
use pvrdma_driver::abi::command::Command as DeviceCommand;
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{
    DaemonProcess, Error, Guest, Node, Payload, Placement, QpConfig, RecvWr, SendWr, TIMEOUT,
    numbered_gid, wait_for,
};
use pvrdma_testkit::holdings::Holdings;
use pvrdma_testkit::{Daemon, MESSAGE_SIZE, Objects, RAM_SIZE, binary, expect_errno, send_between};
use tempfile::TempDir;

/// Checks that a lone guest can write to itself.
fn exercise(guest: Guest) -> Result<()> {
    let mut node = Node::new(guest, numbered_gid(0))?;
    let (buffer, mr) = node.registered(8, Placement::Adjacent)?;
    let guest = &mut node.guest;
    let qp = guest.create_qp(node.pd, &QpConfig::rc(node.cq))?;
    guest.connect_qp(qp, &pvrdma_driver::Connection::to(node.gid, qp.number))?;
    guest.write(&buffer, 0, b"ping")?;
    guest.post_send(qp, SendWr::write(mr.sge(0, 4), mr.remote(4)))?;
    assert_eq!(guest.wait_completion(node.cq)?.status, Status::SUCCESS);
    assert_eq!(guest.read(&buffer, 0, 8)?, b"pingping");
    Ok(())
}

/// Starts a daemon that inherits `socket` as descriptor 3.
fn start_with_fd(socket: impl Into<OwnedFd>) -> Result<DaemonProcess> {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec "$0" --fd 3 3<&0 </dev/null"#]);
    shell.arg(binary()).stdin(socket.into());
    Ok(DaemonProcess::start(&mut shell, &[])?)
}

#[test]
fn socket_path_serves_a_guest_and_signals_end_it_cleanly() -> Result<()> {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let folder = TempDir::new()?;
        let sockets = [folder.path().join("socket")];
        let mut command = Command::new(binary());
        command.arg("--socket-path").arg(&sockets[0]);
        let mut daemon = DaemonProcess::start(&mut command, &sockets)?;
        exercise(Guest::connect(&sockets[0], RAM_SIZE)?)?;

        let mut attached = Guest::connect(&sockets[0], RAM_SIZE)?;
        assert_eq!(daemon.stop(signal)?.code(), Some(0));
        assert!(!sockets[0].exists());
        assert!(matches!(attached.query_port(), Err(Error::Disconnected)));
    }
    Ok(())
}

#[test]
fn listening_fd_serves_one_guest_after_another() -> Result<()> {
    let folder = TempDir::new()?;
    let path = folder.path().join("socket");
    let mut daemon = start_with_fd(UnixListener::bind(&path)?)?;
    for _ in 0..2 {
        exercise(Guest::connect(&path, RAM_SIZE)?)?;
    }
    assert_eq!(daemon.stop(Signal::SIGTERM)?.code(), Some(0));
    assert!(path.exists(), "the socket was not the daemon's to remove");
    Ok(())
}

#[test]
fn connected_fd_serves_its_guest_and_ends_with_it() -> Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut daemon = start_with_fd(theirs)?;
    exercise(Guest::over_vhost_user(ours, RAM_SIZE)?)?;
    assert_eq!(daemon.wait()?.code(), Some(0));
    Ok(())
}

#[test]
fn print_capabilities_needs_no_other_flag() -> Result<()> {
    let output = Command::new(binary())
        .arg("--print-capabilities")
        .output()?;
    assert!(output.status.success());
    let capabilities: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    assert_eq!(capabilities["type"], "rdma");
    Ok(())
}

#[test]
fn bad_arguments_name_their_cause() -> Result<()> {
    let folder = TempDir::new()?;
    let cases: [(&[&str], &str); 9] = [
        (&[], "--socket-path"),
        (&["--socket-path", "a", "--fd", "3"], "--fd"),
        (&["--socket-path", "missing/a"], "missing/a"),
        (&["--device", "socket=a,colour=red"], "colour"),
        (&["--device", "socket=a,mac=nonsense"], "nonsense"),
        (&["--device", "socket=a,max-qps=100000"], "use at most"),
        (&["--device", "socket=a,max-registered=16"], "like 16GiB"),
        (&["--socket-path", "a", "--worker-cpus", "1023"], "CPU 1023"),
        (&["--socket-path", "a", "--workers", "0"], "--workers"),
    ];
    for (args, cause) in cases {
        let log = folder.path().join("log");
        let mut command = Command::new(binary());
        command
            .current_dir(&folder)
            .args(args)
            .stderr(fs::File::create(&log)?);
        let status = DaemonProcess::start(&mut command, &[])?.wait()?;
        let complaint = fs::read_to_string(log)?;
        assert!(
            !status.success() && complaint.contains(cause),
            "{args:?}: {complaint}"
        );
    }
    Ok(())
}

#[test]
fn several_devices_have_their_own_names_addresses_and_counters() -> Result<()> {
    let devices = [
        "name=one,mac=52:54:00:00:00:2a",
        "name=two",
        "name=far,network=other",
    ];
    let daemon = Daemon::with_devices(&devices, &[])?;
    let (mut one, mut two) = (daemon.node(0)?, daemon.node(1)?);
    let mac = |node: &mut Node| node.guest.link::<VhostUser>().map(|link| link.config().mac);
    assert_eq!(mac(&mut one), Some([0x52, 0x54, 0, 0, 0, 0x2a]));
    assert_eq!(mac(&mut two), Some([0; 6]));
    send_between(&mut one, &mut two)?;

    let (sender, receiver, far) = (daemon.status(0)?, daemon.status(1)?, daemon.status(2)?);
    assert_eq!(
        [&sender.name, &receiver.name, &far.name],
        ["one", "two", "far"]
    );
    assert_eq!((&*sender.transport, &*far.network), ("vhost-user", "other"));
    assert_ne!(sender.state, far.state);
    assert_eq!(sender.gids, [one.gid.to_string()]);
    let one_of_each = Objects {
        contexts: 1,
        pds: 1,
        mrs: 1,
        cqs: 1,
        srqs: 0,
        qps: 1,
    };
    assert_eq!(
        (sender.objects, far.objects),
        (one_of_each, Objects::default())
    );
    let (sent, received) = (sender.counters, receiver.counters);
    let one_message = (1, MESSAGE_SIZE as u64);
    assert_eq!((sent.messages_sent, sent.bytes_sent), one_message);
    assert_eq!(
        (received.messages_received, received.bytes_received),
        one_message
    );
    assert_eq!((sent.messages_received, sent.error_completions), (0, 0));
    Ok(())
}

#[test]
fn a_vmm_leaves_nothing_behind_and_the_next_can_connect() -> Result<()> {
    let daemon = Daemon::start(2, &[])?;
    let mut stayer = daemon.node(0)?;
    let mut first_holdings = None;
    for _ in 0..5 {
        let mut visitor = daemon.node(1)?;
        assert_eq!(daemon.status(1)?.objects.qps, 0);
        send_between(&mut visitor, &mut stayer)?;
        send_between(&mut stayer, &mut visitor)?;
        let first = first_holdings.get_or_insert(Holdings::of(&daemon)?);
        first.await_no_more(&daemon)?;
    }
    wait_for("the last VMM's RAM to be unmapped", || {
        Ok((Holdings::of(&daemon)?.guest_ram_mappings == 1).then_some(()))
    })?;
    let status = daemon.status(1)?;
    assert_eq!((status.objects, status.gids), (Objects::default(), vec![]));
    Ok(())
}

#[test]
fn heartbeat_and_commands_need_a_hello() -> Result<()> {
    let daemon = Daemon::start(1, &[])?;
    let mut guest = daemon.guest(0)?;
    guest.command::<()>(DeviceCommand::HEARTBEAT, &())?;
    guest.reset_machine()?;
    let heartbeat = guest.command::<()>(DeviceCommand::HEARTBEAT, &());
    assert!(matches!(
        heartbeat,
        Err(Error::Refused {
            errno: libc::ENODEV,
            ..
        })
    ));
    expect_errno(guest.create_context(), libc::ENODEV);
    guest.load_driver()?;
    exercise(guest)
}

/// Leaves 3 of 5 receives without a message, then spins on their CQ until the watchdog speaks or
/// `patience` ends. Returns the CQ's handle and the watchdog's line.
fn spin(args: &[&str], patience: Duration) -> Result<(u32, Option<String>)> {
    let daemon = Daemon::start(2, args)?;
    let (mut sender, mut spinner) = (daemon.node(0)?, daemon.node(1)?);
    let (sending, receiving) = sender.pair_with(&mut spinner, |config| config)?;
    spinner
        .guest
        .post_recvs(receiving, [RecvWr::new(Payload::EMPTY); 5])?;
    for _ in 0..2 {
        sender
            .guest
            .post_send(sending, SendWr::send(Payload::EMPTY))?;
        sender.guest.wait_completion(sender.cq)?;
        spinner.guest.wait_completion(spinner.cq)?;
    }
    let (start, mut warning) = (Instant::now(), None);
    while warning.is_none() && start.elapsed() < patience {
        for _ in 0..10_000 {
            assert_eq!(spinner.guest.poll(spinner.cq)?, None);
        }
        let log = daemon.log();
        let line = log.lines().find(|line| line.contains("missing CQEs"));
        warning = line.map(String::from);
    }
    let counted = daemon.status(1)?.counters.watchdog_warnings;
    assert_eq!(counted > 0, warning.is_some());
    Ok((spinner.cq.handle, warning))
}

#[test]
fn watchdog_reports_a_spinner() -> Result<()> {
    let (cq, warning) = spin(&[], TIMEOUT)?;
    let line = warning.expect("the watchdog warns");
    for part in [
        &format!("CQ {cq}"),
        " consecutive empty polls",
        " 3 missing CQEs",
    ] {
        assert!(line.contains(part), "{line}");
    }
    Ok(())
}

#[test]
fn watchdog_can_be_turned_off() -> Result<()> {
    let (_, warning) = spin(&["--empty-poll-warn", "0"], Duration::from_millis(1200))?;
    assert_eq!(warning, None);
    Ok(())
}

#[test]
fn wake_ups_stay_rare_on_a_busy_queue() -> Result<()> {
    const MESSAGES: u64 = 100_000;
    const DEPTH: u64 = 1024;
    let daemon = Daemon::start(2, &[])?;
    let (mut writer, mut target) = (daemon.node(0)?, daemon.node(1)?);
    let (qp, _) = writer.pair_with(&mut target, |config| config.depth(DEPTH as u32))?;
    let (_, from) = writer.registered(4096, Placement::Adjacent)?;
    let (_, into) = target.registered(4096, Placement::Adjacent)?;
    let write = SendWr::write(from.sge(0, 4096), into.remote(0));
    for n in 0..MESSAGES + DEPTH {
        if n >= DEPTH {
            assert_eq!(
                writer.guest.wait_completion(writer.cq)?.status,
                Status::SUCCESS
            );
        }
        if n < MESSAGES {
            writer.guest.post_send(qp, write)?;
        }
    }
    let counters = daemon.status(0)?.counters;
    assert_eq!(counters.messages_sent, MESSAGES);
    assert!(
        (1..MESSAGES / 100).contains(&counters.wakeups),
        "{counters:?}"
    );
    Ok(())
}

#[test]
fn selftest_passes_and_prints_its_figures() -> Result<()> {
    let output = Command::new(binary()).arg("selftest").output()?;
    let report = String::from_utf8(output.stdout)?;
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(
        report.contains("latency") && report.contains("bandwidth"),
        "{report}"
    );
    Ok(())
}

#[test]
fn systemd_hears_of_readiness_once_the_sockets_listen_and_never_after_a_failure() -> Result<()> {
    let folder = TempDir::new()?;
    let systemd = UnixDatagram::bind(folder.path().join("notify"))?;
    let start = |socket: &str| {
        let mut command = Command::new(binary());
        command.env("NOTIFY_SOCKET", folder.path().join("notify"));
        command.arg("--socket-path").arg(folder.path().join(socket));
        DaemonProcess::start(command.stderr(Stdio::null()), &[])
    };
    let mut message = [0; 64];
    assert!(!start("missing/socket")?.wait()?.success());
    systemd.set_nonblocking(true)?;
    expect_errno(systemd.recv(&mut message), libc::EAGAIN);

    let _daemon = start("socket")?;
    systemd.set_nonblocking(false)?;
    systemd.set_read_timeout(Some(TIMEOUT))?;
    let length = systemd.recv(&mut message)?;
    assert_eq!(message[..length].trim_ascii(), b"READY=1");
    exercise(Guest::connect(folder.path().join("socket"), RAM_SIZE)?)
}

#[test]
fn the_manual_and_the_completions_cover_the_subcommands() -> Result<()> {
    let print = |args: &[&str]| -> Result<String> {
        let output = Command::new(binary()).args(args).output()?;
        assert!(output.status.success(), "{args:?}");
        Ok(String::from_utf8(output.stdout)?)
    };
    let manual = print(&["manual"])?;
    assert_eq!(manual.matches("\n.TH ").count(), 1);
    for part in [r"\-\-socket\-path", ".SS status", r"\-\-json"] {
        assert!(manual.contains(part), "{part}");
    }
    for shell in ["bash", "zsh", "fish"] {
        let script = print(&["completions", shell])?;
        assert!(script.contains("socket-path") && script.contains("json"));
    }
    Ok(())
}
