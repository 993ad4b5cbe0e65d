//! What a case may ask of either end, and how the Rust guest provides it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use pvrdma_driver::abi::command::SrqAttributes;
use pvrdma_driver::abi::{Access, Cqe, Event, Gid, QpAttributes, QpType};
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{
    Buffer, Cq, Guest, Mr, Node, Pd, Placement, Qp, QpConfig, RecvWr, SendWr, Srq, Transition,
};

use crate::witness::Witness;

/// One process with verbs. Handles are the endpoint's own, and its CQEs and events use them.
pub trait Endpoint {
    /// The index and value of its GID, which is an IPv4 address.
    fn gid(&self) -> (u8, Gid);
    /// The port's active MTU, in bytes.
    fn mtu(&mut self) -> Result<usize>;

    /// The address of new, zeroed pages.
    fn alloc(&mut self, len: usize) -> Result<u64>;
    fn store(&mut self, address: u64, bytes: &[u8]) -> Result<()>;
    fn load(&mut self, address: u64, into: &mut [u8]) -> Result<()>;

    fn create_pd(&mut self) -> Result<Pd>;
    fn register(&mut self, pd: Pd, address: u64, len: usize, access: Access) -> Result<Mr>;
    fn deregister(&mut self, mr: Mr) -> Result<()>;
    /// All CQs notify through one channel.
    fn create_cq(&mut self, entries: u32) -> Result<Cq>;
    fn create_srq(&mut self, pd: Pd, max_wr: u32, max_sge: u32) -> Result<Srq>;
    fn set_srq_limit(&mut self, srq: Srq, limit: u32) -> Result<()>;
    fn query_srq(&mut self, srq: Srq) -> Result<SrqAttributes>;
    fn create_qp(&mut self, pd: Pd, config: &QpConfig) -> Result<Qp>;
    fn modify_qp(&mut self, qp: Qp, transition: &Transition) -> Result<()>;
    fn query_qp(&mut self, qp: Qp) -> Result<QpAttributes>;
    fn destroy_qp(&mut self, qp: Qp) -> Result<()>;

    fn post_sends(&mut self, qp: Qp, requests: &[SendWr<'_>]) -> Result<()>;
    fn post_recvs(&mut self, qp: Qp, requests: &[RecvWr<'_>]) -> Result<()>;
    fn post_srq_recvs(&mut self, srq: Srq, requests: &[RecvWr<'_>]) -> Result<()>;
    fn poll(&mut self, cq: Cq) -> Result<Option<Cqe>>;
    fn arm(&mut self, cq: Cq, solicited_only: bool) -> Result<()>;
    fn next_notification(&mut self, patience: Duration) -> Result<Option<Cq>>;
    fn next_event(&mut self, patience: Duration) -> Result<Option<Event>>;

    /// What lies beneath, for cases that need our device.
    fn as_guest(&mut self) -> Option<&mut GuestEndpoint> {
        None
    }
}

/// Resumes a paused guest so that its device is made anew from its saved state.
pub fn resume_from_saved_state(guest: &mut Guest) -> Result<()> {
    /// Where the root has the mark by which a device knows that it is as the device left it.
    const STOP_MARK: u64 = 56;
    let mark = guest.saved_pages()[0] + STOP_MARK;
    guest.ram().write(mark, &!guest.ram().read::<u64>(mark)?)?;
    Ok(guest.resume()?)
}

/// A Rust guest on any link. Its buffers have scattered pages.
pub struct GuestEndpoint {
    pub node: Node,
    /// Its daemon and the number of its device there, if the rig started that daemon.
    pub daemon: Option<(Arc<dyn Witness>, usize)>,
    /// Restarts a stock guest's daemon, which is the only way to restore its device.
    pub restart: Option<Box<dyn Fn() -> Result<()>>>,
    buffers: BTreeMap<u64, Buffer>,
    /// Set if its device is restored before each step: whether either end has made a datagram QP.
    has_datagrams: Option<Arc<AtomicBool>>,
    restores_left: u32,
}

impl GuestEndpoint {
    pub fn new(node: Node, daemon: Option<(Arc<dyn Witness>, usize)>) -> Self {
        Self {
            node,
            daemon,
            restart: None,
            buffers: BTreeMap::new(),
            has_datagrams: None,
            restores_left: 0,
        }
    }

    /// Has its device made anew from its saved state before each command and post. The pause for that
    /// would lose datagrams, so once `has_datagrams` is set, it comes only before commands.
    pub fn restore_before_each_step(&mut self, has_datagrams: &Arc<AtomicBool>) {
        // The few cases that take more steps would take hours.
        (self.has_datagrams, self.restores_left) = (Some(has_datagrams.clone()), 100);
    }

    fn before_command(&mut self) -> Result<&mut Guest> {
        let guest = &mut self.node.guest;
        let is_running = guest
            .link::<VhostUser>()
            .is_some_and(|link| !link.is_paused());
        if self.restores_left > 0 && is_running {
            self.restores_left -= 1;
            guest.pause()?;
            resume_from_saved_state(guest)?;
        } else if let (1.., Some(restart)) = (self.restores_left, &self.restart) {
            self.restores_left -= 1;
            restart()?;
        }
        Ok(guest)
    }

    fn before_post(&mut self) -> Result<&mut Guest> {
        match self
            .has_datagrams
            .as_ref()
            .is_some_and(|has| has.load(Relaxed))
        {
            true => Ok(&mut self.node.guest),
            false => self.before_command(),
        }
    }

    /// The buffer that holds `address`, and the offset in it.
    pub fn locate(&self, address: u64) -> Result<(Buffer, usize)> {
        let nearest = self.buffers.range(..=address).next_back();
        let (start, buffer) = nearest.context("the address is in no buffer")?;
        Ok((buffer.clone(), (address - start) as usize))
    }
}

impl Endpoint for GuestEndpoint {
    fn gid(&self) -> (u8, Gid) {
        (0, self.node.gid)
    }

    fn mtu(&mut self) -> Result<usize> {
        let mtu = self.node.guest.query_port()?.active_mtu;
        Ok(mtu.bytes().context("the port has an unknown MTU")? as usize)
    }

    fn alloc(&mut self, len: usize) -> Result<u64> {
        let buffer = self.node.guest.alloc(len, Placement::Scattered)?;
        let address = buffer.address();
        self.buffers.insert(address, buffer);
        Ok(address)
    }

    fn store(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        let (buffer, offset) = self.locate(address)?;
        Ok(self.node.guest.write(&buffer, offset, bytes)?)
    }

    fn load(&mut self, address: u64, into: &mut [u8]) -> Result<()> {
        let (buffer, offset) = self.locate(address)?;
        Ok(buffer.read(self.node.guest.ram(), offset, into)?)
    }

    fn create_pd(&mut self) -> Result<Pd> {
        Ok(self.node.guest.create_pd(self.node.context)?)
    }

    fn register(&mut self, pd: Pd, address: u64, len: usize, access: Access) -> Result<Mr> {
        let (buffer, offset) = self.locate(address)?;
        let range = offset..offset + len;
        Ok(self
            .before_command()?
            .register_range(pd, &buffer, range, access)?)
    }

    fn deregister(&mut self, mr: Mr) -> Result<()> {
        Ok(self.before_command()?.deregister(mr)?)
    }

    fn create_cq(&mut self, entries: u32) -> Result<Cq> {
        Ok(self.node.guest.create_cq(self.node.context, entries)?)
    }

    fn create_srq(&mut self, pd: Pd, max_wr: u32, max_sge: u32) -> Result<Srq> {
        Ok(self.before_command()?.create_srq(pd, max_wr, max_sge)?)
    }

    fn set_srq_limit(&mut self, srq: Srq, limit: u32) -> Result<()> {
        Ok(self.before_command()?.set_srq_limit(srq, limit)?)
    }

    fn query_srq(&mut self, srq: Srq) -> Result<SrqAttributes> {
        Ok(self.before_command()?.query_srq(srq)?)
    }

    fn create_qp(&mut self, pd: Pd, config: &QpConfig) -> Result<Qp> {
        if let (Some(has_datagrams), false) = (&self.has_datagrams, config.kind == QpType::RC) {
            has_datagrams.store(true, Relaxed);
        }
        Ok(self.before_command()?.create_qp(pd, config)?)
    }

    fn modify_qp(&mut self, qp: Qp, transition: &Transition) -> Result<()> {
        Ok(self.before_command()?.modify_qp(qp, transition)?)
    }

    fn query_qp(&mut self, qp: Qp) -> Result<QpAttributes> {
        Ok(self.before_command()?.query_qp(qp)?)
    }

    fn destroy_qp(&mut self, qp: Qp) -> Result<()> {
        Ok(self.before_command()?.destroy_qp(qp)?)
    }

    fn post_sends(&mut self, qp: Qp, requests: &[SendWr<'_>]) -> Result<()> {
        Ok(self
            .before_post()?
            .post_sends(qp, requests.iter().copied())?)
    }

    fn post_recvs(&mut self, qp: Qp, requests: &[RecvWr<'_>]) -> Result<()> {
        Ok(self
            .before_post()?
            .post_recvs(qp, requests.iter().copied())?)
    }

    fn post_srq_recvs(&mut self, srq: Srq, requests: &[RecvWr<'_>]) -> Result<()> {
        let requests = requests.iter().copied();
        Ok(self.before_post()?.post_srq_recvs(srq, requests)?)
    }

    fn poll(&mut self, cq: Cq) -> Result<Option<Cqe>> {
        Ok(self.node.guest.poll(cq)?)
    }

    fn arm(&mut self, cq: Cq, solicited_only: bool) -> Result<()> {
        Ok(self.before_post()?.arm(cq, solicited_only)?)
    }

    fn next_notification(&mut self, patience: Duration) -> Result<Option<Cq>> {
        Ok(self.node.guest.next_notification(patience)?)
    }

    fn next_event(&mut self, patience: Duration) -> Result<Option<Event>> {
        Ok(self.node.guest.next_event(patience)?)
    }

    fn as_guest(&mut self) -> Option<&mut GuestEndpoint> {
        Some(self)
    }
}
