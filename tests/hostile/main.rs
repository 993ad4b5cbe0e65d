//! Guests and VMMs that misbehave hurt only themselves, as `docs/security.md` promises.

mod isolation;
mod known_mistakes;
mod names;
mod peers;
mod quotas;
mod rewriting;
mod sandbox;
mod virtqueues;
mod vmm_faults;

use std::os::unix::net::UnixStream;

use anyhow::Result;
use pvrdma_driver::abi::Status;
use pvrdma_driver::link::VfioUser;
use pvrdma_driver::{Connection, Guest, Memory, Node, Qp, QpConfig, SendWr, numbered_gid};
use pvrdma_testkit::{Daemon, RAM_SIZE, send_between};
use pvrdmad::config::Transport;

const TRANSPORTS: [Transport; 2] = [Transport::VhostUser, Transport::VfioUser];

/// A daemon with a guest that is about to misbehave, and two that are not.
struct Scene {
    culprit: Node,
    /// The culprit's connection, for what its VMM does behind its back.
    socket: UnixStream,
    bystanders: [Node; 2],
    daemon: Daemon,
}

impl Scene {
    fn new(transport: Transport) -> Result<Self> {
        Self::with_keys(transport, "")
    }

    /// `keys` are for the culprit's device.
    fn with_keys(transport: Transport, keys: &str) -> Result<Self> {
        let keys = format!("transport={transport},{keys}");
        let daemon = Daemon::with_devices(&[&keys, "", ""], &[])?;
        let (culprit, socket) = boot_culprit(&daemon, transport)?;
        Ok(Self {
            culprit,
            socket,
            bystanders: [daemon.node(1)?, daemon.node(2)?],
            daemon,
        })
    }

    fn expect_bystanders_work(&mut self) -> Result<()> {
        let [first, second] = &mut self.bystanders;
        send_between(first, second)
    }

    fn expect_all_work(&mut self) -> Result<()> {
        send_between(&mut self.culprit, &mut self.bystanders[0])?;
        self.expect_bystanders_work()
    }
}

fn boot_culprit(daemon: &Daemon, transport: Transport) -> Result<(Node, UnixStream)> {
    let socket = UnixStream::connect(daemon.socket(0))?;
    let guest = match transport {
        Transport::VhostUser => Guest::over_vhost_user(socket.try_clone()?, RAM_SIZE)?,
        Transport::VfioUser => {
            let mut memory = Memory::new(RAM_SIZE)?;
            let link = VfioUser::new(socket.try_clone()?, &mut memory)?;
            Guest::new(memory, link)?
        }
    };
    Ok((Node::new(guest, numbered_gid(0))?, socket))
}

/// Connects two QPs that give up on each other within a moment. Returns that of `from`.
fn connect_impatiently(from: &mut Node, to: &mut Node) -> Result<Qp> {
    let ours = from.guest.create_qp(from.pd, &QpConfig::rc(from.cq))?;
    let theirs = to.guest.create_qp(to.pd, &QpConfig::rc(to.cq))?;
    let impatient = |gid, qp: Qp| Connection {
        timeout: 1,
        ..Connection::to(gid, qp.number)
    };
    from.guest.connect_qp(ours, &impatient(to.gid, theirs))?;
    to.guest.connect_qp(theirs, &impatient(from.gid, ours))?;
    Ok(ours)
}

fn run(node: &mut Node, qp: Qp, request: SendWr<'_>) -> Result<Status> {
    node.guest.post_send(qp, request)?;
    Ok(node.guest.wait_completion(node.cq)?.status)
}
