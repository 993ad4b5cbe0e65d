//! Writes through buffers that are far larger than the processor's caches.

use anyhow::{Result, ensure};
use pvrdma_driver::{Buffer, FULL_ACCESS, Mr, Node, Placement, Qp, SendWr, pattern};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures, MIB, mebibytes_per_second, median_round, timed};

use crate::testbed::{Gauge, Pair, Subject, await_completion, settle};

const GIB: usize = 1 << 30;

/// A buffer at each end, and a QP that writes the one into the other.
struct Sweep {
    pair: Pair,
    qp: Qp,
    from: Buffer,
    into: Buffer,
    mrs: Option<[Mr; 2]>,
    message: usize,
    /// Each MiB of the payload is another window on these bytes.
    supply: Vec<u8>,
    fills: usize,
    daemon: Daemon,
}

/// A guest's pages exist by the time that it registers them.
fn existing_pages(node: &mut Node, size: usize) -> Result<Buffer> {
    let buffer = node.guest.alloc(size, Placement::Adjacent)?;
    for offset in (0..size).step_by(4096) {
        node.guest.write(&buffer, offset, &[1])?;
    }
    Ok(buffer)
}

impl Sweep {
    const WINDOWS: usize = 4093;

    fn new(daemon: Daemon, size: usize, message: usize) -> Result<Self> {
        let mut pair = Pair::on(&daemon, 0, 1)?;
        let (qp, _) = pair.connect(size / message, 0)?;
        let Pair { sender, receiver } = &mut pair;
        let from = existing_pages(sender, size)?;
        let into = existing_pages(receiver, size)?;
        Ok(Self {
            pair,
            qp,
            from,
            into,
            mrs: None,
            message,
            supply: pattern(1, MIB + Self::WINDOWS),
            fills: 0,
            daemon,
        })
    }

    /// Registers both buffers, unless that has been done.
    fn registered(&mut self) -> Result<[Mr; 2]> {
        let Pair { sender, receiver } = &mut self.pair;
        let mrs = match self.mrs {
            Some(mrs) => mrs,
            None => [
                (sender.guest).register(sender.pd, &self.from, FULL_ACCESS)?,
                (receiver.guest).register(receiver.pd, &self.into, FULL_ACCESS)?,
            ],
        };
        Ok(*self.mrs.insert(mrs))
    }

    fn payload(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let window = |index| &self.supply[(self.fills + index) % Self::WINDOWS..][..MIB];
        (0..self.from.len() / MIB).map(move |index| (index * MIB, window(index)))
    }

    fn fill(&mut self) -> Result<()> {
        self.fills += 1;
        for (offset, bytes) in self.payload() {
            self.pair.sender.guest.write(&self.from, offset, bytes)?;
        }
        Ok(())
    }

    /// In MiB/s. The guest sleeps until the last write is done.
    fn pass(&mut self) -> Result<f64> {
        let [from, into] = self.registered()?;
        let (size, sender) = (self.from.len(), &mut self.pair.sender);
        let writes = (0..size).step_by(self.message).map(|at| {
            SendWr::write(from.sge(at, self.message), into.remote(at))
                .signalled(at + self.message == size)
        });
        let time = timed(|| {
            sender.guest.post_sends(self.qp, writes)?;
            await_completion(sender)
        })?;
        let mut arrived = vec![0; MIB];
        for (offset, bytes) in self.payload() {
            (self.into).read(self.pair.receiver.guest.ram(), offset, &mut arrived)?;
            ensure!(arrived == bytes, "the payload differs");
        }
        settle(&self.daemon).map(|()| mebibytes_per_second(size, time))
    }

    fn fresh_pass(&mut self) -> Result<f64> {
        self.fill().and_then(|()| self.pass())
    }

    /// In MiB/s: the better of one memcpy for each message and one for all, which libc streams.
    fn best_memcpy(&self, cores: Cores) -> Result<f64> {
        let (Pair { sender, receiver }, size) = (&self.pair, self.from.len());
        let speed = |piece: usize| {
            let time = timed(|| {
                for at in (0..size).step_by(piece) {
                    let (from, into) = (self.from.physical(at), self.into.physical(at));
                    let source = sender.guest.ram().span(from, piece as u64)?;
                    (receiver.guest.ram().span_mut(into, piece as u64)?).copy_from(source);
                }
                Ok(())
            });
            time.map(|time| mebibytes_per_second(size, time))
        };
        cores.visit(&[cores.daemon], || {
            Ok(speed(self.message)?.max(speed(size)?))
        })
    }

    fn warmed_up(daemon: Daemon, message: usize) -> Result<Self> {
        let mut sweep = Self::new(daemon, GIB, message)?;
        sweep.fresh_pass().map(|_| sweep)
    }

    fn on_one_worker(subject: &Subject) -> Result<Self> {
        Self::warmed_up(subject.pinned_daemon(2)?, MIB)
    }

    fn on_two_workers(subject: &Subject) -> Result<Self> {
        Self::warmed_up(subject.daemon_on_both_cores(2, 2)?, 8 * MIB)
    }

    fn gauge(mut self) -> Gauge {
        Box::new(move || self.fresh_pass())
    }

    fn beside_memcpy(mut self, cores: Cores) -> Result<Figures> {
        median_round(5, || Ok([self.fresh_pass()?, self.best_memcpy(cores)?]))
    }
}

pub fn gauge(subject: &Subject) -> Result<Gauge> {
    Sweep::on_one_worker(subject).map(Sweep::gauge)
}

pub fn bandwidth(cores: Cores) -> Result<Figures> {
    Sweep::on_one_worker(&Subject::ours(cores))?.beside_memcpy(cores)
}

pub fn two_workers_gauge(subject: &Subject) -> Result<Gauge> {
    Sweep::on_two_workers(subject).map(Sweep::gauge)
}

pub fn two_workers(cores: Cores) -> Result<Figures> {
    Sweep::on_two_workers(&Subject::ours(cores))?.beside_memcpy(cores)
}

/// The first pass of a fresh daemon, and its second. The guest writes its payload after it has
/// registered the buffers, unless it `sends_at_once`.
pub fn first_and_later_pass(subject: &Subject, sends_at_once: bool) -> Result<[f64; 2]> {
    let mut sweep = Sweep::new(subject.pinned_daemon(2)?, 256 * MIB, MIB)?;
    if !sends_at_once {
        sweep.registered()?;
    }
    Ok([sweep.fresh_pass()?, sweep.fresh_pass()?])
}

pub fn first_pass(cores: Cores) -> Result<Figures> {
    median_round(5, || first_and_later_pass(&Subject::ours(cores), false))
}

pub fn first_pass_at_once(cores: Cores) -> Result<Figures> {
    median_round(5, || first_and_later_pass(&Subject::ours(cores), true))
}
