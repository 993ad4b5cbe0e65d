//! What the hardware and the kernel leave of a goal, with no daemon at all.
//!
//! Each row does the least that the row it is named after must do, beside that row's reference.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::channel;
use std::time::Instant;

use anyhow::{Result, ensure};
use pvrdma_driver::{GuestRam, Memory, pattern};
use pvrdma_ring::StreamingStores;
use pvrdma_testkit::method::{
    Cores, Figures, MIB, Samples, mebibytes_per_second, median_round, spin_until, timed,
};
use vm_memory::{GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap};

use crate::latency;
use crate::many_qps::{BEHIND_BULK, PAUSE};
use crate::references::{self, Apart, Blocks, await_value};

const SOURCE: u64 = Memory::BOOT_REGION.0;

/// A guest's RAM, whose first half is copied to its second.
struct Halves {
    memory: Memory,
    half: usize,
    payload: Vec<u8>,
}

impl Halves {
    fn new(half: usize) -> Result<Self> {
        let this = Self {
            memory: Memory::new(2 * half as u64)?,
            half,
            payload: pattern(1, MIB),
        };
        for at in (0..2 * half).step_by(4096) {
            this.memory.ram().write(SOURCE + at as u64, &1u8)?;
        }
        Ok(this)
    }

    fn fill(&self) -> Result<()> {
        let mut places = (SOURCE..).step_by(MIB).take(self.half / MIB);
        Ok(places.try_for_each(|at| self.memory.ram().write(at, &self.payload[..]))?)
    }

    /// Another mapping of it, with no page mapped yet.
    fn map_again(&self) -> Result<GuestRam> {
        let old = self.memory.mapping(Memory::BOOT_REGION)?;
        let file = old.file_offset().cloned();
        let new = GuestRegionMmap::from_range(old.start_addr(), 2 * self.half, file)?;
        Ok(GuestRam::new(GuestMemoryMmap::from_regions(vec![new])?))
    }

    fn stream(&self, ram: &GuestRam, at: usize, len: usize) -> Result<()> {
        let (from, len) = (SOURCE + at as u64, len as u64);
        let mut into = ram.span_mut(from + self.half as u64, len)?;
        StreamingStores::default().copy(ram.span(from, len)?, &mut into);
        Ok(())
    }

    fn speed(&self, copy: impl FnOnce() -> Result<()>) -> Result<f64> {
        let (ram, last) = (self.memory.ram(), SOURCE + 2 * self.half as u64 - 8);
        ram.write(last, &0u64)?;
        let time = timed(copy)?;
        let has_arrived = self.payload.ends_with(&ram.read::<[u8; 8]>(last)?);
        ensure!(has_arrived, "the payload differs");
        Ok(mebibytes_per_second(self.half, time))
    }
}

pub fn latency_beside_ucx(cores: Cores) -> Result<Figures> {
    let bare = || references::bare_send(cores, latency::SAMPLES);
    median_round(15, || Ok([bare()?, latency::of_ucx(cores)?]))
}

fn beside_memcpy(cores: Cores, mut measure: impl FnMut() -> Result<f64>) -> Result<Figures> {
    let mut blocks = Blocks::new(256 << 10);
    median_round(7, || {
        let ours = measure()?;
        Ok([ours, blocks.memcpy(cores, BEHIND_BULK)?.as_secs_f64() * 1e6])
    })
}

/// The 99th percentile of a cache line's round trip, to a thread that looks at it between copies.
pub fn behind_bulk(cores: Cores) -> Result<Figures> {
    const SLICE: usize = 32 << 10;
    let halves = Halves::new(100 * MIB)?;
    beside_memcpy(cores, || {
        let (line, last) = (&Apart(AtomicU64::new(0)), 2 * BEHIND_BULK.total() as u64);
        let answer = || {
            for at in (0..halves.half).step_by(SLICE).cycle() {
                match line.0.load(Acquire) {
                    value if value == last => break,
                    value if value % 2 == 1 => line.0.store(value + 1, Release),
                    _ => halves.stream(halves.memory.ram(), at, SLICE)?,
                }
            }
            Ok(())
        };
        let mut value = 0;
        let ask = || {
            let paused = Instant::now();
            spin_until(|| Ok(paused.elapsed() >= PAUSE))?;
            value += 2;
            timed(|| {
                line.0.store(value - 1, Release);
                await_value(&line.0, value)
            })
        };
        cores.with_partner(answer, || BEHIND_BULK.percentile(99, ask))
    })
}

/// The 99th percentile of the time that a thread is off its core for another that does nothing.
pub fn lending_a_core(cores: Cores) -> Result<Figures> {
    const SAMPLES: Samples = Samples {
        warm_up: 100,
        timed: 1000,
    };
    let lend = || {
        let ((ask, asked), (answer, answered)) = (channel(), channel());
        std::thread::scope(|scope| {
            scope.spawn(move || asked.iter().try_for_each(|()| answer.send(())));
            let exchange = move || Ok(ask.send(()).map(|()| answered.recv())??);
            SAMPLES.percentile(99, move || timed(&exchange))
        })
    };
    beside_memcpy(cores, || cores.visit(&[cores.daemon], lend))
}

/// One core maps pages while the guest writes its payload, and then copies.
pub fn first_pass(cores: Cores) -> Result<Figures> {
    const FAULT_AROUND: usize = 64 << 10;
    median_round(5, || {
        let (halves, is_filled) = (Halves::new(256 * MIB)?, AtomicBool::new(false));
        let ram = halves.map_again()?;
        let map = || {
            let blocks = (SOURCE..).step_by(FAULT_AROUND);
            (blocks.take(2 * halves.half / FAULT_AROUND))
                .take_while(|_| !is_filled.load(Relaxed))
                .try_for_each(|at| Ok(ram.read::<u32>(at).map(drop)?))
        };
        cores.with_partner(map, || {
            let filled = halves.fill();
            is_filled.store(true, Relaxed);
            filled
        })?;
        let mut places = (0..halves.half).step_by(MIB);
        let mut again = places.clone();
        cores.visit(&[cores.daemon], || {
            let first = halves.speed(|| places.try_for_each(|at| halves.stream(&ram, at, MIB)))?;
            halves.fill()?;
            let next = halves.speed(|| again.try_for_each(|at| halves.stream(&ram, at, MIB)))?;
            Ok([first, next])
        })
    })
}

/// Each of two cores streams its own part.
pub fn two_cores(cores: Cores) -> Result<Figures> {
    let halves = Halves::new(1024 * MIB)?;
    let (ram, size) = (halves.memory.ram(), halves.half);
    halves.fill()?;
    let memcpy = |piece: usize| {
        halves.speed(|| {
            for at in (SOURCE..).step_by(piece).take(size / piece) {
                let from = ram.span(at, piece as u64)?;
                (ram.span_mut(at + size as u64, piece as u64)?).copy_from(from);
            }
            Ok(())
        })
    };
    median_round(5, || {
        let part = |at| halves.stream(ram, at, size / 2);
        let both = halves.speed(|| cores.with_partner(|| part(0), || part(size / 2)))?;
        Ok([both, memcpy(8 * MIB)?.max(memcpy(size)?)])
    })
}
