//! The QP state machine, and changes to the attributes of QPs and SRQs.

use pvrdma_ring::abi::command::{ModifyQp, ModifySrq};
use pvrdma_ring::abi::{
    PATH_HAS_GRH, PORT, QpAttrMask as Mask, QpAttributes, QpState, QpType, SrqAttrMask,
};

use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::objects::QpId;

const MAX_24_BITS: u32 = 0xff_ffff;
const MAX_TIMER: u8 = 31;
const MAX_RETRIES: u8 = 7;

/// The attributes that a transition requires and those that it allows, if it exists.
fn transition(kind: QpType, from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    // Nothing is acknowledged or read over UC.
    let reliability = Mask::TIMEOUT
        | Mask::RETRY_COUNT
        | Mask::RNR_RETRY
        | Mask::MIN_RNR_TIMER
        | Mask::MAX_RD_ATOMIC
        | Mask::MAX_DEST_RD_ATOMIC;
    let by_kind = |connected: Mask, datagram| match kind {
        QpType::RC => connected,
        QpType::UC => connected - reliability,
        _ => datagram,
    };
    let none = Mask::empty();
    let keys = Mask::PKEY_INDEX | by_kind(Mask::ACCESS, Mask::QKEY);
    let sending = Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY | Mask::MAX_RD_ATOMIC;
    let receiving = Mask::PATH | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let running = by_kind(
        Mask::ACCESS | Mask::MIN_RNR_TIMER | Mask::PATH_MIG_STATE,
        Mask::QKEY,
    );
    Some(match (from, to) {
        (_, QpState::RESET) => (none, none),
        (QpState::RESET, QpState::INIT) if kind == QpType::GSI => (keys, Mask::PORT),
        (QpState::RESET, QpState::INIT) => (keys | Mask::PORT, none),
        (QpState::RESET, _) => return None,
        (_, QpState::ERR) => (none, none),
        (QpState::INIT, QpState::INIT) => (none, keys | Mask::PORT),
        (QpState::INIT, QpState::RTR) => {
            let peer = Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
            (by_kind(receiving | peer, none), keys)
        }
        (QpState::RTR, QpState::RTS) => (Mask::SQ_PSN | by_kind(sending, none), running),
        (QpState::RTS | QpState::SQD | QpState::SQE, QpState::RTS) => (none, running),
        (QpState::RTS, QpState::SQD) => (none, Mask::SQD_NOTIFY),
        (QpState::SQD, QpState::SQD) => (
            none,
            keys | running | by_kind(sending | receiving | Mask::PORT, none),
        ),
        _ => return None,
    })
}

/// `old` with the fields of `new` that `mask` names. Those outside it can be junk.
fn merge(old: QpAttributes, new: &QpAttributes, mask: Mask) -> QpAttributes {
    let mut merged = old;
    macro_rules! take {
        ($($bit:ident => $field:ident $(= $value:expr)?,)*) => {$(
            if mask.contains(Mask::$bit) {
                merged.$field = new.$field;
                $(merged.$field = $value;)?
            }
        )*};
    }
    take! {
        STATE => qp_state,
        SQD_NOTIFY => en_sqd_async_notify,
        ACCESS => qp_access_flags,
        PKEY_INDEX => pkey_index,
        PORT => port_num,
        QKEY => qkey,
        PATH => path,
        PATH_MTU => path_mtu,
        TIMEOUT => timeout,
        RETRY_COUNT => retry_cnt = merged.retry_cnt.min(MAX_RETRIES),
        RNR_RETRY => rnr_retry = merged.rnr_retry.min(MAX_RETRIES),
        RQ_PSN => rq_psn = merged.rq_psn & MAX_24_BITS,
        SQ_PSN => sq_psn = merged.sq_psn & MAX_24_BITS,
        MAX_RD_ATOMIC => max_rd_atomic,
        MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
        MIN_RNR_TIMER => min_rnr_timer,
        PATH_MIG_STATE => path_mig_state,
        DEST_QPN => dest_qp_num,
    }
    match (old.qp_state, merged.qp_state) {
        (QpState::RTS, QpState::SQD) => merged.sq_draining = 1,
        (QpState::SQD, QpState::SQD) => {}
        _ => (merged.sq_draining, merged.en_sqd_async_notify) = (0, 0),
    }
    merged
}

impl Device {
    pub(super) fn modify_qp(&mut self, request: ModifyQp) -> Result<()> {
        let (id, mask) = (self.objects.qps.find(request.qp_handle)?, request.attr_mask);
        let qp = &self.objects.qps[id];
        if mask.intersects(Mask::ALT_PATH | Mask::SIZES) {
            return Err(Error::Unsupported("an alternate path or resizing a QP"));
        }
        let mut attributes = merge(qp.attributes, &request.attributes, mask);
        attributes.qp_access_flags = self.objects.known_rights(attributes.qp_access_flags);
        let (required, optional) = transition(qp.kind, qp.state(), attributes.qp_state).ok_or(
            Error::Invalid("the QP cannot go to that state from its own"),
        )?;
        require(
            mask.contains(required),
            "the transition needs more attributes",
        )?;
        let allowed = required | optional | Mask::STATE | Mask::CUR_STATE;
        require(
            allowed.contains(mask),
            "the transition cannot set all of these attributes",
        )?;
        require(
            !mask.contains(Mask::CUR_STATE) || request.attributes.cur_qp_state == qp.state(),
            "the QP is not in the state that was assumed",
        )?;
        let has_source = self.objects.gid(attributes.path.sgid_index).is_some();
        require(
            has_source || !mask.contains(Mask::PATH),
            "the path's source GID is not bound",
        )?;
        self.check_values(&attributes, mask)?;

        let mirrored = (self.backend).modify_qp(&mut self.objects, id, mask, &attributes);
        self.replace_lost_backend();
        mirrored?;
        self.objects.set_qp_attributes(id, attributes);
        self.schedule.enqueue(id.handle());
        Ok(())
    }

    /// Takes a new QP to its `saved` attributes, with the checks of each transition on the way. Its
    /// source GID may have been unbound since. Returns false if it may no longer reach its peer.
    pub(crate) fn restore_attributes(&mut self, id: QpId, saved: &QpAttributes) -> Result<bool> {
        use QpState as S;
        let (qp, state) = (&self.objects.qps[id], saved.qp_state);
        let way = [S::RESET, S::INIT, S::RTR, S::RTS, S::SQD, S::SQD];
        let steps = match state {
            S::RESET => 0,
            S::INIT => 1,
            S::RTR => 2,
            S::RTS | S::SQD | S::ERR => 5,
            S::SQE if qp.kind != QpType::RC => 5,
            _ => return Err(Error::Invalid("a QP's state is impossible")),
        };
        let masks = way
            .windows(2)
            .take(steps)
            .filter_map(|step| transition(qp.kind, step[0], step[1]));
        let (required, allowed) = masks.fold(
            (Mask::empty(), Mask::empty()),
            |(all, any), (required, optional)| (all | required, any | required | optional),
        );
        let start = QpAttributes {
            qp_state: state,
            sq_draining: saved.sq_draining,
            ..qp.attributes
        };
        let mut attributes = merge(start, saved, allowed);
        attributes.qp_access_flags = self.objects.known_rights(attributes.qp_access_flags);
        // A QP can fail before it has an address, and then has no use for one.
        let checked = self.check_values(
            &attributes,
            if state == S::ERR {
                Mask::empty()
            } else {
                required
            },
        );
        self.objects.qps[id].attributes = attributes;
        match checked {
            Err(Error::Forbidden(..)) => Ok(false),
            checked => checked.map(|()| true),
        }
    }

    fn check_values(&self, attributes: &QpAttributes, mask: Mask) -> Result<()> {
        let (path, limits) = (&attributes.path, &self.objects.limits);
        if mask.contains(Mask::PORT) {
            require(attributes.port_num == PORT, "there is only port 1")?;
        }
        if mask.contains(Mask::PATH) {
            require(path.ah_flags & PATH_HAS_GRH != 0, "a RoCE path needs a GRH")?;
            if !self.objects.reach.contains(path.dgid) {
                return Err(Error::Forbidden(path.dgid, "reach"));
            }
        }
        if mask.contains(Mask::PATH_MTU) {
            // A backend lowers one that is above its port's.
            require(
                attributes.path_mtu.bytes().is_some(),
                "there is no such MTU",
            )?;
        }
        require(attributes.pkey_index == 0, "there is only P_Key index 0")?;
        let peer = attributes.dest_qp_num;
        require(peer <= MAX_24_BITS, "a QP number has 24 bits")?;
        let timer = attributes.timeout.max(attributes.min_rnr_timer);
        require(timer <= MAX_TIMER, "a timer has 5 bits")?;
        let reads = attributes.max_rd_atomic.max(attributes.max_dest_rd_atomic);
        let is_in_range = reads <= limits.outstanding_reads;
        require(is_in_range, "too many outstanding reads")
    }

    pub(super) fn modify_srq(&mut self, request: ModifySrq) -> Result<()> {
        let id = self.objects.srqs.find(request.srq_handle)?;
        let (_, depth, _) = self.objects.srq_shape(id);
        if !SrqAttrMask::LIMIT.contains(request.attr_mask) {
            return Err(Error::Unsupported("resizing an SRQ"));
        }
        if request.attr_mask == SrqAttrMask::LIMIT {
            let limit = request.attributes.srq_limit;
            require(limit <= depth, "the limit is above the SRQ's depth")?;
            self.objects.srqs[id].limit = limit;
        }
        Ok(())
    }
}
