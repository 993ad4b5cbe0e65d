//! Booting guests, and opening and closing their connections.

use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use pvrdma_device::ObjectCounts;
use pvrdma_driver::abi::{Access, GRH_SIZE, GSI_QKEY, Gid, Mtu, QpState, QpType};
use pvrdma_driver::{
    Context, Error, FULL_ACCESS, Guest, Memory, Placement, QpConfig, datagram_transitions,
};

use super::work::{DEPTH, LONGEST_DATAGRAM, MOST_INLINE, MOST_SGES};
use super::{
    Connection, End, EndId, GuestId, MEMORY_BYTES, Machine, Model, Objects, Op, Program, Receives,
    SOURCE_BYTES, SOURCES, Stage,
};
use crate::cluster::{Transport, VmId};
use crate::dice::Dice;
use crate::trace::trace;

pub const QKEY: u32 = 0x1234;
/// The same in every network.
pub const GROUP: Gid = Gid(Ipv6Addr::new(0xff0e, 0, 0, 0, 0, 0, 0, 1).octets());
const RIGHTS: Access = FULL_ACCESS
    .union(Access::MW_BIND)
    .union(Access::FLUSH_GLOBAL);
/// More than a slice on any path.
const LONGEST_SEND: usize = 70 << 10;
const MOST_ENDS: usize = 10;

pub fn gid(number: usize) -> Gid {
    Gid(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number as u16 + 1).octets())
}

impl Model {
    /// A VM whose guest has loaded its driver.
    pub fn start_vm(&self, host: usize, network: &'static str) -> Result<(VmId, Guest)> {
        let (memory, mut cluster) = (Memory::new(64 << 20)?, self.cluster.lock());
        let vm = cluster.add_vm(host, network);
        cluster.set_ram(vm, memory.ram());
        cluster.resume(vm);
        drop(cluster);
        Ok((vm, Guest::new(memory, self.transport(vm))?))
    }

    pub fn transport(&self, vm: VmId) -> Transport {
        let cluster = self.cluster.clone();
        Transport { cluster, vm }
    }

    /// Each network has the same addresses.
    pub fn add_guest(&mut self, host: usize, network: &'static str) -> Result<()> {
        let (id, (vm, mut guest)) = (self.machines.len(), self.start_vm(host, network)?);
        trace!("guest {id} of network {network} is vm{vm} on host {host}");
        let placement = match self.random.one_in(3) {
            true => Placement::Scattered,
            false => Placement::Adjacent,
        };
        let memory = guest.alloc(MEMORY_BYTES, placement)?;
        guest.write(&memory, 0, &SOURCES[id * SOURCE_BYTES..][..SOURCE_BYTES])?;
        let neighbours = self.machines.iter().filter(|it| it.network == network);
        self.machines.push(Machine {
            guest,
            vm,
            network,
            gid: gid(neighbours.count()),
            hosts: 1 << host,
            is_busy: false,
            program: Program::default(),
            memory,
            used: SOURCE_BYTES,
            life: 0,
            polled: Instant::now(),
        });
        self.make_objects(id)
    }

    /// The guests of its network, itself among them.
    pub fn neighbours(&self, guest: GuestId) -> Vec<GuestId> {
        let network = self.machines[guest].network;
        let all = 0..self.machines.len();
        Vec::from_iter(all.filter(|&other| self.machines[other].network == network))
    }

    /// The guest no longer has what its peers know of it.
    fn begin_new_life(&mut self, guest: GuestId, reason: &'static str) {
        self.machines[guest].life += 1;
        for connection in &mut self.connections {
            if connection.kind.is_connected() && connection.guests.contains(&guest) {
                connection.excuse.get_or_insert(reason);
            }
        }
    }

    pub fn forget_objects(&mut self, guest: GuestId) {
        self.begin_new_life(guest, "a guest has lost its objects");
        let program = &mut self.machines[guest].program;
        *program = Program {
            closed_areas: std::mem::take(&mut program.closed_areas),
            ..Program::default()
        };
    }

    /// The guest's RAM is that of a snapshot, in which it had this `program`.
    pub fn revert(&mut self, guest: GuestId, program: Program) {
        self.begin_new_life(guest, "a guest is back from a snapshot");
        // What has failed since is under way again.
        for &id in program.ends.values().flat_map(|end| &end.sends) {
            if let Op::Write(area) = self.requests[id].op
                && (!self.areas[area].is_revoked || self.areas[area].guest == guest)
            {
                self.closing_areas.retain(|&(_, other)| other != area);
                let closed = &mut self.machines[self.areas[area].guest].program.closed_areas;
                closed.retain(|&other, was_whole| other != area || *was_whole);
            }
        }
        self.machines[guest].program = program;
    }

    pub fn reboot(&mut self, guest: GuestId) -> Result<()> {
        trace!("guest {guest} loads its driver again");
        self.forget_objects(guest);
        self.machines[guest].guest.load_driver()?;
        for area in 0..self.areas.len() {
            if self.areas[area].guest == guest {
                self.revoke_area(area)?;
            }
        }
        self.make_objects(guest)
    }

    fn make_objects(&mut self, id: GuestId) -> Result<()> {
        let Machine {
            guest,
            gid,
            memory,
            vm,
            ..
        } = &mut self.machines[id];
        guest.bind_gid(0, *gid)?;
        let context = match self.random.bool() {
            true => Context::KERNEL,
            false => guest.create_context()?,
        };
        let (pd, cq) = (guest.create_pd(context)?, guest.create_cq(context, 512)?);
        let objects = Objects {
            pd,
            cqs: match self.random.bool() {
                true => [cq; 2],
                false => [cq, guest.create_cq(context, 512)?],
            },
            srq: guest.create_srq(pd, 8, MOST_SGES as u32)?,
            mr: guest.register(pd, memory, RIGHTS)?,
            counts: Default::default(),
        };
        let mut cluster = self.cluster.lock();
        let host = cluster.vms[*vm].host;
        cluster.history.note_news(host);
        drop(cluster);
        let counts = self.count_objects(id)?;
        self.machines[id].program.objects = Some(Objects { counts, ..objects });
        let has_room = self.has_room(id, 3 * LONGEST_SEND);
        self.machines[id].program.shared_receives =
            self.new_receives(id, 3 * usize::from(has_room), LONGEST_SEND)?;
        let connection = self.new_connection(QpType::UD, [id; 2], LONGEST_DATAGRAM + GRH_SIZE);
        self.open_for_datagrams(EndId(connection, 0), QKEY)?;
        if context == Context::KERNEL {
            let connection = self.new_connection(QpType::GSI, [id; 2], 256 + GRH_SIZE);
            self.open_for_datagrams(EndId(connection, 0), GSI_QKEY)?;
        }
        Ok(())
    }

    fn count_objects(&mut self, guest: GuestId) -> Result<(ObjectCounts, u64)> {
        let vm = self.machines[guest].vm;
        let status = self.cluster.lock().with_device(vm, |it| it.status());
        let status = status.ok_or(Error::Disconnected)?;
        Ok((status.objects, status.registered_bytes))
    }

    /// All of its connections have been closed.
    pub fn check_for_leaks(&mut self, guest: GuestId) -> Result<()> {
        let (now, then) = (self.count_objects(guest)?, self.objects(guest).counts);
        ensure!(now == then, "guest {guest} has {now:?}, and had {then:?}");
        Ok(())
    }

    fn new_receives(&mut self, guest: GuestId, count: usize, len: usize) -> Result<Receives> {
        let mut receives = Receives::default();
        for _ in 0..count {
            let area = self.new_area(guest, len);
            self.close_area(area)?;
            receives.idle.push(area);
        }
        Ok(receives)
    }

    fn new_connection(&mut self, kind: QpType, guests: [GuestId; 2], longest_send: usize) -> usize {
        let connection = Connection {
            kind,
            guests,
            mrs: guests.map(|guest| self.objects(guest).mr),
            patience: Duration::ZERO,
            longest_send,
            excuse: None,
            messages: Default::default(),
            words: [guests[1], guests[0]].map(|guest| self.new_area(guest, 8)),
            values: Default::default(),
        };
        self.connections.push(connection);
        self.connections.len() - 1
    }

    fn create_end(&mut self, id: EndId, shares_receives: bool) -> Result<()> {
        let (guest, longest_send) = (self.guest_of(id), self.connections[id.0].longest_send);
        let Objects { pd, cqs, srq, .. } = self.objects(guest);
        let config = QpConfig::new(self.kind(id), cqs[0]).receiving_on(cqs[1]);
        let mut config =
            (config.depth(DEPTH as u32).sges(MOST_SGES as u32)).inline(MOST_INLINE as u32);
        config.srq = shares_receives.then_some(srq);
        let count = if longest_send == LONGEST_SEND { 2 } else { 8 };
        let receives = (!shares_receives).then(|| self.new_receives(guest, count, longest_send));
        let end = End {
            qp: self.machines[guest].guest.create_qp(pd, &config)?,
            stage: Stage::Opening,
            sends: Default::default(),
            receives: receives.transpose()?,
            progressed: Instant::now(),
            last_sent: None,
            last_received: None,
            word: 0,
            leases: Vec::new(),
            has_failed: false,
            has_failed_a_send: false,
            has_given_up: false,
            has_reached_last_wqe: false,
        };
        self.machines[guest].program.ends.insert(id, end);
        Ok(())
    }

    fn open_for_datagrams(&mut self, id: EndId, qkey: u32) -> Result<()> {
        self.create_end(id, false)?;
        let (qp, kind) = (self.end(id).qp, self.kind(id));
        let guest = &mut self.machine_of(id).guest;
        guest.apply(qp, &datagram_transitions(kind, qkey))?;
        if kind == QpType::UD {
            guest.attach_to_group(qp, GROUP)?;
        }
        self.end(id).stage = Stage::Open;
        Ok(())
    }

    pub fn connect_at_random(&mut self, guest: GuestId) -> Result<()> {
        let peer = (self.random.pick(self.neighbours(guest))).context("it is its own neighbour")?;
        let can_connect = |guest| {
            self.is_served(guest)
                && self.ends(guest).len() < MOST_ENDS
                && self.has_room(guest, 32 << 10)
        };
        if can_connect(guest) && can_connect(peer) {
            let kind = if self.random.one_in(5) {
                QpType::UC
            } else {
                QpType::RC
            };
            self.connect(kind, [guest, peer])?;
        }
        Ok(())
    }

    /// Returns the end of the first guest.
    pub fn connect(&mut self, kind: QpType, guests: [GuestId; 2]) -> Result<EndId> {
        let has_room = guests.iter().all(|&it| self.has_room(it, 8 * LONGEST_SEND));
        let is_long = has_room && self.random.one_in(3);
        let number = self.new_connection(kind, guests, if is_long { LONGEST_SEND } else { 1500 });
        let (ends, timeout) = (
            [0, 1].map(|side| EndId(number, side)),
            [14, 14, 16, 18][self.random.usize(..4)],
        );
        self.connections[number].patience = 8 * Duration::from_nanos(4096 << timeout);
        trace!(
            "connection {number} is {kind:?}, between guests {guests:?}, with timeout {timeout}"
        );
        for id in ends {
            let shared = &self.machine_of(id).program.shared_receives;
            let can_share = kind == QpType::RC && shared.idle.len() + shared.posted.len() > 0;
            let shares = can_share && self.random.one_in(3);
            self.create_end(id, shares)?;
        }
        // Sequence numbers go round in some runs.
        let psn = 0xff_ffff - self.random.magnitude(0..=0xff_ffff) as u32;
        let mtu = [Mtu::BYTES_256, Mtu::BYTES_1024, Mtu::BYTES_4096][self.random.usize(..3)];
        for id in ends {
            let (peer_gid, peer_qp) = (self.machine_of(id.other()).gid, self.end(id.other()).qp);
            let connection = pvrdma_driver::Connection {
                psn,
                mtu,
                timeout,
                access: RIGHTS - Access::MW_BIND,
                ..pvrdma_driver::Connection::to(peer_gid, peer_qp.number)
            };
            let transitions = match kind {
                QpType::RC => connection.transitions(),
                _ => connection.unreliable_transitions(),
            };
            let qp = self.end(id).qp;
            self.machine_of(id).guest.apply(qp, &transitions)?;
        }
        ends.into_iter()
            .for_each(|id| self.end(id).stage = Stage::Open);
        Ok(ends[0])
    }

    /// Takes the next step towards the end of a QP: has it flushed, and once that is over destroys it.
    pub fn close(&mut self, id: EndId) -> Result<()> {
        let End { qp, stage, .. } = *self.end(id);
        if stage != Stage::Closing {
            trace!("{id:?} is flushed");
            self.excuse(id, "a guest has closed it");
            self.end(id).stage = Stage::Closing;
            return Ok(self.machine_of(id).guest.set_qp_state(qp, QpState::ERR)?);
        }
        let end = self.end(id);
        let has_receives =
            (end.receives.as_ref()).map_or(!end.has_reached_last_wqe, |own| !own.posted.is_empty());
        if end.sends.is_empty() && !has_receives {
            trace!("{id:?} is destroyed");
            self.destroy_leases(id)?;
            self.machine_of(id).guest.destroy_qp(qp)?;
            self.machine_of(id).program.ends.remove(&id);
            self.close_area(self.connections[id.0].words[1 - id.1])?;
        }
        Ok(())
    }

    /// Most of those that are closed have failed.
    pub fn close_at_random(&mut self, guest: GuestId) -> Result<()> {
        for id in self.ends(guest) {
            let has_excuse = self.connections[id.0].excuse.is_some();
            let end = self.end(id);
            let odds = match (end.has_failed || end.stage != Stage::Open, has_excuse) {
                (true, _) => 2,
                (false, true) => 8,
                (false, false) => 40,
            };
            if self.kind(id).is_connected() && self.random.one_in(odds) {
                self.close(id)?;
            }
        }
        Ok(())
    }
}
