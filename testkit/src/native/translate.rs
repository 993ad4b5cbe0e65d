//! The suite's types as libibverbs has them. Most of the device's numbers are libibverbs' own.

use std::ffi::c_int;

use pvrdma_driver::Payload;
use pvrdma_driver::abi::{
    Access, AtomicOperands, Cqe, CqeFlags, CqeOpcode, Gid, Mtu, Opcode, PORT, Path, QpAttributes,
    QpSizes, QpState, RdmaOperands, SendHeader, Sge, Status,
};
use rdma_mummy_sys::*;

/// A C structure for which all zeros is a value.
pub trait Plain {}
impl Plain for ibv_ah_attr {}
impl Plain for ibv_async_event {}
impl Plain for ibv_port_attr {}
impl Plain for ibv_qp_attr {}
impl Plain for ibv_qp_init_attr {}
impl Plain for ibv_send_wr {}
impl Plain for ibv_srq_attr {}
impl Plain for ibv_srq_init_attr {}
impl Plain for ibv_wc {}

pub fn zeroed<T: Plain>() -> T {
    // SAFETY: that is what `Plain` says.
    unsafe { std::mem::zeroed() }
}

pub fn sizes(sizes: QpSizes) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: sizes.max_send_wr,
        max_recv_wr: sizes.max_recv_wr,
        max_send_sge: sizes.max_send_sge,
        max_recv_sge: sizes.max_recv_sge,
        max_inline_data: sizes.max_inline_data,
    }
}

pub fn route(to: Gid, gid_index: u8, hop_limit: u8) -> ibv_ah_attr {
    let mut route: ibv_ah_attr = zeroed();
    (route.is_global, route.port_num) = (1, PORT);
    route.grh.dgid = ibv_gid { raw: to.0 };
    (route.grh.sgid_index, route.grh.hop_limit) = (gid_index, hop_limit);
    route
}

/// Makes both conversions from one list of the fields that differ in no way.
macro_rules! qp_attributes {
    ($($field:ident),*) => {
        pub fn to_host(ours: &QpAttributes) -> ibv_qp_attr {
            ibv_qp_attr {
                qp_state: ours.qp_state.0,
                cur_qp_state: ours.cur_qp_state.0,
                path_mtu: ours.path_mtu.0,
                qp_access_flags: ours.qp_access_flags.0,
                cap: sizes(ours.sizes),
                ah_attr: route(ours.path.dgid, ours.path.sgid_index, ours.path.hop_limit),
                $($field: ours.$field,)*
                ..zeroed()
            }
        }

        pub fn from_host(host: &ibv_qp_attr) -> QpAttributes {
            QpAttributes {
                qp_state: QpState(host.qp_state),
                cur_qp_state: QpState(host.cur_qp_state),
                path_mtu: Mtu(host.path_mtu),
                qp_access_flags: Access(host.qp_access_flags),
                sizes: QpSizes {
                    max_send_wr: host.cap.max_send_wr,
                    max_recv_wr: host.cap.max_recv_wr,
                    max_send_sge: host.cap.max_send_sge,
                    max_recv_sge: host.cap.max_recv_sge,
                    max_inline_data: host.cap.max_inline_data,
                },
                path: path(&host.ah_attr),
                $($field: host.$field,)*
                ..Default::default()
            }
        }
    };
}

qp_attributes! {
    qkey, rq_psn, sq_psn, dest_qp_num, pkey_index, en_sqd_async_notify, sq_draining, max_rd_atomic,
    max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry
}

fn path(route: &ibv_ah_attr) -> Path {
    Path {
        // SAFETY: both of the union's forms are 16 plain bytes.
        dgid: Gid(unsafe { route.grh.dgid.raw }),
        sgid_index: route.grh.sgid_index,
        hop_limit: route.grh.hop_limit,
        ah_flags: route.is_global,
        port_num: route.port_num,
        ..Default::default()
    }
}

pub fn sges(payload: Payload<'_>) -> Vec<ibv_sge> {
    let convert = |&Sge { addr, length, lkey }: &Sge| ibv_sge { addr, length, lkey };
    match payload {
        Payload::One(sge) => vec![convert(&sge)],
        Payload::List(sges) => sges.iter().map(convert).collect(),
        Payload::Inline(bytes) => vec![ibv_sge {
            addr: bytes.as_ptr().expose_provenance() as u64,
            length: bytes.len() as u32,
            lkey: 0,
        }],
    }
}

/// All of a send but a datagram's address.
pub fn send(header: &SendHeader, sges: &mut [ibv_sge]) -> ibv_send_wr {
    let mut work = ibv_send_wr {
        wr_id: header.wr_id,
        sg_list: sges.as_mut_ptr(),
        num_sge: sges.len() as c_int,
        opcode: header.opcode.0,
        send_flags: header.send_flags.0,
        ..zeroed()
    };
    work.imm_data_invalidated_rkey_union.imm_data = header.immediate;
    if matches!(header.opcode, Opcode::COMPARE_SWAP | Opcode::FETCH_ADD) {
        let operands: AtomicOperands = header.operands.get();
        work.wr.atomic = atomic_t {
            remote_addr: operands.remote_addr,
            compare_add: operands.compare_add,
            swap: operands.swap,
            rkey: operands.rkey,
        };
    } else {
        let RdmaOperands {
            remote_addr, rkey, ..
        } = header.operands.get();
        work.wr.rdma = rdma_t { remote_addr, rkey };
    }
    work
}

pub fn completion(host: &ibv_wc, qp_handle: u32) -> Cqe {
    Cqe {
        wr_id: host.wr_id,
        qp_handle,
        qp_number: host.qp_num,
        opcode: CqeOpcode(host.opcode),
        status: Status(host.status),
        byte_len: host.byte_len,
        // SAFETY: both of the union's forms are a `u32`.
        immediate: unsafe { host.imm_data_invalidated_rkey_union.imm_data },
        src_qp: host.src_qp,
        wc_flags: CqeFlags(host.wc_flags) & (CqeFlags::GRH | CqeFlags::IMMEDIATE),
        ..Default::default()
    }
}
