//! The sandbox is on, and keeps its occupant from files, sockets and processes.

use std::fs::{self, File};
use std::io;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{geteuid, getgid};
use pvrdma_driver::{DaemonProcess, Guest};
use pvrdma_testkit::{Daemon, RAM_SIZE, binary};
use pvrdmad::sandbox::{self, Needs};
use tempfile::TempDir;
use vm_memory::MmapRegion;

/// A user and a group that own nothing.
const NOBODY: u32 = 65534;

fn field(task: &Path, name: &str) -> io::Result<String> {
    let status = fs::read_to_string(task.join("status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(name));
    Ok(value.expect("the kernel shows it").trim().into())
}

fn filters(task: &Path) -> Result<u32> {
    Ok(field(task, "Seccomp_filters:")?.parse()?)
}

#[test]
fn every_thread_is_confined_unless_it_is_turned_off() -> Result<()> {
    let inherited = filters(Path::new("/proc/thread-self"))?;
    let daemon = Daemon::start(1, &[])?;
    let _guest = daemon.node(0)?;
    let tasks: Vec<_> = fs::read_dir(daemon.proc_path("task"))?.collect();
    assert!(tasks.len() > 3);
    for task in tasks {
        let task = task?.path();
        assert_eq!(filters(&task)?, inherited + 1);
        assert_eq!(field(&task, "NoNewPrivs:")?, "1");
        assert_eq!(field(&task, "CapPrm:")?, "0".repeat(16));
    }
    let daemon = Daemon::start(1, &["--sandbox", "off"])?;
    let _guest = daemon.node(0)?;
    assert_eq!(filters(&daemon.proc_path(""))?, inherited);
    Ok(())
}

/// Makes some attempts on things of its own from a new thread, and names those that succeed.
fn possible(needs: impl FnOnce(&Path) -> Option<Needs>) -> Result<Vec<&'static str>> {
    let (sockets, elsewhere) = (TempDir::new()?, TempDir::new()?);
    let (socket, file) = (sockets.path().join("a"), elsewhere.path().join("a"));
    let _listener = UnixListener::bind(&socket)?;
    fs::write(&file, "secret")?;
    let peer = TcpListener::bind("127.0.0.1:0")?;
    let other = DaemonProcess::start(Command::new("sleep").arg("600"), &[])?;
    let needs = needs(sockets.path());
    let attempt = || -> Result<_> {
        needs
            .iter()
            .try_for_each(|needs| sandbox::enter(needs, || Ok(())))?;
        let anonymous = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let code = MmapRegion::<()>::build(None, 4096, libc::PROT_EXEC, anonymous);
        Ok([
            ("read a file", fs::read(&file).is_ok()),
            ("read /sys", fs::read_dir("/sys").is_ok()),
            (
                "change a file",
                File::options().read(true).write(true).open(&file).is_ok(),
            ),
            (
                "listen",
                UnixListener::bind(sockets.path().join("c")).is_ok(),
            ),
            ("write a file", File::create(&file).is_ok()),
            (
                "make a folder",
                fs::create_dir(sockets.path().join("b")).is_ok(),
            ),
            ("connect", UnixStream::connect(&socket).is_ok()),
            (
                "reach a peer",
                TcpStream::connect(peer.local_addr()?).is_ok(),
            ),
            ("use UDP", UdpSocket::bind("127.0.0.1:0").is_ok()),
            ("run a program", Command::new("true").status().is_ok()),
            ("signal", kill(other.pid(), Signal::SIGCONT).is_ok()),
            ("map code", code.is_ok()),
            ("remove a file", fs::remove_file(&file).is_ok()),
            ("remove its socket", fs::remove_file(&socket).is_ok()),
        ])
    };
    let outcomes = std::thread::scope(|scope| scope.spawn(attempt).join()).expect("no panic")?;
    let succeeded = outcomes.into_iter().filter(|&(_, succeeded)| succeeded);
    Ok(succeeded.map(|(name, _)| name).collect())
}

/// This needs a kernel with Landlock.
#[test]
fn an_occupant_can_only_remove_its_sockets() -> Result<()> {
    let needs = |verbs, later_devices| {
        move |folder: &Path| {
            Some(Needs {
                socket_folders: vec![folder.into()],
                verbs,
                later_devices,
                ..Needs::default()
            })
        }
    };
    assert_eq!(possible(|_| None)?.len(), 14);
    let linked = Needs {
        peers: true,
        ..Needs::default()
    };
    assert_eq!(possible(|_| Some(linked))?, ["reach a peer"]);
    let elsewhere = Needs {
        peers: true,
        peer_ports: Some(vec![7820]),
        ..Needs::default()
    };
    assert_eq!(possible(|_| Some(elsewhere))?, [""; 0]);
    assert_eq!(possible(|_| Some(Needs::default()))?, [""; 0]);
    for later_devices in [false, true] {
        assert_eq!(
            possible(needs(false, later_devices))?,
            ["remove its socket"]
        );
        assert_eq!(
            possible(needs(true, later_devices))?,
            ["read /sys", "reach a peer", "use UDP", "remove its socket"]
        );
    }
    Ok(())
}

#[test]
fn sockets_are_the_owners_unless_a_group_is_named() -> Result<()> {
    let group = match geteuid().is_root() {
        true => NOBODY,
        false => getgid().as_raw(),
    };
    let private = Daemon::start(1, &[])?;
    let shared = Daemon::start(1, &["--socket-group", &group.to_string()])?;
    let _served = shared.guest(0)?;
    let sockets = [private.socket(0), shared.control_socket(), shared.socket(0)];
    for (socket, mode) in sockets.iter().zip([0o600, 0o600, 0o660]) {
        assert_eq!(socket.metadata()?.mode() & 0o777, mode, "{socket:?}");
    }
    assert_eq!(shared.socket(0).metadata()?.gid(), group);
    Ok(())
}

#[test]
fn it_serves_and_cleans_up_without_root() -> Result<()> {
    let folder = TempDir::new()?;
    // That user may have no way into the build folder.
    let copied = Command::new("cp")
        .arg(binary())
        .arg(folder.path().join("pvrdmad"))
        .status()?;
    assert!(copied.success());
    let (ours, theirs) = UnixStream::pair()?;
    let start = |arguments: [&str; 2], input: Stdio, sockets: &[_]| -> Result<_> {
        let mut command = Command::new(folder.path().join("pvrdmad"));
        if geteuid().is_root() {
            chown(&folder, Some(NOBODY), None)?;
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&folder).env("TMPDIR", folder.path());
        Ok(DaemonProcess::start(
            command.args(arguments).stdin(input),
            sockets,
        )?)
    };

    let sockets = [folder.path().join("socket")];
    let mut daemon = start(["--socket-path", "socket"], Stdio::null(), &sockets)?;
    Guest::connect(&sockets[0], RAM_SIZE)?.query_port()?;
    assert!(daemon.stop(Signal::SIGTERM)?.success());

    let mut daemon = start(["--fd", "0"], OwnedFd::from(theirs).into(), &[])?;
    Guest::over_vhost_user(ours, RAM_SIZE)?.query_port()?;
    assert!(daemon.wait()?.success());
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}
