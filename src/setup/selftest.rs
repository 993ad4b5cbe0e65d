//! `pvrdmad selftest`: two Rust guests exchange verified data through a daemon of their own.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use pvrdma_backend::verbs::{AdapterChoice, DirectPair, keep_payload_out_of_cqes};
use pvrdma_driver::abi::Status;
use pvrdma_driver::{
    Buffer, DaemonProcess, Guest, Mr, Node, Placement, Qp, RecvWr, SendWr, numbered_gid, pattern,
};
use pvrdmad::config::BackendConfig;

use crate::arguments::BackendArgs;

const RAM_SIZE: u64 = 64 << 20;
const SMALL: usize = 64;
const LARGE: usize = 1 << 20;
/// How long each of the two measurements goes on.
const MEASURING_TIME: Duration = Duration::from_millis(500);

/// Starts this program as a daemon with this `backend`, tests it, and prints what it measured.
pub fn run(backend: BackendArgs) -> Result<()> {
    let daemon_args = backend.to_arguments();
    let direct = match backend.into_config(false)? {
        BackendConfig::Verbs(choice) => Some(describe_and_open(&choice)?),
        _ => None,
    };
    let folder = tempfile::tempdir().context("cannot make a folder for the sockets")?;
    let names = ["first", "second"];
    let sockets = names.map(|name| folder.path().join(name));
    let mut command = Command::new(std::env::current_exe()?);
    // Relative paths, since `--device` would split the folder's name at a comma.
    command.current_dir(&folder).args(daemon_args);
    command.args(names.map(|name| format!("--device=socket={name}")));
    if std::env::var_os("RUST_LOG").is_none() {
        command.env("RUST_LOG", "warn");
    }
    let mut daemon = DaemonProcess::start(&mut command, &sockets)?;

    let boot = |index: usize| -> Result<Node> {
        let guest = Guest::connect(&sockets[index], RAM_SIZE)?;
        Ok(Node::new(guest, numbered_gid(index))?)
    };
    let mut pair = Pair::new(boot(0)?, boot(1)?).context("cannot connect the two guests")?;
    for size in [0, 1, SMALL, 4095, 4097, LARGE] {
        for operation in [Operation::Send, Operation::Write, Operation::Read] {
            pair.transfer(operation, size)?;
        }
    }
    println!("send, write and read from 0 bytes to 1 MiB: every byte arrived");
    let latency = median_seconds(|| pair.transfer(Operation::Send, SMALL))? * 1e6;
    println!("latency:   {latency:.2} us (median, 64-byte send, from post to arrival)");
    let bandwidth = 1.0 / median_seconds(|| pair.transfer(Operation::Write, LARGE))?;
    println!("bandwidth: {bandwidth:.0} MiB/s (median, one 1 MiB write at a time)");
    if let Some(mut direct) = direct {
        let its_latency = median_seconds(|| Ok(direct.time_send(SMALL as u32)?))? * 1e6;
        let its_bandwidth = 1.0 / median_seconds(|| Ok(direct.time_write(LARGE as u32)?))?;
        println!(
            "directly:  {its_latency:.2} us and {its_bandwidth:.0} MiB/s, so guests have {:.2} times \
             the latency and {:.2} times the bandwidth",
            latency / its_latency,
            bandwidth / its_bandwidth,
        );
    }

    drop(pair);
    let status = daemon.stop(Signal::SIGTERM)?;
    ensure!(status.success(), "the daemon ended badly: {status}");
    Ok(())
}

/// Prints what a report of a fault needs to say of the host.
fn describe_and_open(choice: &AdapterChoice) -> Result<DirectPair> {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    println!(
        "pvrdmad {} on Linux {}",
        env!("CARGO_PKG_VERSION"),
        kernel.trim()
    );
    #[allow(unsafe_code)]
    // SAFETY: this subcommand has started no thread.
    unsafe {
        keep_payload_out_of_cqes();
    }
    let direct = DirectPair::open(choice, LARGE as u32)?;
    println!("{}", direct.description);
    Ok(direct)
}

fn median_seconds(mut measure: impl FnMut() -> Result<Duration>) -> Result<f64> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed() < MEASURING_TIME {
        times.push(measure()?);
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operation {
    Send,
    Write,
    Read,
}

struct Side {
    node: Node,
    qp: Qp,
    buffer: Buffer,
    mr: Mr,
}

impl Side {
    fn new(mut node: Node, qp: Qp) -> Result<Self> {
        let (buffer, mr) = node.registered(LARGE, Placement::Scattered)?;
        Ok(Self {
            node,
            qp,
            buffer,
            mr,
        })
    }

    fn complete(&mut self) -> Result<()> {
        let status = self.node.guest.wait_completion(self.node.cq)?.status;
        ensure!(status == Status::SUCCESS, "it completed with {status:?}");
        Ok(())
    }
}

struct Pair {
    requester: Side,
    responder: Side,
    transfers: u64,
}

impl Pair {
    fn new(mut first: Node, mut second: Node) -> Result<Self> {
        let (first_qp, second_qp) = first.pair_with(&mut second, |config| config)?;
        Ok(Self {
            requester: Side::new(first, first_qp)?,
            responder: Side::new(second, second_qp)?,
            transfers: 0,
        })
    }

    /// Moves fresh bytes and checks them. Returns the time until they were known to be there.
    fn transfer(&mut self, operation: Operation, size: usize) -> Result<Duration> {
        let what = || format!("{operation:?} of {size} bytes failed");
        self.transfers += 1;
        let bytes = pattern(self.transfers, size);
        let (source, _) = self.source_and_target(operation);
        source.node.guest.write(&source.buffer, 0, &bytes)?;
        let time = self.post_and_wait(operation, size).with_context(what)?;
        let (_, target) = self.source_and_target(operation);
        let arrived = target.node.guest.read(&target.buffer, 0, size)?;
        ensure!(arrived == bytes, "{}: the bytes differ", what());
        Ok(time)
    }

    fn source_and_target(&self, operation: Operation) -> (&Side, &Side) {
        match operation {
            Operation::Read => (&self.responder, &self.requester),
            Operation::Send | Operation::Write => (&self.requester, &self.responder),
        }
    }

    fn post_and_wait(&mut self, operation: Operation, size: usize) -> Result<Duration> {
        let (requester, responder) = (&mut self.requester, &mut self.responder);
        let (local, remote) = (requester.mr.sge(0, size), responder.mr.remote(0));
        let request = match operation {
            Operation::Write => SendWr::write(local, remote),
            Operation::Read => SendWr::read(local, remote),
            Operation::Send => {
                let receive = RecvWr::new(responder.mr.sge(0, LARGE));
                responder.node.guest.post_recv(responder.qp, receive)?;
                SendWr::send(local)
            }
        };
        let start = Instant::now();
        requester.node.guest.post_send(requester.qp, request)?;
        if operation != Operation::Send {
            requester.complete()?;
            return Ok(start.elapsed());
        }
        let arrival = responder.complete().map(|()| start.elapsed());
        // If nothing arrived, the sender's status says why.
        requester.complete()?;
        arrival
    }
}
