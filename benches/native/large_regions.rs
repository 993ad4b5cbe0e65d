//! What a region of 64 GiB in huge pages costs.

use std::time::Instant;

use anyhow::{Result, ensure};
use pvrdma_driver::abi::PAGE_SIZE;
use pvrdma_driver::{ChunkListing, FULL_ACCESS, Mr, Payload, Qp, Remote, SendWr, pattern};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures, Samples, median_round, spin_until, timed};

use crate::scale::{anonymous_bytes, register_gauge};
use crate::testbed::{Gauge, Pair, Subject, complete, settle};

/// A daemon that lacks large MRs cannot run these.
pub const ROWS: &[&str] = &["register_64g", "memory_per_huge_gib", "latency_large_mr"];

const GIB: u64 = 1 << 30;
const GIBS: u64 = 64;
const SIZE: u64 = GIBS * GIB;
const HUGE_PAGE: u64 = 2 << 20;
const START: u64 = 0x5000_0000_0000;
const MESSAGE: usize = 64;
const SAMPLES: Samples = Samples {
    warm_up: 200,
    timed: 1000,
};

/// A receiver with 64 GiB of sparse RAM, and a sender that is connected to it.
struct Pool {
    pair: Pair,
    qp: Qp,
    ram: u64,
    writes: u64,
}

/// Where byte `offset` of the region lies. No two of its huge pages are neighbours.
fn physical(ram: u64, offset: u64) -> u64 {
    ram + offset / HUGE_PAGE * 12_345 % (SIZE / HUGE_PAGE) * HUGE_PAGE + offset % HUGE_PAGE
}

impl Pool {
    fn new(daemon: &Daemon) -> Result<Self> {
        // These guests' VMM can plug RAM.
        let (sender, receiver) = (daemon.node(0)?, daemon.node(1)?);
        let mut pair = Pair { sender, receiver };
        Ok(Self {
            qp: pair.connect(128, MESSAGE)?.0,
            ram: pair.receiver.guest.plug(SIZE)?.0,
            pair,
            writes: 0,
        })
    }

    fn register(&mut self) -> Result<(Mr, ChunkListing)> {
        let (node, ram) = (&mut self.pair.receiver, self.ram);
        let huge_page = |number| physical(ram, number * HUGE_PAGE);
        let listing = node.guest.list_huge_pages(START, SIZE, huge_page)?;
        let mr = (node.guest).register_chunked(node.pd, &listing, FULL_ACCESS)?;
        Ok((mr, listing))
    }

    /// The time from posting a write to its last word's arrival at `offset` of the large region.
    fn write(&mut self, to: Remote, offset: u64) -> Result<std::time::Duration> {
        let (Pair { sender, receiver }, at) = (&mut self.pair, physical(self.ram, offset));
        self.writes += 1;
        let (bytes, ram) = (pattern(self.writes, MESSAGE), receiver.guest.ram());
        let write = SendWr::write(Payload::Inline(&bytes), to);
        let time = timed(|| {
            sender.guest.post_send(self.qp, write)?;
            spin_until(|| Ok(ram.read::<[u8; 8]>(at + 56)? == bytes[56..]))
        })?;
        complete(sender)?;
        let arrived: [u8; MESSAGE] = ram.read(at)?;
        ensure!(arrived[..] == bytes, "the payload differs");
        Ok(time)
    }

    /// Of writes to the first page of each GiB in turn, which lie `spacing` apart in `mr`.
    fn latency(&mut self, mr: Mr, spacing: u64) -> Result<f64> {
        SAMPLES.median(|| {
            let place = self.writes % GIBS;
            self.write(mr.remote((place * spacing) as usize), place * GIB)
        })
    }
}

/// In milliseconds, which include the guest's writing of the list.
pub fn registration_gauge(subject: &Subject) -> Result<Gauge> {
    let daemon = subject.pinned_daemon(2)?;
    let mut pool = Pool::new(&daemon)?;
    Ok(Box::new(move || {
        let start = Instant::now();
        let (mr, listing) = pool.register()?;
        let time = start.elapsed();
        let last = SIZE - MESSAGE as u64;
        pool.write(mr.remote(last as usize), last)?;
        pool.pair.receiver.guest.deregister(mr)?;
        pool.pair.receiver.guest.free_listing(listing);
        settle(&daemon).map(|()| time.as_secs_f64() * 1e3)
    }))
}

pub fn registration(cores: Cores) -> Result<Figures> {
    let subject = Subject::ours(cores);
    let (mut huge, mut small) = (registration_gauge(&subject)?, register_gauge(&subject)?);
    median_round(21, || Ok([huge()?, small()?]))
}

pub fn bytes_per_gibibyte(subject: &Subject) -> Result<f64> {
    let daemon = subject.pinned_daemon(2)?;
    let mut pool = Pool::new(&daemon)?;
    let before = anonymous_bytes(&daemon)?;
    let _both = [pool.register()?, pool.register()?];
    Ok((anonymous_bytes(&daemon)? - before) / (2 * GIBS) as f64)
}

pub fn memory(cores: Cores) -> Result<Figures> {
    Ok([bytes_per_gibibyte(&Subject::ours(cores))?, 16384.0].into())
}

pub fn latency_gauge(subject: &Subject) -> Result<Gauge> {
    let daemon = subject.pinned_daemon(2)?;
    let mut pool = Pool::new(&daemon)?;
    let (large, _) = pool.register()?;
    Ok(Box::new(move || {
        let latency = pool.latency(large, GIB)?;
        settle(&daemon).map(|()| latency)
    }))
}

/// The small region has just the pages that are written, so only the look-up differs.
pub fn latency(cores: Cores) -> Result<Figures> {
    let daemon = Subject::ours(cores).pinned_daemon(2)?;
    let mut pool = Pool::new(&daemon)?;
    let (large, _) = pool.register()?;
    let pages = Vec::from_iter((0..GIBS).map(|place| physical(pool.ram, place * GIB)));
    let (node, length) = (&mut pool.pair.receiver, GIBS * PAGE_SIZE);
    let small = (node.guest).register_pages(node.pd, &pages, START, length, FULL_ACCESS)?;
    median_round(101, || {
        Ok([pool.latency(large, GIB)?, pool.latency(small, PAGE_SIZE)?])
    })
}
