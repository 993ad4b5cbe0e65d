//! A daemon on the backend under test, and what it holds of its host.

use std::fs;
use std::os::fd::AsRawFd;
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::socket::{Shutdown, shutdown};
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{Node, wait_for};
use pvrdma_testkit::holdings::Holdings;
use pvrdma_testkit::{Daemon, ib_device, verbs_args};

/// `local`, or `verbs` where the host device is in use: an emulated rxe is a thousand times slower.
pub fn scaled<T>(local: T, verbs: T) -> T {
    if ib_device().is_some() { verbs } else { local }
}

pub fn daemon(devices: usize, workers: usize) -> Result<Daemon> {
    let mut args = vec![format!("--workers={workers}")];
    if let Some(device) = ib_device() {
        args.extend(verbs_args(&device));
    }
    Daemon::start(
        devices,
        &args.iter().map(String::as_str).collect::<Vec<_>>(),
    )
}

/// What the daemon sees when a VMM dies. The guest's RAM can still be looked at.
pub fn hang_up(node: &mut Node) -> Result<()> {
    let link = node.guest.link::<VhostUser>().context("not vhost-user")?;
    Ok(shutdown(link.frontend().as_raw_fd(), Shutdown::Both)?)
}

/// What a daemon holds when it has finished starting, and has no VMM.
#[derive(Debug, PartialEq, Eq)]
pub struct AtRest {
    holdings: Holdings,
    host_objects: Option<String>,
}

impl AtRest {
    pub fn of(daemon: &Daemon) -> Result<Self> {
        // The control thread starts last. Asking it would leave a connection open for a moment.
        wait_for("all of the daemon's threads to sleep", || {
            let threads = fs::read_dir(daemon.proc_path("task"))?.flatten();
            let stat = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("stat"));
            let stats: Vec<_> = threads.flat_map(stat).collect();
            let has_started = stats.iter().any(|stat| stat.contains("(control)"));
            Ok((has_started && stats.iter().all(|stat| stat.contains(") S "))).then_some(()))
        })?;
        Ok(Self::as_it_is(daemon)?)
    }

    fn as_it_is(daemon: &Daemon) -> std::io::Result<Self> {
        let mut holdings = Holdings::of(daemon)?;
        // A device keeps the one thread for the adapter's commands that its first QP has started.
        let threads = fs::read_dir(daemon.proc_path("task"))?.flatten();
        let names = threads.flat_map(|thread| fs::read_to_string(thread.path().join("comm")));
        let kept = names.filter(|name| name == "adapter\n").count();
        let devices = (0..).take_while(|&device| daemon.socket(device).exists());
        holdings.threads -= kept.min(devices.count());
        Ok(Self {
            holdings,
            host_objects: host_objects(),
        })
    }

    /// Waits until `daemon` is back to this.
    pub fn assert_restored(&self, daemon: &Daemon) {
        let restored = || Ok((Self::as_it_is(daemon)? == *self).then_some(()));
        if wait_for("the daemon to let go", restored).is_err() {
            assert_eq!(Self::as_it_is(daemon).unwrap(), *self);
        }
    }
}

/// How many of each kind of object the host's device has, if one is in use.
fn host_objects() -> Option<String> {
    let arguments = ["resource", "show", &ib_device()?];
    let output = Command::new("rdma").args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    Some(String::from_utf8_lossy(&output.stdout).into())
}
