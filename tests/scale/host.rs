//! A daemon on the backend under test, and what it holds of its host.

use std::fs;
use std::os::fd::AsRawFd;
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::socket::{Shutdown, shutdown};
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{Node, wait_for};

use crate::support::Daemon;

pub fn ib_device() -> Option<String> {
    std::env::var("CONFORMANCE_IB_DEVICE").ok()
}

/// `local`, or `verbs` where the host device is in use: an emulated rxe is a thousand times slower.
pub fn scaled<T>(local: T, verbs: T) -> T {
    if ib_device().is_some() { verbs } else { local }
}

pub fn daemon(devices: usize, workers: usize) -> Result<Daemon> {
    let mut args = vec![format!("--workers={workers}")];
    if let Some(device) = ib_device() {
        args.extend(["--backend=verbs".into(), format!("--ib-device={device}")]);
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holdings {
    pub threads: usize,
    pub descriptors: usize,
    /// Mappings of guest RAM.
    pub mappings: usize,
    /// How many of each kind of object the host device has.
    pub host_objects: Option<String>,
}

impl Holdings {
    pub fn of(daemon: &Daemon) -> std::io::Result<Self> {
        let maps = fs::read_to_string(daemon.proc_path("maps"))?;
        let summary = ib_device().map(|device| {
            Command::new("rdma")
                .args(["resource", "show", &device])
                .output()
        });
        Ok(Self {
            threads: fs::read_dir(daemon.proc_path("task"))?.count(),
            descriptors: fs::read_dir(daemon.proc_path("fd"))?.count(),
            mappings: maps.lines().filter(|line| line.contains("/memfd:")).count(),
            host_objects: summary.transpose()?.map(|output| {
                assert!(output.status.success(), "{output:?}");
                String::from_utf8_lossy(&output.stdout).into()
            }),
        })
    }

    /// Those of a daemon that has finished starting, and has no VMM.
    pub fn at_rest(daemon: &Daemon) -> Result<Self> {
        // The control thread starts last. Asking it would leave a connection open for a moment.
        wait_for("all of the daemon's threads to sleep", || {
            let threads = fs::read_dir(daemon.proc_path("task"))?.flatten();
            let stat = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("stat"));
            let stats: Vec<_> = threads.flat_map(stat).collect();
            let has_started = stats.iter().any(|stat| stat.contains("(control)"));
            Ok((has_started && stats.iter().all(|stat| stat.contains(") S "))).then_some(()))
        })?;
        Ok(Self::of(daemon)?)
    }

    /// Waits until `daemon` is back to these.
    pub fn assert_restored(&self, daemon: &Daemon) {
        let restored = || Ok((Self::of(daemon)? == *self).then_some(()));
        if wait_for("the daemon to let go", restored).is_err() {
            assert_eq!(Self::of(daemon).unwrap(), *self);
        }
    }
}
