//! A pinned daemon, and pairs of guests on it.

use std::fs;

use anyhow::{Result, ensure};
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Node, Payload, Qp, RecvWr, SendWr, wait_for};

use crate::method::{Cores, spin_until};
use crate::support::Daemon;

pub struct Pair {
    pub sender: Node,
    pub receiver: Node,
}

impl Pair {
    pub fn on(daemon: &Daemon, sender: usize, receiver: usize) -> Result<Self> {
        Ok(Self {
            sender: daemon.node(sender)?,
            receiver: daemon.node(receiver)?,
        })
    }

    /// The sender's QP and the receiver's.
    pub fn connect(&mut self, depth: usize, inline: usize) -> Result<(Qp, Qp)> {
        let sized =
            |config: pvrdma_driver::QpConfig| config.depth(depth as u32).inline(inline as u32);
        Ok(self.sender.pair_with(&mut self.receiver, sized)?)
    }

    /// Adds connections of depth 128 that have carried a message, and wait for another.
    pub fn add_idle_connections(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            let qps = self.connect(128, 0)?;
            self.greet(qps)?;
        }
        Ok(())
    }

    /// Sends an empty message, and leaves a receive posted.
    pub fn greet(&mut self, (sending, receiving): (Qp, Qp)) -> Result<()> {
        let receives = [RecvWr::new(Payload::EMPTY); 2];
        self.receiver.guest.post_recvs(receiving, receives)?;
        self.sender
            .guest
            .post_send(sending, SendWr::send(Payload::EMPTY))?;
        complete(&mut self.receiver)?;
        complete(&mut self.sender)
    }
}

/// A daemon with one worker, on its own core.
pub fn pinned_daemon(cores: Cores, devices: usize) -> Result<Daemon> {
    cores.visit(&[cores.daemon], || Daemon::start(devices, &["--workers=1"]))
}

/// The usual set-up.
pub fn two_guests(cores: Cores) -> Result<(Daemon, Pair)> {
    let daemon = pinned_daemon(cores, 2)?;
    let pair = Pair::on(&daemon, 0, 1)?;
    Ok((daemon, pair))
}

/// Waits until all of the daemon's threads sleep, so that a reference has the core to itself.
pub fn settle(daemon: &Daemon) -> Result<()> {
    Ok(wait_for("the daemon to fall asleep", || {
        for thread in fs::read_dir(daemon.proc_path("task"))? {
            // A thread that ends meanwhile was running too.
            let stat = fs::read_to_string(thread?.path().join("stat")).ok();
            if stat.is_none_or(|stat| stat.contains(") R ")) {
                return Ok(None);
            }
        }
        Ok(Some(()))
    })?)
}

/// One poll. Returns the number of completions, all of which must be successes.
#[inline]
pub fn reap(node: &mut Node, limit: usize) -> Result<usize> {
    let mut worst = Status::SUCCESS;
    let count = node.guest.poll_each(node.cq, limit, |cqe| {
        if worst == Status::SUCCESS {
            worst = cqe.status;
        }
    })?;
    ensure!(worst == Status::SUCCESS, "work completed with {worst:?}");
    Ok(count)
}

/// Spins for one successful completion.
#[inline]
pub fn complete(node: &mut Node) -> Result<()> {
    spin_until(|| Ok(reap(node, 1)? == 1))
}
