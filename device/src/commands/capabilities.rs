//! What the device tells a guest about itself and its port.

use pvrdma_ring::Layout;
use pvrdma_ring::abi::extension::Features;
use pvrdma_ring::abi::{
    self, AtomicOps, Capabilities, DeviceFlags, GidType, MAX_PAGES, MemoryExtensions, PAGE_SIZE,
    PortAttributes, PortFlags, PortState, STOCK_MAX_PAGES, pci,
};

use crate::device::NegotiatedAbi;
use crate::error::{Error, Result};
use crate::limits::{Limits, MAX_ATTACHMENTS, MAX_GROUP_QPS, MAX_GROUPS};
use crate::objects::GID_TABLE_SIZE;

/// Address handles live in the guest alone, so they cost the device nothing.
const MAX_ADDRESS_HANDLES: u32 = 1 << 20;

pub(crate) fn describe(
    limits: &Limits,
    guid: [u8; 8],
    driver: NegotiatedAbi,
) -> Result<Capabilities> {
    if !(abi::VERSION_MIN..=abi::VERSION).contains(&driver.version) {
        return Err(Error::Unsupported("this driver's ABI version"));
    }
    if driver.version < limits.oldest_abi {
        return Err(Error::Invalid(
            "the guest's driver is too old to be given the host's QP numbers; use Linux 5.5 or \
             later in the guest, or --backend local",
        ));
    }
    let mut atomic_ops = AtomicOps::empty();
    atomic_ops.set(AtomicOps::all(), limits.atomics);
    let mut bmme_flags = MemoryExtensions::empty();
    bmme_flags.set(MemoryExtensions::all(), limits.fast_pages > 0);
    // The stock driver counts QP1 against `max_qp`, which must also be above every handle.
    let (pages, qps) = match driver.layout {
        Layout::Stock => (STOCK_MAX_PAGES, limits.qps),
        Layout::Stamped => (MAX_PAGES, limits.qps.saturating_sub(1)),
    };
    Ok(Capabilities {
        fw_ver: firmware_version(),
        node_guid: guid,
        sys_image_guid: guid,
        // An MR that starts within a page needs one page more.
        max_mr_size: (pages - 1) * PAGE_SIZE,
        page_size_cap: PAGE_SIZE,
        vendor_id: pci::VENDOR_ID.into(),
        vendor_part_id: pci::DEVICE_ID.into(),
        hw_ver: 1,
        max_qp: qps,
        max_qp_wr: limits.queue_depth,
        device_cap_flags: DeviceFlags::all(),
        max_sge: limits.sges,
        max_sge_rd: limits.sges,
        max_cq: limits.cqs,
        max_cqe: limits.cq_depth,
        max_mr: limits.mrs,
        max_pd: limits.pds,
        max_qp_rd_atom: limits.outstanding_reads.into(),
        max_res_rd_atom: qps * u32::from(limits.outstanding_reads),
        max_qp_init_rd_atom: limits.outstanding_reads.into(),
        max_ah: MAX_ADDRESS_HANDLES,
        max_srq: limits.srqs,
        max_srq_wr: limits.srq_depth,
        max_srq_sge: limits.sges,
        max_uar: limits.contexts,
        gid_tbl_len: GID_TABLE_SIZE as u32,
        max_pkeys: 1,
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        atomic_ops,
        bmme_flags,
        gid_types: if driver.version < abi::VERSION_ROCE_V2 {
            GidType::ROCE_V1
        } else {
            GidType::ROCE_V2
        },
        max_fast_reg_page_list_len: limits.fast_pages,
        ..Capabilities::default()
    })
}

/// Adds the limits of the `features` that our own driver was granted.
pub(super) fn add_features(capabilities: &mut Capabilities, features: Features, largest_mr: u64) {
    if features.contains(Features::LARGE_MRS) {
        capabilities.max_mr_size = largest_mr;
    }
    if features.contains(Features::WINDOWS) {
        capabilities.max_mw = capabilities.max_mr;
    }
    if features.contains(Features::MULTICAST) {
        capabilities.max_mcast_grp = MAX_GROUPS;
        capabilities.max_mcast_qp_attach = MAX_GROUP_QPS;
        capabilities.max_total_mcast_qp_attach = MAX_ATTACHMENTS;
    }
}

/// Our version, as verbs tools print it: major, minor and patch from bits 32, 16 and 0.
fn firmware_version() -> u64 {
    [
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ]
    .iter()
    .fold(0, |version, part| version << 16 | part.parse().unwrap_or(0))
}

pub(super) fn describe_port(limits: &Limits, is_active: bool) -> PortAttributes {
    const WIDTH_4X: u8 = 2;
    const SPEED_EDR: u8 = 32;
    const LINK_UP: u8 = 5;
    const LINK_DISABLED: u8 = 3;
    PortAttributes {
        state: if is_active {
            PortState::ACTIVE
        } else {
            PortState::DOWN
        },
        max_mtu: limits.mtu,
        active_mtu: limits.mtu,
        gid_tbl_len: GID_TABLE_SIZE as u32,
        port_cap_flags: PortFlags::all(),
        max_msg_sz: limits.message_bytes,
        pkey_tbl_len: 1,
        max_vl_num: 1,
        // Middleware picks protocols by the link's rate, and 100 Gb/s is about that of a copy.
        active_width: WIDTH_4X,
        active_speed: SPEED_EDR,
        phys_state: if is_active { LINK_UP } else { LINK_DISABLED },
        ..PortAttributes::default()
    }
}
