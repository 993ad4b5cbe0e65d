//! Commands. Each is a header followed by a body; the bodies here start at byte 16.

use super::{Access, Gid, GidType, QpAttrMask, QpAttributes, QpSizes, QpType, SrqAttrMask};

/// The longest request.
pub const MAX_REQUEST_SIZE: usize = 184;
/// What a GID has for a VLAN if it is on none.
pub const NO_VLAN: u32 = 0xfff;
/// Room for the longest response.
pub const MAX_RESPONSE_SIZE: usize = 256;

wire_enum! {
    Command(u32) {
        QUERY_PORT = 0, QUERY_PKEY = 1, CREATE_PD = 2, DESTROY_PD = 3, CREATE_MR = 4,
        DESTROY_MR = 5, CREATE_CQ = 6, RESIZE_CQ = 7, DESTROY_CQ = 8, CREATE_QP = 9,
        MODIFY_QP = 10, QUERY_QP = 11, DESTROY_QP = 12, CREATE_UC = 13, DESTROY_UC = 14,
        CREATE_BIND = 15, DESTROY_BIND = 16, CREATE_SRQ = 17, MODIFY_SRQ = 18, QUERY_SRQ = 19,
        DESTROY_SRQ = 20, HELLO = 0x100, GOODBYE = 0x101, HEARTBEAT = 0x102,
        SET_LINK = 0x103, QUERY_COUNTERS = 0x104, KEEP_STATE = 0x110,
        LOAD_MR = 0x120, REREGISTER_MR = 0x121, MOVE_CQ = 0x122, MOVE_SRQ = 0x123,
        ATTACH_TO_GROUP = 0x124, DETACH_FROM_GROUP = 0x125,
    }
}

impl Command {
    /// What a response to this command carries in `ack`.
    pub fn ack(self) -> u32 {
        self.0 | 0x8000_0000
    }

    /// Whether the stock driver waits for an interrupt after this command succeeds.
    pub fn is_awaited(self) -> bool {
        matches!(
            self,
            Self::QUERY_PORT
                | Self::QUERY_PKEY
                | Self::CREATE_PD
                | Self::CREATE_MR
                | Self::CREATE_CQ
                | Self::CREATE_QP
                | Self::MODIFY_QP
                | Self::QUERY_QP
                | Self::CREATE_UC
                | Self::CREATE_SRQ
                | Self::QUERY_SRQ
        )
    }
}

wire_enum! {
    MrKind(u32) { USER = 0, DMA = 1, FAST = 2, CHUNKED = 0x10, WINDOW_1 = 0x11, WINDOW_2 = 0x12, }
}

wire_structs! {
    RequestHeader(16) {
        /// Echoed in the response.
        response: u64,
        command: Command,
        reserved: u32,
    }

    ResponseHeader(16) {
        response: u64,
        ack: u32,
        /// 0, or a Linux errno.
        err: u8,
        reserved: [u8; 3],
    }

    /// The request of CREATE_PD (a context), QUERY_SRQ and every DESTROY of an object, and the
    /// response of CREATE_PD, CREATE_UC and CREATE_SRQ.
    Handle(8) {
        handle: u32,
        reserved: u32,
    }

    /// The request of QUERY_PORT, answered by `PortAttributes`, and of QUERY_PKEY.
    QueryPort(8) {
        port_num: u8,
        pkey_index: u8,
        reserved: [u8; 6],
    }

    PkeyResponse(8) {
        pkey: u16,
        reserved: [u8; 6],
    }

    CreateContext(8) {
        uar_pfn: u64,
    }

    CreateMr(40) {
        start: u64,
        length: u64,
        pdir_dma: u64,
        pd_handle: u32,
        access_flags: Access,
        kind: MrKind,
        /// Pages. For a chunked MR, how many pages into its first chunk it starts.
        nchunks: u32,
    }

    CreateMrResponse(16) {
        mr_handle: u32,
        lkey: u32,
        rkey: u32,
        reserved: u32,
    }

    CreateCq(24) {
        pdir_dma: u64,
        ctx_handle: u32,
        cqe: u32,
        nchunks: u32,
        reserved: u32,
    }

    CreateCqResponse(8) {
        cq_handle: u32,
        cqe: u32,
    }

    CreateQp(64) {
        pdir_dma: u64,
        pd_handle: u32,
        send_cq_handle: u32,
        recv_cq_handle: u32,
        srq_handle: u32,
        sizes: QpSizes,
        lkey: u32,
        access_flags: Access,
        total_chunks: u16,
        send_chunks: u16,
        max_atomic_arg: u16,
        sq_sig_all: u8,
        qp_type: QpType,
        is_srq: u8,
        reserved: [u8; 3],
    }

    CreateQpResponse(28) {
        qpn: u32,
        qp_handle: u32,
        sizes: QpSizes,
    }

    /// CREATE_QP's response before version 20, where the number is the handle.
    LegacyCreateQpResponse(24) {
        qpn: u32,
        sizes: QpSizes,
    }

    ModifyQp(168) {
        qp_handle: u32,
        attr_mask: QpAttrMask,
        attributes: QpAttributes,
    }

    /// Answered by `QpAttributes`.
    QueryQp(8) {
        qp_handle: u32,
        attr_mask: QpAttrMask,
    }

    CreateBind(32) {
        mtu: u32,
        /// [`NO_VLAN`], or the VLAN that has the address.
        vlan: u32,
        index: u32,
        gid: Gid,
        gid_type: GidType,
        reserved: [u8; 3],
    }

    DestroyBind(20) {
        index: u32,
        gid: Gid,
    }

    /// Also the response of QUERY_SRQ.
    SrqAttributes(16) {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        reserved: u32,
    }

    CreateSrq(40) {
        pdir_dma: u64,
        pd_handle: u32,
        nchunks: u32,
        attributes: SrqAttributes,
        srq_type: u8,
        reserved: [u8; 7],
    }

    ModifySrq(24) {
        srq_handle: u32,
        attr_mask: SrqAttrMask,
        attributes: SrqAttributes,
    }
}
