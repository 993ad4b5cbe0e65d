//! `rdma_cm` between a guest and a host that has no daemon.
//!
//! Only the host's kernel can use the adapter's QP1. So for a guest that was granted an address, a
//! thread turns the messages of its QP1 into calls to librdmacm, and that library's events back.

mod connections;
mod messages;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
use pvrdma_ring::abi::{Gid, QpAttributes};

use self::connections::Connections;
pub use self::messages::FromGuest as CmMessage;
use super::host::{CmChannel, CmId, Terms};
use crate::directory::{Datagram, Member};

/// More of a guest's messages are dropped, and it repeats them.
const BACKLOG: usize = 4096;

/// By the peer's address and QP number, each with the id of its connection.
type AllTerms = Mutex<HashMap<(Gid, u32), (u32, Terms)>>;

/// What the operator has given a guest of the host's.
#[derive(Clone)]
pub(super) struct Grant {
    pub address: Gid,
    /// Those at which peers can ask it for a connection.
    pub ports: Vec<u16>,
    pub traffic_class: u8,
}

/// All that must be opened before the sandbox closes.
pub(super) struct HostCm {
    grant: Grant,
    channel: Arc<CmChannel>,
}

impl HostCm {
    pub fn open(grant: Grant) -> io::Result<Self> {
        let (channel, address) = (CmChannel::new()?, SocketAddr::new(grant.address.ip(), 0));
        // The library opens the adapter as the first id is bound, and keeps it open.
        CmId::bound_to(&channel, address, grant.traffic_class)?;
        Ok(Self { grant, channel })
    }
}

/// What waits for the thread.
#[derive(Default)]
struct Inbox {
    datagrams: Vec<Datagram>,
    /// The guest has made its QP1, or destroyed it. That makes earlier messages void.
    is_present: Option<bool>,
    is_over: bool,
}

struct Shared {
    inbox: Mutex<Inbox>,
    alarm: EventFd,
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut Inbox)) {
        change(&mut self.inbox.lock());
        // It fails only if it is set already.
        let _ = self.alarm.write(1);
    }

    fn serve(&self, channel: &CmChannel, mut connections: Connections) {
        loop {
            let mut both =
                [self.alarm.as_fd(), channel.fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let wait = connections.repeat_requests();
            // Rounded up, so that the wait does not end just too early.
            let timeout = PollTimeout::from(wait.map(|it| it.as_millis() as u16 + 1));
            // After any failure there is only nothing to read.
            let _ = (poll(&mut both, timeout), self.alarm.read());
            let inbox = std::mem::take(&mut *self.inbox.lock());
            if inbox.is_over {
                return;
            } else if let Some(is_present) = inbox.is_present {
                connections.set_present(is_present);
            }
            (inbox.datagrams.iter()).for_each(|datagram| connections.take_from_guest(datagram));
            connections.take_from_host();
        }
    }
}

/// Its thread ends, and with that its connections, when it is dropped.
pub(super) struct CmProxy {
    shared: Arc<Shared>,
    terms: Arc<AllTerms>,
}

impl CmProxy {
    /// It gets what `member` sends from the granted address to QP1 of no guest.
    pub fn start(host: HostCm, member: &mut Member) -> io::Result<Self> {
        let HostCm { grant, channel } = host;
        let shared = Arc::new(Shared {
            inbox: Mutex::default(),
            alarm: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
        });
        let (address, terms) = (grant.address, Arc::<AllTerms>::default());
        let connections = Connections::new(grant, channel.clone(), member.postbox(), terms.clone());
        let (ours, theirs) = (shared.clone(), shared.clone());
        std::thread::Builder::new()
            .name("rdma-cm".into())
            .spawn(move || theirs.serve(&channel, connections))?;
        member.set_outlet(move |datagram| {
            let is_taken =
                datagram.source == address && ours.inbox.lock().datagrams.len() < BACKLOG;
            if is_taken {
                ours.change(|inbox| inbox.datagrams.push(datagram));
            }
            is_taken
        });
        Ok(Self { shared, terms })
    }

    pub fn set_qp1_present(&self, is_present: bool) {
        self.shared.change(|inbox| {
            inbox.datagrams.clear();
            inbox.is_present = Some(is_present);
        });
    }

    /// The host chooses a connection's sequence numbers and MTU, and the guest hears only of some.
    pub fn apply_terms(&self, attributes: &mut QpAttributes) {
        let peer = (attributes.path.dgid, attributes.dest_qp_num);
        if let Some(&(_, terms)) = self.terms.lock().get(&peer) {
            (attributes.rq_psn, attributes.sq_psn) = (terms.rq_psn, terms.sq_psn);
            attributes.path_mtu = terms.mtu;
        }
    }
}

impl Drop for CmProxy {
    fn drop(&mut self) {
        self.shared.change(|inbox| inbox.is_over = true);
    }
}
