//! At a limit on descriptors, threads or mappings, a VMM is refused with a line, and later served.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use pvrdma_driver::{Error, Guest, wait_for};
use pvrdma_testkit::holdings::Holdings;
use pvrdma_testkit::{Daemon, RAM_SIZE, TRANSPORTS, binary};
use tempfile::TempDir;

/// A user and a group that own nothing.
const NOBODY: u32 = 65534;

fn under(limits: &[&str]) -> Command {
    let mut command = Command::new("prlimit");
    command.args(limits).arg(binary());
    command
}

fn set_limit(daemon: &Daemon, mut prlimit: Command, limit: &str) -> Result<()> {
    prlimit.arg(format!("--pid={}", daemon.process.pid()));
    ensure!(prlimit.arg(limit).status()?.success());
    Ok(())
}

#[track_caller]
fn expect_refusal(outcome: Result<Guest>) {
    let error = outcome.err().expect("a refusal");
    assert!(!matches!(error.downcast_ref(), Some(Error::Timeout(_))));
}

fn cpu_ticks(daemon: &Daemon) -> Result<u64> {
    let stat = fs::read_to_string(daemon.proc_path("stat"))?;
    let user_and_system = stat.split(' ').skip(13).take(2);
    Ok(user_and_system
        .map(str::parse::<u64>)
        .sum::<Result<_, _>>()?)
}

#[test]
fn soft_limits_are_raised() -> Result<()> {
    let command = under(&["--nofile=20:", "--as=1000000000:", "--nproc=1:"]);
    let daemon = Daemon::launch(command, &[""; 4], &[])?;
    let _guests = (0..4).map(|n| daemon.node(n)).collect::<Result<Vec<_>>>()?;
    let limits = fs::read_to_string(daemon.proc_path("limits"))?;
    let threads = limits.lines().find(|line| line.contains("processes"));
    let words: Vec<_> = threads.unwrap_or_default().split_whitespace().collect();
    assert_eq!(words[2], words[3]);
    Ok(())
}

#[test]
fn of_a_crowd_of_vmms_each_is_served_or_refused() -> Result<()> {
    const COUNT: usize = 16;
    let daemon = Daemon::launch(under(&["--nofile=200"]), &[""; COUNT], &[])?;
    let sockets = (0..COUNT).map(|device| UnixStream::connect(daemon.socket(device)));
    let (mut served, mut refused) = (Vec::new(), Vec::new());
    for (device, socket) in sockets.collect::<Vec<_>>().into_iter().enumerate() {
        match Guest::over_vhost_user(socket?, RAM_SIZE) {
            Ok(guest) => served.push(guest),
            Err(error) => {
                expect_refusal(Err(error.into()));
                refused.push(device);
            }
        }
    }
    assert!(served.len() >= 3 && !refused.is_empty(), "{refused:?}");
    daemon.await_log("refused a VMM: the limit of 200 open files")?;
    (served.iter_mut()).try_for_each(|guest| guest.query_port().map(drop))?;
    daemon.status(0)?;

    served.clear();
    wait_for("room", || Ok(daemon.guest(refused[0]).ok()))?.query_port()?;
    Ok(())
}

#[test]
fn with_few_descriptors_or_none_it_neither_spins_nor_hangs() -> Result<()> {
    let devices = TRANSPORTS.map(|transport| format!("transport={transport}"));
    let mut daemon = Daemon::with_devices(&[&devices[0], &devices[1], ""], &[])?;
    daemon.status(0)?;
    let idle = Holdings::of(&daemon)?;
    let leave_free = |spare: usize| {
        let limit = format!("--nofile={}:", idle.descriptors + spare);
        set_limit(&daemon, Command::new("prlimit"), &limit)
    };
    for spare in (0..24).chain([0; 8]) {
        leave_free(100)?;
        let leaving = daemon.guest(2)?;
        leave_free(spare)?;
        drop(leaving);
        for (device, transport) in TRANSPORTS.into_iter().enumerate() {
            expect_refusal(daemon.guest_over(transport, device));
        }
    }
    daemon.await_log("open files leaves no room")?;
    let complaint = daemon.ask(&["status"]).err().map(|error| error.to_string());
    assert!(complaint.is_none_or(|text| text.contains("open files leaves no room")));
    let before = cpu_ticks(&daemon)?;
    std::thread::sleep(Duration::from_millis(500));
    assert!(cpu_ticks(&daemon)? < before + 5);

    leave_free(100)?;
    for (device, transport) in TRANSPORTS.into_iter().enumerate() {
        daemon.guest_over(transport, device)?.query_port()?;
    }
    idle.await_no_more(&daemon)?;
    leave_free(0)?;
    assert!(daemon.process.stop(Signal::SIGTERM)?.success());
    Ok(())
}

#[test]
fn without_a_thread_a_vmm_is_refused_until_there_is_one() -> Result<()> {
    // The limit does not hold for root, and another user may have no way into the build folder.
    let folder = TempDir::new()?;
    fs::set_permissions(&folder, Permissions::from_mode(0o777))?;
    let copy = folder.path().join("pvrdmad");
    ensure!(
        Command::new("cp")
            .arg(binary())
            .arg(&copy)
            .status()?
            .success()
    );
    let unprivileged = |mut command: Command| {
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    };
    let command = unprivileged(Command::new(copy));
    let daemon = Daemon::launch_in(folder, command, &["", "transport=vfio-user"], &[])?;
    daemon.status(0)?;
    let limits = fs::read_to_string(daemon.proc_path("limits"))?;
    let usual = limits
        .lines()
        .find_map(|line| line.strip_prefix("Max processes"));
    let usual = usual.and_then(|line| line.split_whitespace().next());
    let allow = |threads: &str| {
        let prlimit = unprivileged(Command::new("prlimit"));
        set_limit(&daemon, prlimit, &format!("--nproc={threads}:"))
    };
    for (device, transport) in TRANSPORTS.into_iter().enumerate() {
        allow("1")?;
        expect_refusal(daemon.guest_over(transport, device));
        daemon.status(device)?;
        allow(usual.unwrap_or_default())?;
        daemon.guest_over(transport, device)?.query_port()?;
        let lines = daemon.log().matches("the limit on threads").count();
        assert_eq!(lines, device + 1, "{}", daemon.log());
    }
    Ok(())
}

#[test]
fn ram_that_cannot_be_mapped_gets_a_line_with_the_limit() -> Result<()> {
    for transport in TRANSPORTS {
        let limit = format!("--as={}", RAM_SIZE / 2);
        let daemon = Daemon::launch(under(&[&limit]), &[&format!("transport={transport}")], &[])?;
        expect_refusal(daemon.guest_over(transport, 0));
        daemon.await_log(&format!("`ulimit -v`), which is {}", RAM_SIZE / 2))?;
        daemon.status(0)?;
    }
    Ok(())
}
