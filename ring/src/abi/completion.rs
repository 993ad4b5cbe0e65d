//! Completions and asynchronous events.

wire_enum! {
    Status(u32) {
        SUCCESS = 0, LOCAL_LENGTH = 1, LOCAL_QP_OPERATION = 2, LOCAL_PROTECTION = 4, FLUSHED = 5,
        MEMORY_BIND = 6, BAD_RESPONSE = 7, LOCAL_ACCESS = 8, REMOTE_INVALID_REQUEST = 9,
        REMOTE_ACCESS = 10, REMOTE_OPERATION = 11, RETRIES_EXCEEDED = 12,
        RNR_RETRIES_EXCEEDED = 13, FATAL = 19, GENERAL = 21,
    }
}

wire_enum! {
    CqeOpcode(u32) {
        SEND = 0, WRITE = 1, READ = 2, COMPARE_SWAP = 3, FETCH_ADD = 4, BIND_WINDOW = 5,
        LOCAL_INV = 7, FAST_REGISTER = 8, FLUSH = 0x20, ATOMIC_WRITE = 0x21,
        RECV = 128, RECV_WRITE_WITH_IMM = 129,
    }
}

wire_flags! {
    CqeFlags(u32) { GRH = 0, IMMEDIATE = 1, INVALIDATE = 2, VLAN = 5, NETWORK_HEADER_TYPE = 6, }
}

impl CqeFlags {
    /// libibverbs' own bit for an invalidation, which the stock provider hands on untranslated.
    pub const STOCK_USER_INVALIDATE: Self = Self(1 << 3);
}

wire_enum! {
    NetworkHeader(u8) { ROCE_V1 = 0, IPV4 = 1, IPV6 = 2, }
}

wire_enum! {
    EventType(u32) {
        CQ_ERROR = 0, QP_FATAL = 1, QP_REQUEST_ERROR = 2, QP_ACCESS_ERROR = 3,
        COMMUNICATION_ESTABLISHED = 4, SQ_DRAINED = 5, DEVICE_FATAL = 8, PORT_ACTIVE = 9,
        PORT_ERROR = 10, SRQ_ERROR = 14, SRQ_LIMIT_REACHED = 15, LAST_WQE_REACHED = 16,
        GID_CHANGE = 18, CQ_NOTIFICATION = 0x100,
    }
}

/// The bytes of network header that start every datagram's receive buffer.
pub const GRH_SIZE: usize = 40;

wire_structs! {
    Cqe(64) {
        wr_id: u64,
        qp_handle: u32,
        /// Zero outside fast rings, where the handle takes all 64 bits.
        qp_number: u32,
        opcode: CqeOpcode,
        status: Status,
        byte_len: u32,
        /// Immediate data as it travels (big-endian), or the key that was invalidated.
        immediate: u32,
        src_qp: u32,
        wc_flags: CqeFlags,
        vendor_err: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
        port_num: u8,
        smac: [u8; 6],
        network_hdr_type: NetworkHeader,
        /// Zero outside fast rings.
        vlan_id: u16,
        /// Zero outside fast rings.
        stamp: u32,
    }

    #[derive(Hash)]
    Event(8) {
        kind: EventType,
        /// The handle of the object concerned, or the port number.
        info: u32,
    }
}
