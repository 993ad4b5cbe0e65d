//! What the targets with devices have in common: a bystander, and memory that must not change.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use pvrdma_backend::SharedDevice;
use pvrdma_backend::verbs::VerbsFabric;
use pvrdma_device::{ObjectCounts, Tuning};
use pvrdma_driver::abi::{PAGE_SIZE, Status};
use pvrdma_driver::{
    Buffer, Connection, Guest, Layout, Mr, Node, Placement, Qp, QpConfig, SendWr, pattern,
};
use pvrdma_testkit::two_hosts::TwoHosts;
use pvrdma_testkit::world::World;

use crate::input::Input;

pub const PAGE: usize = PAGE_SIZE as usize;
pub const MOMENT: Duration = Duration::from_micros(30);
pub const NETWORK: &str = "red";

/// A buffer, and what it held when last looked at.
pub struct Watched {
    pub buffer: Buffer,
    contents: Vec<u8>,
    /// Room for the next look, of which there is one after every step.
    spare: Vec<u8>,
}

impl Watched {
    pub fn new(guest: &mut Guest, pages: usize, seed: u64) -> Result<Self> {
        let buffer = guest.alloc(pages * PAGE, Placement::Scattered)?;
        let contents = pattern(seed, buffer.len());
        guest.write(&buffer, 0, &contents)?;
        Ok(Self {
            buffer,
            spare: contents.clone(),
            contents,
        })
    }

    /// Fails if a byte has changed at an offset that `may_change` does not accept.
    pub fn check(&mut self, guest: &Guest, may_change: impl Fn(usize) -> bool) -> Result<()> {
        let now = &mut self.spare;
        self.buffer.read(guest.ram(), 0, now)?;
        if *now == self.contents {
            return Ok(());
        }
        let lines = now.chunks(64).zip(self.contents.chunks(64)).enumerate();
        for (line, (new, old)) in lines.filter(|(_, (new, old))| new != old) {
            for (offset, (new, old)) in (64 * line..).zip(new.iter().zip(old)) {
                ensure!(
                    new == old || may_change(offset),
                    "byte {offset} has changed"
                );
            }
        }
        std::mem::swap(&mut self.contents, now);
        Ok(())
    }
}

/// A world whose first guest keeps to itself, though the others know its QP and its key.
pub struct Stage {
    pub bystander: Node,
    pub qp: Qp,
    pub mr: Mr,
    memory: Watched,
    pub world: Arc<World>,
    /// If the world's guests are not all on one host.
    pub hosts: Option<RefCell<TwoHosts>>,
}

impl Stage {
    pub fn new(input: &mut Input<'_>, adapter: Option<Arc<VerbsFabric>>) -> Result<Self> {
        let world = Self::world(input, adapter);
        Self::around(world.boot()?, world)
    }

    pub fn with_two_hosts(input: &mut Input<'_>) -> Result<Self> {
        let hosts = TwoHosts::new(Self::world(input, None));
        let stage = Self::around(hosts.boot(0, NETWORK)?, hosts.world.clone())?;
        let hosts = Some(hosts.into());
        Ok(Self { hosts, ..stage })
    }

    pub fn world(input: &mut Input<'_>, adapter: Option<Arc<VerbsFabric>>) -> Arc<World> {
        let tuning = Tuning {
            empty_poll_warn: input.pick(&[4, 0]),
            linger: input.pick(&[MOMENT, Duration::ZERO]),
            pause_limit: Duration::from_secs(1),
        };
        World::cheap(
            input.pick(&[Layout::Stamped, Layout::Stock]),
            tuning,
            adapter,
        )
    }

    pub fn around(mut bystander: Node, world: Arc<World>) -> Result<Self> {
        let Node {
            guest, pd, cq, gid, ..
        } = &mut bystander;
        let memory = Watched::new(guest, 1, 0)?;
        let mr = guest.register(*pd, &memory.buffer, pvrdma_driver::FULL_ACCESS)?;
        let qp = guest.create_qp(*pd, &QpConfig::rc(*cq).depth(1))?;
        guest.connect_qp(qp, &Connection::to(*gid, qp.number))?;
        Ok(Self {
            bystander,
            qp,
            mr,
            memory,
            world,
            hosts: None,
        })
    }

    /// Guest `index` is on a host of its own if it is the third, and there are two.
    pub fn boot(&self, index: usize) -> Result<Node> {
        Ok(match &self.hosts {
            Some(hosts) => hosts.borrow().boot(usize::from(index == 2), NETWORK)?,
            None => self.world.boot()?,
        })
    }

    /// Records cross between hosts only at its start, since each step of theirs is costly.
    pub fn pass(&self, duration: Duration) {
        for _ in 0..8 {
            if !(self.hosts.as_ref()).is_some_and(|hosts| hosts.borrow_mut().step()) {
                break;
            }
        }
        self.world.pass(duration);
    }

    /// Checks that the bystander is untouched and works, and that the others leave nothing.
    pub fn finish(mut self, others: usize) -> Result<()> {
        let Node { guest, cq, .. } = &mut self.bystander;
        self.memory.check(guest, |_| false)?;
        guest.post_send(self.qp, SendWr::write(self.mr.sge(0, 8), self.mr.remote(8)))?;
        self.world.pass(MOMENT);
        let status = guest.poll(*cq)?.map(|cqe| cqe.status);
        ensure!(
            status == Some(Status::SUCCESS),
            "the bystander got {status:?}"
        );
        let bytes = guest.read(&self.memory.buffer, 0, 16)?;
        ensure!(bytes[..8] == bytes[8..], "the bystander's write was lost");
        for index in 0..=others {
            self.world.device(index).disconnect();
            expect_empty(&self.world.device(index))?;
            self.world.warnings(index);
        }
        Ok(())
    }
}

pub fn expect_empty(device: &SharedDevice) -> Result<()> {
    let objects = device.status().objects;
    ensure!(
        objects == ObjectCounts::default(),
        "{objects:?} outlive their guest"
    );
    Ok(())
}
