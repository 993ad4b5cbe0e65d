//! The set-up that nearly every user of a guest starts with.

use std::net::{IpAddr, Ipv4Addr};

use pvrdma_ring::abi::Gid;

use crate::{
    Buffer, Connection, Context, Cq, FULL_ACCESS, Guest, Mr, Pd, Placement, Qp, QpConfig, Result,
};

/// A guest with an address, and a process in it that has a PD and a CQ.
pub struct Node {
    pub guest: Guest,
    pub gid: Gid,
    pub context: Context,
    pub pd: Pd,
    pub cq: Cq,
    cq_entries: u32,
}

impl Node {
    pub const CQ_ENTRIES: u32 = 4096;

    pub fn new(guest: Guest, gid: Gid) -> Result<Self> {
        Self::with_cq_of(guest, gid, Self::CQ_ENTRIES)
    }

    pub fn with_cq_of(mut guest: Guest, gid: Gid, cq_entries: u32) -> Result<Self> {
        let (context, pd, cq) = open(&mut guest, gid, cq_entries)?;
        Ok(Self {
            guest,
            gid,
            context,
            pd,
            cq,
            cq_entries,
        })
    }

    /// Sets up again after the driver was reloaded.
    pub fn reopen(&mut self) -> Result<()> {
        (self.context, self.pd, self.cq) = open(&mut self.guest, self.gid, self.cq_entries)?;
        Ok(())
    }

    /// Zeroed pages, registered with every right.
    pub fn registered(&mut self, len: usize, placement: Placement) -> Result<(Buffer, Mr)> {
        let buffer = self.guest.alloc(len, placement)?;
        let mr = self.guest.register(self.pd, &buffer, FULL_ACCESS)?;
        Ok((buffer, mr))
    }

    /// Connects a new RC QP here to a new one at `peer`. `adjust` changes their configuration.
    pub fn pair_with(
        &mut self,
        peer: &mut Self,
        adjust: impl Fn(QpConfig) -> QpConfig,
    ) -> Result<(Qp, Qp)> {
        let create = |node: &mut Self| {
            let config = adjust(QpConfig::rc(node.cq));
            node.guest.create_qp(node.pd, &config)
        };
        let (ours, theirs) = (create(self)?, create(peer)?);
        let outward = Connection::to(peer.gid, theirs.number);
        let inward = Connection::to(self.gid, ours.number);
        self.guest.connect_qp(ours, &outward)?;
        peer.guest.connect_qp(theirs, &inward)?;
        Ok((ours, theirs))
    }
}

fn open(guest: &mut Guest, gid: Gid, cq_entries: u32) -> Result<(Context, Pd, Cq)> {
    guest.bind_gid(0, gid)?;
    let context = guest.create_context()?;
    let pd = guest.create_pd(context)?;
    Ok((context, pd, guest.create_cq(context, cq_entries)?))
}

/// A GID for guest number `index`, from the IPv4 range that is set aside for tests.
pub fn numbered_gid(index: usize) -> Gid {
    let first = Ipv4Addr::new(198, 18, 0, 1).to_bits();
    IpAddr::from(Ipv4Addr::from_bits(first + index as u32)).into()
}

/// Bytes that depend on `seed` and never repeat, so that a misplaced piece shows.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut bytes = Vec::with_capacity(len + 8);
    let mut state = seed.wrapping_mul(ODD) ^ ODD;
    while bytes.len() < len {
        state = state.wrapping_add(ODD);
        let mixed = (state ^ state >> 29).wrapping_mul(ODD);
        bytes.extend_from_slice(&(mixed ^ mixed >> 32).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}
