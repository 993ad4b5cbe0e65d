//! What a restart and a migration cost.

use std::time::Instant;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use pvrdma_driver::abi::extension::Features;
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{Node, Payload, Placement, RecvWr, SendWr, numbered_gid};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures, median_round};

use crate::latency::{self, IDLE_CONNECTIONS};
use crate::scale::MANY_CONNECTIONS;
use crate::testbed::{Gauge, Pair, Subject, complete, settle};
use crate::throughput::{Stream, rate_gauge_of};

pub const ROWS: &[&str] = &[
    "restore_30000_qps",
    "restart_blackout",
    "bandwidth_while_logging",
    "latency_while_saving",
    "rate_while_saving",
];

fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

/// With a VMM that negotiates all that QEMU would.
fn two_guests(cores: Cores) -> Result<(Daemon, Pair)> {
    let daemon = Subject::ours(cores).pinned_daemon(2)?;
    let (sender, receiver) = (daemon.node(0)?, daemon.node(1)?);
    Ok((daemon, Pair { sender, receiver }))
}

/// Returns the moment from which the new daemon is started. It inherits this thread's core.
fn restart(daemon: &mut Daemon, cores: Cores) -> Result<Instant> {
    daemon.process.stop(Signal::SIGKILL)?;
    let start = Instant::now();
    cores.visit(&[cores.daemon], || daemon.start_again())?;
    Ok(start)
}

/// Returns once both guests have had a command answered, and so are restored.
fn reconnect(daemon: &Daemon, pair: &mut Pair) -> Result<()> {
    for (device, node) in [&mut pair.sender, &mut pair.receiver]
        .into_iter()
        .enumerate()
    {
        node.guest.reconnect(daemon.socket(device))?;
    }
    pair.sender.guest.query_port()?;
    pair.receiver.guest.query_port()?;
    Ok(())
}

/// From the reconnection of two guests to their first answers, beside making and connecting their QPs.
pub fn restore(cores: Cores) -> Result<Figures> {
    let (mut daemon, mut pair) = two_guests(cores)?;
    let start = Instant::now();
    for _ in 1..MANY_CONNECTIONS {
        pair.connect(128, 0)?;
    }
    let (last, setup) = (pair.connect(128, 0)?, milliseconds_since(start));
    median_round(3, || {
        restart(&mut daemon, cores)?;
        let start = Instant::now();
        reconnect(&daemon, &mut pair)?;
        let time = milliseconds_since(start);
        pair.greet(last).map(|()| [time, setup])
    })
}

/// From the start of a new daemon until the QP that it looks at last has delivered a message.
pub fn blackout(cores: Cores) -> Result<Figures> {
    let (mut daemon, mut pair) = two_guests(cores)?;
    pair.add_idle_connections(IDLE_CONNECTIONS - 1)?;
    let (sending, receiving) = pair.connect(128, 0)?;
    let mut empty = Subject::ours(cores).pinned_daemon(2)?;
    median_round(11, || {
        daemon.process.stop(Signal::SIGKILL)?;
        (pair.receiver.guest).post_recv(receiving, RecvWr::new(Payload::EMPTY))?;
        (pair.sender.guest).post_send(sending, SendWr::send(Payload::EMPTY))?;
        let start = restart(&mut daemon, cores)?;
        reconnect(&daemon, &mut pair)?;
        complete(&mut pair.receiver)?;
        let gap = milliseconds_since(start);
        complete(&mut pair.sender)?;
        settle(&daemon)?;

        let start = restart(&mut empty, cores)?;
        let guest = empty.guest(0)?;
        let first_answer = milliseconds_since(start);
        Node::new(guest, numbered_gid(0))?;
        Ok([gap, first_answer])
    })
}

/// Into a guest whose VMM keeps a dirty log, and into one whose VMM does not.
pub fn bandwidth_while_logging(cores: Cores) -> Result<Figures> {
    let gauge = |logs: bool| -> Result<_> {
        let (daemon, mut pair) = two_guests(cores)?;
        let mut stream = Stream::new(&mut pair, 64 << 10, Placement::Adjacent)?;
        let ram = pair.receiver.guest.ram().clone();
        let link = pair.receiver.guest.link::<VhostUser>().filter(|_| logs);
        let log = link.map(|link| link.start_dirty_log(&ram)).transpose()?;
        Ok(move || {
            let (_kept, bandwidth) = (&log, stream.bandwidth(&mut pair)?);
            settle(&daemon).map(|()| bandwidth)
        })
    };
    let (mut on, mut off) = (gauge(true)?, gauge(false)?);
    median_round(31, || Ok([on()?, off()?]))
}

/// Between guests that give pages for their state, and between guests that give none.
fn saving_or_not(cores: Cores, gauge: fn(Daemon, Pair) -> Result<Gauge>) -> Result<Figures> {
    let gauge = |withheld: Features| {
        let (daemon, mut pair) = two_guests(cores)?;
        for node in [&mut pair.sender, &mut pair.receiver] {
            let link = node.guest.link::<VhostUser>();
            link.context("another transport")?.wanted_features -= withheld;
            node.guest.load_driver()?;
            node.reopen()?;
        }
        gauge(daemon, pair)
    };
    let (mut on, mut off) = (gauge(Features::empty())?, gauge(Features::SAVED_STATE)?);
    median_round(101, || Ok([on()?, off()?]))
}

pub fn latency_while_saving(cores: Cores) -> Result<Figures> {
    saving_or_not(cores, latency::gauge_of)
}

pub fn rate_while_saving(cores: Cores) -> Result<Figures> {
    saving_or_not(cores, |daemon, pair| {
        rate_gauge_of(pair, move || settle(&daemon))
    })
}
