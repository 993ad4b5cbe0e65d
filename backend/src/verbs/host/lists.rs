//! Work requests posted as lists, and completions polled in batches. The buffers are reused.
//!
//! An SGE's address is a guest's, which only the adapter may follow, by its key. The library
//! reads by pointer only inline data, which lies in a buffer of ours.

use std::io;
use std::mem::zeroed;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use pvrdma_ring::abi::{
    Access, AtomicOperands, Cqe, CqeFlags, CqeOpcode, Opcode, RdmaOperands, SendFlags, SendHeader,
    Sge, Status,
};
use rdma_mummy_sys as sys;

use super::{Ah, Cq, Mr, Mw, Qp, Srq, check};

const POLL_BATCH: usize = 32;
/// The library's flag for a receive that has invalidated a key, and the kernel's, which rxe passes
/// on. To the library that one is about checksums, and only datagrams have it.
const WITH_INVALIDATE: u32 = 1 << 3 | 1 << 2;

fn host_sge(sge: Sge) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: sge.addr,
        length: sge.length,
        lkey: sge.lkey,
    }
}

/// Links `requests` in order, gives each its share of `sges`, and returns the first, if any.
/// `links` tells where a request has its `next` and its `sg_list`, and its number of SGEs.
#[inline]
fn chain<R>(
    requests: &mut [R],
    sges: &mut [sys::ibv_sge],
    links: impl Fn(&mut R) -> (&mut *mut R, &mut *mut sys::ibv_sge, i32),
) -> Option<*mut R> {
    let (mut following, mut sges) = (None, sges);
    for request in requests.iter_mut().rev() {
        let (next, sg_list, count) = links(request);
        let (earlier, own) = sges.split_at_mut(sges.len() - count as usize);
        (*next, *sg_list, sges) = (following.unwrap_or(null_mut()), own.as_mut_ptr(), earlier);
        following = Some(&raw mut *request);
    }
    following
}

/// Where a datagram goes.
pub struct Target {
    pub ah: Arc<Ah>,
    pub qp: u32,
    pub qkey: u32,
}

#[derive(Default)]
pub struct SendList {
    requests: Vec<sys::ibv_send_wr>,
    sges: Vec<sys::ibv_sge>,
    inline: Vec<u8>,
    /// The indices of the SGEs whose address is an offset in `inline`, which can still move.
    inline_sges: Vec<usize>,
    /// Keeps what `requests` point to alive.
    handles: Vec<Arc<Ah>>,
}

// SAFETY: its pointers are to its own buffers and to address handles that it holds.
unsafe impl Send for SendList {}

impl SendList {
    #[inline]
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    /// Adds a request that has the opcode, operands and flags of `header`, and no payload yet.
    #[inline]
    pub fn push(&mut self, id: u64, header: &SendHeader, target: Option<&Target>) {
        // SAFETY: the structure holds only integers and raw pointers.
        let mut request: sys::ibv_send_wr = unsafe { zeroed() };
        request.wr_id = id;
        request.opcode = match header.opcode {
            Opcode::SEND_WITH_INV => sys::ibv_wr_opcode::IBV_WR_SEND_WITH_INV,
            same => same.0,
        };
        request.send_flags = (header.send_flags & (SendFlags::FENCE | SendFlags::SOLICITED)).bits();
        request.imm_data_invalidated_rkey_union.imm_data = header.immediate;
        match (target, header.opcode) {
            (Some(target), _) => {
                request.send_flags &= !SendFlags::FENCE.bits();
                request.wr.ud = sys::ud_t {
                    ah: target.ah.raw.get(),
                    remote_qpn: target.qp,
                    remote_qkey: target.qkey,
                };
                self.handles.push(target.ah.clone());
            }
            (None, Opcode::COMPARE_SWAP | Opcode::FETCH_ADD) => {
                let operands: AtomicOperands = header.operands.get();
                request.wr.atomic = sys::atomic_t {
                    remote_addr: operands.remote_addr,
                    compare_add: operands.compare_add,
                    swap: operands.swap,
                    rkey: operands.rkey,
                };
            }
            (None, Opcode::WRITE | Opcode::WRITE_WITH_IMM | Opcode::READ) => {
                let RdmaOperands {
                    remote_addr, rkey, ..
                } = header.operands.get();
                request.wr.rdma = sys::rdma_t { remote_addr, rkey };
            }
            (None, _) => {}
        }
        self.requests.push(request);
    }

    /// Adds a request for a change to a window, with the fence in `flags` if there is one.
    fn push_for_window(&mut self, id: u64, flags: SendFlags, opcode: u32) -> &mut sys::ibv_send_wr {
        let index = self.requests.len();
        self.requests.push(sys::ibv_send_wr {
            wr_id: id,
            opcode,
            send_flags: (flags & SendFlags::FENCE).bits(),
            // SAFETY: the structure holds only integers and raw pointers.
            ..unsafe { zeroed() }
        });
        &mut self.requests[index]
    }

    pub fn push_invalidation(&mut self, id: u64, flags: SendFlags, window: &Mw) {
        let request = self.push_for_window(id, flags, sys::ibv_wr_opcode::IBV_WR_LOCAL_INV);
        request.imm_data_invalidated_rkey_union.invalidated_rkey = window.key();
    }

    /// Adds a signalled bind and posts the list, since the library reads the old key in the window.
    pub fn post_with_bind(
        &mut self,
        qp: &Qp,
        (id, flags): (u64, SendFlags),
        (window, key): (&mut Mw, u32),
        (mr, range, access): (&Mr, Range<u64>, Access),
    ) -> io::Result<()> {
        let request = self.push_for_window(id, flags, sys::ibv_wr_opcode::IBV_WR_BIND_MW);
        request.bind_mw_tso_union.bind_mw = sys::bind_mw_t {
            mw: window.raw.get(),
            rkey: key,
            bind_info: sys::ibv_mw_bind_info {
                mr: mr.raw.get(),
                addr: range.start,
                length: range.end - range.start,
                mw_access_flags: access.bits(),
            },
        };
        self.signal();
        let posted = self.post(qp);
        // SAFETY: the window is alive, and its user keeps this field of one of type 2.
        unsafe { (*window.raw.get()).rkey = key };
        posted
    }

    /// Gives the last request its scatter list.
    #[inline]
    pub fn set_sges(&mut self, sges: &[Sge]) {
        if let Some(request) = self.requests.last_mut().filter(|last| last.num_sge == 0) {
            request.num_sge = sges.len() as i32;
            self.sges.extend(sges.iter().copied().map(host_sge));
        }
    }

    /// Gives the last request a copy of `bytes` to carry inline.
    #[inline]
    pub fn set_inline(&mut self, bytes: &[u8]) {
        let request = self.requests.last_mut();
        if let Some(request) = request.filter(|last| last.num_sge == 0 && !bytes.is_empty()) {
            let at = self.inline.len();
            self.inline.extend_from_slice(bytes);
            request.num_sge = 1;
            request.send_flags |= SendFlags::INLINE.bits();
            self.inline_sges.push(self.sges.len());
            self.sges.push(sys::ibv_sge {
                addr: at as u64,
                length: bytes.len() as u32,
                lkey: 0,
            });
        }
    }

    /// Has the last request complete even when it succeeds.
    #[inline]
    pub fn signal(&mut self) {
        if let Some(request) = self.requests.last_mut() {
            request.send_flags |= SendFlags::SIGNALLED.bits();
        }
    }

    /// Posts the list, and empties it. After an error, any number of them may have been posted.
    #[inline]
    pub fn post(&mut self, qp: &Qp) -> io::Result<()> {
        for index in self.inline_sges.drain(..) {
            self.sges[index].addr += self.inline.as_ptr().expose_provenance() as u64;
        }
        let Some(first) = chain(&mut self.requests, &mut self.sges, |request| {
            (&mut request.next, &mut request.sg_list, request.num_sge)
        }) else {
            return Ok(());
        };
        // SAFETY: the chain leads only into our buffers and to address handles that we hold. The
        // library is done with them when it returns.
        let code = unsafe { sys::ibv_post_send(qp.raw.get(), first, &mut null_mut()) };
        let result = check(code);
        self.requests.clear();
        self.sges.clear();
        self.inline.clear();
        self.handles.clear();
        result
    }
}

#[derive(Default)]
pub struct RecvList {
    requests: Vec<sys::ibv_recv_wr>,
    sges: Vec<sys::ibv_sge>,
}

// SAFETY: its pointers are to its own buffers.
unsafe impl Send for RecvList {}

impl RecvList {
    #[inline]
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    #[inline]
    pub fn push(&mut self, id: u64, sges: impl Iterator<Item = Sge>) {
        let before = self.sges.len();
        self.sges.extend(sges.map(host_sge));
        self.requests.push(sys::ibv_recv_wr {
            wr_id: id,
            next: null_mut(),
            sg_list: null_mut(),
            num_sge: (self.sges.len() - before) as i32,
        });
    }

    /// Posts the list to `srq`, or without one to `qp`, and empties it.
    #[inline]
    pub fn post(&mut self, qp: &Qp, srq: Option<&Srq>) -> io::Result<()> {
        let Some(first) = chain(&mut self.requests, &mut self.sges, |request| {
            (&mut request.next, &mut request.sg_list, request.num_sge)
        }) else {
            return Ok(());
        };
        // SAFETY: the chain leads only into our buffers. The library is done with them when it
        // returns.
        let code = unsafe {
            match srq {
                Some(srq) => sys::ibv_post_srq_recv(srq.raw.get(), first, &mut null_mut()),
                None => sys::ibv_post_recv(qp.raw.get(), first, &mut null_mut()),
            }
        };
        let result = check(code);
        self.requests.clear();
        self.sges.clear();
        result
    }
}

pub struct Completions(Box<[sys::ibv_wc; POLL_BATCH]>);

impl Default for Completions {
    fn default() -> Self {
        // SAFETY: the structure holds only integers.
        Self(Box::new(unsafe { zeroed() }))
    }
}

impl Completions {
    /// Polls one batch, and returns its length for [`Self::get`].
    #[inline]
    pub fn poll(&mut self, cq: &Cq) -> io::Result<usize> {
        // SAFETY: the CQ is alive, and there is room for so many.
        let count =
            unsafe { sys::ibv_poll_cq(cq.raw.get(), POLL_BATCH as i32, self.0.as_mut_ptr()) };
        usize::try_from(count).map_err(|_| io::Error::other("the CQ cannot be polled"))
    }

    /// Only the id, the status and the QP mean anything in a failed completion.
    #[inline]
    pub fn get(&self, index: usize) -> Cqe {
        let found = &self.0[index];
        let failed = Cqe {
            wr_id: found.wr_id,
            status: Status(found.status),
            qp_number: found.qp_num,
            opcode: CqeOpcode::RECV,
            ..Cqe::default()
        };
        if failed.status != Status::SUCCESS {
            return failed;
        }
        let mut wc_flags = CqeFlags(found.wc_flags) & (CqeFlags::GRH | CqeFlags::IMMEDIATE);
        wc_flags.set(CqeFlags::INVALIDATE, found.wc_flags & WITH_INVALIDATE != 0);
        // SAFETY: both members are one 32-bit integer.
        let immediate = unsafe { found.imm_data_invalidated_rkey_union.imm_data };
        Cqe {
            opcode: CqeOpcode(found.opcode),
            byte_len: found.byte_len,
            immediate: immediate
                * u32::from(wc_flags.intersects(CqeFlags::IMMEDIATE | CqeFlags::INVALIDATE)),
            src_qp: found.src_qp,
            wc_flags,
            ..failed
        }
    }
}
