//! What the hardware and the kernel can do between the same two cores.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use anyhow::{Result, ensure};
use pvrdma_driver::TIMEOUT;
use pvrdma_ring::{Span, SpanMut};
use pvrdma_testkit::method::{Cores, Samples, spin_until, timed};
use vmm_sys_util::eventfd::EventFd;

/// Keeps a value from sharing a cache line, or a pair of lines that are prefetched together.
#[derive(Default)]
#[repr(align(128))]
pub struct Apart<T>(pub T);

pub fn await_value(word: &AtomicU64, value: u64) -> Result<()> {
    spin_until(|| Ok(word.load(Acquire) == value))
}

/// The median round trip, in microseconds.
pub fn cache_line(cores: Cores, samples: Samples) -> Result<f64> {
    let line = &Apart(AtomicU64::new(0));
    let answer = || {
        for turn in 0..samples.total() as u64 {
            await_value(&line.0, 2 * turn + 1)?;
            line.0.store(2 * turn + 2, Release);
        }
        Ok(())
    };
    let mut value = 0;
    let ask = || {
        value += 2;
        line.0.store(value - 1, Release);
        await_value(&line.0, value)
    };
    median_with_partner(cores, samples, answer, ask)
}

/// The median time, in microseconds, for 64 bytes to take the cache lines that an inline send takes:
/// a WQE, the receiver's buffer and a CQE. Nothing is looked up, checked or locked.
pub fn bare_send(cores: Cores, samples: Samples) -> Result<f64> {
    const SLOTS: usize = 128;
    const PAYLOAD: usize = 10;
    let wqes: Vec<Apart<[AtomicU64; 32]>> = (0..SLOTS).map(|_| Apart::default()).collect();
    let cqes: Vec<Apart<AtomicU64>> = (0..SLOTS).map(|_| Apart::default()).collect();
    let buffer = Apart::<[AtomicU64; 8]>::default();
    let slots = |n: u64| (&wqes[n as usize % SLOTS].0, &cqes[n as usize % SLOTS].0);
    let device = || {
        for n in 1..=samples.total() as u64 {
            let (wqe, cqe) = slots(n);
            await_value(&wqe[0], n)?;
            for (word, source) in buffer.0.iter().zip(&wqe[PAYLOAD..]) {
                word.store(source.load(Relaxed), Relaxed);
            }
            cqe.store(n, Release);
        }
        Ok(())
    };
    let mut n = 0;
    let send = || {
        n += 1;
        let (wqe, cqe) = slots(n);
        let time = timed(|| {
            (wqe[PAYLOAD..][..8].iter()).for_each(|word| word.store(n, Relaxed));
            wqe[0].store(n, Release);
            await_value(cqe, n)
        });
        let is_whole = buffer.0.iter().all(|word| word.load(Relaxed) == n);
        ensure!(is_whole, "the payload differs");
        // As a guest does, this takes a later slot back from the device ahead of time.
        for word in slots(n + 4).0[8..24].iter().step_by(8) {
            word.swap(0, Relaxed);
        }
        time
    };
    cores.with_partner(device, || samples.median(send))
}

fn median_with_partner(
    cores: Cores,
    samples: Samples,
    partner: impl FnOnce() -> Result<()> + Send,
    mut exchange: impl FnMut() -> Result<()>,
) -> Result<f64> {
    cores.with_partner(partner, || samples.median(|| timed(&mut exchange)))
}

/// Half the median round trip of 64 bytes between blocking sockets, in microseconds.
pub fn tcp(cores: Cores, samples: Samples) -> Result<f64> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut near = TcpStream::connect(listener.local_addr()?)?;
    let (mut far, _) = listener.accept()?;
    for socket in [&near, &far] {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
    }
    let echo = || {
        let mut message = [0; 64];
        for _ in 0..samples.total() {
            far.read_exact(&mut message)?;
            far.write_all(&message)?;
        }
        Ok(())
    };
    let mut message = [0; 64];
    let ask = || {
        near.write_all(&message)?;
        Ok(near.read_exact(&mut message)?)
    };
    Ok(median_with_partner(cores, samples, echo, ask)? / 2.0)
}

/// The mean time of `count` connections in a row, each with its accept, in microseconds.
pub fn tcp_connect(cores: Cores, count: usize) -> Result<f64> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (address, accepted) = (listener.local_addr()?, Apart(AtomicU64::new(0)));
    let (mut near, mut far) = (Vec::new(), Vec::new());
    let accept = || {
        for turn in 1..=count as u64 {
            far.push(listener.accept()?);
            accepted.0.store(turn, Release);
        }
        Ok(())
    };
    let connect = || {
        (1..=count as u64).try_for_each(|turn| {
            near.push(TcpStream::connect(address)?);
            await_value(&accepted.0, turn)
        })
    };
    let time = cores.with_partner(accept, || timed(connect))?;
    Ok(time.as_secs_f64() * 1e6 / count as f64)
}

/// From a write to the first store of a thread that slept for `idle`, in microseconds.
pub fn eventfd(cores: Cores, samples: Samples, idle: Duration) -> Result<f64> {
    let (bell, woken) = (EventFd::new(0)?, Apart(AtomicU64::new(0)));
    let sleeper = || {
        for turn in 1..=samples.total() as u64 {
            bell.read()?;
            woken.0.store(turn, Release);
        }
        Ok(())
    };
    let mut turn = 0;
    let wake = || {
        turn += 1;
        std::thread::sleep(idle);
        timed(|| {
            bell.write(1)?;
            await_value(&woken.0, turn)
        })
    };
    cores.with_partner(sleeper, || samples.median(wake))
}

/// The time for `count` entries of 128 bytes to pass through a ring, after as many to warm it up.
///
/// Each entry is published by itself, and each end caches the other's counter.
pub fn bare_ring(cores: Cores, slots: usize, count: usize) -> Result<Duration> {
    assert!(slots.is_power_of_two());
    let ring: Vec<Apart<[AtomicU64; 16]>> = (0..slots).map(|_| Apart::default()).collect();
    let slot = |n: u64| &ring[n as usize & (slots - 1)].0;
    let (tail, head) = (Apart(AtomicU64::new(0)), Apart(AtomicU64::new(0)));
    let count = count as u64;
    let consume = || {
        let mut next = 0;
        while next < 2 * count {
            spin_until(|| Ok(tail.0.load(Acquire) != next))?;
            let published = tail.0.load(Acquire);
            for n in next..published {
                let whole = slot(n).iter().all(|word| word.load(Relaxed) == n);
                ensure!(whole, "the bare ring lost an entry");
            }
            next = published;
            head.0.store(next, Release);
        }
        Ok(())
    };
    let produce = |first: u64| {
        let mut room_until = first;
        for n in first..first + count {
            if n == room_until {
                spin_until(|| {
                    room_until = head.0.load(Acquire) + slots as u64;
                    Ok(n < room_until)
                })?;
            }
            slot(n).iter().for_each(|word| word.store(n, Relaxed));
            tail.0.store(n + 1, Release);
        }
        await_value(&head.0, first + count)
    };
    cores.with_partner(consume, || {
        produce(0)?;
        timed(|| produce(count))
    })
}

/// The time for all the timed `copies`, on the daemon's core.
pub fn memcpy(
    cores: Cores,
    from: Span<'_>,
    mut into: SpanMut<'_>,
    copies: Samples,
) -> Result<Duration> {
    let mut copy = |times| {
        for _ in 0..times {
            std::hint::black_box(&mut into).copy_from(std::hint::black_box(from));
        }
        Ok(())
    };
    cores.visit(&[cores.daemon], || {
        copy(copies.warm_up)?;
        timed(|| copy(copies.timed))
    })
}

/// Two buffers of this process's own, with real pages behind both.
pub struct Blocks(Vec<u8>, Vec<u8>);

impl Blocks {
    pub fn new(size: usize) -> Self {
        Self(vec![1; size], vec![2; size])
    }

    /// The time of one copy.
    pub fn memcpy(&mut self, cores: Cores, copies: Samples) -> Result<Duration> {
        let (from, into) = (self.0.as_slice().into(), self.1.as_mut_slice().into());
        Ok(memcpy(cores, from, into, copies)? / copies.timed as u32)
    }
}
