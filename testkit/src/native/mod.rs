//! An endpoint directly on a host's RDMA device, with no daemon in between.
//!
//! A handle is an index into the list of its kind. Every pointer in those lists came from
//! libibverbs and stays valid until it is destroyed and set to null.
#![allow(unsafe_code, reason = "libibverbs is C")]

mod translate;

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, null_mut};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pvrdma_driver::abi::command::SrqAttributes;
use pvrdma_driver::abi::{
    Access, Cqe, DatagramOperands, Event, EventType, Gid, PORT, QpAttributes, QpType, SrqAttrMask,
};
use pvrdma_driver::{Cq, Mr, Pd, Qp, QpConfig, RecvWr, SendWr, Srq, Transition};
use rdma_mummy_sys::*;

use self::translate::zeroed;
use pvrdma_conformance::end::PAGE;
use pvrdma_conformance::endpoint::Endpoint;

/// Where rxe, like most adapters, has its first IPv4 address.
const GID_INDEX: u8 = 1;

pub struct NativeEndpoint {
    context: *mut ibv_context,
    channel: *mut ibv_comp_channel,
    gid: Gid,
    pds: Vec<*mut ibv_pd>,
    mrs: Vec<*mut ibv_mr>,
    cqs: Vec<*mut ibv_cq>,
    srqs: Vec<*mut ibv_srq>,
    qps: Vec<*mut ibv_qp>,
    address_handles: Vec<*mut ibv_ah>,
    buffers: Vec<Vec<u8>>,
}

fn made<T>(object: *mut T) -> io::Result<*mut T> {
    match object.is_null() {
        true => Err(io::Error::last_os_error()),
        false => Ok(object),
    }
}

fn done(errno: c_int) -> io::Result<()> {
    match errno {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}

fn keep<T>(list: &mut Vec<*mut T>, object: *mut T) -> Result<u32> {
    list.push(made(object)?);
    Ok(list.len() as u32 - 1)
}

fn find<T>(list: &[*mut T], handle: u32) -> Result<*mut T> {
    let object = list.get(handle as usize).filter(|object| !object.is_null());
    object.copied().context("no such object")
}

fn handle_of<T>(list: &[*mut T], object: *mut T) -> u32 {
    list.iter().take_while(|&&other| other != object).count() as u32
}

fn is_readable(fd: c_int, patience: Duration) -> Result<bool> {
    // SAFETY: the descriptor belongs to the endpoint that is waiting.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let patience = PollTimeout::try_from(patience)?;
    Ok(poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], patience)? > 0)
}

impl NativeEndpoint {
    pub fn open(name: &str) -> Result<Self> {
        // SAFETY: the list has `count` devices, and is freed only after the last use of one.
        let (context, channel, gid) = unsafe {
            let mut count = 0;
            let list = made(ibv_get_device_list(&mut count))?;
            let mut devices = (0..count as usize).map(|index| *list.add(index));
            let device =
                devices.find(|&d| CStr::from_ptr(ibv_get_device_name(d)).to_str() == Ok(name));
            let context = device.map(|device| made(ibv_open_device(device)));
            ibv_free_device_list(list);
            let context =
                context.with_context(|| format!("there is no RDMA device {name:?}"))??;
            let mut gid = ibv_gid { raw: [0; 16] };
            done(ibv_query_gid(context, PORT, GID_INDEX.into(), &mut gid))?;
            let channel = made(ibv_create_comp_channel(context))?;
            (context, channel, Gid(gid.raw))
        };
        Ok(Self {
            context,
            channel,
            gid,
            pds: Vec::new(),
            mrs: Vec::new(),
            cqs: Vec::new(),
            srqs: Vec::new(),
            qps: Vec::new(),
            address_handles: Vec::new(),
            buffers: Vec::new(),
        })
    }

    /// A pointer to `len` bytes of one of our buffers.
    fn pointer(&mut self, address: u64, len: usize) -> Result<*mut u8> {
        let found = self.buffers.iter_mut().rev().find_map(|buffer| {
            let offset = (address as usize).checked_sub(buffer.as_ptr().addr())?;
            (offset + len <= buffer.len()).then(|| buffer.as_mut_ptr().wrapping_add(offset))
        });
        found.context("the range is in no buffer")
    }

    fn datagram_operands(&mut self, qp: *mut ibv_qp, request: &SendWr<'_>) -> Result<ud_t> {
        let operands: DatagramOperands = request.header.operands.get();
        let address = operands.address;
        let mut route = translate::route(address.dgid, address.gid_index, address.hop_limit);
        route.grh.traffic_class = (address.class_and_flow >> 20) as u8;
        route.grh.flow_label = address.class_and_flow & 0xf_ffff;
        // SAFETY: the QP is live, and so its PD is.
        let ah = unsafe { ibv_create_ah((*qp).pd, &mut route) };
        keep(&mut self.address_handles, ah)?;
        Ok(ud_t {
            ah,
            remote_qpn: operands.remote_qpn,
            remote_qkey: operands.remote_qkey,
        })
    }
}

/// Hands `requests` to `post` one by one, with a place for it to name a bad one.
fn post_receives(
    requests: &[RecvWr<'_>],
    post: impl Fn(*mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
) -> Result<()> {
    for request in requests {
        let mut sges = translate::sges(request.payload);
        let mut work = ibv_recv_wr {
            wr_id: request.header.wr_id,
            next: null_mut(),
            sg_list: sges.as_mut_ptr(),
            num_sge: sges.len() as c_int,
        };
        done(post(&mut work, &mut null_mut()))?;
    }
    Ok(())
}

impl Endpoint for NativeEndpoint {
    fn gid(&self) -> (u8, Gid) {
        (GID_INDEX, self.gid)
    }

    fn mtu(&mut self) -> Result<usize> {
        let mut port: ibv_port_attr = zeroed();
        // SAFETY: the context is live.
        done(unsafe { ibv_query_port(self.context, PORT, &mut port) })?;
        Ok(128 << port.active_mtu)
    }

    fn alloc(&mut self, len: usize) -> Result<u64> {
        let buffer = vec![0; len.next_multiple_of(PAGE) + PAGE];
        let address = buffer.as_ptr().addr().next_multiple_of(PAGE);
        self.buffers.push(buffer);
        Ok(address as u64)
    }

    fn store(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        let target = self.pointer(address, bytes.len())?;
        // SAFETY: the range is inside a buffer, to which there is no reference.
        unsafe { ptr::copy(bytes.as_ptr(), target, bytes.len()) };
        Ok(())
    }

    fn load(&mut self, address: u64, into: &mut [u8]) -> Result<()> {
        let source = self.pointer(address, into.len())?;
        // SAFETY: as in `store`.
        unsafe { ptr::copy(source, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    fn create_pd(&mut self) -> Result<Pd> {
        // SAFETY: the context is live.
        let handle = keep(&mut self.pds, unsafe { ibv_alloc_pd(self.context) })?;
        let context = pvrdma_driver::Context::KERNEL;
        Ok(Pd { handle, context })
    }

    fn register(&mut self, pd: Pd, address: u64, len: usize, access: Access) -> Result<Mr> {
        let (pd, start) = (find(&self.pds, pd.handle)?, self.pointer(address, len)?);
        // SAFETY: the PD is live, and buffers outlive regions.
        let mr = unsafe { ibv_reg_mr(pd, start.cast(), len, access.0 as c_int) };
        let handle = keep(&mut self.mrs, mr)?;
        // SAFETY: it was just made.
        let (lkey, rkey) = unsafe { ((*mr).lkey, (*mr).rkey) };
        Ok(Mr {
            handle,
            lkey,
            rkey,
            address,
        })
    }

    fn deregister(&mut self, mr: Mr) -> Result<()> {
        // SAFETY: the region is live, and is forgotten next.
        done(unsafe { ibv_dereg_mr(find(&self.mrs, mr.handle)?) })?;
        self.mrs[mr.handle as usize] = null_mut();
        Ok(())
    }

    fn create_cq(&mut self, entries: u32) -> Result<Cq> {
        let entries = entries as c_int;
        // SAFETY: the context and the channel are live.
        let cq = unsafe { ibv_create_cq(self.context, entries, null_mut(), self.channel, 0) };
        let handle = keep(&mut self.cqs, cq)?;
        Ok(Cq { handle })
    }

    fn create_srq(&mut self, pd: Pd, max_wr: u32, max_sge: u32) -> Result<Srq> {
        let mut init: ibv_srq_init_attr = zeroed();
        (init.attr.max_wr, init.attr.max_sge) = (max_wr, max_sge);
        // SAFETY: the PD is live.
        let srq = unsafe { ibv_create_srq(find(&self.pds, pd.handle)?, &mut init) };
        let handle = keep(&mut self.srqs, srq)?;
        Ok(Srq { handle })
    }

    fn set_srq_limit(&mut self, srq: Srq, srq_limit: u32) -> Result<()> {
        let (srq, mask) = (find(&self.srqs, srq.handle)?, SrqAttrMask::LIMIT.0 as c_int);
        let mut attributes = ibv_srq_attr {
            srq_limit,
            ..zeroed()
        };
        // SAFETY: the SRQ is live.
        Ok(done(unsafe { ibv_modify_srq(srq, &mut attributes, mask) })?)
    }

    fn query_srq(&mut self, srq: Srq) -> Result<SrqAttributes> {
        let mut attributes: ibv_srq_attr = zeroed();
        // SAFETY: the SRQ is live.
        done(unsafe { ibv_query_srq(find(&self.srqs, srq.handle)?, &mut attributes) })?;
        Ok(SrqAttributes {
            max_wr: attributes.max_wr,
            max_sge: attributes.max_sge,
            srq_limit: attributes.srq_limit,
            ..Default::default()
        })
    }

    fn create_qp(&mut self, pd: Pd, config: &QpConfig) -> Result<Qp> {
        let srq = config.srq.map(|srq| find(&self.srqs, srq.handle));
        let mut init = ibv_qp_init_attr {
            qp_context: null_mut(),
            send_cq: find(&self.cqs, config.send_cq.handle)?,
            recv_cq: find(&self.cqs, config.recv_cq.handle)?,
            srq: srq.transpose()?.unwrap_or(null_mut()),
            cap: translate::sizes(config.sizes),
            qp_type: config.kind.0.into(),
            sq_sig_all: config.signal_all.into(),
        };
        // SAFETY: all that `init` names is live.
        let qp = unsafe { ibv_create_qp(find(&self.pds, pd.handle)?, &mut init) };
        let handle = keep(&mut self.qps, qp)?;
        // SAFETY: it was just made.
        let number = unsafe { (*qp).qp_num };
        Ok(Qp { handle, number })
    }

    fn modify_qp(&mut self, qp: Qp, transition: &Transition) -> Result<()> {
        let (qp, mask) = (find(&self.qps, qp.handle)?, transition.mask.0 as c_int);
        let mut attributes = translate::to_host(&transition.attributes);
        // SAFETY: the QP is live.
        Ok(done(unsafe { ibv_modify_qp(qp, &mut attributes, mask) })?)
    }

    fn query_qp(&mut self, qp: Qp) -> Result<QpAttributes> {
        const EVERYTHING: c_int = (1 << 21) - 1;
        let (qp, mut attributes) = (find(&self.qps, qp.handle)?, zeroed());
        // SAFETY: the QP is live.
        done(unsafe { ibv_query_qp(qp, &mut attributes, EVERYTHING, &mut zeroed()) })?;
        Ok(translate::from_host(&attributes))
    }

    fn destroy_qp(&mut self, qp: Qp) -> Result<()> {
        // SAFETY: the QP is live, and is forgotten next.
        done(unsafe { ibv_destroy_qp(find(&self.qps, qp.handle)?) })?;
        self.qps[qp.handle as usize] = null_mut();
        Ok(())
    }

    fn post_sends(&mut self, qp: Qp, requests: &[SendWr<'_>]) -> Result<()> {
        let qp = find(&self.qps, qp.handle)?;
        let sges = requests.iter().map(|send| translate::sges(send.payload));
        let mut sges: Vec<_> = sges.collect();
        let mut list = Vec::new();
        for (request, sges) in requests.iter().zip(&mut sges) {
            let mut work = translate::send(&request.header, sges);
            // SAFETY: the QP is live.
            if unsafe { (*qp).qp_type } == u32::from(QpType::UD.0) {
                work.wr.ud = self.datagram_operands(qp, request)?;
            }
            list.push(work);
        }
        let mut first = null_mut();
        for work in list.iter_mut().rev() {
            work.next = first;
            first = work;
        }
        // SAFETY: the QP is live, and the list and its SGEs outlive the call.
        Ok(done(unsafe { ibv_post_send(qp, first, &mut null_mut()) })?)
    }

    fn post_recvs(&mut self, qp: Qp, requests: &[RecvWr<'_>]) -> Result<()> {
        let qp = find(&self.qps, qp.handle)?;
        // SAFETY: the QP is live.
        post_receives(requests, |work, bad| unsafe {
            ibv_post_recv(qp, work, bad)
        })
    }

    fn post_srq_recvs(&mut self, srq: Srq, requests: &[RecvWr<'_>]) -> Result<()> {
        let srq = find(&self.srqs, srq.handle)?;
        // SAFETY: the SRQ is live.
        post_receives(requests, |work, bad| unsafe {
            ibv_post_srq_recv(srq, work, bad)
        })
    }

    fn poll(&mut self, cq: Cq) -> Result<Option<Cqe>> {
        let mut completion: ibv_wc = zeroed();
        // SAFETY: the CQ is live, and there is room for one completion.
        let count = unsafe { ibv_poll_cq(find(&self.cqs, cq.handle)?, 1, &mut completion) };
        ensure!(count >= 0, "the poll failed");
        let is_other = |qp: &&*mut ibv_qp| {
            // SAFETY: a QP that is not null is live.
            unsafe { qp.as_ref() }.is_none_or(|qp| qp.qp_num != completion.qp_num)
        };
        let qp_handle = self.qps.iter().take_while(is_other).count() as u32;
        Ok((count == 1).then(|| translate::completion(&completion, qp_handle)))
    }

    fn arm(&mut self, cq: Cq, solicited_only: bool) -> Result<()> {
        let cq = find(&self.cqs, cq.handle)?;
        // SAFETY: the CQ is live.
        Ok(done(unsafe {
            ibv_req_notify_cq(cq, solicited_only.into())
        })?)
    }

    fn next_notification(&mut self, patience: Duration) -> Result<Option<Cq>> {
        let mut cq = null_mut();
        // SAFETY: the channel is live, and names a live CQ.
        unsafe {
            if !is_readable((*self.channel).fd, patience)? {
                return Ok(None);
            }
            done(ibv_get_cq_event(self.channel, &mut cq, &mut null_mut()))?;
            ibv_ack_cq_events(cq, 1);
        }
        let handle = handle_of(&self.cqs, cq);
        Ok(Some(Cq { handle }))
    }

    fn next_event(&mut self, patience: Duration) -> Result<Option<Event>> {
        let mut event: ibv_async_event = zeroed();
        // SAFETY: the context is live. The event's pointers are only compared.
        unsafe {
            if !is_readable((*self.context).async_fd, patience)? {
                return Ok(None);
            }
            done(ibv_get_async_event(self.context, &mut event))?;
            ibv_ack_async_event(&mut event);
            let kind = EventType(event.event_type as u32);
            let info = match kind {
                EventType::CQ_ERROR => handle_of(&self.cqs, event.element.cq),
                EventType::SRQ_ERROR | EventType::SRQ_LIMIT_REACHED => {
                    handle_of(&self.srqs, event.element.srq)
                }
                _ => handle_of(&self.qps, event.element.qp),
            };
            Ok(Some(Event { kind, info }))
        }
    }
}

impl Drop for NativeEndpoint {
    fn drop(&mut self) {
        fn destroy_all<T>(list: &[*mut T], destroy: unsafe extern "C" fn(*mut T) -> c_int) {
            for &object in list.iter().filter(|object| !object.is_null()) {
                // SAFETY: it is live, and what depended on it is gone.
                unsafe { destroy(object) };
            }
        }
        destroy_all(&self.qps, ibv_destroy_qp);
        destroy_all(&self.address_handles, ibv_destroy_ah);
        destroy_all(&self.srqs, ibv_destroy_srq);
        destroy_all(&self.cqs, ibv_destroy_cq);
        destroy_all(&self.mrs, ibv_dereg_mr);
        destroy_all(&self.pds, ibv_dealloc_pd);
        destroy_all(&[self.channel], ibv_destroy_comp_channel);
        destroy_all(&[self.context], ibv_close_device);
    }
}
