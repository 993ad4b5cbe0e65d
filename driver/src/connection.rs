//! The modifications that take a QP from RESET to RTS.

use pvrdma_ring::abi::{
    Access, Gid, Mac, Mtu, PATH_HAS_GRH, PORT, Path, QpAttrMask as Mask, QpAttributes, QpState,
    QpType,
};

use crate::FULL_ACCESS;

/// One MODIFY_QP.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transition {
    pub mask: Mask,
    pub attributes: QpAttributes,
}

/// A move to `state` that changes nothing else.
pub fn transition_to(state: QpState) -> Transition {
    Transition {
        mask: Mask::STATE,
        attributes: QpAttributes {
            qp_state: state,
            ..Default::default()
        },
    }
}

/// The moves to INIT, RTR and RTS, each with one of the `masks`.
fn up_to_rts(attributes: QpAttributes, masks: [Mask; 3]) -> [Transition; 3] {
    let states = [QpState::INIT, QpState::RTR, QpState::RTS];
    std::array::from_fn(|step| Transition {
        mask: Mask::STATE | masks[step],
        attributes: QpAttributes {
            qp_state: states[step],
            port_num: PORT,
            ..attributes
        },
    })
}

/// The moves to INIT, RTR and RTS of a UD or GSI QP.
pub fn datagram_transitions(kind: QpType, qkey: u32) -> [Transition; 3] {
    let mut init = Mask::PKEY_INDEX | Mask::QKEY;
    init.set(Mask::PORT, kind != QpType::GSI);
    let attributes = QpAttributes {
        qkey,
        ..Default::default()
    };
    up_to_rts(attributes, [init, Mask::empty(), Mask::SQ_PSN])
}

/// One end of an RC connection. Timers and counts are encoded as in verbs.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub peer_gid: Gid,
    /// What a kernel would have resolved `peer_gid` to.
    pub peer_mac: Mac,
    pub peer_qpn: u32,
    /// The first packet sequence number, in both directions.
    pub psn: u32,
    pub gid_index: u8,
    /// What the peer may do.
    pub access: Access,
    pub mtu: Mtu,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub max_rd_atomic: u8,
}

impl Connection {
    /// Allows everything, waits for receives forever, and for a silent peer about eight seconds.
    pub fn to(peer_gid: Gid, peer_qpn: u32) -> Self {
        Self {
            peer_gid,
            peer_mac: Mac::default(),
            peer_qpn,
            psn: 0,
            gid_index: 0,
            access: FULL_ACCESS,
            mtu: Mtu::BYTES_1024,
            timeout: 18,
            retry_count: 7,
            rnr_retry: 7,
            min_rnr_timer: 12,
            max_rd_atomic: 16,
        }
    }

    /// The same moves for a UC QP, which has no timers and reads nothing.
    pub fn unreliable_transitions(&self) -> [Transition; 3] {
        let timers = Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY | Mask::MIN_RNR_TIMER;
        self.transitions().map(|transition| Transition {
            mask: transition.mask - timers - Mask::MAX_RD_ATOMIC - Mask::MAX_DEST_RD_ATOMIC,
            ..transition
        })
    }

    /// The moves to INIT, RTR and RTS.
    pub fn transitions(&self) -> [Transition; 3] {
        let attributes = QpAttributes {
            qp_access_flags: self.access,
            path_mtu: self.mtu,
            dest_qp_num: self.peer_qpn,
            rq_psn: self.psn,
            sq_psn: self.psn,
            max_rd_atomic: self.max_rd_atomic,
            max_dest_rd_atomic: self.max_rd_atomic,
            min_rnr_timer: self.min_rnr_timer,
            timeout: self.timeout,
            retry_cnt: self.retry_count,
            rnr_retry: self.rnr_retry,
            path: Path {
                dgid: self.peer_gid,
                dmac: self.peer_mac,
                sgid_index: self.gid_index,
                hop_limit: 64,
                ah_flags: PATH_HAS_GRH,
                port_num: PORT,
                ..Default::default()
            },
            ..Default::default()
        };
        let init = Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS;
        let route = Mask::PATH | Mask::PATH_MTU | Mask::DEST_QPN;
        let receive = Mask::RQ_PSN | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
        let retries = Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY;
        let send = Mask::SQ_PSN | Mask::MAX_RD_ATOMIC;
        up_to_rts(attributes, [init, route | receive, retries | send])
    }
}
