//! Guests on their own threads race every kind of work against every kind of teardown.
//!
//! `STRESS_SECONDS` and `STRESS_SEED` change the run. The seed fixes each guest's choices, and the
//! scheduler how they interleave.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;
use parking_lot::Mutex;
use pvrdma_driver::abi::{Gid, QpState, Status};
use pvrdma_driver::{
    Buffer, Connection, FULL_ACCESS, GuestRam, Mr, Node, Placement, Qp, QpConfig, RecvWr, Region,
    Remote, SendWr,
};
use pvrdma_testkit::Daemon;

use crate::host::{self, AtRest, scaled};
use crate::model::QueueModel;

const GUESTS: usize = 4;
const MAX_ENDS: usize = 6;
const DEPTH: usize = 32;
const POISON: u8 = 0xdb;
/// The bit of a `wr_id` that marks a receive. A failed completion has no opcode.
const RECEIVE: u64 = 1 << 63;

/// Above a worker's budget, so that messages go in slices.
fn buffer_size() -> usize {
    scaled(640 << 10, 16 << 10)
}

#[derive(Clone, Copy)]
struct Address {
    gid: Gid,
    qpn: u32,
    memory: Remote,
}

/// A QP that waits for a peer, and where that peer is to say who it is.
type Offer = (Address, Sender<Address>);

struct End {
    qp: Qp,
    region: Region,
    buffer: Buffer,
    mr: Mr,
    /// The view through which to check the poison, once the device has lost the memory.
    poisoned: Option<GuestRam>,
    answer: Receiver<Address>,
    peer: Option<Address>,
    sends: QueueModel,
    receives: QueueModel,
}

impl End {
    fn poison(&mut self, ram: GuestRam) -> Result<()> {
        if self.poisoned.is_none() {
            self.buffer
                .write(&ram, 0, &vec![POISON; self.buffer.len()])?;
            self.poisoned = Some(ram);
        }
        Ok(())
    }

    fn check_poison(&self) -> Result<()> {
        if let Some(ram) = &self.poisoned {
            let mut bytes = vec![0; self.buffer.len()];
            self.buffer.read(ram, 0, &mut bytes)?;
            assert!(
                bytes == vec![POISON; bytes.len()],
                "the device wrote to memory that it had lost"
            );
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
struct Tally {
    successes: u64,
    errors: u64,
    teardowns: u64,
}

struct Actor<'a> {
    daemon: &'a Daemon,
    device: usize,
    offers: &'a Mutex<Vec<Offer>>,
    rng: Rng,
    node: Node,
    ends: Vec<End>,
    /// Ends that were torn down, whose memory is watched for a while yet.
    graves: Vec<End>,
    /// Each end takes a memory slot, which only a new VMM gets back.
    plugged: usize,
    next_id: u64,
    tally: Tally,
}

impl Actor<'_> {
    fn step(&mut self) -> Result<()> {
        self.poll()?;
        if self.ends.len() < MAX_ENDS {
            return self.open();
        }
        let index = self.rng.usize(..self.ends.len());
        if self.ends[index].peer.is_none() {
            return self.await_answer(index);
        }
        if self.ends[index].sends.has_failed() && self.rng.u8(..4) == 0 {
            return self.drain_and_close(index);
        }
        match self.rng.u32(..1000) {
            0..500 => self.post_sends(index),
            500..900 => self.post_receives(index),
            900..950 => self.wait(|end| end.sends.owes_completions(), index),
            950..960 => self.drain_and_close(index),
            960..975 => self.close(index),
            975..985 => self.take_memory(index),
            985..995 => self.pause_sending(index),
            995..997 => Ok(self
                .node
                .guest
                .pause()
                .and_then(|()| self.node.guest.resume())?),
            _ => self.restart(),
        }
    }

    fn poll(&mut self) -> Result<()> {
        while let Some(cqe) = self.node.guest.poll(self.node.cq)? {
            let end = self
                .ends
                .iter_mut()
                .find(|end| end.qp.handle == cqe.qp_handle);
            let end = end.with_context(|| format!("for a QP that is gone: {cqe:?}"))?;
            match cqe.wr_id & RECEIVE {
                0 => end.sends.complete(&cqe),
                _ => end.receives.complete(&cqe),
            }
            match cqe.status {
                Status::SUCCESS => self.tally.successes += 1,
                _ => self.tally.errors += 1,
            }
        }
        while self.node.guest.next_event(Duration::ZERO)?.is_some() {}
        Ok(())
    }

    fn wait(&mut self, is_owed: fn(&End) -> bool, index: usize) -> Result<()> {
        let start = Instant::now();
        while is_owed(&self.ends[index]) {
            let End {
                sends, receives, ..
            } = &self.ends[index];
            assert!(
                start.elapsed() < pvrdma_driver::TIMEOUT,
                "a hang: {sends:?}, {receives:?}"
            );
            pvrdma_driver::link::relax(start.elapsed());
            self.poll()?;
        }
        Ok(())
    }

    fn open(&mut self) -> Result<()> {
        if self.plugged == 100 {
            return self.reconnect();
        }
        self.plugged += 1;
        let Node {
            guest, pd, cq, gid, ..
        } = &mut self.node;
        let region = guest.plug(buffer_size() as u64)?;
        let buffer = guest
            .memory()
            .alloc_in(region, buffer_size(), Placement::Adjacent)?;
        let mr = guest.register(*pd, &buffer, FULL_ACCESS)?;
        let qp = guest.create_qp(*pd, &QpConfig::rc(*cq).depth(DEPTH as u32))?;
        let own = Address {
            gid: *gid,
            qpn: qp.number,
            memory: mr.remote(0),
        };
        let (reply, answer) = channel();
        let offer = self.offers.lock().pop();
        match offer {
            // Whoever made it may be gone, which is one of the races.
            Some((peer, theirs)) => drop((theirs.send(own), reply.send(peer))),
            None => self.offers.lock().push((own, reply)),
        }
        self.ends.push(End {
            qp,
            region,
            buffer,
            mr,
            poisoned: None,
            answer,
            peer: None,
            sends: QueueModel::default(),
            receives: QueueModel::default(),
        });
        self.await_answer(self.ends.len() - 1)
    }

    fn await_answer(&mut self, index: usize) -> Result<()> {
        let end = &mut self.ends[index];
        let Ok(peer) = end.answer.try_recv() else {
            return Ok(());
        };
        // Finite retries, so that every send ends by itself.
        let connection = Connection {
            timeout: scaled(10, 15),
            retry_count: 1,
            rnr_retry: 6,
            min_rnr_timer: 16,
            ..Connection::to(peer.gid, peer.qpn)
        };
        end.peer = Some(peer);
        self.node.guest.connect_qp(end.qp, &connection)?;
        self.post_receives(index)
    }

    fn post_sends(&mut self, index: usize) -> Result<()> {
        let end = &mut self.ends[index];
        let remote = end.peer.context("it is connected")?.memory;
        for _ in 0..self.rng.usize(1..8).min(DEPTH - end.sends.len()) {
            let size = buffer_size() >> self.rng.u32(..24);
            let bytes = end.mr.sge(0, size);
            let request = match self.rng.u8(..8) {
                0 => SendWr::send(bytes),
                1 => SendWr::write(bytes, remote).with_immediate(7),
                2 => SendWr::fetch_add(end.mr.sge(0, 8), remote, 1),
                3 | 4 => SendWr::read(bytes, remote),
                _ => SendWr::write(bytes, remote),
            };
            // Only a completion tells a program that its queue has room again.
            let signalled = self.rng.bool() || end.sends.len() + 1 == DEPTH;
            self.next_id += 1;
            self.node
                .guest
                .post_send(end.qp, request.id(self.next_id).signalled(signalled))?;
            end.sends.post(self.next_id, signalled);
        }
        Ok(())
    }

    fn post_receives(&mut self, index: usize) -> Result<()> {
        let end = &mut self.ends[index];
        for _ in end.receives.len()..DEPTH {
            self.next_id += 1;
            let request = RecvWr::new(end.mr.sge(0, buffer_size())).id(self.next_id | RECEIVE);
            self.node.guest.post_recv(end.qp, request)?;
            end.receives.post(self.next_id | RECEIVE, true);
        }
        Ok(())
    }

    /// Either move is refused if the QP has failed meanwhile.
    fn pause_sending(&mut self, index: usize) -> Result<()> {
        for state in [QpState::SQD, QpState::RTS] {
            match self.node.guest.set_qp_state(self.ends[index].qp, state) {
                Ok(()) | Err(pvrdma_driver::Error::Refused { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn take_memory(&mut self, index: usize) -> Result<()> {
        let (end, guest) = (&mut self.ends[index], &mut self.node.guest);
        if end.poisoned.is_some() {
            return Ok(());
        }
        let ram = guest.ram().clone();
        if self.rng.bool() {
            guest.deregister(end.mr)?;
        } else {
            guest.unplug(end.region)?;
        }
        end.poison(ram)
    }

    fn drain_and_close(&mut self, index: usize) -> Result<()> {
        if self.ends[index].peer.is_some() {
            self.node
                .guest
                .set_qp_state(self.ends[index].qp, QpState::ERR)?;
            self.post_sends(index)?;
            self.wait(
                |end| end.sends.owes_completions() || end.receives.owes_completions(),
                index,
            )?;
        }
        self.close(index)
    }

    fn close(&mut self, index: usize) -> Result<()> {
        let mut end = self.ends.swap_remove(index);
        if self.rng.bool() {
            self.node.guest.set_qp_state(end.qp, QpState::RESET)?;
        } else {
            self.node.guest.destroy_qp(end.qp)?;
        }
        end.poison(self.node.guest.ram().clone())?;
        self.bury(end)
    }

    fn bury(&mut self, end: End) -> Result<()> {
        self.tally.teardowns += 1;
        self.graves.push(end);
        if self.graves.len() > 2 * MAX_ENDS {
            self.graves.remove(0).check_poison()?;
        }
        Ok(())
    }

    fn restart(&mut self) -> Result<()> {
        if self.rng.bool() {
            return self.reconnect();
        }
        let ram = self.node.guest.ram().clone();
        self.node.guest.reset_machine()?;
        for mut end in std::mem::take(&mut self.ends) {
            end.poison(ram.clone())?;
            self.bury(end)?;
        }
        self.node.guest.load_driver()?;
        Ok(self.node.reopen()?)
    }

    /// The VMM dies with everything in flight, and another takes its place.
    fn reconnect(&mut self) -> Result<()> {
        self.ends.drain(..).try_for_each(|end| end.check_poison())?;
        host::hang_up(&mut self.node)?;
        (self.node, self.plugged) = (self.daemon.node(self.device)?, 0);
        Ok(())
    }

    fn run(mut self, until: Instant) -> Result<Tally> {
        while Instant::now() < until || self.tally.successes < 100 || self.tally.teardowns < 10 {
            assert!(
                Instant::now() < until + 10 * pvrdma_driver::TIMEOUT,
                "{:?}",
                self.tally
            );
            self.step()?;
        }
        while !self.ends.is_empty() {
            self.drain_and_close(0)?;
        }
        self.graves.iter().try_for_each(End::check_poison)?;
        Ok(self.tally)
    }
}

fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name).map_or(Ok(default), |text| text.parse().context(name.to_owned()))
}

#[test]
fn work_races_teardown() -> Result<()> {
    let (seed, seconds) = (setting("STRESS_SEED", 1)?, setting("STRESS_SECONDS", 5)?);
    let daemon = host::daemon(GUESTS, 3)?;
    let at_rest = AtRest::of(&daemon)?;
    let (offers, until) = (
        Mutex::default(),
        Instant::now() + Duration::from_secs(seconds),
    );
    let act = |device: usize| -> Result<Tally> {
        let actor = Actor {
            daemon: &daemon,
            device,
            offers: &offers,
            rng: Rng::with_seed(seed * GUESTS as u64 + device as u64),
            node: daemon.node(device)?,
            ends: Vec::new(),
            graves: Vec::new(),
            plugged: 0,
            next_id: 0,
            tally: Tally::default(),
        };
        actor.run(until)
    };
    let tallies = std::thread::scope(|scope| {
        let actors: Vec<_> = (0..GUESTS)
            .map(|device| scope.spawn(move || act(device)))
            .collect();
        actors
            .into_iter()
            .map(|actor| actor.join().unwrap())
            .collect::<Result<Vec<_>>>()
    })?;
    println!("{tallies:?}");
    assert!(
        tallies.iter().any(|tally| tally.errors > 0),
        "nothing raced"
    );
    at_rest.assert_restored(&daemon);
    Ok(())
}
