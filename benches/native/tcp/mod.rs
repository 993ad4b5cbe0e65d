//! Guests of two daemons, which are linked over loopback.
//!
//! Where the guests' thread spins it has a core to itself, and both daemons share the other. Where
//! it sleeps on events, each daemon has a core. A reference's threads lie as ours do.

mod bare;

use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use pvrdma_backend::link::Link;
use pvrdma_driver::{Node, Payload, Placement, SendWr, numbered_gid};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::cable::{ADDRESSES, Cable, Faults};
use pvrdma_testkit::linked::Peering;
use pvrdma_testkit::method::{
    Cores, Figures, MIB, Samples, mebibytes_per_second, median_round, timed,
};

use crate::latency::Probe;
use crate::testbed::{Gauge, Pair, Subject, await_completion, reap, settle};
use crate::throughput::{self, Stream};
use crate::ucx::{self, Medium};

const SAMPLES: Samples = Samples {
    warm_up: 200,
    timed: 1000,
};
/// The MiB of one round, which one post list holds.
const STREAMED: usize = 128;
const PLAIN_TEXT: &[&str] = &["--peer-encryption=off"];

/// Two daemons with a guest each.
struct Hosts([Daemon; 2]);

impl Hosts {
    fn start(subject: &Subject, cores: [usize; 2], args: &[&str]) -> Result<(Self, Pair)> {
        let peering = Peering::new()?;
        let start = |host: usize| {
            let launch = || peering.launch(Command::new(&subject.program), host, &[""], args);
            subject.cores.visit(&[cores[host]], launch)
        };
        Self::boot([start(0)?, start(1)?])
    }

    fn boot(daemons: [Daemon; 2]) -> Result<(Self, Pair)> {
        let boot =
            |host: usize| anyhow::Ok(Node::new(daemons[host].guest(0)?, numbered_gid(host))?);
        let (sender, receiver) = (boot(0)?, boot(1)?);
        let mut pair = Pair { sender, receiver };
        // A connection tries until the daemons know of each other's guests.
        let qps = pair.connect(2, 0)?;
        pair.greet(qps)?;
        Ok((Self(daemons), pair))
    }

    fn on_one_core(subject: &Subject) -> Result<(Self, Pair)> {
        Self::start(subject, [subject.cores.daemon; 2], &[])
    }

    fn on_a_core_each(subject: &Subject, args: &[&str]) -> Result<(Self, Pair)> {
        Self::start(subject, [subject.cores.guests, subject.cores.daemon], args)
    }

    fn settle(&self) -> Result<()> {
        self.0.iter().try_for_each(settle)
    }
}

pub fn latency_gauge(subject: &Subject) -> Result<Gauge> {
    let (hosts, pair) = Hosts::on_one_core(subject)?;
    let mut probe = Probe::new(pair, 64)?;
    Ok(Box::new(move || {
        let latency = SAMPLES.median(|| probe.message())?;
        hosts.settle().map(|()| latency)
    }))
}

pub fn latency(cores: Cores) -> Result<Figures> {
    let mut ours = latency_gauge(&Subject::ours(cores))?;
    median_round(21, || Ok([ours()?, bare::latency(cores, SAMPLES)?]))
}

fn streaming_gauge(subject: &Subject, args: &[&str]) -> Result<Gauge> {
    let (hosts, mut pair) = Hosts::on_a_core_each(subject, args)?;
    let mut stream = Stream::new(&mut pair, MIB, Placement::Adjacent)?;
    Ok(Box::new(move || {
        let bandwidth = stream_asleep(&mut stream, &mut pair, STREAMED)?;
        hosts.settle().map(|()| bandwidth)
    }))
}

/// In MiB/s, after an eighth as many to warm up.
fn stream_asleep(stream: &mut Stream, pair: &mut Pair, count: usize) -> Result<f64> {
    stream.refill(pair)?;
    let mut write = |count| {
        post_writes(stream, pair, count)?;
        await_completion(&mut pair.sender)
    };
    write(count / 8)?;
    let time = timed(|| write(count))?;
    stream
        .verify(pair)
        .map(|()| mebibytes_per_second(count * MIB, time))
}

/// Only the last is signalled.
fn post_writes(stream: &Stream, pair: &mut Pair, count: usize) -> Result<()> {
    let requests = (1..=count).map(|n| stream.request().signalled(n == count));
    Ok(pair.sender.guest.post_sends(stream.qp, requests)?)
}

pub fn bandwidth_gauge(subject: &Subject) -> Result<Gauge> {
    streaming_gauge(subject, &[])
}

pub fn plain_bandwidth_gauge(subject: &Subject) -> Result<Gauge> {
    streaming_gauge(subject, PLAIN_TEXT)
}

pub fn bandwidth(cores: Cores) -> Result<Figures> {
    let mut ours = bandwidth_gauge(&Subject::ours(cores))?;
    let ends = bare::loopback()?;
    let reference = || bare::bandwidth(cores, &ends, STREAMED);
    median_round(15, || Ok([ours()?, reference()?]))
}

pub fn plain_bandwidth_beside_ucx(cores: Cores) -> Result<Figures> {
    let mut ours = plain_bandwidth_gauge(&Subject::ours(cores))?;
    let samples = Samples {
        warm_up: STREAMED / 8,
        timed: STREAMED,
    };
    median_round(11, || {
        Ok([ours()?, ucx::bandwidth(cores, Medium::Tcp, MIB, samples)?])
    })
}

pub fn rate_gauge(subject: &Subject) -> Result<Gauge> {
    let (hosts, pair) = Hosts::on_one_core(subject)?;
    throughput::rate_gauge_of(pair, move || hosts.settle())
}

pub fn rate_beside_ucx(cores: Cores) -> Result<Figures> {
    let mut ours = rate_gauge(&Subject::ours(cores))?;
    let samples = Samples {
        warm_up: 2000,
        timed: 20_000,
    };
    median_round(11, || {
        Ok([ours()?, ucx::message_rate(cores, Medium::Tcp, 8, samples)?])
    })
}

/// Each call gives the 99th percentile of a small write's time to its completion, while 1 MiB writes
/// stream, and the time that 256 KiB take when they stream alone. Both are in microseconds.
fn behind_bulk_counter(subject: &Subject) -> Result<impl FnMut() -> Result<[f64; 2]> + use<>> {
    const SAMPLES: Samples = Samples {
        warm_up: 20,
        timed: 300,
    };
    let (hosts, mut pair) = Hosts::on_a_core_each(subject, &[])?;
    let mut stream = Stream::new(&mut pair, MIB, Placement::Adjacent)?;
    let bulk_cq = pair.sender.cq;
    pair.sender.cq = pair.sender.guest.create_cq(pair.sender.context, 16)?;
    let (small_cq, (qp, _)) = (pair.sender.cq, pair.connect(2, 8)?);
    let (target, mr) = pair.receiver.registered(8, Placement::Adjacent)?;
    let mut count = 0u64;
    Ok(move || {
        pair.sender.cq = bulk_cq;
        let alone = stream_asleep(&mut stream, &mut pair, STREAMED)?;
        let mut batches = 0;
        let behind = SAMPLES.percentile(99, || {
            pair.sender.cq = bulk_cq;
            batches -= reap(&mut pair.sender, 2)?;
            while batches < 2 {
                post_writes(&stream, &mut pair, STREAMED / 2)?;
                batches += 1;
            }
            std::thread::sleep(Duration::from_micros(200));
            (pair.sender.cq, count) = (small_cq, count + 1);
            let word = count.to_ne_bytes();
            let time = timed(|| {
                pair.sender
                    .guest
                    .post_send(qp, SendWr::write(Payload::Inline(&word), mr.remote(0)))?;
                await_completion(&mut pair.sender)
            })?;
            anyhow::ensure!(
                pair.receiver.guest.read(&target, 0, 8)? == word,
                "the payload differs"
            );
            Ok(time)
        })?;
        pair.sender.cq = bulk_cq;
        (0..batches).try_for_each(|_| await_completion(&mut pair.sender))?;
        hosts.settle().map(|()| [behind, 0.25e6 / alone])
    })
}

pub fn behind_bulk_gauge(subject: &Subject) -> Result<Gauge> {
    let mut both = behind_bulk_counter(subject)?;
    Ok(Box::new(move || Ok(both()?[0])))
}

pub fn behind_bulk(cores: Cores) -> Result<Figures> {
    median_round(9, behind_bulk_counter(&Subject::ours(cores))?)
}

/// It needs root, for the namespaces at the ends of its cable.
pub fn delayed_bandwidth(cores: Cores) -> Result<Figures> {
    let (subject, both) = (Subject::ours(cores), [cores.guests, cores.daemon]);
    let cable = cores.visit(&both, || Cable::new(65_000))?;
    let peering = Peering::at(ADDRESSES.map(|ip| (ip, Link::DEFAULT_PORT).into()))?;
    let start = |host: usize| {
        let launch = || peering.launch(Command::new(&subject.program), host, &[""], &[]);
        cores.visit(&[both[host]], || cable.on_host(host, launch))
    };
    let (hosts, mut pair) = Hosts::boot([start(0)?, start(1)?])?;
    let mut stream = Stream::new(&mut pair, MIB, Placement::Adjacent)?;
    let delay = Duration::from_millis(5);
    cable.set(Faults {
        delay,
        ..Faults::default()
    });
    let listener = cable.on_host(1, || Ok(TcpListener::bind((ADDRESSES[1], 0))?))?;
    let near = cable.on_host(0, || Ok(TcpStream::connect(listener.local_addr()?)?))?;
    let ends = bare::prepare([near, listener.accept()?.0])?;
    let mut round = || {
        let ours = stream_asleep(&mut stream, &mut pair, STREAMED)?;
        hosts.settle()?;
        Ok([ours, bare::bandwidth(cores, &ends, STREAMED)?])
    };
    // Both connections first find their windows.
    round()?;
    median_round(7, round)
}
