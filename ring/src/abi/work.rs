//! Work queue entries.

use zerocopy::{FromBytes, IntoBytes};

use super::Gid;

wire_enum! {
    Opcode(u32) {
        WRITE = 0, WRITE_WITH_IMM = 1, SEND = 2, SEND_WITH_IMM = 3, READ = 4, COMPARE_SWAP = 5,
        FETCH_ADD = 6, SEND_WITH_INV = 8, LOCAL_INV = 10, FAST_REGISTER = 11, BIND_WINDOW = 14,
        FLUSH = 0x20, ATOMIC_WRITE = 0x21,
    }
}

impl Opcode {
    /// libibverbs' own number for a send with invalidate, which the stock provider hands on
    /// untranslated, and without the key.
    pub const STOCK_USER_SEND_WITH_INV: Self = Self(9);
}

wire_flags! {
    SendFlags(u32) { FENCE = 0, SIGNALLED = 1, SOLICITED = 2, INLINE = 3, }
}

wire_flags! {
    FlushFlags(u32) { GLOBAL = 0, PERSISTENT = 1, WHOLE_MR = 2, }
}

wire_structs! {
    Sge(16) {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    /// The start of a receive WQE. SGEs follow.
    RecvHeader(16) {
        wr_id: u64,
        num_sge: u32,
        /// Meaningless outside fast rings.
        stamp: u32,
    }

    /// The start of a send WQE. SGEs or inline bytes follow.
    SendHeader(80) {
        wr_id: u64,
        num_sge: u32,
        /// Meaningless outside fast rings.
        stamp: u32,
        opcode: Opcode,
        send_flags: SendFlags,
        /// Immediate data as it travels (big-endian), or the key to invalidate.
        immediate: u32,
        reserved: u32,
        operands: Operands,
    }

    /// The part of a send WQE whose layout depends on the opcode and the QP type.
    Operands(48) {
        words: [u64; 6],
    }

    RdmaOperands(16) {
        remote_addr: u64,
        rkey: u32,
        reserved: u32,
    }

    AtomicOperands(32) {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
        reserved: u32,
    }

    FastRegisterOperands(40) {
        iova_start: u64,
        pl_pdir_dma: u64,
        page_shift: u32,
        page_list_len: u32,
        length: u32,
        access_flags: super::Access,
        rkey: u32,
        reserved: u32,
    }

    BindOperands(32) {
        address: u64,
        length: u64,
        /// The window's name, with its next tag.
        rkey: u32,
        mr_key: u32,
        access_flags: super::Access,
        reserved: u32,
    }

    FlushOperands(24) {
        remote_addr: u64,
        rkey: u32,
        length: u32,
        flags: FlushFlags,
        reserved: u32,
    }

    DatagramOperands(48) {
        remote_qpn: u32,
        remote_qkey: u32,
        address: AddressVector,
    }

    AddressVector(40) {
        /// The PD's handle, with the port in the top byte.
        port_pd: u32,
        /// The traffic class shifted left by 20, plus the flow label.
        class_and_flow: u32,
        dgid: Gid,
        src_path_bits: u8,
        gid_index: u8,
        stat_rate: u8,
        hop_limit: u8,
        dmac: [u8; 6],
        reserved: [u8; 6],
    }
}

impl Operands {
    /// Reads the operands as one of the `…Operands` layouts.
    #[inline]
    pub fn get<T: FromBytes>(&self) -> T {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        match T::read_from_prefix(self.as_bytes()) {
            Ok((layout, _)) => layout,
            Err(_) => unreachable!("the size is checked at compile time"),
        }
    }

    #[inline]
    pub fn new<T: IntoBytes + zerocopy::Immutable>(layout: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        let mut operands = Self::default();
        operands.as_mut_bytes()[..size_of::<T>()].copy_from_slice(layout.as_bytes());
        operands
    }
}
