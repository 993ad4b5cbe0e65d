//! What a second worker adds. The daemon has both cores, so the guests sleep on events.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pvrdma_driver::{Buffer, Node, Payload, Placement, Qp, RecvWr, SendWr, pattern};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{
    Cores, Figures, MIB, Samples, mebibytes_per_second, median_round, timed,
};

use crate::many_qps::reap_ids;
use crate::testbed::{Gauge, Subject, await_completion, settle};
use crate::vmm;

const ROUND: Duration = Duration::from_millis(40);
/// How many signalled writes each flow keeps posted.
const BATCHES: usize = 4;

/// Writes from a buffer of one guest to a buffer of another.
struct Flow {
    sender: usize,
    receiver: usize,
    qps: (Qp, Qp),
    write: SendWr<'static>,
    from: Buffer,
    into: Buffer,
    /// Batches that are posted and not done.
    pending: usize,
}

struct Mesh {
    nodes: Vec<Node>,
    flows: Vec<Flow>,
    /// The writes of a flow for each completion.
    batch: usize,
    refills: u64,
    daemon: Daemon,
}

impl Mesh {
    /// `links` are senders and receivers. Devices go to the workers in turn.
    fn new(
        (subject, workers): (&Subject, usize),
        links: impl IntoIterator<Item = (usize, usize)>,
        size: usize,
        batch: usize,
    ) -> Result<Self> {
        let links = Vec::from_iter(links);
        let guests = (links.iter()).fold(0, |count, &(x, y)| count.max(x.max(y) + 1));
        let daemon = subject.daemon_on_both_cores(guests, workers)?;
        let nodes = (0..guests).map(|index| vmm::boot(&daemon, index));
        let mut mesh = Self {
            nodes: nodes.collect::<Result<_>>()?,
            flows: Vec::new(),
            batch,
            refills: 0,
            daemon,
        };
        for link in links {
            let flow = mesh.connect(link, size)?;
            mesh.flows.push(flow);
        }
        Ok(mesh)
    }

    fn connect(&mut self, (sender, receiver): (usize, usize), size: usize) -> Result<Flow> {
        let [near, far] = self.nodes.get_disjoint_mut([sender, receiver])?;
        let depth = (BATCHES * self.batch) as u32;
        let (from, source) = near.registered(size, Placement::Adjacent)?;
        let (into, target) = far.registered(size, Placement::Adjacent)?;
        Ok(Flow {
            sender,
            receiver,
            qps: near.pair_with(far, |config| config.depth(depth))?,
            write: SendWr::write(source.sge(0, size), target.remote(0)),
            from,
            into,
            pending: 0,
        })
    }

    /// Has each flow carry fresh bytes during `round`, and verifies them.
    fn verified<T>(&mut self, round: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.refills += 1;
        let payload = pattern(self.refills, self.flows[0].from.len() + self.flows.len());
        for (index, Flow { sender, from, .. }) in self.flows.iter().enumerate() {
            (self.nodes[*sender].guest).write(from, 0, &payload[index..][..from.len()])?;
        }
        let figure = round(self)?;
        for (index, Flow { receiver, into, .. }) in self.flows.iter().enumerate() {
            let arrived = self.nodes[*receiver].guest.read(into, 0, into.len())?;
            ensure!(
                payload[index..].starts_with(&arrived),
                "the payload differs"
            );
        }
        settle(&self.daemon).map(|()| figure)
    }

    fn post_batches(&mut self, index: usize, batches: usize) -> Result<()> {
        let (flow, batch) = (&mut self.flows[index], self.batch);
        flow.pending += batches;
        let write = flow.write.id(index as u64);
        let writes = (1..=batches * batch).map(|n| write.signalled(n.is_multiple_of(batch)));
        Ok((self.nodes[flow.sender].guest).post_sends(flow.qps.0, writes)?)
    }

    fn top_up(&mut self, flows: &[usize]) -> Result<()> {
        (flows.iter())
            .try_for_each(|&index| self.post_batches(index, BATCHES - self.flows[index].pending))
    }

    /// Sleeps until the guest `sleeper` has a completion. Returns how many batches all have finished.
    fn reap(&mut self, sleeper: usize) -> Result<usize> {
        let mut done = Vec::new();
        while done.is_empty() {
            let node = &mut self.nodes[sleeper];
            node.guest.arm(node.cq, false)?;
            reap_ids(node, |id| done.push(id))?;
            if done.is_empty() {
                node.guest.wait_notification()?;
            }
        }
        for node in &mut self.nodes {
            reap_ids(node, |id| done.push(id))?;
        }
        done.iter().for_each(|&id| self.flows[id].pending -= 1);
        Ok(done.len())
    }

    fn drain(&mut self) -> Result<()> {
        while let Some(flow) = self.flows.iter().find(|flow| flow.pending > 0) {
            self.reap(flow.sender)?;
        }
        Ok(())
    }

    fn all(&self) -> Vec<usize> {
        (0..self.flows.len()).collect()
    }

    /// That of `flows` together, in MiB/s, while none of them runs dry.
    fn bandwidth_of(&mut self, flows: &[usize]) -> Result<f64> {
        let (first, mut batches) = (self.flows[flows[0]].sender, 0);
        let start = Instant::now();
        while start.elapsed() < ROUND {
            self.top_up(flows)?;
            batches += self.reap(first)?;
        }
        // The rest is timed too, since a batch that is part done cannot be counted.
        batches += self.flows.iter().map(|flow| flow.pending).sum::<usize>();
        self.drain()?;
        let bytes = batches * self.batch * self.flows[0].from.len();
        Ok(mebibytes_per_second(bytes, start.elapsed()))
    }

    fn bandwidth_gauge(mut self) -> Gauge {
        Box::new(move || self.verified(|mesh| mesh.bandwidth_of(&mesh.all())))
    }
}

/// Makes a gauge for a daemon with so many workers.
type Scene = fn(&Subject, usize) -> Result<Gauge>;

fn beside_one_worker(cores: Cores, scene: Scene) -> Result<Figures> {
    let subject = Subject::ours(cores);
    let (mut two, mut one) = (scene(&subject, 2)?, scene(&subject, 1)?);
    median_round(11, || Ok([two()?, one()?]))
}

/// Two pairs of guests. One worker serves one pair after the other, so that it too has the large
/// turns and the whole cache for each.
pub fn two_flows_gauge(subject: &Subject, workers: usize) -> Result<Gauge> {
    let mut mesh = Mesh::new((subject, workers), [(0, 2), (1, 3)], MIB, 32)?;
    let one_by_one =
        |mesh: &mut Mesh| Ok(mesh.bandwidth_of(&[0])?.midpoint(mesh.bandwidth_of(&[1])?));
    Ok(match workers {
        1 => Box::new(move || mesh.verified(one_by_one)),
        _ => mesh.bandwidth_gauge(),
    })
}

pub fn two_flows(cores: Cores) -> Result<Figures> {
    beside_one_worker(cores, two_flows_gauge)
}

/// The last guest receives.
fn incast_links(senders: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..senders).map(move |sender| (sender, senders))
}

pub fn incast_gauge(subject: &Subject, workers: usize) -> Result<Gauge> {
    Mesh::new((subject, workers), incast_links(7), 64 << 10, 128).map(Mesh::bandwidth_gauge)
}

pub fn incast(cores: Cores) -> Result<Figures> {
    beside_one_worker(cores, incast_gauge)
}

pub fn all_to_all_gauge(subject: &Subject, workers: usize) -> Result<Gauge> {
    let links = (0..8).flat_map(|from| (1..8).map(move |step| (from, (from + step) % 8)));
    Mesh::new((subject, workers), links, 64 << 10, 32).map(Mesh::bandwidth_gauge)
}

pub fn all_to_all(cores: Cores) -> Result<Figures> {
    beside_one_worker(cores, all_to_all_gauge)
}

/// Writes of 8 bytes from 7 senders, in millions per second. They are posted beforehand, behind a
/// send that waits for its receive, since posting them would take one of the two cores.
pub fn small_incast_gauge(subject: &Subject, workers: usize) -> Result<Gauge> {
    let mut mesh = Mesh::new((subject, workers), incast_links(7), 8, 4096)?;
    let round = |mesh: &mut Mesh| {
        for index in mesh.all() {
            let Flow { sender, qps, .. } = mesh.flows[index];
            let gate = SendWr::send(Payload::EMPTY).unsignalled();
            mesh.nodes[sender].guest.post_send(qps.0, gate)?;
            mesh.post_batches(index, BATCHES - 1)?;
        }
        let time = timed(|| {
            for (index, flow) in mesh.flows.iter_mut().enumerate() {
                let receive = RecvWr::new(Payload::EMPTY).id(index as u64);
                (mesh.nodes[flow.receiver].guest).post_recv(flow.qps.1, receive)?;
                flow.pending += 1;
            }
            mesh.drain()
        })?;
        let messages = mesh.flows.len() * (BATCHES - 1) * mesh.batch;
        Ok(messages as f64 / 1e6 / time.as_secs_f64())
    };
    Ok(Box::new(move || mesh.verified(round)))
}

pub fn small_incast(cores: Cores) -> Result<Figures> {
    beside_one_worker(cores, small_incast_gauge)
}

/// The median time for a small write of the guest that 31 others stream to, in microseconds.
pub fn receiver_latency_gauge(subject: &Subject, workers: usize) -> Result<Gauge> {
    const SENDERS: usize = 31;
    const SAMPLES: Samples = Samples {
        warm_up: 2,
        timed: 9,
    };
    let mut mesh = Mesh::new((subject, workers), incast_links(SENDERS), 64 << 10, 64)?;
    let own = mesh.connect((SENDERS, 0), 8)?;
    let round = move |mesh: &mut Mesh| {
        let latency = SAMPLES.median(|| {
            mesh.top_up(&mesh.all())?;
            let receiver = &mut mesh.nodes[SENDERS];
            let time = timed(|| {
                receiver.guest.post_send(own.qps.0, own.write)?;
                await_completion(receiver)
            });
            mesh.reap(0).and(time)
        });
        mesh.drain().and(latency)
    };
    Ok(Box::new(move || mesh.verified(round)))
}

pub fn receiver_latency(cores: Cores) -> Result<Figures> {
    beside_one_worker(cores, receiver_latency_gauge)
}
