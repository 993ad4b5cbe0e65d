//! librdmacm, which connects QPs that it does not own.

use std::io;
use std::mem::zeroed;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use pvrdma_ring::abi::{Mtu, QpState};
use rdma_mummy_sys as sys;
use socket2::SockAddr;
use sys::rdma_cm_event_type as kinds;

use super::{Raw, check, note_destroyed};

const RESOLVE_MILLISECONDS: i32 = 2000;
const BACKLOG: i32 = 128;
/// The level and the number of the option that sets the traffic class.
const TYPE_OF_SERVICE: (i32, i32) = (0, 0);

/// What one end says of itself in a request or a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub qp: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: bool,
    /// Only a request has it.
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub has_srq: bool,
    pub private_data: Vec<u8>,
}

impl Offer {
    /// The result points into `self`.
    fn parameters(&self) -> sys::rdma_conn_param {
        sys::rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: self.private_data.len() as u8,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            flow_control: self.flow_control.into(),
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            srq: self.has_srq.into(),
            qp_num: self.qp,
        }
    }

    /// # Safety
    ///
    /// `found` must be of an event that has not been acknowledged.
    unsafe fn of_peer(found: &sys::rdma_conn_param) -> Self {
        let (data, len) = (found.private_data.cast::<u8>(), found.private_data_len);
        Self {
            qp: found.qp_num,
            // An event has these two as they bear on this end.
            responder_resources: found.initiator_depth,
            initiator_depth: found.responder_resources,
            flow_control: found.flow_control != 0,
            retry_count: found.retry_count,
            rnr_retry_count: found.rnr_retry_count,
            has_srq: found.srq != 0,
            private_data: match data.is_null() {
                true => Vec::new(),
                // SAFETY: the event holds so many bytes.
                false => unsafe { std::slice::from_raw_parts(data, len.into()) }.to_vec(),
            },
        }
    }
}

/// What the host's connection manager has settled with the peer, and the QP must use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub mtu: Mtu,
    pub timeout: u8,
}

pub enum CmEvent {
    AddressResolved,
    RouteResolved,
    /// On a new id.
    Request(CmId, Offer),
    Reply(Offer),
    Established,
    /// The reason, and the private data.
    Rejected(u16, Vec<u8>),
    Disconnected,
    Failed(io::Error),
    Other,
}

pub struct CmChannel(Raw<sys::rdma_event_channel>);

impl CmChannel {
    pub fn new() -> io::Result<Arc<Self>> {
        // SAFETY: the call has no arguments.
        let channel = Self(Raw::new(unsafe { sys::rdma_create_event_channel() })?);
        fcntl(channel.fd(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Arc::new(channel))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.0.get()).fd) }
    }

    /// With the [token](CmId::token) of its id.
    pub fn next_event(self: &Arc<Self>) -> Option<(usize, CmEvent)> {
        let mut event = null_mut();
        // SAFETY: the event is ours until it is acknowledged, and all ids are for connections, whose
        // events have such parameters. The id of a request is new, and so has no other owner.
        unsafe {
            check(sys::rdma_get_cm_event(self.0.get(), &raw mut event)).ok()?;
            let (id, status) = ((*event).id, (*event).status);
            let offer = || Offer::of_peer(&(*event).param.conn);
            let copy = match (*event).event {
                kinds::RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
                kinds::RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
                kinds::RDMA_CM_EVENT_CONNECT_REQUEST if let Ok(raw) = Raw::new(id) => {
                    let _channel = self.clone();
                    CmEvent::Request(CmId { raw, _channel }, offer())
                }
                kinds::RDMA_CM_EVENT_CONNECT_RESPONSE => CmEvent::Reply(offer()),
                kinds::RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established,
                kinds::RDMA_CM_EVENT_REJECTED => {
                    CmEvent::Rejected(status as u16, offer().private_data)
                }
                kinds::RDMA_CM_EVENT_DISCONNECTED | kinds::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    CmEvent::Disconnected
                }
                kinds::RDMA_CM_EVENT_ADDR_ERROR
                | kinds::RDMA_CM_EVENT_ROUTE_ERROR
                | kinds::RDMA_CM_EVENT_CONNECT_ERROR
                | kinds::RDMA_CM_EVENT_UNREACHABLE => {
                    CmEvent::Failed(io::Error::from_raw_os_error(status.saturating_abs()))
                }
                _ => CmEvent::Other,
            };
            sys::rdma_ack_cm_event(event);
            Some((id.addr(), copy))
        }
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        // SAFETY: its ids hold it, and so are gone.
        unsafe { sys::rdma_destroy_event_channel(self.0.get()) }
    }
}

/// Dropping it ends its connection, in whatever state.
pub struct CmId {
    raw: Raw<sys::rdma_cm_id>,
    _channel: Arc<CmChannel>,
}

impl CmId {
    /// Its connections have this traffic class.
    pub fn bound_to(
        channel: &Arc<CmChannel>,
        address: SocketAddr,
        mut traffic_class: u8,
    ) -> io::Result<Self> {
        let (mut raw, space) = (null_mut(), sys::rdma_port_space::RDMA_PS_TCP);
        // SAFETY: the channel is alive.
        check(unsafe { sys::rdma_create_id(channel.0.get(), &raw mut raw, null_mut(), space) })?;
        let id = Self {
            raw: Raw::new(raw)?,
            _channel: channel.clone(),
        };
        let ((level, option), address) = (TYPE_OF_SERVICE, SockAddr::from(address));
        // SAFETY: the id is alive, and the option's byte and the address are only read.
        unsafe {
            check(sys::rdma_set_option(
                raw,
                level,
                option,
                (&raw mut traffic_class).cast(),
                1,
            ))?;
            check(sys::rdma_bind_addr(raw, address.as_ptr().cast_mut().cast()))?;
        }
        Ok(id)
    }

    /// Tells it from all other ids that exist.
    pub fn token(&self) -> usize {
        self.raw.get().addr()
    }

    /// Its own and its peer's.
    pub fn addresses(&self) -> [SocketAddr; 2] {
        // SAFETY: the id is alive, and each address is of the family that it names.
        unsafe {
            let both = &(*self.raw.get()).route.addr;
            let (own, peer) = (&both.src_addr_union, &both.dst_addr_union);
            [(own.src_sin, own.src_sin6), (peer.dst_sin, peer.dst_sin6)].map(|(v4, v6)| {
                let ip = match i32::from(v4.sin_family) {
                    libc::AF_INET => Ipv4Addr::from(v4.sin_addr.s_addr.to_ne_bytes()).into(),
                    _ => Ipv6Addr::from(v6.sin6_addr.s6_addr).into(),
                };
                SocketAddr::new(ip, u16::from_be(v4.sin_port))
            })
        }
    }

    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { sys::rdma_listen(self.raw.get(), BACKLOG) })
    }

    pub fn resolve_address(&self, peer: SocketAddr) -> io::Result<()> {
        let [own, peer] = [self.addresses()[0], peer].map(SockAddr::from);
        let [own, peer] = [&own, &peer].map(|address| address.as_ptr().cast_mut().cast());
        // SAFETY: the id is alive, and the addresses are only read.
        check(unsafe { sys::rdma_resolve_addr(self.raw.get(), own, peer, RESOLVE_MILLISECONDS) })
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { sys::rdma_resolve_route(self.raw.get(), RESOLVE_MILLISECONDS) })
    }

    pub fn connect(&self, offer: &Offer) -> io::Result<()> {
        // SAFETY: the id is alive and has its device, and the parameters are only read.
        check(unsafe { sys::rdma_connect(self.raw.get(), &mut offer.parameters()) })
    }

    pub fn accept(&self, offer: &Offer) -> io::Result<()> {
        // SAFETY: as for `connect`.
        check(unsafe { sys::rdma_accept(self.raw.get(), &mut offer.parameters()) })
    }

    pub fn reject(&self, private_data: &[u8]) -> io::Result<()> {
        let (data, len) = (private_data.as_ptr().cast(), private_data.len() as u8);
        // SAFETY: the id is alive, and so many bytes are only read.
        check(unsafe { sys::rdma_reject(self.raw.get(), data, len) })
    }

    pub fn establish(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { sys::rdma_establish(self.raw.get()) })
    }

    pub fn disconnect(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { sys::rdma_disconnect(self.raw.get()) })
    }

    /// Once the peer's request or reply has come.
    pub fn terms(&self) -> io::Result<Terms> {
        // SAFETY: the structure holds only integers, and the call fills it in.
        let [receiving, sending] = [QpState::RTR, QpState::RTS].map(|state| unsafe {
            let mut found = sys::ibv_qp_attr {
                qp_state: state.0,
                ..zeroed()
            };
            check(sys::rdma_init_qp_attr(
                self.raw.get(),
                &raw mut found,
                &mut 0,
            ))
            .map(|()| found)
        });
        let (receiving, sending) = (receiving?, sending?);
        Ok(Terms {
            rq_psn: receiving.rq_psn & 0xff_ffff,
            sq_psn: sending.sq_psn & 0xff_ffff,
            mtu: Mtu(receiving.path_mtu),
            timeout: sending.timeout,
        })
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: the id is ours, and each of its events was acknowledged as it was read.
        note_destroyed("connection", unsafe {
            sys::rdma_destroy_id(self.raw.get())
        });
    }
}
