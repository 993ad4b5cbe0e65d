//! Handles to the device's objects. All fields are public, so that tests can forge them.

use pvrdma_ring::abi::{
    Access, AddressVector, BindOperands, Gid, KERNEL_CONTEXT, PORT, QpSizes, QpType, Sge,
};

use crate::{Buffer, Remote};

/// Every right that an ordinary memory region can have.
pub const FULL_ACCESS: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_ATOMIC);

/// A guest process, or the guest's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    pub handle: u32,
    /// The index of its page in the stock device's doorbell BAR.
    pub doorbell_page: u32,
}

impl Context {
    pub const KERNEL: Self = Self {
        handle: KERNEL_CONTEXT,
        doorbell_page: 0,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pd {
    pub handle: u32,
    pub context: Context,
}

impl Pd {
    /// What an address handle holds: the way to `gid`, from the GID at index 0.
    pub fn address_of(self, gid: Gid) -> AddressVector {
        AddressVector {
            port_pd: u32::from(PORT) << 24 | self.handle,
            dgid: gid,
            src_path_bits: 0x80,
            hop_limit: 64,
            ..Default::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mr {
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
    /// The address of its first byte. It is 0 in a DMA MR, whose offsets are physical addresses.
    pub address: u64,
}

impl Mr {
    #[inline]
    pub fn sge(&self, offset: usize, length: usize) -> Sge {
        Sge {
            addr: self.address + offset as u64,
            length: length as u32,
            lkey: self.lkey,
        }
    }

    #[inline]
    pub fn remote(&self, offset: usize) -> Remote {
        Remote {
            address: self.address + offset as u64,
            rkey: self.rkey,
        }
    }
}

/// A memory window, with the key and the address of its latest binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window(pub Mr);

impl Window {
    /// Gives it its next key and `range` of `mr`, to take effect by a
    /// [`SendWr::bind`](crate::SendWr::bind) of the result.
    pub fn aim_at(&mut self, mr: Mr, range: std::ops::Range<u64>, access: Access) -> BindOperands {
        let (window, address) = (&mut self.0, mr.address + range.start);
        window.rkey = window.rkey & !0xff | window.rkey.wrapping_add(1) & 0xff;
        window.address = match access.contains(Access::ZERO_BASED) {
            true => 0,
            false => address,
        };
        BindOperands {
            address,
            length: range.end - range.start,
            rkey: window.rkey,
            mr_key: mr.lkey,
            access_flags: access,
            reserved: 0,
        }
    }

    pub fn remote(&self, offset: usize) -> Remote {
        self.0.remote(offset)
    }
}

/// A memory region that work requests give pages to.
#[derive(Clone, Debug)]
pub struct FastMr {
    /// The keys and the address of the latest registration.
    pub mr: Mr,
    /// A page directory and its one table, which each registration overwrites.
    pub directory: Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cq {
    pub handle: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Srq {
    pub handle: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Qp {
    pub handle: u32,
    pub number: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    pub kind: QpType,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub srq: Option<Srq>,
    /// Depths are rounded up to powers of two.
    pub sizes: QpSizes,
    pub signal_all: bool,
}

impl QpConfig {
    /// 128 requests of one SGE each way, completing on `cq`.
    pub fn new(kind: QpType, cq: Cq) -> Self {
        Self {
            kind,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            sizes: QpSizes {
                max_send_wr: 128,
                max_recv_wr: 128,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            signal_all: false,
        }
    }

    pub fn rc(cq: Cq) -> Self {
        Self::new(QpType::RC, cq)
    }

    pub fn ud(cq: Cq) -> Self {
        Self::new(QpType::UD, cq)
    }

    pub fn depth(mut self, requests: u32) -> Self {
        self.sizes.max_send_wr = requests;
        self.sizes.max_recv_wr = requests;
        self
    }

    pub fn sges(mut self, count: u32) -> Self {
        self.sizes.max_send_sge = count;
        self.sizes.max_recv_sge = count;
        self
    }

    pub fn inline(mut self, bytes: u32) -> Self {
        self.sizes.max_inline_data = bytes;
        self
    }

    pub fn receiving_on(mut self, cq: Cq) -> Self {
        self.recv_cq = cq;
        self
    }

    pub fn sharing(mut self, srq: Srq) -> Self {
        self.srq = Some(srq);
        self
    }
}
