//! A pinned daemon, and pairs of guests on it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Node, Payload, Qp, RecvWr, SendWr, wait_for};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, spin_until};

use crate::vmm;

/// Measures one short round on a daemon of its own, and leaves that daemon asleep.
pub type Gauge = Box<dyn FnMut() -> Result<f64>>;

/// A build of the daemon, and where to run it.
#[derive(Clone)]
pub struct Subject {
    pub program: PathBuf,
    pub cores: Cores,
}

impl Subject {
    /// `$PVRDMAD`, or else the daemon that cargo built.
    pub fn ours(cores: Cores) -> Self {
        let program = pvrdma_testkit::binary().into();
        Self { program, cores }
    }

    fn start(&self, cores: &[usize], devices: usize, workers: usize) -> Result<Daemon> {
        let (command, workers) = (Command::new(&self.program), format!("--workers={workers}"));
        let launch = || Daemon::launch(command, &vec![""; devices], &[&workers]);
        let daemon = self.cores.visit(cores, launch);
        daemon.with_context(|| format!("cannot start {}", self.program.display()))
    }

    /// A daemon with one worker, on its own core.
    pub fn pinned_daemon(&self, devices: usize) -> Result<Daemon> {
        self.start(&[self.cores.daemon], devices, 1)
    }

    pub fn daemon_on_both_cores(&self, devices: usize, workers: usize) -> Result<Daemon> {
        self.start(&[self.cores.guests, self.cores.daemon], devices, workers)
    }

    /// The usual set-up.
    pub fn two_guests(&self) -> Result<(Daemon, Pair)> {
        let daemon = self.pinned_daemon(2)?;
        let pair = Pair::on(&daemon, 0, 1)?;
        Ok((daemon, pair))
    }

    /// Counters of the first device, as the daemon's own program prints them.
    pub fn counters<const N: usize>(&self, daemon: &Daemon, names: [&str; N]) -> Result<[f64; N]> {
        let mut client = Command::new(&self.program);
        client.args(["status", "--json", "--control"]);
        let output = client.arg(daemon.control_socket()).output()?;
        ensure!(output.status.success(), "status failed: {output:?}");
        let status: serde_json::Value = serde_json::from_slice(&output.stdout)?;
        let mut values = [0.0; N];
        for (value, name) in values.iter_mut().zip(names) {
            let counter = status["devices"][0]["counters"][name].as_f64();
            *value = counter.with_context(|| format!("the status has no {name}"))?;
        }
        Ok(values)
    }
}

pub struct Pair {
    pub sender: Node,
    pub receiver: Node,
}

impl Pair {
    pub fn on(daemon: &Daemon, sender: usize, receiver: usize) -> Result<Self> {
        Ok(Self {
            sender: vmm::boot(daemon, sender)?,
            receiver: vmm::boot(daemon, receiver)?,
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

/// Sleeps until there is one successful completion.
pub fn await_completion(node: &mut Node) -> Result<()> {
    loop {
        node.guest.arm(node.cq, false)?;
        if reap(node, 1)? == 1 {
            return Ok(());
        }
        node.guest.wait_notification()?;
    }
}
