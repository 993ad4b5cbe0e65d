//! Two guests that move verified bytes, one request at a time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Buffer, Mr, Node, Placement, Qp, RecvWr, SendWr, pattern};

/// The longest message.
pub const LARGE: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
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

pub struct Pair {
    requester: Side,
    responder: Side,
    transfers: u64,
}

impl Pair {
    pub fn new(mut first: Node, mut second: Node) -> Result<Self> {
        let (first_qp, second_qp) = first.pair_with(&mut second, |config| config)?;
        Ok(Self {
            requester: Side::new(first, first_qp)?,
            responder: Side::new(second, second_qp)?,
            transfers: 0,
        })
    }

    /// Moves fresh bytes and checks them. Returns the time until they were known to be there.
    pub fn transfer(&mut self, operation: Operation, size: usize) -> Result<Duration> {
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
