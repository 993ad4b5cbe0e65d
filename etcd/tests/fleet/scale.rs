//! Many daemons. `--ignored --nocapture` shows the figures that `docs/fleets.md` has.

use std::collections::VecDeque;
use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::unistd::Pid;
use pvrdma_driver::Node;
use pvrdma_testkit::{Daemon, send_between};

use crate::rig::{Fleet, await_others, boot, client_of, eventually, peers};

const DAEMONS: u8 = 50;
const GUESTS: usize = 4;
const REPLACED: u8 = 10;

struct Host {
    nodes: Vec<Node>,
    daemon: Daemon,
}

fn start(fleet: &Fleet, host: u8) -> Result<Host> {
    let daemon = fleet.launch(host, &[""; GUESTS], &["--etcd-lease=10", "--spin-time=0"])?;
    let nodes =
        (0..GUESTS).map(|device| boot(&daemon, device, GUESTS * usize::from(host) + device));
    Ok(Host {
        nodes: nodes.collect::<Result<_>>()?,
        daemon,
    })
}

/// Every guest sends to one on the next host.
fn pass_around(hosts: &mut VecDeque<Host>) -> Result<()> {
    for host in &*hosts {
        await_others(&host.daemon, hosts.len() - 1)?;
    }
    for _ in 0..hosts.len() {
        let mut host = hosts.pop_front().context("no host")?;
        for (from, to) in host.nodes.iter_mut().zip(&mut hosts[0].nodes) {
            send_between(from, to)?;
        }
        hosts.push_back(host);
    }
    for host in &*hosts {
        eventually("it has needed only its neighbours", || {
            Ok(peers(&host.daemon)?.len() == 2)
        })?;
    }
    Ok(())
}

fn memory(process: Pid) -> Result<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    Ok(line.context("no RssAnon")?.trim().into())
}

#[test]
#[ignore = "slow"]
fn fifty_daemons_with_four_guests_each_join_and_leave() -> Result<()> {
    let (fleet, began) = (Fleet::start()?, Instant::now());
    let mut hosts: VecDeque<_> = (1..=DAEMONS)
        .map(|host| start(&fleet, host))
        .collect::<Result<_>>()?;
    pass_around(&mut hosts)?;
    println!("all have joined and sent after {:.1?}", began.elapsed());
    let (keys, all) = (
        fleet.keys()?.len(),
        fleet.etcdctl(&["get", "--prefix", "/pvrdmad/"])?,
    );
    println!(
        "{keys} keys of {} bytes, in {} revisions",
        all.len(),
        fleet.revision()?
    );
    let daemon = &hosts[0].daemon;
    let (own, client) = (memory(daemon.process.pid())?, memory(client_of(daemon)?)?);
    println!("a daemon has {own}, and its client of etcd {client}");

    let began = Instant::now();
    hosts.drain(..usize::from(REPLACED));
    for host in 1..=REPLACED {
        hosts.push_back(start(&fleet, DAEMONS + host)?);
    }
    pass_around(&mut hosts)?;
    println!(
        "{REPLACED} are replaced and forgotten after {:.1?}",
        began.elapsed()
    );
    assert_eq!(fleet.keys()?.len(), keys);
    Ok(())
}
