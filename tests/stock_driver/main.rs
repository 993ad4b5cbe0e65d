//! What Linux's own driver and QEMU's vfio-user client need of the device, beyond the conformance
//! suite. That suite runs over vfio-user too, and has these rules of the stock ABI:
//!
//! | Rule | Cases |
//! |---|---|
//! | `num_sge` is bounded | `errors::too_many_sges` |
//! | Each key's PD is checked | `errors::bad_{local,remote,receive}_key_or_range` |
//! | DMA keys and fast registration are the kernel's | `kernel::process_cannot_*` |
//! | A destroy takes orphans along | `commands::destroying_*` |
//! | Posts to a QP in error are flushed | `states::posts_in_error_are_flushed` |

mod commands;
mod data_path;
mod handover;
mod interrupts;
mod probe;
mod protocol;

use anyhow::Result;
use pvrdma_driver::abi::{Cqe, Status};
use pvrdma_driver::link::VfioUser;
use pvrdma_driver::{Connection, Guest, Node, Pd, Qp, QpConfig, SendWr, numbered_gid};
use pvrdma_testkit::{Daemon, RAM_SIZE};

const STOCK: &str = "transport=vfio-user";

/// A daemon with one device, and a guest on it.
fn boot() -> Result<(Daemon, Node)> {
    let daemon = Daemon::with_devices(&[STOCK], &[])?;
    let node = node_on(&daemon, 0)?;
    Ok((daemon, node))
}

fn node_on(daemon: &Daemon, device: usize) -> Result<Node> {
    let guest = Guest::connect_stock(daemon.socket(device), RAM_SIZE)?;
    Ok(Node::new(guest, numbered_gid(device))?)
}

fn link(node: &mut Node) -> &mut VfioUser {
    node.guest.link().expect("the guest is on vfio-user")
}

/// An RC QP that is connected to itself.
fn loopback(node: &mut Node) -> Result<Qp> {
    loopback_in(node, node.pd, QpConfig::rc(node.cq))
}

fn loopback_in(node: &mut Node, pd: Pd, config: QpConfig) -> Result<Qp> {
    let qp = node.guest.create_qp(pd, &config)?;
    let connection = Connection::to(node.gid, qp.number);
    node.guest.connect_qp(qp, &connection)?;
    Ok(qp)
}

fn run(node: &mut Node, qp: Qp, request: SendWr<'_>) -> Result<Cqe> {
    node.guest.post_send(qp, request)?;
    Ok(node.guest.wait_completion(node.cq)?)
}

/// Checks that the guest can write to itself over a new QP, and returns that.
fn expect_health(node: &mut Node) -> Result<Qp> {
    let qp = loopback(node)?;
    let (buffer, mr) = node.registered(8, pvrdma_driver::Placement::Adjacent)?;
    node.guest.write(&buffer, 0, b"ping")?;
    let cqe = run(node, qp, SendWr::write(mr.sge(0, 4), mr.remote(4)))?;
    assert_eq!((cqe.status, cqe.qp_handle), (Status::SUCCESS, qp.handle));
    assert_eq!(node.guest.read(&buffer, 0, 8)?, b"pingping");
    Ok(qp)
}
