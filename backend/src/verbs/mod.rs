//! The verbs backend: a host RDMA device moves the data, straight from and into guest pages.
//!
//! The daemon copies work requests one way and completions the other. `docs/verbs-backend.md` is
//! the manual.

mod adapter;
mod addresses;
mod by_handle;
mod events;
mod fabric;
mod host;
mod manager;
mod memory;
mod neighbours;
mod queues;
mod receives;
mod removal;
mod sends;
mod slots;
mod turns;
mod way;
mod window;

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use pvrdma_ring::abi::{EventType, PortState, QpAttrMask, QpAttributes, QpState, QpType};

pub use self::adapter::{AdapterChoice, OpenError};
use self::addresses::Addresses;
use self::by_handle::ByHandle;
pub use self::fabric::{Tenant, VerbsFabric};
pub use self::host::keep_payload_out_of_cqes;
use self::host::{Channel, Completions, Pd, RecvList, SendList};
use self::memory::Memory;
use self::queues::{HostQp, HostSrq};
use crate::objects::GSI_HANDLE;
use crate::work::{RecvWork, SendWork};
use crate::{
    AddressChange, Backend, Clash, Error, Limits, Object, Objects, PortStatus, Progress, Result,
    Turn,
};

/// The index of the completion channel in [`Backend::descriptors`].
const CHANNEL: usize = 0;

/// What all queues of a device use.
struct Common {
    memory: Memory,
    addresses: Addresses,
    /// Room for one WQE of each kind, and for one batch in each direction.
    send: SendWork,
    receive: RecvWork,
    send_list: SendList,
    recv_list: RecvList,
    completions: Completions,
}

struct Verbs {
    common: Common,
    channel: Arc<Channel>,
    /// All but QP1.
    qps: ByHandle<HostQp>,
    srqs: ByHandle<HostSrq>,
    /// By QP number.
    handles: HashMap<u32, u32>,
    /// The host's device has failed or was removed, and this is about to be given up.
    is_lost: bool,
}

impl Verbs {
    fn new(channel: Arc<Channel>, memory: Memory, addresses: Addresses) -> Self {
        Self {
            common: Common {
                memory,
                addresses,
                send: SendWork::default(),
                receive: RecvWork::default(),
                send_list: SendList::default(),
                recv_list: RecvList::default(),
                completions: Completions::default(),
            },
            channel,
            qps: ByHandle::default(),
            srqs: ByHandle::default(),
            handles: HashMap::new(),
            is_lost: false,
        }
    }

    /// A host QP cannot be paused, so each of these kinds that could move data is ended.
    fn stop_qps(&mut self, objects: &Objects, is_affected: impl Fn(QpType) -> bool) {
        let now = Instant::now();
        for (handle, qp) in self.qps.iter_mut() {
            let guest = &objects.qps[handle];
            if is_affected(guest.kind) && !matches!(guest.state(), QpState::RESET | QpState::INIT) {
                qp.start_flushing(now);
                qp.was_stopped = true;
                objects.mailbox.post(handle);
            }
        }
    }
}

#[cold]
fn host_failed(objects: &mut Objects, qp: u32, action: &str, error: &io::Error) {
    if !matches!(objects.qps[qp].state(), QpState::ERR | QpState::RESET) {
        log::warn!(target: &objects.name, "QP {qp} fails: the host cannot {action}: {error}");
    }
    objects.fail_qp(qp, Some(EventType::QP_FATAL));
}

impl Backend for Verbs {
    fn limits(&self) -> Limits {
        self.common.addresses.adapter.limits
    }

    fn port(&self) -> PortStatus {
        let Addresses {
            context, adapter, ..
        } = &self.common.addresses;
        let is_active = context.port(adapter.port).is_ok_and(|port| port.is_active);
        PortStatus {
            state: match is_active {
                true => PortState::ACTIVE,
                false => PortState::DOWN,
            },
            mtu: adapter.mtu,
        }
    }

    fn change_address(&mut self, change: AddressChange) {
        self.common.addresses.member.change_address(change);
    }

    fn clashes(&self) -> Vec<Clash> {
        self.common.addresses.member.clashes()
    }

    /// Daemons send no datagram to a suspended address, but programs on bare metal still could.
    fn link_went_down(&mut self, objects: &mut Objects) {
        let is_granted = self.common.addresses.is_granted;
        self.stop_qps(objects, |kind| kind == QpType::RC || is_granted);
    }

    fn create(&mut self, objects: &mut Objects, object: Object) -> Result<()> {
        let Common {
            memory, addresses, ..
        } = &mut self.common;
        match object {
            Object::Context(_) | Object::Cq(_) => {}
            Object::Pd(handle) => {
                let pd = Pd::new(&addresses.context);
                let pd = pd.map_err(|error| Error::host("allocate a PD", error))?;
                memory.pds.insert(handle, pd);
            }
            Object::Mr(mr) => memory.register(objects, mr, addresses.adapter.limits.atomics)?,
            Object::Srq(handle) => self.create_srq(objects, handle)?,
            // What came for an earlier QP1 is out of date.
            Object::Qp(GSI_HANDLE) => while addresses.member.take_datagram().is_some() {},
            Object::Qp(handle) => self.create_qp(objects, handle)?,
        }
        Ok(())
    }

    fn destroy(&mut self, objects: &mut Objects, object: Object) {
        match object {
            Object::Context(_) | Object::Cq(_) => {}
            Object::Pd(handle) => drop(self.common.memory.pds.remove(handle)),
            Object::Mr(handle) => self.common.memory.deregister(handle),
            Object::Srq(handle) => drop(self.srqs.remove(handle)),
            Object::Qp(handle) => self.destroy_qp(objects, handle),
        }
    }

    fn modify_qp(
        &mut self,
        objects: &mut Objects,
        qp: u32,
        mask: QpAttrMask,
        attributes: &QpAttributes,
    ) -> Result<()> {
        match qp {
            GSI_HANDLE => Ok(()),
            _ => self.change_qp(objects, qp, mask, attributes),
        }
    }

    fn advance(&mut self, objects: &mut Objects, qp: u32, turn: &mut Turn) -> Progress {
        match qp {
            GSI_HANDLE => manager::advance(&mut self.common, objects, turn),
            _ => self.serve(objects, qp, turn),
        }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.channel.fd(), self.common.addresses.context.event_fd()]
    }

    fn take_events(&mut self, objects: &mut Objects, index: usize, watch: &mut dyn FnMut(u32)) {
        match index {
            CHANNEL => self.take_cq_events(watch),
            _ => self.take_async_events(objects),
        }
    }

    fn freeze(&mut self, objects: &mut Objects) {
        self.stop_qps(objects, |_| true);
    }

    fn memory_changed(&mut self, objects: &Objects) {
        self.common.memory.revoke_unplugged(objects);
    }
}
