//! Two QPs directly on the host's device, with no guest and no daemon, to compare those with.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pvrdma_device::Limits;
use pvrdma_ring::abi::{
    Access, Mtu, Opcode, Operands, QpAttrMask as Mask, QpAttributes, QpState, RdmaOperands,
    SendHeader, Sge, Status,
};

use super::adapter::{Adapter, AdapterChoice, OpenError};
use super::host::{
    AhAttributes, Channel, Completions, Context, ContiguousMapping, Cq, Mr, Pd, Qp, RecvList,
    SendList,
};

const COMPLETION_TIMEOUT: Duration = Duration::from_secs(10);

struct Side {
    qp: Arc<Qp>,
    cq: Arc<Cq>,
    mr: Mr,
}

pub struct DirectPair {
    /// What to say of the device in a report.
    pub description: String,
    pub vendor: u32,
    /// What a guest gets of it.
    pub limits: Limits,
    sides: [Side; 2],
    completions: Completions,
}

fn connect(qp: &Qp, peer: &Qp, route: &AhAttributes, path_mtu: Mtu) -> io::Result<()> {
    let attributes = QpAttributes {
        qp_state: QpState::RTR,
        port_num: route.port,
        qp_access_flags: Access::REMOTE_WRITE,
        path_mtu,
        dest_qp_num: peer.number,
        timeout: 18,
        retry_cnt: 7,
        ..QpAttributes::default()
    };
    qp.initialise(&attributes)?;
    let path = Mask::PATH | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
    let receiving = Mask::STATE | path | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    qp.modify(receiving, &attributes, Some(route))?;
    let retries = Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY;
    let sending = Mask::STATE | retries | Mask::SQ_PSN | Mask::MAX_RD_ATOMIC;
    let qp_state = QpState::RTS;
    qp.modify(
        sending,
        &QpAttributes {
            qp_state,
            ..attributes
        },
        None,
    )
}

impl DirectPair {
    /// Each side has `len` registered bytes. [`super::keep_payload_out_of_cqes`] must have been called.
    pub fn open(choice: &AdapterChoice, len: u32) -> Result<Self, OpenError> {
        let adapter = Adapter::open(choice)?;
        Self::on(&adapter, len).map_err(|error| OpenError::Unusable(adapter.device, error))
    }

    fn on(adapter: &Adapter, len: u32) -> io::Result<Self> {
        let context = Context::open(&adapter.device)?;
        let (pd, channel) = (Pd::new(&context)?, Channel::new(&context)?);
        let side = || -> io::Result<_> {
            let bytes = ContiguousMapping::blank(len.into()).map_err(io::Error::other)?;
            let cq = Cq::new(&channel, 2)?;
            Ok(Side {
                qp: Qp::of_shape(&pd, &cq, (1, 1, 0))?,
                mr: Mr::new(&pd, &bytes, 0, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?,
                cq,
            })
        };
        let (sides, limits) = ([side()?, side()?], adapter.limits);
        let route = context.route(adapter.port, adapter.gid, adapter.gid)?;
        connect(&sides[0].qp, &sides[1].qp, &route, limits.mtu)?;
        connect(&sides[1].qp, &sides[0].qp, &route, limits.mtu)?;
        let description = format!(
            "{} port {}, {}\nqueue depth {}, {} SGEs, {} inline bytes, MTU {}, {} SRQs, atomics: {}, \
             fast registration: {}",
            adapter.device,
            adapter.port,
            context.model()?,
            limits.queue_depth,
            limits.sges,
            limits.inline_bytes,
            limits.mtu.bytes().unwrap_or(0),
            limits.srqs,
            limits.atomics,
            limits.fast_pages > 0,
        );
        Ok(Self {
            description,
            vendor: adapter.vendor,
            limits,
            sides,
            completions: Completions::default(),
        })
    }

    /// From the post of a send to its arrival.
    pub fn time_send(&mut self, len: u32) -> io::Result<Duration> {
        let mut list = RecvList::default();
        list.push(0, std::iter::once(self.sge(1, len)));
        list.post(&self.sides[1].qp, None)?;
        let start = self.post(Opcode::SEND, len)?;
        let time = self.complete(1).map(|()| start.elapsed());
        self.complete(0).and(time)
    }

    /// From the post of a write to its completion.
    pub fn time_write(&mut self, len: u32) -> io::Result<Duration> {
        let start = self.post(Opcode::WRITE, len)?;
        self.complete(0).map(|()| start.elapsed())
    }

    fn sge(&self, side: usize, length: u32) -> Sge {
        let (addr, lkey) = (0, self.sides[side].mr.lkey);
        Sge { addr, length, lkey }
    }

    fn post(&self, opcode: Opcode, len: u32) -> io::Result<Instant> {
        let target = RdmaOperands {
            rkey: self.sides[1].mr.rkey,
            ..RdmaOperands::default()
        };
        let header = SendHeader {
            opcode,
            operands: Operands::new(target),
            ..SendHeader::default()
        };
        let mut list = SendList::default();
        list.push(0, &header, None);
        list.set_sges(&[self.sge(0, len)]);
        list.signal();
        let start = Instant::now();
        list.post(&self.sides[0].qp).map(|()| start)
    }

    fn complete(&mut self, side: usize) -> io::Result<()> {
        let start = Instant::now();
        while self.completions.poll(&self.sides[side].cq)? == 0 {
            if start.elapsed() > COMPLETION_TIMEOUT {
                return Err(io::ErrorKind::TimedOut.into());
            }
            // A device in software needs the CPU too.
            std::thread::yield_now();
        }
        match self.completions.get(0).status {
            Status::SUCCESS => Ok(()),
            status => Err(io::Error::other(format!("it completed with {status:?}"))),
        }
    }
}
