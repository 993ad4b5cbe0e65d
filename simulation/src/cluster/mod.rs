//! The hosts with their daemons and VMs, and the clock that drives them.

mod daemon;
pub mod etcd;
mod link;
pub mod network;
mod transport;
mod vm;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use parking_lot::Mutex;
use pvrdma_backend::SharedDevice;
use pvrdma_backend::directory::Message;
use pvrdma_backend::link::Versions;
use pvrdma_device::Resumed;
use pvrdma_driver::{Crash, GuestRam};

use self::daemon::Daemon;
use self::etcd::Etcd;
use self::network::{Interface, Wires};
pub use self::transport::Transport;
pub use self::vm::DirtyPages;
use self::vm::{Vm, VmmConnection};
use crate::ambient;
use crate::dice::Dice;
use crate::history::{History, Outage};
use crate::trace::trace;

pub const HOSTS: usize = 3;
/// Many times what any run needs, so only a daemon that spins gets there.
const MAX_ROUNDS: u64 = 2_000_000;

pub type VmId = usize;

/// How a host's next daemon comes.
#[derive(Clone, Copy, Debug)]
pub struct Restart {
    pub after: Duration,
    pub versions: Versions,
    /// It is killed after so many stores.
    pub stores_to_crash: Option<u32>,
}

struct Host {
    daemon: Option<Daemon>,
    crash: Arc<Crash>,
    restart: Restart,
    stopped: Instant,
}

pub struct Cluster {
    pub wires: Arc<Mutex<Wires>>,
    /// Without it, each daemon has a list of the others.
    pub etcd: Option<Arc<Mutex<Etcd>>>,
    hosts: [Host; HOSTS],
    pub vms: Vec<Vm>,
    pub history: History,
    /// The first promise that was broken in here.
    violation: Option<String>,
    rounds: u64,
    random: Rng,
}

impl Restart {
    pub const PROMPT: Self = Self {
        after: Duration::ZERO,
        versions: Versions::OURS,
        stores_to_crash: None,
    };
}

impl Cluster {
    pub fn new(mut random: Rng) -> Self {
        let wires = Wires::new(random.fork());
        Self {
            hosts: std::array::from_fn(|host| Host {
                daemon: None,
                crash: wires.hosts[host].crash.clone(),
                restart: Restart::PROMPT,
                stopped: Instant::now(),
            }),
            wires: Arc::new(Mutex::new(wires)),
            etcd: random
                .one_in(3)
                .then(|| Arc::new(Mutex::new(Etcd::new(random.fork())))),
            vms: Vec::new(),
            history: History::default(),
            violation: None,
            rounds: 0,
            random,
        }
    }

    pub fn check(&self) -> Result<()> {
        for (id, vm) in self.vms.iter().enumerate() {
            let address = vm.stillness.breach.load(Relaxed);
            ensure!(address == 0, "stopped vm{id} got a store at {address:#x}");
        }
        (self.violation.as_ref()).map_or(Ok(()), |violation| bail!("{violation}"))
    }

    pub fn run_until(&mut self, end: Instant) {
        loop {
            let mut next = self
                .wires
                .lock()
                .next_arrival()
                .map_or(end, |it| it.min(end));
            let dues = [0, 1, 2].map(|host| self.due(host));
            next = dues.into_iter().fold(next, Instant::min);
            ambient::advance_to(next);
            if Instant::now() >= end {
                return;
            }
            self.wires.lock().deliver();
            for host in (0..HOSTS).filter(|&host| dues[host] <= next) {
                self.serve(host);
            }
            self.rounds += 1;
            assert!(self.rounds < MAX_ROUNDS, "a daemon never comes to rest");
        }
    }

    fn due(&self, id: usize) -> Instant {
        let host = &self.hosts[id];
        let Some(daemon) = &host.daemon else {
            return host.stopped + host.restart.after;
        };
        let connections = self.vms.iter().filter_map(|vm| match vm.connection {
            VmmConnection::Due(time) if vm.host == id => Some(time),
            _ => None,
        });
        connections.fold(daemon.due(), Instant::min)
    }

    fn serve(&mut self, host: usize) {
        if self.hosts[host].daemon.is_none() {
            return self.start_daemon(host);
        }
        let now = Instant::now();
        for vm in self.vms_of(host) {
            if matches!(self.vms[vm].connection, VmmConnection::Due(time) if time <= now) {
                self.connect(vm);
            }
        }
        if let Some(daemon) = (self.hosts[host].daemon.as_mut()).filter(|it| it.busy_until <= now) {
            daemon.round();
            self.has_survived(host);
        }
    }

    fn vms_of(&self, host: usize) -> Vec<VmId> {
        let is_there = |&id: &VmId| self.vms[id].host == host && self.vms[id].has_device;
        Vec::from_iter((0..self.vms.len()).filter(is_there))
    }

    fn start_daemon(&mut self, host: usize) {
        let (restart, wires) = (self.hosts[host].restart, self.wires.clone());
        trace!("daemon {host} starts, with versions {}", restart.versions);
        let interface = Interface { wires, host };
        let mut daemon = Daemon::start(
            interface,
            restart.versions,
            self.etcd.clone(),
            self.random.fork(),
        );
        let mut vms = self.vms_of(host);
        // The operator may have changed the order of its devices.
        self.random.shuffle(&mut vms);
        for id in vms {
            daemon.add_device(id, self.vms[id].network);
            if let VmmConnection::Due(time) = &mut self.vms[id].connection {
                *time = Instant::now() + self.random.micros(50..=1_000_000);
            }
        }
        (self.hosts[host].daemon, self.hosts[host].restart) = (Some(daemon), Restart::PROMPT);
        self.history.note_news(host);
        (restart.stores_to_crash).inspect(|&stores| self.hosts[host].crash.after(stores));
    }

    /// Whether the host's daemon is running, and no crash is planned for it.
    pub fn is_steady(&self, host: usize) -> bool {
        self.hosts[host].daemon.is_some() && !self.hosts[host].crash.is_pending()
    }

    /// Its worker and its link get no time for a while.
    pub fn starve(&mut self, host: usize, duration: Duration) {
        if let Some(daemon) = &mut self.hosts[host].daemon {
            daemon.busy_until = Instant::now() + duration;
        }
    }

    /// Ends the daemon in good order, unless it has ended.
    pub fn restart(&mut self, host: usize, restart: Restart) {
        if self.hosts[host].daemon.is_some() {
            trace!("daemon {host} stops");
            self.hosts[host].restart = restart;
            self.end_daemon(host);
        }
    }

    pub fn crash_after(&mut self, host: usize, stores: u32, restart: Restart) {
        self.hosts[host].restart = restart;
        self.hosts[host].crash.after(stores);
        self.vms_of(host).into_iter().for_each(|vm| self.remap(vm));
    }

    /// Has a crash that is planned happen now.
    pub fn kill(&mut self, host: usize) {
        if self.hosts[host].crash.is_pending() {
            self.hosts[host].crash.after(0);
            self.end_daemon(host);
        }
    }

    fn has_survived(&mut self, host: usize) -> bool {
        let has_crashed = self.hosts[host].crash.has_happened();
        if has_crashed {
            self.end_daemon(host);
        }
        !has_crashed
    }

    fn end_daemon(&mut self, id: usize) {
        let (now, vms) = (Instant::now(), self.vms_of(id));
        let host = &mut self.hosts[id];
        let Some(directory) = host.daemon.take().map(|daemon| daemon.directory()) else {
            return;
        };
        if host.crash.has_happened() {
            trace!("daemon {id} has crashed");
            self.history.crashes.push(id);
        }
        host.crash.undo();
        host.stopped = now;
        self.wires.lock().stop_listening(id);
        let absence = host.restart.after + Duration::from_secs(1);
        self.history.note(Outage::Absence, &[id], absence);
        self.history.note_news(id);
        if directory.strong_count() > 0 {
            (self.violation).get_or_insert(format!("daemon {id} has leaked its directory"));
        }
        for vm in vms {
            if self.vms[vm].connection == VmmConnection::Connected {
                self.vms[vm].connection = VmmConnection::Due(now);
            }
        }
    }

    /// None unless the VMM is connected, and the daemon lives to the end of `work`.
    pub fn with_device<T>(&mut self, id: VmId, work: impl FnOnce(&SharedDevice) -> T) -> Option<T> {
        let (host, connection) = (self.vms[id].host, self.vms[id].connection);
        let daemon = self.hosts[host].daemon.as_mut()?;
        let outcome = (connection == VmmConnection::Connected).then(|| work(daemon.device(id)));
        outcome.filter(|_| self.has_survived(host))
    }

    pub fn is_served(&self, vm: VmId) -> bool {
        self.vms[vm].is_running && self.vms[vm].connection == VmmConnection::Connected
    }

    fn await_service(&mut self, vm: VmId) {
        assert!(self.vms[vm].is_running, "a stopped guest sends no command");
        while !self.is_served(vm) {
            self.run_until(Instant::now() + Duration::from_millis(1));
        }
    }

    /// A VM that does not run yet, with a device of its own.
    pub fn add_vm(&mut self, host: usize, network: &'static str) -> VmId {
        let (id, crash) = (self.vms.len(), self.hosts[host].crash.clone());
        self.vms.push(Vm::new(host, network, crash));
        if let Some(daemon) = &mut self.hosts[host].daemon {
            daemon.add_device(id, network);
        }
        id
    }

    pub fn copy_vm(&mut self, from: VmId, to: VmId) {
        let [from, to] = (self.vms.get_disjoint_mut([from, to])).expect("they are two VMs");
        to.copy_from(from);
    }

    pub fn set_ram(&mut self, vm: VmId, ram: &GuestRam) {
        self.vms[vm].ram = ram.clone();
        self.remap(vm);
    }

    pub fn log_dirty_pages(&mut self, vm: VmId, log: Option<Arc<DirtyPages>>) {
        self.vms[vm].dirty_pages = log;
        self.remap(vm);
    }

    fn remap(&mut self, vm: VmId) {
        let map = self.vms[vm].memory_map();
        self.with_device(vm, |device| device.set_memory(map));
    }

    fn connect(&mut self, id: VmId) {
        if self.hosts[self.vms[id].host].daemon.is_none() {
            return;
        }
        self.vms[id].connection = VmmConnection::Connected;
        let queues = self.vms[id].queues.clone();
        self.with_device(id, |device| {
            device.connect(queues);
            device.freeze();
        });
        match self.vms[id].is_running {
            true => self.resume(id),
            false => self.remap(id),
        }
    }

    pub fn pause(&mut self, vm: VmId) {
        self.with_device(vm, SharedDevice::freeze);
        self.vms[vm].is_running = false;
        self.vms[vm].stillness.is_required.store(true, Relaxed);
        self.remap(vm);
    }

    pub fn resume(&mut self, id: VmId) {
        let vm = &mut self.vms[id];
        vm.is_running = true;
        vm.stillness.is_required.store(false, Relaxed);
        let (root, is_connected) = (vm.root, vm.connection == VmmConnection::Connected);
        self.remap(id);
        let Some(root) = root else {
            self.vms[id].needs_driver = true;
            self.with_device(id, SharedDevice::thaw);
            return;
        };
        let resumed = self.with_device(id, |device| device.resume(root, Instant::now()));
        let vm = &mut self.vms[id];
        match resumed {
            None => vm.crashes_in_restore += u32::from(is_connected),
            Some(Resumed::Unchanged) => {}
            Some(Resumed::Restored) => {
                trace!("vm{id} is restored on host {}", vm.host);
                self.history.note_news(vm.host);
            }
            Some(Resumed::Lost(error)) => {
                trace!("vm{id} has lost its objects: {error}");
                (vm.needs_driver, vm.root) = (true, None);
                if vm.flaw.is_none() && vm.crashes_in_restore < 2 {
                    (self.violation).get_or_insert(format!("vm{id} was not restored: {error}"));
                }
            }
        }
    }

    /// Its VMM exits.
    pub fn end_vm(&mut self, vm: VmId) {
        if self.vms[vm].dirty_pages.is_some() && !self.vms[vm].is_running {
            self.with_device(vm, SharedDevice::depart);
        }
        self.with_device(vm, SharedDevice::disconnect);
        self.vms[vm].connection = VmmConnection::Ended;
        self.vms[vm].stillness.is_required.store(true, Relaxed);
    }

    pub fn remove_device(&mut self, vm: VmId) {
        self.end_vm(vm);
        self.vms[vm].has_device = false;
        if let Some(daemon) = &mut self.hosts[self.vms[vm].host].daemon {
            daemon.remove_device(vm);
        }
    }

    /// Removes every device, and checks that the daemons keep nothing of them.
    pub fn wind_up(&mut self) -> Result<()> {
        (0..self.vms.len()).for_each(|vm| self.remove_device(vm));
        self.run_until(Instant::now() + Duration::from_secs(3));
        for (id, vm) in self.vms.iter().enumerate() {
            let is_mapped = vm.maps.iter().any(|map| map.strong_count() > 0);
            ensure!(!is_mapped, "a daemon still maps the RAM of vm{id}");
        }
        for daemon in self.hosts.iter().filter_map(|host| host.daemon.as_ref()) {
            let table = daemon.link.own_table();
            let is_empty = matches!(
                table.as_deref(),
                Some([Message::BeginTable, Message::EndTable])
            );
            ensure!(is_empty, "a directory still has {table:?}");
        }
        if let Some(etcd) = &self.etcd {
            etcd.lock().check_that_no_guest_is_listed()?;
        }
        let ends = self.wires.lock().open_ends();
        for (_, hosts, purpose) in &ends {
            let alike = ends.iter().filter(|it| (&it.1, &it.2) == (hosts, purpose));
            let count = alike.count();
            ensure!(count <= 4, "{hosts:?} have {count} sockets for {purpose:?}");
        }
        (0..HOSTS).for_each(|host| self.end_daemon(host));
        self.check()
    }
}
