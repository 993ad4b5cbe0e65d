//! What the devices of one daemon share.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use pvrdma_device::Backend;
use pvrdma_ring::abi::Gid;

use super::Verbs;
use super::adapter::{Adapter, AdapterChoice, OpenError};
use super::addresses::Addresses;
use super::cm::{CmProxy, Grant, HostCm};
use super::host::{Channel, Context};
use super::memory::Memory;
use super::neighbours::Neighbours;
use super::paths::AdapterUse;
use super::removal::NodeWatch;
use crate::directory::{Directory, Member};
use crate::local::Local;
use crate::shared_device::{Attachment, Fabric};
use crate::tcp::Hosts;

/// A device that is to be attached.
pub struct Tenant {
    pub name: Arc<str>,
    /// One of the host's addresses that it may use as its own, towards any RoCE peer.
    pub host_gid: Option<Gid>,
    /// The ports of that address at which such peers can ask it for connections.
    pub host_ports: Vec<u16>,
    /// The traffic class of all that it sends, whatever its guest asks for.
    pub traffic_class: u8,
}

impl Tenant {
    fn open_cm(&self) -> Option<HostCm> {
        let grant = Grant {
            address: self.host_gid?,
            ports: self.host_ports.clone(),
            traffic_class: self.traffic_class,
        };
        HostCm::open(grant)
            .inspect_err(|error| warn_of_cm(&self.name, error))
            .ok()
    }
}

fn warn_of_cm(name: &str, error: &io::Error) {
    log::warn!(
        target: name,
        "rdma_cm will reach only other guests: {error}; hosts with no daemon need librdmacm1, and \
         access to /dev/infiniband/rdma_cm (module rdma_ucm)"
    );
}

/// Each device has a host context of its own, so its events concern it alone.
struct Opened {
    context: Arc<Context>,
    channel: Arc<Channel>,
    memory: Memory,
    watch: NodeWatch,
    cm: Option<HostCm>,
    tenant: Tenant,
}

impl Opened {
    fn new(adapter: &Adapter, tenant: Tenant) -> io::Result<Self> {
        let context = Context::open(&adapter.device)?;
        Ok(Self {
            channel: Channel::new(&context)?,
            memory: Memory::new(&context)?,
            watch: adapter.watch.try_clone()?,
            context,
            cm: tenant.open_cm(),
            tenant,
        })
    }
}

pub struct VerbsFabric {
    adapter: Arc<Adapter>,
    adapter_use: AdapterUse,
    hosts: Option<Arc<Hosts>>,
    directory: Arc<Directory>,
    neighbours: Arc<Neighbours>,
    opened: Mutex<HashMap<Arc<str>, Opened>>,
}

impl VerbsFabric {
    /// `hosts` is the path over TCP, if the daemon has peers.
    pub fn open(
        choice: &AdapterChoice,
        adapter_use: AdapterUse,
        hosts: Option<Arc<Hosts>>,
    ) -> Result<Self, OpenError> {
        // If this fails, the registration that meets the limit says so.
        let _ = getrlimit(Resource::RLIMIT_MEMLOCK)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_MEMLOCK, most, most));
        let adapter = Adapter::open(choice)?;
        if adapter.is_rxe() && adapter_use == AdapterUse::OtherHosts && choice.device.is_none() {
            return Err(OpenError::SoftwareOnly(adapter.device));
        }
        let Adapter {
            device, port, gid, ..
        } = &adapter;
        log::info!("guests send through {device} port {port}, as {gid}");
        Ok(Self {
            adapter: Arc::new(adapter),
            adapter_use,
            directory: (hosts.as_ref()).map_or_else(Arc::default, |it| it.directory.clone()),
            hosts,
            neighbours: Arc::default(),
            opened: Mutex::default(),
        })
    }

    /// Opens the host's device for `tenant`, which can then be attached, once. No two tenants at a
    /// time may have the same `host_gid`.
    pub fn admit(&self, tenant: Tenant) -> Result<(), OpenError> {
        let (name, host_gid) = (tenant.name.clone(), tenant.host_gid);
        let device = || self.adapter.device.clone();
        host_gid.map_or(Ok(()), |gid| self.check_host_gid(gid))?;
        let opened = Opened::new(&self.adapter, tenant);
        match opened {
            Ok(opened) => drop(self.opened.lock().insert(name, opened)),
            Err(error) if self.adapter_use == AdapterUse::OtherHosts => {
                log::warn!(target: &name, "going without {}: {error}", device());
            }
            Err(error) => return Err(OpenError::Unusable(device(), error)),
        }
        Ok(())
    }

    /// Whether the host's port had `gid` when it was opened.
    pub fn check_host_gid(&self, gid: Gid) -> Result<(), OpenError> {
        match self.adapter.gids.contains(&gid) {
            true => Ok(()),
            false => Err(OpenError::NoSuchGid(self.adapter.device.clone(), gid)),
        }
    }

    pub fn adapter_use(&self) -> AdapterUse {
        self.adapter_use
    }

    pub fn hosts(&self) -> Option<&Arc<Hosts>> {
        self.hosts.as_ref()
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    /// The host's address that guests send from, unless they were granted another.
    pub fn host_gid(&self) -> Gid {
        self.adapter.gid
    }
}

impl Fabric for VerbsFabric {
    /// The kernel takes a write to the device, such as rxe's doorbell, only from a process that
    /// still has the very credentials with which it opened it.
    fn reopen(&self) -> io::Result<()> {
        let all = std::mem::take(&mut *self.opened.lock());
        (all.into_values())
            .try_for_each(|opened| self.admit(opened.tenant).map_err(io::Error::other))
    }

    fn attach(&self, attachment: Attachment) -> Box<dyn Backend> {
        let opened = self.opened.lock().remove(&attachment.identity.name);
        let Some(opened) = opened else {
            let member = Member::attach(&self.directory, attachment, Gid::default());
            return Box::new(Local::new(member, self.hosts.clone()));
        };
        let tenant = opened.tenant;
        let own = tenant.host_gid.unwrap_or(self.adapter.gid);
        let device = attachment.device.clone();
        let mut member = Member::attach(&self.directory, attachment, own);
        let cm = opened.cm.map(|host| CmProxy::start(host, &mut member));
        let cm = cm.and_then(|cm| cm.inspect_err(|error| warn_of_cm(&tenant.name, error)).ok());
        let addresses = Addresses {
            local: Local::new(member, self.hosts.clone()),
            own,
            is_granted: tenant.host_gid.is_some(),
            cm,
            traffic_class: tenant.traffic_class,
            source_changes: Default::default(),
            has_warned_of_mtu: false,
            adapter: self.adapter.clone(),
            context: opened.context,
            neighbours: self.neighbours.clone(),
            device,
        };
        let verbs = Verbs::new(
            opened.channel,
            opened.watch,
            opened.memory,
            addresses,
            self.adapter_use,
        );
        Box::new(verbs)
    }
}
