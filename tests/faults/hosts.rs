//! Two linked daemons with a guest each.

use std::io::Write;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::unistd::geteuid;
use pvrdma_driver::{Connection, Node, Qp, QpConfig, numbered_gid};
use pvrdma_testkit::cable::{ADDRESSES, Cable};
use pvrdma_testkit::linked::{PEER_KEY, await_link};
use pvrdma_testkit::{Daemon, send_between};
use tempfile::NamedTempFile;

/// The exponent of a timeout that no fault of a test, and no busy machine, uses up: 8 times 17 s.
pub const PATIENT: u8 = 22;

pub struct Hosts {
    pub nodes: [Node; 2],
    pub daemons: [Daemon; 2],
    pub cable: Cable,
    _key: NamedTempFile,
}

pub fn with_hosts(test: impl FnOnce(&mut Hosts) -> Result<()>) -> Result<()> {
    with_options([&[]; 2], test)
}

/// Runs `test` on daemons with these further arguments. Without root, the calling test is started
/// again in a user namespace for that.
pub fn with_options(
    options: [&[&str]; 2],
    test: impl FnOnce(&mut Hosts) -> Result<()>,
) -> Result<()> {
    if geteuid().is_root() {
        let mut hosts = Hosts::start(options)?;
        let logs = |hosts: &Hosts| hosts.daemons.each_ref().map(Daemon::log).join("\n");
        return test(&mut hosts).map_err(|error| error.context(logs(&hosts)));
    }
    let mut again = Command::new("unshare");
    again.arg("--map-root-user").arg(std::env::current_exe()?);
    again
        .args(["--include-ignored", "--exact"])
        .args(std::thread::current().name());
    let output = again.output()?;
    let printed = [output.stdout, output.stderr].concat();
    let printed = String::from_utf8_lossy(&printed);
    ensure!(printed.contains("ok. 1 passed"), "{printed}");
    Ok(())
}

impl Hosts {
    fn start(options: [&[&str]; 2]) -> Result<Self> {
        let (cable, mut key) = (Cable::new(9000)?, NamedTempFile::new()?);
        key.write_all(&PEER_KEY)?;
        // As the manual has it: one list for all, and no word of where to listen.
        let [first, second] = ADDRESSES.map(|address| format!("--peer={address}"));
        let args = [
            &*first,
            &second,
            &format!("--peer-key={}", key.path().display()),
        ];
        let start =
            |host| cable.on_host(host, || Daemon::start(1, &[&args, options[host]].concat()));
        let daemons = [start(0)?, start(1)?];
        daemons.iter().try_for_each(await_link)?;
        let boot =
            |host: usize| anyhow::Ok(Node::new(daemons[host].guest(0)?, numbered_gid(host))?);
        let nodes = [boot(0)?, boot(1)?];
        let mut hosts = Self {
            nodes,
            daemons,
            cable,
            _key: key,
        };
        hosts.expect_health()?;
        Ok(hosts)
    }

    /// A QP of each guest, connected with this exponent of the timeout and 7 retries.
    pub fn connect(&mut self, timeout: u8) -> Result<[Qp; 2]> {
        let create = |node: &mut Node| {
            node.guest
                .create_qp(node.pd, &QpConfig::rc(node.cq).depth(256))
        };
        let qps = [create(&mut self.nodes[0])?, create(&mut self.nodes[1])?];
        for (host, node) in self.nodes.iter_mut().enumerate() {
            let usual = Connection::to(numbered_gid(1 - host), qps[1 - host].number);
            node.guest
                .connect_qp(qps[host], &Connection { timeout, ..usual })?;
        }
        Ok(qps)
    }

    /// New connections work, in both directions.
    pub fn expect_health(&mut self) -> Result<()> {
        let [a, b] = &mut self.nodes;
        send_between(a, b)?;
        send_between(b, a)
    }
}
