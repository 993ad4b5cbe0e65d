//! The devices that a daemon is to serve, and how those that it serves are brought in line.
//!
//! A change has two steps. [`Devices::change`] first does all that a mistake can fail, and leaves
//! things as they were if one does. [`Devices::reconcile`] then updates, stops and starts devices.
//! A change that an attached VMM prevents waits for the next call, which comes when it leaves.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pvrdma_backend::SharedDevice;
use pvrdma_backend::fleet::Fleet;
use pvrdma_backend::link::Link;

use super::backend::Backend;
use super::served::{DeviceSocket, Served};
use crate::broker::Broker;
use crate::config::{Config, DeviceConfig, Mistake};
use crate::control::{Origin, Pending};
use crate::limits::{self, Claim};
use crate::socket::{Endpoint, HandoverQueue};
use crate::transport::{Handover, Succession};
use crate::worker::{Worker, WorkerPool};

/// How long a stop waits for writes to be counted. Those of a paused guest never are.
const LAST_TURN_TIMEOUT: Duration = Duration::from_millis(500);

/// Why a device is not served.
#[derive(PartialEq, Eq, derive_more::Display)]
pub enum Obstacle {
    /// The named device has something that this one needs, and gives it up when its VMM leaves.
    #[display("{_0} has its socket, MAC or host-gid, until the VMM of {_0} leaves")]
    Predecessor(Arc<str>),
    Failure(String),
}

pub struct Devices {
    pub config: Config,
    /// The devices of `pvrdmad add`, as the state file has them.
    pub added: Vec<DeviceConfig>,
    pub served: Vec<Served>,
    pub waiting: BTreeMap<Arc<str>, Obstacle>,
    pub workers: Vec<Worker>,
    pub link: Option<Arc<Link>>,
    pub fleet: Option<Arc<Fleet>>,
    pub handover_queue: Option<Arc<HandoverQueue>>,
    /// The last daemon's connections, until their devices start.
    pub handovers: Vec<Handover>,
    backend: Backend,
    broker: Option<Arc<Broker>>,
    _workers_claim: Claim,
}

impl Devices {
    /// Starts the workers, and no device yet.
    pub fn new(
        config: Config,
        added: Vec<DeviceConfig>,
        backend: Backend,
        link: Option<Arc<Link>>,
        broker: Option<Arc<Broker>>,
    ) -> Result<Self> {
        let count = config.workers.get();
        let cpu = |number| config.worker_cpus.get(number).copied();
        let pool = Arc::new(WorkerPool::default());
        let spawn = |number| Worker::spawn(number, cpu(number), &pool, backend.hosts());
        let workers = (0..count).map(spawn).collect::<Result<_, _>>();
        Ok(Self {
            workers: workers.context("cannot start a worker")?,
            // Each has an alarm, and its event manager an epoll set and an eventfd. With peers it
            // has an epoll set for their connections too.
            _workers_claim: Claim::new((3 + u64::from(backend.hosts().is_some())) * count as u64)?,
            config,
            added,
            served: Vec::new(),
            waiting: BTreeMap::new(),
            link,
            fleet: None,
            handover_queue: None,
            handovers: Vec::new(),
            backend,
            broker,
        })
    }

    pub fn broker(&self) -> Result<&Arc<Broker>> {
        (self.broker.as_ref()).context("the daemon was started without --config")
    }

    pub fn wanted(&self) -> impl Iterator<Item = (&DeviceConfig, Origin)> {
        let configured = self.config.devices.iter().map(|it| (it, Origin::Config));
        configured.chain(self.added.iter().map(|it| (it, Origin::Add)))
    }

    pub fn find_wanted(&self, name: &str) -> Option<(&DeviceConfig, Origin)> {
        self.wanted().find(|(device, _)| &*device.name == name)
    }

    pub fn find_served(&self, name: &str) -> Option<usize> {
        self.served.iter().position(|it| &*it.config.name == name)
    }

    pub fn pending(&self, served: &Served) -> Option<Pending> {
        if !served.job.stopper().stops_when_idle() {
            return None;
        }
        let wanted = self.find_wanted(&served.config.name).unzip().0;
        let keys = wanted.map(|wanted| served.config.fixed_keys_changed_in(wanted));
        let socket = wanted.and_then(DeviceConfig::path);
        Some(Pending {
            keys: keys.into_iter().flatten().map(Into::into).collect(),
            socket: socket.map(|path| path.to_string_lossy().into_owned().into()),
        })
    }

    /// Switches to `config` and `added`, or else changes nothing.
    pub fn change(&mut self, config: Config, added: Vec<DeviceConfig>) -> Result<(), Mistake> {
        let sockets = self.prepare(&config, &added);
        // After a failure, reconciling gives the sockets their old groups back.
        let sockets = sockets.inspect_err(|_| self.reconcile(Vec::new()))?;
        (self.config, self.added) = (config, added);
        self.reconcile(sockets);
        Ok(())
    }

    /// Makes the new sockets, changes the groups of the old ones, and saves `added`.
    fn prepare(
        &mut self,
        config: &Config,
        added: &[DeviceConfig],
    ) -> Result<Vec<DeviceSocket>, Mistake> {
        let wrong = |key, index, error| {
            Mistake::new(key, format!("{:#}", limits::explain(error))).of_device(index)
        };
        let old: HashMap<_, _> = self.wanted().map(|(it, _)| (&it.name, it)).collect();
        let devices = config.devices.iter().chain(added).enumerate();
        let mut sockets = Vec::new();
        let is_changed = |&(_, it): &(_, &DeviceConfig)| old.get(&it.name) != Some(&it);
        for (index, device) in devices.clone().filter(is_changed) {
            (self.backend.check(device)).map_err(|error| wrong("host-gid", index, error))?;
            let has_socket = |it: &Served| it.config.socket == device.socket;
            if !self.served.iter().any(has_socket) {
                let socket = self.listen(config, device);
                sockets.push(socket.map_err(|error| wrong("socket", index, error))?);
            }
        }
        let new: HashMap<_, _> = devices.map(|(index, it)| (&it.name, (index, it))).collect();
        for served in &mut self.served {
            if let Some(&(index, device)) = new.get(&served.config.name)
                && device.socket == served.config.socket
            {
                let broker = self.broker.as_deref();
                let changed = set_group(broker, &mut served.socket, config, device);
                changed.map_err(|error| wrong("socket-group", index, error))?;
            }
        }
        if added != self.added {
            let saved = self.broker().and_then(|broker| broker.save_devices(added));
            saved.map_err(|error| Mistake::new("state-file", format!("{error:#}")))?;
        }
        Ok(sockets)
    }

    fn listen(&self, config: &Config, device: &DeviceConfig) -> Result<DeviceSocket> {
        let claim = Claim::new(self.backend.descriptors_per_device())?;
        let path = device.path().context("a new --fd needs a restart")?;
        let group = config.group_of(device);
        let (listener, file) = self.broker()?.listen(path, group.clone())?;
        Ok(DeviceSocket {
            file: Some(file),
            source: device.socket.clone(),
            endpoint: Endpoint::Listening(listener).into(),
            group,
            _claim: claim,
        })
    }

    /// Makes the sockets of the added devices. A failure is met again when the device is started.
    pub fn listen_for_added(&self) -> Vec<DeviceSocket> {
        let listen = |device| self.listen(&self.config, device);
        self.added.iter().flat_map(listen).collect()
    }

    /// Serves what is wanted, as far as VMMs allow. Any of `sockets` left unused is removed.
    pub fn reconcile(&mut self, mut sockets: Vec<DeviceSocket>) {
        let wanted = Vec::from_iter(self.wanted().map(|(it, origin)| (it.clone(), origin)));
        let places: HashMap<_, _> = wanted.iter().map(|(it, _)| &it.name).zip(0..).collect();
        for served in &mut self.served {
            let found = places.get(&served.config.name).map(|&place| &wanted[place]);
            if let Some((device, origin)) = found {
                served.update(device);
                served.origin = *origin;
            }
            let (broker, socket) = (self.broker.as_deref(), &mut served.socket);
            if let Err(error) = set_group(broker, socket, &self.config, &served.config) {
                log::error!(target: &served.config.name, "{error:#}");
            }
            let stays =
                found.is_some_and(|(it, _)| served.config.fixed_keys_changed_in(it).is_empty());
            served.job.stopper().set_stop_when_idle(!stays);
        }
        let has_stopped = |it: &mut Served| it.job.stopper().is_stopped();
        for served in self.served.extract_if(.., has_stopped) {
            if !places.contains_key(&served.config.name) {
                log::info!(target: &served.config.name, "removed");
            }
            sockets.push(served.stop());
        }

        let earlier = std::mem::take(&mut self.waiting);
        let running = HashSet::<_>::from_iter(self.served.iter().map(|it| it.config.name.clone()));
        for (device, origin) in &wanted {
            if !running.contains(&device.name)
                && let Err(obstacle) = self.try_to_start(device, *origin, &mut sockets)
            {
                if let Obstacle::Failure(error) = &obstacle
                    && earlier.get(&device.name) != Some(&obstacle)
                {
                    log::error!(target: &device.name, "cannot be served: {error}");
                }
                self.waiting.insert(device.name.clone(), obstacle);
            }
        }
        let place = |it: &Served| *places.get(&it.config.name).unwrap_or(&usize::MAX);
        self.served.sort_by_key(place);
    }

    fn try_to_start(
        &mut self,
        device: &DeviceConfig,
        origin: Origin,
        sockets: &mut Vec<DeviceSocket>,
    ) -> Result<(), Obstacle> {
        let (leaving, staying): (Vec<_>, Vec<_>) =
            (self.served.iter()).partition(|it| it.job.stopper().stops_when_idle());
        let is_in_the_way =
            |old: &&DeviceConfig| device.check_beside(old).is_err() || device.shares_mac_with(old);
        if let Some(old) = leaving.iter().map(|it| &it.config).find(is_in_the_way) {
            return Err(Obstacle::Predecessor(old.name.clone()));
        }
        // An added device may not suit a configuration that was edited while the daemon was down.
        let others = || staying.iter().map(|it| &it.config);
        let checked = device.check(&self.config, others());
        let checked = checked.and_then(|()| device.check_mac(others()));
        let started = checked.map_err(Into::into).and_then(|()| {
            let mut socket = match sockets.iter().position(|it| it.source == device.socket) {
                Some(index) => sockets.swap_remove(index),
                None => self.listen(&self.config, device)?,
            };
            set_group(self.broker.as_deref(), &mut socket, &self.config, device)?;
            self.backend.admit(device)?;
            self.start(device.clone(), origin, socket)
        });
        started.map_err(|error| Obstacle::Failure(format!("{:#}", limits::explain(error))))
    }

    /// Serves a device that the backend has admitted.
    pub fn start(
        &mut self,
        config: DeviceConfig,
        origin: Origin,
        socket: DeviceSocket,
    ) -> Result<()> {
        let worker = config.worker.unwrap_or_else(|| self.least_loaded_worker());
        let (fabric, tuning) = (self.backend.fabric(), self.config.tuning);
        let slot = self.workers[worker]
            .add_device(|wake| SharedDevice::new(config.identity(), fabric, tuning, wake));
        // An export does not cover what an adapter holds.
        let is_local = !self.backend.has_adapter();
        let succession = Succession {
            inherited: (self.handovers.extract_if(.., |it| it.is_for(&config))).next(),
            queue: self.handover_queue.clone().filter(|_| is_local),
        };
        let served = Served::start(config, origin, socket, slot, worker, succession)?;
        self.served.push(served);
        Ok(())
    }

    /// Devices that were given a worker count even before they are served.
    fn least_loaded_worker(&self) -> usize {
        let placed = self.served.iter().filter(|it| it.config.worker.is_none());
        let given = self.wanted().filter_map(|(device, _)| device.worker);
        let taken: Vec<_> = placed.map(|it| it.worker).chain(given).collect();
        let load = |worker: &usize| taken.iter().filter(|it| *it == worker).count();
        (0..self.workers.len()).min_by_key(load).unwrap_or(0)
    }

    /// Stops all devices, and returns the error of the first that had failed.
    pub fn finish(&mut self) -> Result<()> {
        let start = Instant::now();
        for served in &self.served {
            while !served.slot.device.prepare_for_stop() && start.elapsed() < LAST_TURN_TIMEOUT {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        (self.handover_queue.iter()).for_each(|queue| queue.start_accepting());
        for served in &mut self.served {
            // A VMM that calls again at once must find the next daemon, or none.
            served.socket.file = None;
            served.job.stopper().stop();
        }
        // No device may go before all are frozen, or its peers would see their requests fail.
        let finished = (self.served.iter_mut()).try_for_each(|served| served.job.finish());
        self.served.clear();
        finished
    }
}

fn set_group(
    broker: Option<&Broker>,
    socket: &mut DeviceSocket,
    config: &Config,
    device: &DeviceConfig,
) -> Result<()> {
    let group = config.group_of(device);
    if let (Some(broker), Some(path)) = (broker, device.path())
        && socket.group != group
    {
        broker.set_group(path, group.clone())?;
        socket.group = group;
    }
    Ok(())
}
