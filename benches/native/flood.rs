//! A neighbour's latency while another guest on the same worker floods the daemon.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use pvrdma_driver::abi::command::{Command, CreateMr, MrKind, QueryPort, ResponseHeader};
use pvrdma_driver::abi::extension::{Doorbell, DoorbellKind};
use pvrdma_driver::abi::{GRH_SIZE, GSI_QKEY, GSI_QPN, PAGE_SIZE, PORT, QpType};
use pvrdma_driver::link::{Link, VhostUser};
use pvrdma_driver::{
    Context, FULL_ACCESS, GuestRam, Mr, Node, Placement, Qp, QpConfig, RecvWr, SendWr,
    datagram_transitions,
};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures, MIB, Samples, median_round, spin_until};
use zerocopy::{FromBytes, IntoBytes};

use crate::latency::Probe;
use crate::references::Blocks;
use crate::testbed::{Pair, Subject, reap, settle};

const GIB: u64 = 1 << 30;
/// How much work a flood keeps waiting in the daemon.
const BACKLOG: usize = 128;
/// The pause between the neighbour's messages. Without it, hundreds of them would fit between two
/// long stalls, and push those beyond the 99th percentile.
const PAUSE: Duration = Duration::from_micros(50);

/// The warm-up lasts until the daemon has touched each page of the floods.
const SAMPLES: Samples = Samples {
    warm_up: 500,
    timed: 1000,
};

/// Tops up its backlog without waiting for the daemon.
type Flood = Box<dyn FnMut(&mut Pair) -> Result<()>>;
type StartFlood = fn(&mut Pair) -> Result<Flood>;

/// Shows how much of each figure is the machine's own noise.
const CONTROL: (&str, StartFlood) = ("no flood", |_| Ok(Box::new(|_| Ok(()))));
const FLOODS: [(&str, StartFlood); 5] = [
    ("doorbells", doorbells),
    ("queries", queries),
    ("1 GiB registrations", registrations),
    ("connection requests", connection_requests),
    ("1 GiB writes", long_writes),
];

/// Two guests that exchange messages, on a daemon with two more devices for the floods.
struct Neighbour {
    probe: Probe,
    daemon: Daemon,
}

impl Neighbour {
    fn new(subject: &Subject) -> Result<Self> {
        let daemon = subject.pinned_daemon(4)?;
        let probe = Probe::new(Pair::on(&daemon, 0, 1)?, 64)?;
        Ok(Self { probe, daemon })
    }

    /// The 99th percentile, in microseconds.
    fn latency_beside(&mut self, start: StartFlood) -> Result<f64> {
        let mut flooders = Pair::on(&self.daemon, 2, 3)?;
        let mut flood = start(&mut flooders)?;
        let latency = SAMPLES.percentile(99, || {
            let paused = Instant::now();
            spin_until(|| Ok(paused.elapsed() >= PAUSE))?;
            flood(&mut flooders)?;
            self.probe.message()
        })?;
        drop(flooders);
        settle(&self.daemon).map(|()| latency)
    }
}

/// Each daemon's figure beside the flood that is worst for it.
pub fn worst_of_each([first, second]: [&Subject; 2]) -> Result<Figures> {
    let (mut first, mut second) = (Neighbour::new(first)?, Neighbour::new(second)?);
    let mut worst = Figures::from([0.0; 2]);
    for (_, start) in FLOODS {
        let round = || Ok([first.latency_beside(start)?, second.latency_beside(start)?]);
        let figures = median_round(3, round)?;
        worst.ours = worst.ours.max(figures.ours);
        worst.reference = worst.reference.max(figures.reference);
    }
    Ok(worst)
}

pub fn worst_99th_percentile(cores: Cores) -> Result<Figures> {
    let mut neighbour = Neighbour::new(&Subject::ours(cores))?;
    let mut blocks = Blocks::new(256 << 10);
    let mut all = Vec::new();
    for (name, start) in [CONTROL].into_iter().chain(FLOODS) {
        let figures = median_round(5, || {
            let ours = neighbour.latency_beside(start)?;
            Ok([ours, blocks.memcpy(cores, SAMPLES)?.as_secs_f64() * 1e6])
        })?;
        eprintln!("  beside {name}: {:.1} us", figures.ours);
        all.push(figures);
    }
    let worst = all
        .into_iter()
        .skip(1)
        .max_by(|x, y| x.ratio().total_cmp(&y.ratio()));
    worst.context("there are floods")
}

fn link(node: &mut Node) -> Result<&mut VhostUser> {
    node.guest.link().context("the link is vhost-user")
}

fn doorbells(pair: &mut Pair) -> Result<Flood> {
    let qps = (0..BACKLOG).map(|_| pair.connect(1, 0));
    let qps = qps.collect::<Result<Vec<_>>>()?;
    let ram = pair.sender.guest.ram().clone();
    Ok(Box::new(move |pair| {
        for &(Qp { handle, .. }, _) in &qps {
            let kind = DoorbellKind::SEND;
            link(&mut pair.sender)?.ring(&ram, 0, Doorbell { kind, handle })?;
        }
        Ok(())
    }))
}

fn submit(link: &mut VhostUser, ram: &GuestRam, command: Command, body: &[u8]) -> Result<()> {
    Ok(link.submit(ram, &pvrdma_driver::link::with_header(command, 0, body))?)
}

/// Keeps `backlog` of a command waiting, and destroys each MR that it makes.
fn commands(pair: &mut Pair, command: Command, body: Vec<u8>, backlog: usize) -> Result<Flood> {
    let ram = pair.sender.guest.ram().clone();
    for _ in 0..backlog {
        submit(link(&mut pair.sender)?, &ram, command, &body)?;
    }
    Ok(Box::new(move |pair| {
        let link = link(&mut pair.sender)?;
        let mut responses = Vec::new();
        while let Some(response) = link.next_response(&ram, Duration::ZERO)? {
            responses.push(response);
        }
        for response in responses {
            let parts = ResponseHeader::read_from_prefix(&response).ok();
            let (header, answer) = parts.context("a response is too short")?;
            ensure!(header.err == 0, "a command failed: {header:?}");
            if header.ack == Command::CREATE_MR.ack() {
                submit(link, &ram, Command::DESTROY_MR, answer)?;
            } else {
                submit(link, &ram, command, &body)?;
            }
        }
        Ok(())
    }))
}

fn queries(pair: &mut Pair) -> Result<Flood> {
    let request = QueryPort {
        port_num: PORT,
        ..Default::default()
    };
    commands(
        pair,
        Command::QUERY_PORT,
        request.as_bytes().into(),
        BACKLOG,
    )
}

/// The pages of a 1 GiB region: the same 32 MiB over and over, which spares the host's memory.
fn gibibyte_of_pages(node: &mut Node) -> Result<Vec<u64>> {
    let buffer = node.guest.alloc(32 * MIB, Placement::Adjacent)?;
    node.guest.write(&buffer, 0, &vec![1; buffer.len()])?;
    Ok(buffer.pages().repeat(GIB as usize / buffer.len()))
}

fn registrations(pair: &mut Pair) -> Result<Flood> {
    let pages = gibibyte_of_pages(&mut pair.sender)?;
    let request = CreateMr {
        start: GIB,
        length: GIB,
        pdir_dma: pair.sender.guest.memory().directory(&pages)?.physical(0),
        pd_handle: pair.sender.pd.handle,
        access_flags: FULL_ACCESS,
        kind: MrKind::USER,
        nchunks: (GIB / PAGE_SIZE) as u32,
    };
    commands(pair, Command::CREATE_MR, request.as_bytes().into(), 2)
}

/// Management datagrams from one kernel's QP1 to another's, which keeps up with them.
fn connection_requests(pair: &mut Pair) -> Result<Flood> {
    const SIZE: usize = 256;
    let open_qp1 = |node: &mut Node| -> Result<(Qp, Mr)> {
        node.pd = node.guest.create_pd(Context::KERNEL)?;
        node.cq = node.guest.create_cq(Context::KERNEL, Node::CQ_ENTRIES)?;
        let qp = node
            .guest
            .create_qp(node.pd, &QpConfig::new(QpType::GSI, node.cq))?;
        node.guest
            .apply(qp, &datagram_transitions(QpType::GSI, GSI_QKEY))?;
        Ok((qp, node.registered(GRH_SIZE + SIZE, Placement::Adjacent)?.1))
    };
    let ((client, from), (server, into)) =
        (open_qp1(&mut pair.sender)?, open_qp1(&mut pair.receiver)?);
    let address = pair.sender.pd.address_of(pair.receiver.gid);
    let send = SendWr::send(from.sge(0, SIZE)).to(address, GSI_QPN, GSI_QKEY);
    let receive = RecvWr::new(into.sge(0, GRH_SIZE + SIZE));
    pair.receiver.guest.post_recvs(server, [receive; BACKLOG])?;
    let mut sends = repeated(pair, client, send, BACKLOG)?;
    Ok(Box::new(move |pair| {
        let taken = reap(&mut pair.receiver, BACKLOG)?;
        pair.receiver
            .guest
            .post_recvs(server, std::iter::repeat_n(receive, taken))?;
        sends(pair)
    }))
}

fn long_writes(pair: &mut Pair) -> Result<Flood> {
    let register = |node: &mut Node| -> Result<Mr> {
        let pages = gibibyte_of_pages(node)?;
        Ok(node
            .guest
            .register_pages(node.pd, &pages, GIB, GIB, FULL_ACCESS)?)
    };
    let (from, into) = (register(&mut pair.sender)?, register(&mut pair.receiver)?);
    let (qp, _) = pair.connect(2, 0)?;
    let write = SendWr::write(from.sge(0, GIB as usize), into.remote(0));
    repeated(pair, qp, write, 2)
}

/// Keeps `backlog` copies of `request` posted.
fn repeated(pair: &mut Pair, qp: Qp, request: SendWr<'static>, backlog: usize) -> Result<Flood> {
    let copies = move |count| std::iter::repeat_n(request, count);
    pair.sender.guest.post_sends(qp, copies(backlog))?;
    Ok(Box::new(move |Pair { sender, .. }| {
        let done = reap(sender, backlog)?;
        Ok(sender.guest.post_sends(qp, copies(done))?)
    }))
}
