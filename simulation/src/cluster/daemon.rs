//! One daemon with one worker, from its start to its end.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use fastrand::Rng;
use parking_lot::Mutex;
use pvrdma_backend::SharedDevice;
use pvrdma_backend::directory::Directory;
use pvrdma_backend::link::{Key, Versions};
use pvrdma_backend::local::LocalFabric;
use pvrdma_backend::tcp::{Hosts, Poller, Settings};
use pvrdma_device::{Activity, Identity, Tuning};
use pvrdma_ring::CopyPlan;

use super::VmId;
use super::etcd::{Client, Etcd};
use super::link::Link;
use super::network::Interface;
use crate::dice::Dice;

/// When a device or the poller wants its next turn.
#[derive(Default)]
struct Alarm {
    is_rung: Arc<AtomicBool>,
    due: Option<Instant>,
}

/// Its fields end in the real one's order, so that no peer hears of its devices' end.
pub struct Daemon {
    etcd: Option<Client>,
    pub link: Link,
    poller: Poller<Interface>,
    poller_alarm: Alarm,
    devices: BTreeMap<VmId, (SharedDevice, Alarm)>,
    fabric: LocalFabric,
    interface: Interface,
    tuning: Tuning,
    budget: usize,
    unlocked_from: Option<u32>,
    /// Its worker has no time before this.
    pub busy_until: Instant,
    /// Something was done to it between two rounds.
    pub is_disturbed: bool,
    random: Rng,
}

impl Alarm {
    fn bell(&self) -> impl Fn() + Send + Sync + use<> {
        let is_rung = self.is_rung.clone();
        move || is_rung.store(true, Relaxed)
    }

    fn due(&self, now: Instant) -> Option<Instant> {
        self.is_rung.load(Relaxed).then_some(now).or(self.due)
    }

    fn run_if_due(&mut self, now: Instant, run: impl FnOnce() -> Activity) {
        if self.is_rung.swap(false, Relaxed) || self.due.is_some_and(|due| due <= now) {
            self.due = match run() {
                Activity::Asleep(due) => due,
                _ => Some(now),
            };
        }
    }
}

impl Daemon {
    pub fn start(
        interface: Interface,
        versions: Versions,
        etcd: Option<Arc<Mutex<Etcd>>>,
        mut random: Rng,
    ) -> Self {
        let (directory, key) = (Arc::new(Directory::with_fresh_numbers()), Key::new([7; 32]));
        let tuning = Tuning {
            linger: random.micros(0..=200),
            ..Tuning::default()
        };
        interface.wires.lock().hosts[interface.host].backlog = Some(Vec::new());
        let link = Link::new(
            interface.clone(),
            &directory,
            &key,
            versions,
            etcd.is_some(),
        );
        let etcd = etcd.map(|etcd| Client::new(etcd, interface.host, &link.roster, &directory));
        let settings = Settings {
            key,
            allows_plain_text: random.bool(),
            linger: tuning.linger,
        };
        let hosts = Hosts::new(directory, settings, NonZeroUsize::MIN);
        let poller_alarm = Alarm::default();
        let mut poller = (hosts.poller_on(interface.clone(), 0, poller_alarm.bell()))
            .expect("it is the worker's first");
        poller.versions = versions;
        Self {
            etcd,
            link,
            poller,
            poller_alarm,
            devices: BTreeMap::new(),
            fabric: LocalFabric::with_peers(hosts),
            interface,
            tuning,
            budget: random.magnitude(4 << 10..=2 << 20),
            unlocked_from: random.bool().then_some(32 << 10),
            busy_until: Instant::now(),
            is_disturbed: true,
            random,
        }
    }

    pub fn directory(&self) -> Weak<Directory> {
        Arc::downgrade(self.fabric.directory().expect("it has peers"))
    }

    pub fn add_device(&mut self, vm: VmId, network: &str) {
        let identity = Identity {
            name: format!("vm{vm}").into(),
            network: network.into(),
            guid: [1; 8],
        };
        let alarm = Alarm::default();
        let device = SharedDevice::new(identity, &self.fabric, self.tuning, alarm.bell());
        self.devices.insert(vm, (device, alarm));
        self.is_disturbed = true;
    }

    pub fn remove_device(&mut self, vm: VmId) {
        self.devices.remove(&vm);
        self.is_disturbed = true;
    }

    pub fn device(&mut self, vm: VmId) -> &SharedDevice {
        self.is_disturbed = true;
        &self.devices[&vm].0
    }

    pub fn due(&self) -> Instant {
        let now = Instant::now();
        let has_news = self.interface.wires.lock().hosts[self.interface.host].has_news;
        let alarms = self.devices.values().map(|(_, alarm)| alarm);
        let dues = (alarms.chain([&self.poller_alarm])).filter_map(|alarm| alarm.due(now));
        let dues = dues.chain(self.etcd.as_ref().map(Client::due));
        let dues = dues.chain((has_news || self.is_disturbed).then_some(now));
        dues.fold(self.link.due(), Instant::min)
            .max(self.busy_until)
    }

    /// A turn for all that want one. The link's threads run beside the worker, so theirs comes at
    /// either end.
    pub fn round(&mut self) {
        let now = Instant::now();
        let host = self.interface.host;
        let has_news = std::mem::take(&mut self.interface.wires.lock().hosts[host].has_news);
        let is_link_first = self.random.bool();
        if is_link_first {
            self.serve_link();
        }
        for (device, alarm) in self.devices.values_mut() {
            alarm.run_if_due(now, || {
                let (budget, mut plan) = (self.budget as u64, CopyPlan::default());
                let activity = device.run_and_plan(now, budget, self.unlocked_from, &mut plan);
                plan.run();
                activity
            });
        }
        self.poller_alarm.is_rung.fetch_or(has_news, Relaxed);
        self.poller_alarm.run_if_due(now, || {
            self.poller.send(now);
            self.poller.run(now, true)
        });
        if !is_link_first {
            self.serve_link();
        }
        (self.busy_until, self.is_disturbed) = (now + self.random.micros(4..=250), false);
    }

    fn serve_link(&mut self) {
        self.etcd.iter_mut().for_each(Client::serve);
        for (peer, socket) in self.link.receive() {
            self.poller.accept(peer, Ok(socket), Instant::now());
            self.poller_alarm.is_rung.store(true, Relaxed);
        }
        self.link.send();
    }
}
