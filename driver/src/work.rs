//! Work requests. Their headers are the WQEs' own and are posted unchecked, so a test makes a
//! malformed WQE by changing one.

use pvrdma_ring::abi::{
    AddressVector, AtomicOperands, BindOperands, DatagramOperands, FastRegisterOperands,
    FlushFlags, FlushOperands, Opcode, Operands, RdmaOperands, RecvHeader, SendFlags, SendHeader,
    Sge,
};
use zerocopy::IntoBytes;

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// What follows a WQE's header.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    One(Sge),
    List(&'a [Sge]),
    Inline(&'a [u8]),
}

impl Payload<'_> {
    pub const EMPTY: Self = Self::List(&[]);

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::One(sge) => sge.as_bytes(),
            Self::List(sges) => sges.as_bytes(),
            Self::Inline(bytes) => bytes,
        }
    }

    #[inline]
    fn num_sge(&self) -> u32 {
        match self {
            Self::One(_) => 1,
            Self::List(sges) => sges.len() as u32,
            Self::Inline(bytes) => bytes.len() as u32,
        }
    }
}

impl From<Sge> for Payload<'_> {
    #[inline]
    fn from(sge: Sge) -> Self {
        Self::One(sge)
    }
}

impl<'a> From<&'a [Sge]> for Payload<'a> {
    #[inline]
    fn from(sges: &'a [Sge]) -> Self {
        Self::List(sges)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RecvWr<'a> {
    pub header: RecvHeader,
    pub payload: Payload<'a>,
}

impl<'a> RecvWr<'a> {
    #[inline]
    pub fn new(into: impl Into<Payload<'a>>) -> Self {
        let payload = into.into();
        let header = RecvHeader {
            num_sge: payload.num_sge(),
            ..Default::default()
        };
        Self { header, payload }
    }

    #[inline]
    pub fn id(mut self, wr_id: u64) -> Self {
        self.header.wr_id = wr_id;
        self
    }
}

/// A request for the send queue. It is signalled unless made [`Self::unsignalled`].
#[derive(Clone, Copy, Debug)]
pub struct SendWr<'a> {
    pub header: SendHeader,
    pub payload: Payload<'a>,
}

impl<'a> SendWr<'a> {
    #[inline]
    pub fn new(opcode: Opcode, payload: Payload<'a>, operands: Operands) -> Self {
        let mut send_flags = SendFlags::SIGNALLED;
        send_flags.set(SendFlags::INLINE, matches!(payload, Payload::Inline(_)));
        let header = SendHeader {
            num_sge: payload.num_sge(),
            opcode,
            send_flags,
            operands,
            ..Default::default()
        };
        Self { header, payload }
    }

    #[inline]
    pub fn send(from: impl Into<Payload<'a>>) -> Self {
        Self::new(Opcode::SEND, from.into(), Operands::default())
    }

    #[inline]
    pub fn write(from: impl Into<Payload<'a>>, to: Remote) -> Self {
        Self::rdma(Opcode::WRITE, from.into(), to)
    }

    #[inline]
    pub fn read(into: impl Into<Payload<'a>>, from: Remote) -> Self {
        Self::rdma(Opcode::READ, into.into(), from)
    }

    #[inline]
    pub fn compare_swap(old: Sge, word: Remote, compare: u64, swap: u64) -> Self {
        Self::atomic(Opcode::COMPARE_SWAP, old, word, compare, swap)
    }

    #[inline]
    pub fn fetch_add(old: Sge, word: Remote, add: u64) -> Self {
        Self::atomic(Opcode::FETCH_ADD, old, word, add, 0)
    }

    pub fn local_invalidate(key: u32) -> Self {
        let mut request = Self::new(Opcode::LOCAL_INV, Payload::EMPTY, Operands::default());
        request.header.immediate = key;
        request
    }

    /// See [`Guest::map_fast_mr`](crate::Guest::map_fast_mr) for the operands.
    pub fn fast_register(operands: FastRegisterOperands) -> Self {
        let operands = Operands::new(operands);
        Self::new(Opcode::FAST_REGISTER, Payload::EMPTY, operands)
    }

    /// See [`Window::aim_at`](crate::Window::aim_at) for the operands.
    pub fn bind(operands: BindOperands) -> Self {
        Self::new(Opcode::BIND_WINDOW, Payload::EMPTY, Operands::new(operands))
    }

    pub fn atomic_write(word: Remote, value: u64) -> Self {
        let operands = AtomicOperands {
            remote_addr: word.address,
            swap: value,
            rkey: word.rkey,
            ..Default::default()
        };
        Self::new(
            Opcode::ATOMIC_WRITE,
            Payload::EMPTY,
            Operands::new(operands),
        )
    }

    pub fn flush(start: Remote, length: u32, flags: FlushFlags) -> Self {
        let operands = FlushOperands {
            remote_addr: start.address,
            rkey: start.rkey,
            length,
            flags,
            reserved: 0,
        };
        Self::new(Opcode::FLUSH, Payload::EMPTY, Operands::new(operands))
    }

    #[inline]
    fn rdma(opcode: Opcode, payload: Payload<'a>, remote: Remote) -> Self {
        let operands = RdmaOperands {
            remote_addr: remote.address,
            rkey: remote.rkey,
            reserved: 0,
        };
        Self::new(opcode, payload, Operands::new(operands))
    }

    #[inline]
    fn atomic(opcode: Opcode, old: Sge, word: Remote, compare_add: u64, swap: u64) -> Self {
        let operands = AtomicOperands {
            remote_addr: word.address,
            compare_add,
            swap,
            rkey: word.rkey,
            reserved: 0,
        };
        Self::new(opcode, old.into(), Operands::new(operands))
    }

    #[inline]
    pub fn id(mut self, wr_id: u64) -> Self {
        self.header.wr_id = wr_id;
        self
    }

    /// Makes a send or a write carry `value`, which the peer's CQE shows unchanged.
    #[inline]
    pub fn with_immediate(mut self, value: u32) -> Self {
        self.header.opcode = match self.header.opcode {
            Opcode::SEND => Opcode::SEND_WITH_IMM,
            Opcode::WRITE => Opcode::WRITE_WITH_IMM,
            other => other,
        };
        self.header.immediate = value;
        self
    }

    /// Makes a send invalidate one of the peer's keys.
    pub fn invalidating(mut self, rkey: u32) -> Self {
        self.header.opcode = Opcode::SEND_WITH_INV;
        self.header.immediate = rkey;
        self
    }

    /// Addresses a datagram. See [`Pd::address_of`](crate::Pd::address_of).
    #[inline]
    pub fn to(mut self, address: AddressVector, remote_qpn: u32, remote_qkey: u32) -> Self {
        self.header.operands = Operands::new(DatagramOperands {
            remote_qpn,
            remote_qkey,
            address,
        });
        self
    }

    #[inline]
    pub fn signalled(mut self, signalled: bool) -> Self {
        self.header.send_flags.set(SendFlags::SIGNALLED, signalled);
        self
    }

    #[inline]
    pub fn unsignalled(self) -> Self {
        self.signalled(false)
    }

    #[inline]
    pub fn fenced(mut self) -> Self {
        self.header.send_flags |= SendFlags::FENCE;
        self
    }

    #[inline]
    pub fn solicited(mut self) -> Self {
        self.header.send_flags |= SendFlags::SOLICITED;
        self
    }
}
