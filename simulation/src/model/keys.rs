//! Keys that a guest lends to its peer for one write, and takes back at any time.

use anyhow::Result;
use pvrdma_driver::abi::command::MrKind;
use pvrdma_driver::abi::{Access, CqeOpcode, QpType};
use pvrdma_driver::{Context, Mr, Placement, Region, Remote, SendWr};

use super::areas::AreaId;
use super::{EndId, Model, Objects, Op, Stage};
use crate::dice::Dice;
use crate::trace::trace;

const RIGHTS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Granting,
    Live,
    Invalidating,
    Dead,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lease {
    area: AreaId,
    /// It may be a fast MR or a window. There is none once it is deregistered.
    mr: Option<Mr>,
    remote: Remote,
    can_be_invalidated: bool,
    /// The memory that was plugged for it, until that is unplugged.
    region: Option<Region>,
    state: State,
    is_used: bool,
}

impl Model {
    /// Whether leases may come and go on this connection.
    fn is_lending(&mut self, id: EndId) -> bool {
        let is_open =
            [id, id.other()].map(|id| self.find_end(id).is_some_and(|it| it.stage == Stage::Open));
        self.kind(id) == QpType::RC
            && self.connections[id.0].excuse.is_none()
            && is_open == [true; 2]
    }

    /// The guest of `id` makes a key for a new area.
    pub fn lend(&mut self, id: EndId, may_plug: bool) -> Result<()> {
        let (owner, len) = (self.guest_of(id), self.random.magnitude(16..=100 << 10));
        if !self.is_lending(id) || !self.can_post(id) || !self.has_room(owner, len) {
            return Ok(());
        }
        let (area, mut region) = (self.new_area(owner, len), None);
        let Objects { pd, mr: whole, .. } = self.objects(owner);
        let machine = &mut self.machines[owner];
        if may_plug && !machine.is_busy && self.random.one_in(3) {
            let guest = &mut machine.guest;
            let plugged = region.insert(guest.plug(256 << 10)?);
            let buffer = (guest.memory()).alloc_in(*plugged, len, Placement::Scattered)?;
            self.cluster.lock().set_ram(machine.vm, guest.ram());
            (self.areas[area].plugged, self.areas[area].range) = (Some(buffer), 0..len);
        }
        let (buffer, range) = (self.buffer_of(area).clone(), self.areas[area].range.clone());
        let guest = &mut self.machines[owner].guest;
        let (mr, grant) = match self.random.u8(..3) {
            0 if region.is_none() => {
                let mut window = guest.create_window(pd, MrKind::WINDOW_2)?;
                let range = range.start as u64..range.end as u64;
                let bind = SendWr::bind(window.aim_at(whole, range, Access::REMOTE_WRITE));
                (window.0, Some((CqeOpcode::BIND_WINDOW, bind)))
            }
            1 if region.is_none() && pd.context == Context::KERNEL => {
                let mut fast = guest.create_fast_mr(pd, 32)?;
                let operands = guest.map_fast_mr(&mut fast, &buffer, range, RIGHTS)?;
                (
                    fast.mr,
                    Some((CqeOpcode::FAST_REGISTER, SendWr::fast_register(operands))),
                )
            }
            _ => (guest.register_range(pd, &buffer, range, RIGHTS)?, None),
        };
        trace!(
            "{id:?} lends area {area} under key {:#x}, in {region:?}",
            mr.rkey
        );
        self.end(id).leases.push(Lease {
            area,
            mr: Some(mr),
            remote: mr.remote(0),
            can_be_invalidated: grant.is_some(),
            region,
            state: grant.map_or(State::Live, |_| State::Granting),
            is_used: false,
        });
        grant.map_or(Ok(()), |(opcode, request)| {
            self.post(
                id,
                Op::Grant {
                    opcode,
                    key: mr.rkey,
                },
                0..0,
                request,
            )
        })
    }

    fn pick_lease(&mut self, owner: EndId, fits: impl Fn(&Lease) -> bool) -> Option<&mut Lease> {
        let leases = self
            .is_lending(owner)
            .then(|| self.end(owner).leases.clone())?;
        let index = (self.random).pick((0..leases.len()).filter(|&index| fits(&leases[index])))?;
        Some(&mut self.end(owner).leases[index])
    }

    /// A key that the peer of `id` has lent it. Now and then it is one that was taken back.
    pub(super) fn borrow(&mut self, id: EndId) -> Option<(AreaId, Remote)> {
        let is_careless = self.random.one_in(4);
        let lease = self.pick_lease(id.other(), |lease| {
            let is_granted = lease.state != State::Granting;
            !lease.is_used && is_granted && (is_careless || lease.state == State::Live)
        })?;
        lease.is_used = true;
        let Lease {
            area,
            remote,
            state,
            ..
        } = *lease;
        if state != State::Live {
            self.excuse(id, "it has used a key that was taken back");
        }
        Some((area, remote))
    }

    /// A key that `id` can invalidate at its peer.
    pub(super) fn give_back(&mut self, id: EndId) -> Option<u32> {
        let lease = self.pick_lease(id.other(), |it| {
            it.can_be_invalidated && it.state == State::Live
        })?;
        lease.state = State::Invalidating;
        Some(lease.remote.rkey)
    }

    /// The guest of `id` takes a key back, in one of the ways that the key allows.
    pub fn revoke(&mut self, id: EndId) -> Result<()> {
        let (can_post, is_busy) = (self.can_post(id), self.machine_of(id).is_busy);
        let invalidates = can_post && self.random.bool();
        let is_revocable =
            |it: &Lease| it.state == State::Live || (it.state == State::Dead && it.mr.is_some());
        let Some(lease) = self.pick_lease(id, is_revocable) else {
            return Ok(());
        };
        let (was_live, key) = (lease.state == State::Live, lease.remote.rkey);
        let invalidates = invalidates && was_live && lease.can_be_invalidated;
        lease.state = State::Invalidating;
        let (area, region) = (lease.area, lease.region.take_if(|_| was_live && !is_busy));
        let mr = lease.mr.take_if(|_| !invalidates && region.is_none());
        let peers_sends = self.end(id.other()).sends.clone();
        if (peers_sends.iter()).any(|&send| self.requests[send].op == Op::Write(area)) {
            self.excuse(id, "a key was taken back from a write under way");
        }
        trace!("{id:?} takes key {key:#x} back; unplugs {region:?}");
        match (region, mr) {
            (Some(region), _) => self.unplug(id, area, region)?,
            (_, Some(mr)) => self.machine_of(id).guest.deregister(mr)?,
            _ => {
                return self.post(
                    id,
                    Op::Invalidate { key },
                    0..0,
                    SendWr::local_invalidate(key),
                );
            }
        }
        self.note_dead_key(id, key)
    }

    fn unplug(&mut self, id: EndId, area: AreaId, region: Region) -> Result<()> {
        self.revoke_area(area)?;
        let (owner, buffer) = (self.guest_of(id), self.buffer_of(area).clone());
        let (machine, mut cluster) = (&mut self.machines[owner], self.cluster.lock());
        self.unplugged.push((machine.guest.unplug(region)?, buffer));
        cluster.vms[machine.vm].flaw = Some("an MR may have lost its memory");
        cluster.set_ram(machine.vm, machine.guest.ram());
        Ok(())
    }

    fn lease(&mut self, id: EndId, key: u32) -> Option<&mut Lease> {
        (self.end(id).leases.iter_mut()).find(|lease| lease.remote.rkey == key)
    }

    pub(super) fn note_live_key(&mut self, id: EndId, key: u32) {
        if let Some(lease) = self.lease(id, key) {
            lease.state = State::Live;
        }
    }

    pub(super) fn note_dead_key(&mut self, id: EndId, key: u32) -> Result<()> {
        if let Some(lease) = self.lease(id, key) {
            lease.state = State::Dead;
            let area = lease.area;
            self.revoke_area(area)?;
        }
        Ok(())
    }

    pub(super) fn destroy_leases(&mut self, id: EndId) -> Result<()> {
        while let Some(lease) = self.end(id).leases.pop() {
            if let Some(mr) = lease.mr {
                self.machine_of(id).guest.deregister(mr)?;
            }
            self.revoke_area(lease.area)?;
        }
        Ok(())
    }
}
