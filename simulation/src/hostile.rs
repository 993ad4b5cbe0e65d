//! A guest that knows its victims' addresses, QP numbers and keys, and spoils its own memory.

use anyhow::Result;
use fastrand::Rng;
use pvrdma_driver::abi::{MULTICAST_QPN, Opcode, PAGE_SIZE, QpType};
use pvrdma_driver::{
    Connection, Cq, FULL_ACCESS, Guest, Mr, Pd, Placement, Qp, QpConfig, RecvWr, SendWr,
    datagram_transitions, pattern,
};

use crate::cluster::VmId;
use crate::dice::Dice;
use crate::model::{GROUP, MAX_GUESTS, Model, QKEY, gid};
use crate::trace::trace;

const BUFFER_BYTES: usize = 96 << 10;

pub struct Hostile {
    guest: Guest,
    vm: VmId,
    /// In a network of its own, it takes the addresses that others have in theirs.
    is_alone: bool,
    objects: Option<(Pd, Cq, Mr)>,
    qps: Vec<Qp>,
    random: Rng,
}

impl Hostile {
    pub fn new(model: &mut Model, host: usize, network: &'static str, random: Rng) -> Result<Self> {
        let (vm, guest) = model.start_vm(host, network)?;
        trace!("the hostile guest of network {network} is vm{vm} on host {host}");
        model.hostile = Some(network);
        Ok(Self {
            guest,
            vm,
            is_alone: model.machines.iter().all(|it| it.network != network),
            objects: None,
            qps: Vec::new(),
            random,
        })
    }

    /// What the device makes of it does not matter to anyone but itself.
    pub fn act(&mut self, model: &Model) {
        let mut cluster = model.cluster.lock();
        let (is_served, vm) = (cluster.is_served(self.vm), &mut cluster.vms[self.vm]);
        self.objects
            .take_if(|_| vm.needs_driver || self.random.one_in(30));
        drop(cluster);
        let _ = match self.objects {
            _ if !is_served => Ok(()),
            None => self.boot(),
            Some(objects) if self.random.one_in(6) => self.scribble(model, objects.1),
            Some(objects) => self.attack(model, objects),
        };
    }

    fn boot(&mut self) -> Result<()> {
        let guest = &mut self.guest;
        self.qps.clear();
        guest.load_driver()?;
        let address = if self.is_alone {
            self.random.usize(..3)
        } else {
            MAX_GUESTS
        };
        guest.bind_gid(0, gid(address))?;
        let context = guest.create_context()?;
        let (pd, cq) = (guest.create_pd(context)?, guest.create_cq(context, 64)?);
        let buffer = guest.alloc(BUFFER_BYTES, Placement::Scattered)?;
        guest.write(&buffer, 0, &pattern(2, 8 << 10))?;
        self.objects = Some((pd, cq, guest.register(pd, &buffer, FULL_ACCESS)?));
        Ok(())
    }

    fn scribble(&mut self, model: &Model, cq: Cq) -> Result<()> {
        let pages = match (self.random.u8(..3), self.random.choice(&self.qps)) {
            (0, Some(&qp)) => self.guest.qp_pages(qp)?.pages().to_vec(),
            (1, _) => self.guest.cq_pages(cq)?.pages().to_vec(),
            _ => self.guest.saved_pages().to_vec(),
        };
        model.cluster.lock().vms[self.vm].flaw = Some("it has spoilt its memory");
        for _ in 0..self.random.magnitude(1..=32) {
            let offset = self.random.magnitude(0..=PAGE_SIZE as usize - 4) as u64 & !3;
            let word = self.random.magnitude(0..=u32::MAX as usize) as u32;
            (self.guest.ram()).write(pages[self.random.usize(..pages.len())] + offset, &word)?;
        }
        Ok(())
    }

    fn attack(&mut self, model: &Model, (pd, cq, mr): (Pd, Cq, Mr)) -> Result<()> {
        let id = self.random.usize(..model.machines.len());
        let victim = &model.machines[id];
        let number = self.random.pick(model.qp_numbers(id));
        let (Some(objects), Some(number)) = (victim.program.objects, number) else {
            return Ok(());
        };
        let guest = &mut self.guest;
        if self.qps.len() > 4 {
            guest.destroy_qp(self.qps.remove(0))?;
        }
        let kind = [QpType::RC, QpType::UC, QpType::UD][self.random.usize(..3)];
        let qp = guest.create_qp(pd, &QpConfig::new(kind, cq).depth(8))?;
        self.qps.push(qp);
        let connection = Connection {
            timeout: 8,
            psn: 0xff_ffff - self.random.magnitude(0..=4096) as u32,
            ..Connection::to(victim.gid, number)
        };
        guest.apply(
            qp,
            &match kind {
                QpType::RC => connection.transitions(),
                QpType::UC => connection.unreliable_transitions(),
                _ => datagram_transitions(kind, QKEY),
            },
        )?;
        if kind == QpType::UD {
            guest.attach_to_group(qp, GROUP)?;
        }
        guest.post_recv(qp, RecvWr::new(mr.sge(8 << 10, 4096)))?;
        for _ in 0..self.random.usize(1..8) {
            let longest = if kind == QpType::UD {
                2048
            } else {
                BUFFER_BYTES
            };
            let own = mr.sge(0, self.random.magnitude(8..=longest));
            let mut request =
                SendWr::write(own, objects.mr.remote(8 * self.random.usize(..1 << 17)));
            match self.random.u8(..4) {
                0 if kind == QpType::UD => {
                    request = SendWr::send(own).to(pd.address_of(GROUP), MULTICAST_QPN, QKEY)
                }
                _ if kind == QpType::UD => {
                    request = SendWr::send(own).to(pd.address_of(victim.gid), number, QKEY)
                }
                0 => request.header.opcode = Opcode(self.random.u32(..20)),
                _ => {}
            }
            guest.post_send(qp, request)?;
        }
        guest.poll_each(cq, 64, drop)?;
        Ok(())
    }
}
