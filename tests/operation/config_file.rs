//! `--config`.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use pvrdma_driver::{DaemonProcess, Guest, Node, QpConfig, numbered_gid};
use pvrdma_testkit::{RAM_SIZE, binary, expect_errno};
use pvrdmad::control::request_status;
use tempfile::TempDir;

const EXAMPLE: &str = r#"
control = "control.sock"
workers = 2
sandbox = true
log-level = "off"

[[device]]
socket = "vm1.sock"
network = "red"
addresses = ["198.18.0.0/24", "2001:db8::1"]
max-qps = 0x1
max-registered = "1GiB"

[[device]]
socket = "vm2.sock"
transport = "vfio-user"
"#;

fn command(folder: &Path, text: &str) -> Result<Command> {
    fs::write(folder.join("a.toml"), text)?;
    let mut command = Command::new(binary());
    command.arg("--config").arg(folder.join("a.toml"));
    command
        .stdout(Stdio::null())
        .stderr(File::create(folder.join("log"))?);
    Ok(command)
}

#[test]
fn a_file_says_what_flags_can_even_as_windows_saves_it() -> Result<()> {
    for text in [
        EXAMPLE.into(),
        format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n")),
    ] {
        let folder = TempDir::new()?;
        let sockets = ["control.sock", "vm1.sock", "vm2.sock"].map(|name| folder.path().join(name));
        let _daemon = DaemonProcess::start(&mut command(folder.path(), &text)?, &sockets)?;
        let mut node = Node::new(Guest::connect(&sockets[1], RAM_SIZE)?, numbered_gid(0))?;
        expect_errno(node.guest.bind_gid(1, numbered_gid(300)), libc::EACCES);
        let mut create = || node.guest.create_qp(node.pd, &QpConfig::rc(node.cq));
        create()?;
        expect_errno(create(), libc::ENOMEM);
        Guest::connect_stock(&sockets[2], RAM_SIZE)?.query_port()?;
        let first = &request_status(&sockets[0])?.devices[0];
        assert_eq!(
            (&*first.status.name, &*first.status.network),
            ("vm1", "red")
        );
        assert_eq!(first.socket.as_ref(), Some(&sockets[1]));
        assert_eq!(fs::read_to_string(folder.path().join("log"))?, "");
    }
    Ok(())
}

#[test]
fn a_flag_overrides_the_file_and_a_device_adds_to_it() -> Result<()> {
    let folder = TempDir::new()?;
    let sockets = ["other", "vm3"].map(|name| folder.path().join(name));
    let mut command = command(folder.path(), EXAMPLE)?;
    command.arg("--control").arg(&sockets[0]);
    command.arg(format!("--device=socket={}", sockets[1].display()));
    let _daemon = DaemonProcess::start(&mut command, &sockets)?;
    let devices = request_status(&sockets[0])?.devices;
    let names: Vec<_> = devices.iter().map(|device| &device.status.name).collect();
    assert_eq!(names, ["vm1", "vm2", "vm3"]);
    assert!(!folder.path().join("control.sock").exists());
    Ok(())
}

#[test]
fn a_mistake_names_the_file_the_line_and_the_fix() -> Result<()> {
    let folder = TempDir::new()?;
    // Each replaces a part of the example.
    #[rustfmt::skip]
    let cases = [
        ("workers = 2", "wokers = 2", 3, "did you mean workers?"),
        ("workers = 2", "spin_time = 2", 3, "did you mean spin-time?"),
        ("workers = 2", "config = 'b'", 3, "use one of"),
        ("workers = 2", "workers = 0", 3, "use 1 or more"),
        ("workers = 2", "workers = 'two'", 3, "write it as a whole number"),
        ("workers = 2", "workers = [1, 2]", 3, "give one whole number"),
        ("workers = 2", "workers 2", 3, "expected `=`"),
        ("workers = 2", "workers =\u{a0}2", 3, "U+00A0"),
        ("workers = 2", "backend = verbs", 3, "must be quoted"),
        ("workers = 2", "backend = 'rdma'", 3, "use one of auto, local, verbs"),
        ("workers = 2", "socket-folder = ''", 3, "give it a value"),
        ("workers = 2", "ib-port = 1", 3, "needs --backend verbs"),
        ("workers = 2", "backend = 'verbs'\npeer = ['192.0.2.1']", 4, "needs --peer-key"),
        ("workers = 2", "peer = ['192.0.2.1', '192.0.2']", 3, "\"192.0.2\": write it like host2"),
        ("workers = 2", "workers = 2\nworker-cpus = [0]", 4, "give one CPU to each worker"),
        ("workers = 2", "worker-cpus = '0,0-1'", 3, "has a CPU twice"),
        ("workers = 2", "worker-cpus = '3-2'", 3, "write it like 2,4-7"),
        ("workers = 2", "fd = 3\nsocket-path = 'a'", 4, "give only one of --fd"),
        ("workers = 2", "network = 'a'", 3, "put it below a [[device]]"),
        ("\"off\"", "'loud'", 5, "use off, error"),
        ("max-qps = 0x1", "workers = 1", 11, "move it above the first [[device]]"),
        ("max-qps = 0x1", "socket = 'b'", 11, "start another [[device]]"),
        ("max-qps = 0x1", "mac = 52:54:00:00:00:01 # a", 11, "quoted: mac = \"52:54:00:00:00:01\""),
        ("max-qps = 0x1", "reach = [::1, 192.0.2.0/24]", 11, "quoted: reach = [\"::1\", \"192.0.2.0/24\"]"),
        ("\"1GiB\"", "16GiB", 12, "quoted: max-registered = \"16GiB\""),
        ("max-qps = 0x1", "reach = []", 11, "write it like"),
        ("max-qps = 0x1", "host-ports = [4420]", 11, "needs host-gid="),
        ("max-qps = 0x1", "host-ports = [4420, 0]", 11, "ports from 1 to 65535"),
        ("max-qps = 0x1", "host-gid = '::1'", 11, "needs --backend verbs"),
        ("\"1GiB\"", "'lots'", 12, "write it like 16GiB"),
        ("socket = \"vm2.sock\"", "", 14, "socket=PATH is missing"),
        ("vm2.sock", "vm1.socket", 14, "give each its own name"),
        (EXAMPLE, "[device]\nsocket = 'a'", 1, "with a [[device]] line"),
    ];
    for (right, wrong, line, fix) in cases {
        let mut command = command(folder.path(), &EXAMPLE.replace(right, wrong))?;
        let status = DaemonProcess::start(&mut command, &[])?.wait()?;
        let complaint = fs::read_to_string(folder.path().join("log"))?;
        let is_helpful = complaint.contains(&format!("a.toml:{line}: ")) && complaint.contains(fix);
        assert!(
            status.code() == Some(1) && is_helpful,
            "{wrong}: {complaint}"
        );
    }
    Ok(())
}

/// What `pvrdmad check` prints, or its complaint.
fn check(folder: &Path, text: &str) -> Result<Result<String, String>> {
    fs::write(folder.join("a.toml"), text)?;
    let output = (Command::new(binary())
        .arg("check")
        .arg(folder.join("a.toml")))
    .output()?;
    Ok(match output.status.success() {
        true => Ok(String::from_utf8(output.stdout)?),
        false => Err(String::from_utf8(output.stderr)?),
    })
}

#[test]
fn check_lists_the_devices_and_makes_nothing() -> Result<()> {
    let folder = TempDir::new()?;
    let text = "socket-folder = '/nowhere'\n[[device]]\nname = 'vm1'\nmax-qps = 0x10";
    let expected = "The file is valid.\nvm1 socket=/nowhere/vm1.sock max-qps=16\n";
    assert_eq!(check(folder.path(), text)?.as_deref(), Ok(expected));
    assert!(check(folder.path(), EXAMPLE)?.is_ok());
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}

#[test]
fn the_wrong_one_of_many_peers_is_named() -> Result<()> {
    let peers = String::from_iter((0..4000).map(|number| format!("'host{number}',")));
    let text = format!("socket-path = 'a'\npeer = [{peers} 'host 4000']");
    let complaint = check(TempDir::new()?.path(), &text)?.unwrap_err();
    assert!(
        complaint.contains(r#"a.toml:2: bad peer "host 4000""#),
        "{complaint}"
    );
    Ok(())
}

#[test]
fn check_also_refuses_what_would_run_but_cannot_be_meant() -> Result<()> {
    let folder = TempDir::new()?;
    let same_mac = "mac = '52:54:00:00:00:01'\n[[device]]\nsocket = 'a'\nnetwork = 'red'\nmac = '52:54:00:00:00:01'";
    for (right, wrong, line, cause) in [
        (
            "0x1",
            "100000",
            11,
            "max-qps=100000 is more than a device can have",
        ),
        ("\"1GiB\"", "16", 12, "max-registered is 16 bytes"),
        (
            "max-qps = 0x1",
            same_mac,
            15,
            "vm1 has that mac already, in the network red",
        ),
        ("vm2", &"v".repeat(108), 15, "a socket's path at most 107"),
        ("workers = 2", "wokers = 2", 3, "did you mean workers?"),
    ] {
        let complaint = check(folder.path(), &EXAMPLE.replace(right, wrong))?.unwrap_err();
        assert!(
            complaint.contains(&format!("a.toml:{line}: ")) && complaint.contains(cause),
            "{complaint}"
        );
    }
    Ok(())
}
