//! The verbs backend: a host RDMA device moves the data, straight from and into guest pages.
//!
//! The daemon copies work requests one way and completions the other. A QP that is not on the adapter
//! is served as by the local backend. `docs/verbs-backend.md` is the manual.

mod adapter;
mod addresses;
mod background;
mod backing;
mod cm;
mod commands;
mod datagrams;
mod direct;
mod ending;
mod events;
mod fabric;
mod host;
mod memory;
mod neighbours;
mod paths;
mod physical;
mod posted_sends;
mod queues;
mod receives;
mod removal;
mod send_route;
mod sends;
mod slots;
mod source_changes;
mod turns;
mod windows;

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use pvrdma_device::{
    AddressChange, Backend, ById, Clash, Destination, Error, HostWork, Limits, MrId, Object,
    Objects, Path, Progress, QpId, RecvWork, Result, SendWork, SrqId, Turn,
};
use pvrdma_ring::abi::{EventType, Gid, QpAttrMask, QpAttributes, QpState, QpType};

pub use self::adapter::{AdapterChoice, OpenError, VENDOR_OF_RXE};
use self::addresses::Addresses;
use self::background::Background;
pub use self::cm::CmMessage;
use self::commands::HostCommands;
pub use self::direct::DirectPair;
use self::ending::Drain;
pub use self::fabric::{Tenant, VerbsFabric};
pub use self::host::keep_payload_out_of_cqes;
use self::host::{Channel, Completions, RecvList, SendList};
use self::memory::{Memory, PIN_RAM_ON_DISK, is_on_disk};
pub use self::paths::AdapterUse;
use self::paths::Obstacle;
use self::queues::{HostQp, HostSrq, Phase};
use self::removal::NodeWatch;

// Indices into [`Backend::descriptors`].
const NODE_WATCH: usize = 0;
const CHANNEL: usize = 1;

/// What every queue of a device needs in its turn.
struct SharedByQueues {
    memory: Memory,
    addresses: Addresses,
    /// It runs from the first host QP or window on.
    background: Background,
    /// Room for one WQE of each kind, and for one batch in each direction.
    send: SendWork,
    receive: RecvWork,
    send_list: SendList,
    recv_list: RecvList,
    completions: Completions,
}

struct Verbs {
    shared: SharedByQueues,
    channel: Arc<Channel>,
    watch: Arc<NodeWatch>,
    adapter_use: AdapterUse,
    /// A QP that is not on the adapter keeps the host QP that it has its number from.
    qps: ById<QpId, HostQp>,
    obstacles: ById<QpId, Obstacle>,
    srqs: ById<SrqId, HostSrq>,
    by_number: HashMap<u32, QpId>,
    /// The size of all UD QPs' slots.
    arrival_bytes: Arc<AtomicU64>,
    commands: HostCommands,
    /// The QPs that the guest has destroyed, and the host not yet. Some must be drained first.
    destroyed: Vec<HostQp>,
    drains: Vec<Drain>,
    /// By QP number. Dropping one ends a drain's wait.
    awaited_last_wqes: HashMap<u32, mpsc::Sender<()>>,
    /// The host's device has failed or was removed, and this is about to be given up.
    is_lost: bool,
}

impl Verbs {
    fn new(
        channel: Arc<Channel>,
        watch: NodeWatch,
        memory: Memory,
        addresses: Addresses,
        adapter_use: AdapterUse,
    ) -> Self {
        Self {
            shared: SharedByQueues {
                memory,
                addresses,
                background: Background::default(),
                send: SendWork::default(),
                receive: RecvWork::default(),
                send_list: SendList::default(),
                recv_list: RecvList::default(),
                completions: Completions::default(),
            },
            channel,
            watch: Arc::new(watch),
            adapter_use,
            qps: ById::default(),
            obstacles: ById::default(),
            srqs: ById::default(),
            by_number: HashMap::new(),
            arrival_bytes: Arc::default(),
            commands: HostCommands::default(),
            destroyed: Vec::new(),
            drains: Vec::new(),
            awaited_last_wqes: HashMap::new(),
            is_lost: false,
        }
    }

    /// A host QP cannot be paused, so each of these kinds that could move data is ended.
    fn stop_qps(&mut self, objects: &Objects, is_affected: impl Fn(QpType) -> bool) {
        for id in objects.qps().ids() {
            let guest = &objects.qps()[id];
            if let Some(host) = self.qps.get_mut(id)
                && guest.is_on_adapter()
                && is_affected(guest.kind())
                && !matches!(guest.state(), QpState::RESET | QpState::INIT)
            {
                self.commands.queue(host.stopping());
                host.was_stopped = true;
                objects.wake_qp(id);
            }
        }
    }

    /// Passes on the adapter's `error`, unless the other paths can stand in.
    fn do_without(&self, objects: &Objects, error: Error, obstacle: Obstacle) -> Result<Obstacle> {
        if !self.may_do_without() || matches!(error, Error::Deferred) {
            return Err(error);
        }
        log::warn!(target: objects.name(), "going without the adapter: {error}");
        Ok(obstacle)
    }
}

/// For work that the depth of one queue bounds, and that must be done whole.
fn unlimited_turn(now: Instant) -> Turn {
    Turn {
        now,
        budget: u64::MAX,
        before_sleep: false,
    }
}

#[cold]
fn host_failed(objects: &mut Objects, qp: QpId, action: &str, error: &io::Error) {
    if !matches!(objects.qps()[qp].state(), QpState::ERR | QpState::RESET) {
        log::warn!(target: objects.name(), "QP {} fails: the host cannot {action}: {error}", qp.handle());
    }
    objects.fail_qp(qp, Some(EventType::QP_FATAL));
}

impl Backend for Verbs {
    fn limits(&self) -> Limits {
        (self.adapter_use).limits(self.shared.addresses.adapter.limits)
    }

    fn offer(&self) -> Limits {
        self.adapter_use.offer(self.shared.addresses.adapter.limits)
    }

    fn is_port_active(&mut self) -> Result<bool> {
        let addresses = &self.shared.addresses;
        let (context, port) = (addresses.context.clone(), addresses.adapter.port);
        Ok(self.may_do_without() || self.commands.run(move || context.is_active(port))?)
    }

    fn change_address(&mut self, change: AddressChange) {
        self.shared.addresses.local.change_address(change);
    }

    fn change_group(&mut self, group: Gid, is_member: bool) {
        self.shared.addresses.local.change_group(group, is_member);
    }

    fn path(&self, destination: Destination) -> Option<(Path, Option<IpAddr>)> {
        self.shared.addresses.local.path(destination)
    }

    fn path_reason(&self, qp: QpId, path: Path) -> &'static str {
        match (path, self.obstacles.get(qp), self.adapter_use) {
            (Path::Verbs, _, AdapterUse::Everything) => "--backend verbs",
            (Path::Local, _, AdapterUse::OtherHosts) | (_, None, _) => path.usual_reason(),
            (_, Some(obstacle), _) => obstacle.reason(),
        }
    }

    fn tcp_bytes(&self) -> u64 {
        self.shared.addresses.local.tcp_bytes()
    }

    fn clashes(&self) -> Vec<Clash> {
        self.shared.addresses.local.member.clashes()
    }

    /// Daemons send no datagram to a suspended address, but programs on bare metal still could.
    fn link_went_down(&mut self, objects: &mut Objects) {
        let is_granted = self.shared.addresses.is_granted;
        self.stop_qps(objects, |kind| kind == QpType::RC || is_granted);
    }

    fn create(&mut self, objects: &mut Objects, object: Object) -> Result<()> {
        match object {
            Object::Pd(id) => self.create_pd(objects, id),
            Object::Srq(id) => self.create_srq(objects, id),
            Object::Qp(id) => self.create_qp(objects, id),
            _ => Ok(()),
        }
    }

    fn pin(&mut self, objects: &mut Objects, mr: MrId) -> Result<()> {
        self.pin_mr(objects, mr)
    }

    fn qp_restored(&mut self, objects: &Objects, qp: QpId) {
        self.rule_out_adapter(objects, qp, Obstacle::Restored);
    }

    fn destroy(&mut self, objects: &mut Objects, object: Object) {
        match object {
            Object::Context(_) | Object::Cq(_) => {}
            Object::Pd(id) => self.destroy_pd(id),
            Object::Mr(id) => self.destroy_mr(objects, id),
            Object::Srq(id) => self.commands.discard(self.srqs.remove(id)),
            Object::Qp(id) => self.destroy_qp(objects, id),
        }
    }

    fn modify_qp(
        &mut self,
        objects: &mut Objects,
        qp: QpId,
        mask: QpAttrMask,
        attributes: &QpAttributes,
    ) -> Result<()> {
        self.change_qp(objects, qp, mask, attributes)
    }

    fn command_ended(&mut self) {
        self.commands.end_guest_command();
    }

    fn take_host_work(&mut self, objects: &mut Objects) -> Option<HostWork> {
        self.next_host_work(objects)
    }

    fn serve(&mut self, objects: &mut Objects, qp: QpId, turn: &mut Turn) -> Progress {
        match objects.qps()[qp].is_on_adapter() {
            true => self.serve_host_qp(objects, qp, turn),
            false => self.shared.addresses.local.serve(objects, qp, turn),
        }
    }

    fn holds_work(&self, qp: QpId) -> bool {
        self.qps
            .get(qp)
            .is_some_and(|host| host.phase != Phase::Flushed)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let events = self.shared.addresses.context.event_fd();
        vec![self.watch.deletions.as_fd(), self.channel.fd(), events]
    }

    fn take_events(&mut self, objects: &mut Objects, index: usize, busy: &mut dyn FnMut(QpId)) {
        match index {
            NODE_WATCH => self.is_lost |= self.watch.is_deleted(),
            CHANNEL => self.take_cq_events(busy),
            _ => self.take_async_events(objects),
        }
    }

    fn successor(&mut self, objects: &mut Objects) -> Option<Box<dyn Backend>> {
        self.is_lost.then(|| self.give_up(objects))
    }

    fn freeze(&mut self, objects: &mut Objects) {
        self.stop_qps(objects, |_| true);
        self.shared.memory.complete_dirty_log(objects);
    }

    fn memory_changed(&mut self, objects: &Objects) {
        self.follow_memory_map(objects);
        if is_on_disk(objects.ram()) {
            log::warn!(target: objects.name(), "the host may be unable to {PIN_RAM_ON_DISK}");
        }
    }
}
