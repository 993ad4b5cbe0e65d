//! What describes the device, its port, a QP and a memory region.

use super::Gid;

wire_enum! {
    QpType(u8) { GSI = 1, RC = 2, UC = 3, UD = 4, }
}

impl QpType {
    /// Whether such a QP has one peer.
    #[inline]
    pub fn is_connected(self) -> bool {
        matches!(self, Self::RC | Self::UC)
    }
}

wire_enum! {
    QpState(u32) { RESET = 0, INIT = 1, RTR = 2, RTS = 3, SQD = 4, SQE = 5, ERR = 6, }
}

wire_enum! {
    Mtu(u32) { BYTES_256 = 1, BYTES_512 = 2, BYTES_1024 = 3, BYTES_2048 = 4, BYTES_4096 = 5, }
}

impl Mtu {
    /// The size, unless the value is unknown.
    pub fn bytes(self) -> Option<u32> {
        (1..=5).contains(&self.0).then(|| 128 << self.0)
    }
}

wire_enum! {
    PortState(u32) { DOWN = 1, ACTIVE = 4, }
}

wire_enum! {
    GidType(u8) { ROCE_V1 = 1, ROCE_V2 = 2, }
}

wire_flags! {
    Access(u32) {
        LOCAL_WRITE = 0, REMOTE_WRITE = 1, REMOTE_READ = 2, REMOTE_ATOMIC = 3,
        MW_BIND = 4, ZERO_BASED = 5, ON_DEMAND = 6, FLUSH_GLOBAL = 8, FLUSH_PERSISTENT = 9,
    }
}

wire_flags! {
    QpAttrMask(u32) {
        STATE = 0, CUR_STATE = 1, SQD_NOTIFY = 2, ACCESS = 3, PKEY_INDEX = 4, PORT = 5, QKEY = 6,
        PATH = 7, PATH_MTU = 8, TIMEOUT = 9, RETRY_COUNT = 10, RNR_RETRY = 11, RQ_PSN = 12,
        MAX_RD_ATOMIC = 13, ALT_PATH = 14, MIN_RNR_TIMER = 15, SQ_PSN = 16,
        MAX_DEST_RD_ATOMIC = 17, PATH_MIG_STATE = 18, SIZES = 19, DEST_QPN = 20,
    }
}

wire_flags! {
    SrqAttrMask(u32) { MAX_WR = 0, LIMIT = 1, }
}

wire_flags! {
    DeviceFlags(u32) {
        CURRENT_QP_STATE = 7, PORT_ACTIVE_EVENT = 10, SYS_IMAGE_GUID = 11, RC_RNR_NAK = 12,
    }
}

wire_flags! {
    AtomicOps(u8) { COMPARE_SWAP = 0, FETCH_ADD = 1, }
}

wire_flags! {
    MemoryExtensions(u8) { LOCAL_INVALIDATE = 0, REMOTE_INVALIDATE = 1, FAST_REGISTER = 2, }
}

wire_flags! {
    PortFlags(u32) { CONNECTION_MANAGER = 16, IP_BASED_GIDS = 26, }
}

/// The bit of [`Path::ah_flags`] that says that the GID fields hold.
pub const PATH_HAS_GRH: u8 = 1;

wire_structs! {
    Capabilities(208) {
        fw_ver: u64,
        /// Big-endian, like `sys_image_guid`.
        node_guid: [u8; 8],
        sys_image_guid: [u8; 8],
        max_mr_size: u64,
        page_size_cap: u64,
        reserved_40: [u64; 3],
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: DeviceFlags,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        reserved_116: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        reserved_128: [u32; 3],
        max_mw: u32,
        reserved_144: [u32; 2],
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        reserved_168: [u32; 2],
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_uar: u32,
        gid_tbl_len: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
        /// 0 is RoCE.
        mode: u8,
        atomic_ops: AtomicOps,
        bmme_flags: MemoryExtensions,
        gid_types: GidType,
        max_fast_reg_page_list_len: u32,
    }

    PortAttributes(48) {
        state: PortState,
        max_mtu: Mtu,
        active_mtu: Mtu,
        gid_tbl_len: u32,
        port_cap_flags: PortFlags,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        reserved: [u8; 2],
    }

    QpSizes(20) {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    Path(40) {
        dgid: Gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved_23: u8,
        dlid: u16,
        vlan_id: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        ah_flags: u8,
        port_num: u8,
        dmac: [u8; 6],
        reserved_39: u8,
    }

    QpAttributes(160) {
        qp_state: QpState,
        cur_qp_state: QpState,
        path_mtu: Mtu,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: Access,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved_51: [u8; 5],
        sizes: QpSizes,
        reserved_76: u32,
        path: Path,
        alt_path: Path,
    }
}
