//! A device's socket: when it appears, and whom it takes.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use anyhow::Result;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use pvrdma_driver::{DaemonProcess, Guest, TIMEOUT};
use pvrdma_testkit::{Daemon, RAM_SIZE, TRANSPORTS, binary};
use pvrdmad::config::Transport;
use tempfile::TempDir;

#[test]
fn a_second_vmm_is_refused_and_the_first_carries_on() -> Result<()> {
    for transport in TRANSPORTS {
        let daemon = Daemon::with_devices(&[&format!("transport={transport}")], &[])?;
        let mut first = daemon.guest_over(transport, 0)?;
        let mut silent = UnixStream::connect(daemon.socket(0))?;
        silent.set_read_timeout(Some(TIMEOUT))?;
        assert_eq!(silent.read(&mut [0])?, 0);
        let refusal = daemon.guest_over(transport, 0).err().expect("a refusal");
        let is_told_why = format!("{refusal:#}").contains("busy");
        assert_eq!(is_told_why, transport == Transport::VfioUser, "{refusal:#}");
        daemon.await_log(&format!(
            "refused a second VMM (process {})",
            std::process::id()
        ))?;
        first.query_port()?;
    }
    Ok(())
}

#[test]
fn a_refused_vmm_that_sends_slowly_is_not_waited_for() -> Result<()> {
    let daemon = Daemon::with_devices(&["transport=vfio-user"], &[])?;
    let _first = daemon.guest_over(Transport::VfioUser, 0)?;
    let mut slow = UnixStream::connect(daemon.socket(0))?;
    // The header of a request of 8000 bytes, which then come one by one.
    slow.write_all(&[0, 8000, 0, 0].map(u32::to_le_bytes).concat())?;
    let is_cut_off = (0..200).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        slow.write_all(&[0]).is_err()
    });
    assert!(is_cut_off);
    Ok(())
}

#[test]
fn a_vmm_that_reconnects_at_once_is_not_taken_for_a_second() -> Result<()> {
    for transport in TRANSPORTS {
        let daemon = Daemon::with_devices(&[&format!("transport={transport}")], &[])?;
        for _ in 0..30 {
            drop(UnixStream::connect(daemon.socket(0))?);
            daemon.guest_over(transport, 0)?.query_port()?;
        }
        assert!(!daemon.log().contains("refused"), "{}", daemon.log());
    }
    Ok(())
}

#[test]
fn a_sockets_file_appears_finished() -> Result<()> {
    let folder = TempDir::new()?;
    let watch = Inotify::init(InitFlags::IN_CLOEXEC)?;
    let changes = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_MOVED_TO;
    watch.add_watch(folder.path(), changes)?;
    let mut command = Command::new(binary());
    command.arg(format!("--socket-group={}", nix::unistd::getgid()));
    command.arg("--socket-path").arg(folder.path().join("a"));
    let _daemon = DaemonProcess::start(command.stderr(Stdio::null()), &[folder.path().join("a")])?;
    // `bind` would create it, and `chown` would change it.
    let events = watch.read_events()?.into_iter();
    let events = events.filter(|event| event.name == Some("a".into()));
    let masks: Vec<_> = events.map(|event| event.mask).collect();
    assert_eq!(masks, [AddWatchFlags::IN_MOVED_TO]);
    assert_eq!(std::fs::read_dir(&folder)?.count(), 1);
    Ok(())
}

#[test]
fn a_path_may_be_as_long_as_a_socket_allows() -> Result<()> {
    let top = TempDir::new()?;
    let folder = (top.path()).join("f".repeat(107 - top.path().as_os_str().len() - "//ab".len()));
    std::fs::create_dir(&folder)?;
    let sockets = [folder.join("ab")];
    let mut command = Command::new(binary());
    command.arg("--socket-path").arg(&sockets[0]);
    let _daemon = DaemonProcess::start(command.stderr(Stdio::null()), &sockets)?;
    Guest::connect(&sockets[0], RAM_SIZE)?.query_port()?;
    Ok(())
}
