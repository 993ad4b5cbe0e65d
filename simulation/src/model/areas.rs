//! The places that requests may store to. All the rest of a guest's memory must stay as it is.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use pvrdma_driver::Buffer;

use super::{GuestId, MEMORY_BYTES, Model, SOURCE_BYTES, SOURCES};

pub(super) type AreaId = usize;

static ZEROS: [u8; MEMORY_BYTES] = [0; MEMORY_BYTES];

pub(super) struct Area {
    pub guest: GuestId,
    /// Unless it lies in the guest's usual memory.
    pub plugged: Option<Buffer>,
    pub range: Range<usize>,
    /// What is to arrive at its start, within [`SOURCES`].
    pub payload: Range<usize>,
    /// It has a key of its own, which was taken back.
    pub is_revoked: bool,
}

impl Model {
    /// Whether the guest has room for so many more bytes, besides a reserve for the last checks.
    pub fn has_room(&self, guest: GuestId, len: usize) -> bool {
        self.machines[guest].used + len + (256 << 10) <= MEMORY_BYTES
    }

    /// It is open, and some bytes apart from the last.
    pub(super) fn new_area(&mut self, guest: GuestId, len: usize) -> AreaId {
        let used = &mut self.machines[guest].used;
        let misalignment = if len == 8 { 0 } else { self.random.usize(..8) };
        let start = (*used + 1).next_multiple_of(8) + misalignment;
        *used = start + len;
        self.areas.push(Area {
            guest,
            plugged: None,
            range: start..start + len,
            payload: 0..0,
            is_revoked: false,
        });
        self.areas.len() - 1
    }

    pub(super) fn buffer_of(&self, id: AreaId) -> &Buffer {
        let area = &self.areas[id];
        (area.plugged.as_ref()).unwrap_or(&self.machines[area.guest].memory)
    }

    pub(super) fn read_area(&self, id: AreaId, len: usize) -> Result<Vec<u8>> {
        let Area { guest, range, .. } = &self.areas[id];
        ensure!(len <= range.len(), "{len} bytes in an area of {range:?}");
        Ok((self.machines[*guest].guest).read(self.buffer_of(id), range.start, len)?)
    }

    pub(super) fn read_word(&self, id: AreaId) -> Result<u64> {
        let bytes = self.read_area(id, 8)?;
        Ok(u64::from_ne_bytes(std::array::from_fn(|at| bytes[at])))
    }

    pub(super) fn reopen_area(&mut self, id: AreaId) {
        (self.machines[self.areas[id].guest].program.closed_areas).remove(&id);
    }

    /// Its guest clears it, and it must stay so. Returns whether it held its payload.
    pub(super) fn close_area(&mut self, id: AreaId) -> Result<bool> {
        let area = &self.areas[id];
        let machine = &self.machines[area.guest];
        if let Some(&was_whole) = machine.program.closed_areas.get(&id) {
            return Ok(was_whole);
        }
        let is_whole = self.read_area(id, area.payload.len())? == SOURCES[area.payload.clone()];
        let zeros = &ZEROS[..area.range.len()];
        (machine.guest).write(self.buffer_of(id), area.range.start, zeros)?;
        (self.machines[area.guest].program.closed_areas).insert(id, is_whole);
        Ok(is_whole)
    }

    pub(super) fn revoke_area(&mut self, id: AreaId) -> Result<()> {
        self.areas[id].is_revoked = true;
        self.close_area(id).map(drop)
    }

    pub fn close_overdue_areas(&mut self) -> Result<()> {
        let is_due = |&mut (time, _): &mut (Instant, AreaId)| time <= Instant::now();
        for (_, area) in Vec::from_iter(self.closing_areas.extract_if(.., is_due)) {
            self.close_area(area)?;
        }
        Ok(())
    }

    /// Checks that no byte of the guest has changed that no request may change.
    pub fn audit(&self, guest: GuestId) -> Result<()> {
        let machine = &self.machines[guest];
        let is_open = |id: &AreaId| !machine.program.closed_areas.contains_key(id);
        let mut bytes = machine.guest.read(&machine.memory, 0, MEMORY_BYTES)?;
        let (source, own) = (guest * SOURCE_BYTES.., ..SOURCE_BYTES);
        let is_intact = bytes[own] == SOURCES[source][own];
        ensure!(is_intact, "the source of guest {guest} has changed");
        let areas = (self.areas.iter().enumerate())
            .filter(|(_, area)| area.guest == guest && area.plugged.is_none());
        let open = areas.clone().filter(|(id, _)| is_open(id));
        for range in open
            .map(|(_, area)| area.range.clone())
            .chain(std::iter::once(0..SOURCE_BYTES))
        {
            bytes[range.clone()].copy_from_slice(&ZEROS[range]);
        }
        if bytes != ZEROS {
            let at = bytes.iter().position(|&byte| byte != 0).unwrap_or_default();
            let area = areas.clone().find(|(_, area)| area.range.contains(&at));
            let area = area.map(|(id, _)| id);
            bail!("byte {at} of guest {guest} has changed with no right, in area {area:?}");
        }
        for (ram, buffer) in &self.unplugged {
            let mut bytes = vec![0; buffer.len()];
            buffer.read(ram, 0, &mut bytes)?;
            let is_intact = bytes == ZEROS[..bytes.len()];
            ensure!(is_intact, "unplugged memory has changed");
        }
        for (number, connection) in self.connections.iter().enumerate() {
            for (word, values) in connection.words.iter().zip(&connection.values) {
                if self.areas[*word].guest == guest && is_open(word) {
                    let found = self.read_word(*word)?;
                    ensure!(
                        found == 0 || values.iter().any(|&(_, value)| value == found),
                        "the atomics of connection {number} cannot have left {found:#x}"
                    );
                }
            }
        }
        Ok(())
    }
}
