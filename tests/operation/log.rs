//! Nobody waits for a log that is not read.

use std::io::{BufRead, BufReader, PipeReader, Write};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;
use pvrdma_driver::{DaemonProcess, Guest, Node, Payload, RecvWr, numbered_gid, wait_for};
use pvrdma_testkit::{RAM_SIZE, binary, send_between};
use pvrdmad::control::request_status;
use tempfile::TempDir;

/// Serves two devices, and fills the pipe that it logs to. The control socket is the last.
fn start_with_full_pipe(folder: &TempDir) -> Result<(DaemonProcess, [PathBuf; 3], PipeReader)> {
    let (reader, mut writer) = std::io::pipe()?;
    let size = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(4096))?;
    writer.write_all(&vec![b'\n'; size as usize])?;
    let sockets = ["a", "b", "control"].map(|name| folder.path().join(name));
    let mut command = Command::new(binary());
    command.args([
        "--device=socket=a",
        "--device=socket=b",
        "--control=control",
    ]);
    let daemon = DaemonProcess::start(command.current_dir(folder).stderr(writer), &sockets)?;
    Ok((daemon, sockets, reader))
}

#[test]
fn a_full_pipe_holds_up_no_guest_no_status_and_no_signal() -> Result<()> {
    let folder = TempDir::new()?;
    let (mut daemon, sockets, _reader) = start_with_full_pipe(&folder)?;
    let node = |index: usize| {
        Node::new(
            Guest::connect(&sockets[index], RAM_SIZE)?,
            numbered_gid(index),
        )
    };
    let (mut spinner, mut other) = (node(0)?, node(1)?);
    let (qp, _) = spinner.pair_with(&mut other, |config| config)?;
    spinner.guest.post_recv(qp, RecvWr::new(Payload::EMPTY))?;
    wait_for("the watchdog's warning", || {
        (0..10_000).try_for_each(|_| spinner.guest.poll(spinner.cq).map(drop))?;
        let status = request_status(&sockets[2]).map_err(std::io::Error::other)?;
        Ok((status.devices[0].status.counters.watchdog_warnings > 0).then_some(()))
    })?;
    send_between(&mut spinner, &mut other)?;
    assert!(daemon.stop(Signal::SIGTERM)?.success());
    assert!(!sockets[0].exists());
    Ok(())
}

#[test]
fn the_log_catches_up_once_it_is_read() -> Result<()> {
    let folder = TempDir::new()?;
    let (_daemon, sockets, reader) = start_with_full_pipe(&folder)?;
    Guest::connect(&sockets[0], RAM_SIZE)?.query_port()?;
    let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
    assert!(lines.any(|line| line.contains("a VMM has connected")));
    Ok(())
}

#[test]
fn lines_that_nobody_can_read_are_counted() -> Result<()> {
    let folder = TempDir::new()?;
    let (_daemon, sockets, reader) = start_with_full_pipe(&folder)?;
    drop(reader);
    // Each device says that it is ready.
    Ok(wait_for("two lost lines", || {
        let status = request_status(&sockets[2]).map_err(std::io::Error::other)?;
        Ok((status.lost_log_lines == 2).then_some(()))
    })?)
}
