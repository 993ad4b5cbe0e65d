//! The host's objects.

use std::io;
use std::mem::zeroed;
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use pvrdma_ring::abi::{Access, Gid, QpAttrMask, QpAttributes, QpSizes, QpState, QpType};
use rdma_mummy_sys as sys;

use super::context::is_payload_kept_out_of_cqes;
use super::{Context, ContiguousMapping, Raw, check, note_destroyed};
use crate::mappings;

/// Guests' own hop limits are for their network, not the hosts'.
const HOP_LIMIT: u8 = 64;

/// A provider may map each of a queue's rings, and a doorbell.
fn claim_mappings_for_queue() -> io::Result<mappings::Claim> {
    mappings::claim(4).map_err(|error| {
        log::warn!("cannot make a queue on the host's device: {error}");
        io::Error::from_raw_os_error(libc::ENOMEM)
    })
}

macro_rules! destroyed_by {
    ($($object:ident => $destroy:ident,)*) => {$(
        impl Drop for $object {
            fn drop(&mut self) {
                // SAFETY: the object is ours, and all that depends on it holds it, so is gone.
                note_destroyed(stringify!($object), unsafe { sys::$destroy(self.raw.get()) });
            }
        }
    )*};
}

destroyed_by! {
    Channel => ibv_destroy_comp_channel,
    Pd => ibv_dealloc_pd,
    Mr => ibv_dereg_mr,
    Mw => ibv_dealloc_mw,
    Ah => ibv_destroy_ah,
    Cq => ibv_destroy_cq,
    Srq => ibv_destroy_srq,
    Qp => ibv_destroy_qp,
}

/// A completion channel, on which armed CQs report.
pub struct Channel {
    raw: Raw<sys::ibv_comp_channel>,
    context: Arc<Context>,
}

impl Channel {
    pub fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        let channel = Self {
            // SAFETY: the context is open.
            raw: Raw::new(unsafe { sys::ibv_create_comp_channel(context.0.get()) })?,
            context: context.clone(),
        };
        fcntl(channel.fd(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Arc::new(channel))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }

    /// The token of a CQ that has fired.
    pub fn next_event(&self) -> Option<usize> {
        let (mut cq, mut token) = (null_mut(), null_mut());
        // SAFETY: a CQ cannot be destroyed until its event is acknowledged.
        unsafe {
            let code = sys::ibv_get_cq_event(self.raw.get(), &raw mut cq, &raw mut token);
            check(code).ok()?;
            sys::ibv_ack_cq_events(cq, 1);
        }
        Some(token.addr())
    }
}

pub struct Pd {
    raw: Raw<sys::ibv_pd>,
    _context: Arc<Context>,
}

impl Pd {
    pub fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            // SAFETY: the context is open.
            raw: Raw::new(unsafe { sys::ibv_alloc_pd(context.0.get()) })?,
            _context: context.clone(),
        }))
    }
}

pub struct Mr {
    pub(super) raw: Raw<sys::ibv_mr>,
    pub lkey: u32,
    pub rkey: u32,
    _pd: Arc<Pd>,
}

impl Mr {
    /// Pins `bytes`, and makes them appear at `iova`. The pins outlive the mapping.
    pub fn new(
        pd: &Arc<Pd>,
        bytes: &ContiguousMapping<'_>,
        iova: u64,
        access: Access,
    ) -> io::Result<Self> {
        // SAFETY: the bytes are mapped, and no reference ever points into them.
        unsafe { Self::over(pd, (bytes.start(), bytes.len()), iova, access) }
    }

    /// # Safety
    ///
    /// The bytes must be mapped, and the adapter must be free to do with them what `access` allows.
    pub(super) unsafe fn over(
        pd: &Arc<Pd>,
        (start, len): (*mut u8, usize),
        iova: u64,
        access: Access,
    ) -> io::Result<Self> {
        let (start, access) = (start.cast(), access.bits() as i32);
        // SAFETY: the PD is alive, and the caller answers for the bytes.
        unsafe {
            let raw = Raw::new(sys::ibv_reg_mr_iova(pd.raw.get(), start, len, iova, access))?;
            Ok(Self {
                lkey: (*raw.get()).lkey,
                rkey: (*raw.get()).rkey,
                raw,
                _pd: pd.clone(),
            })
        }
    }
}

/// A memory window of type 2. It must go before the MR and the QP that it is bound with.
pub struct Mw {
    pub(super) raw: Raw<sys::ibv_mw>,
    _pd: Arc<Pd>,
}

impl Mw {
    pub fn new(pd: &Arc<Pd>) -> io::Result<Self> {
        // SAFETY: the PD is alive.
        let mw = unsafe { sys::ibv_alloc_mw(pd.raw.get(), sys::ibv_mw_type::IBV_MW_TYPE_2) };
        Ok(Self {
            raw: Raw::new(mw)?,
            _pd: pd.clone(),
        })
    }

    /// As of the last bind that was posted.
    pub fn key(&self) -> u32 {
        // SAFETY: the window is alive, and the field changes only through `&mut self`.
        unsafe { (*self.raw.get()).rkey }
    }
}

/// A way to another port, in the host's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AhAttributes {
    pub port: u8,
    pub source_index: u8,
    pub destination: Gid,
    pub traffic_class: u8,
    pub flow_label: u32,
}

impl AhAttributes {
    fn attributes(&self) -> sys::ibv_ah_attr {
        sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid {
                    raw: self.destination.0,
                },
                flow_label: self.flow_label & 0xf_ffff,
                sgid_index: self.source_index,
                hop_limit: HOP_LIMIT,
                traffic_class: self.traffic_class,
            },
            dlid: 0,
            // Adapters take a VLAN's priority from this, and by custom it is the class's top bits.
            sl: self.traffic_class >> 5,
            src_path_bits: 0,
            static_rate: 0,
            is_global: 1,
            port_num: self.port,
        }
    }
}

pub struct Ah {
    pub(super) raw: Raw<sys::ibv_ah>,
    _pd: Arc<Pd>,
}

impl Ah {
    pub fn new(pd: &Arc<Pd>, route: &AhAttributes) -> io::Result<Arc<Self>> {
        let mut attributes = route.attributes();
        Ok(Arc::new(Self {
            // SAFETY: the PD is alive, and the attributes are only read.
            raw: Raw::new(unsafe { sys::ibv_create_ah(pd.raw.get(), &raw mut attributes) })?,
            _pd: pd.clone(),
        }))
    }
}

pub struct Cq {
    pub(super) raw: Raw<sys::ibv_cq>,
    _channel: Arc<Channel>,
}

impl Cq {
    pub fn new(channel: &Arc<Channel>, entries: u32) -> io::Result<Arc<Self>> {
        let _claim = claim_mappings_for_queue()?;
        let context = channel.context.0.get();
        // SAFETY: the context and the channel are alive.
        let cq = unsafe {
            sys::ibv_create_cq(context, entries as i32, null_mut(), channel.raw.get(), 0)
        };
        Ok(Arc::new(Self {
            raw: Raw::new(cq)?,
            _channel: channel.clone(),
        }))
    }

    /// `token` comes back with each of the queue's events. Set it before the queue is used.
    pub fn set_token(&self, token: usize) {
        // SAFETY: the field is the user's, is read only for an event, and is never followed.
        unsafe { (*self.raw.get()).cq_context = without_provenance_mut(token) };
    }

    /// Asks for one event, on the next completion.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the CQ is alive.
        check(unsafe { sys::ibv_req_notify_cq(self.raw.get(), 0) })
    }
}

pub struct Srq {
    pub(super) raw: Raw<sys::ibv_srq>,
    _pd: Arc<Pd>,
}

impl Srq {
    /// As [`Cq::set_token`].
    pub fn set_token(&self, token: usize) {
        // SAFETY: the field is the user's, is read only for an event, and is never followed.
        unsafe { (*self.raw.get()).srq_context = without_provenance_mut(token) };
    }

    pub fn new(pd: &Arc<Pd>, max_wr: u32, max_sge: u32) -> io::Result<Arc<Self>> {
        let _claim = claim_mappings_for_queue()?;
        let mut request = sys::ibv_srq_init_attr {
            srq_context: null_mut(),
            attr: sys::ibv_srq_attr {
                max_wr,
                max_sge,
                srq_limit: 0,
            },
        };
        Ok(Arc::new(Self {
            // SAFETY: the PD is alive.
            raw: Raw::new(unsafe { sys::ibv_create_srq(pd.raw.get(), &raw mut request) })?,
            _pd: pd.clone(),
        }))
    }
}

#[derive(Clone)]
pub struct QpRequest {
    pub kind: QpType,
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    pub sizes: QpSizes,
}

pub struct Qp {
    pub(super) raw: Raw<sys::ibv_qp>,
    pub number: u32,
    pub made_from: QpRequest,
}

impl Qp {
    pub fn new(request: QpRequest) -> io::Result<Arc<Self>> {
        assert!(
            is_payload_kept_out_of_cqes(),
            "the program sees to it as it starts"
        );
        let _claim = claim_mappings_for_queue()?;
        let sizes = request.sizes;
        let mut attributes = sys::ibv_qp_init_attr {
            qp_context: null_mut(),
            send_cq: request.send_cq.raw.get(),
            recv_cq: request.recv_cq.raw.get(),
            srq: request.srq.as_ref().map_or(null_mut(), |srq| srq.raw.get()),
            cap: sys::ibv_qp_cap {
                max_send_wr: sizes.max_send_wr,
                max_recv_wr: sizes.max_recv_wr,
                max_send_sge: sizes.max_send_sge,
                max_recv_sge: sizes.max_recv_sge,
                max_inline_data: sizes.max_inline_data,
            },
            qp_type: request.kind.0.into(),
            sq_sig_all: 0,
        };
        // SAFETY: all that the attributes point to is alive, and is held by the result.
        unsafe {
            let raw = Raw::new(sys::ibv_create_qp(
                request.pd.raw.get(),
                &raw mut attributes,
            ))?;
            Ok(Arc::new(Self {
                number: (*raw.get()).qp_num,
                raw,
                made_from: request,
            }))
        }
    }

    /// An RC QP for no guest, by its send queue's depth, SGEs and inline bytes.
    pub fn of_shape(
        pd: &Arc<Pd>,
        cq: &Arc<Cq>,
        (max_send_wr, max_send_sge, max_inline_data): (u32, u32, u32),
    ) -> io::Result<Arc<Self>> {
        Self::new(QpRequest {
            kind: QpType::RC,
            pd: pd.clone(),
            send_cq: cq.clone(),
            recv_cq: cq.clone(),
            srq: None,
            sizes: QpSizes {
                max_send_wr,
                max_recv_wr: 1,
                max_send_sge,
                max_recv_sge: 1,
                max_inline_data,
            },
        })
    }

    /// Takes an RC QP to INIT, with the port and the rights in `from`.
    pub fn initialise(&self, from: &QpAttributes) -> io::Result<()> {
        let mask =
            QpAttrMask::STATE | QpAttrMask::PKEY_INDEX | QpAttrMask::PORT | QpAttrMask::ACCESS;
        let qp_state = QpState::INIT;
        self.modify(mask, &QpAttributes { qp_state, ..*from }, None)
    }

    /// Sets the attributes in `mask`. `route` stands for their path.
    pub fn modify(
        &self,
        mask: QpAttrMask,
        from: &QpAttributes,
        route: Option<&AhAttributes>,
    ) -> io::Result<()> {
        let mut attributes = sys::ibv_qp_attr {
            qp_state: from.qp_state.0,
            path_mtu: from.path_mtu.0,
            qkey: from.qkey,
            rq_psn: from.rq_psn,
            sq_psn: from.sq_psn,
            dest_qp_num: from.dest_qp_num,
            qp_access_flags: from.qp_access_flags.bits(),
            max_rd_atomic: from.max_rd_atomic,
            max_dest_rd_atomic: from.max_dest_rd_atomic,
            min_rnr_timer: from.min_rnr_timer,
            port_num: from.port_num,
            timeout: from.timeout,
            retry_cnt: from.retry_cnt,
            rnr_retry: from.rnr_retry,
            // SAFETY: the structure holds only integers.
            ..unsafe { zeroed() }
        };
        if let Some(route) = route {
            attributes.ah_attr = route.attributes();
        }
        // SAFETY: the QP is alive, and the attributes are only read.
        check(unsafe {
            sys::ibv_modify_qp(self.raw.get(), &raw mut attributes, mask.bits() as i32)
        })
    }

    pub fn state(&self) -> io::Result<QpState> {
        let mask = QpAttrMask::STATE.bits() as i32;
        // SAFETY: both structures hold only integers and raw pointers, and the call fills them in.
        unsafe {
            let (mut found, mut initial) = (zeroed(), zeroed());
            check(sys::ibv_query_qp(
                self.raw.get(),
                &raw mut found,
                mask,
                &raw mut initial,
            ))?;
            Ok(QpState(found.qp_state))
        }
    }

    pub fn move_to(&self, qp_state: QpState) -> io::Result<()> {
        let attributes = QpAttributes {
            qp_state,
            ..QpAttributes::default()
        };
        self.modify(QpAttrMask::STATE, &attributes, None)
    }
}
