//! What the daemon is to serve, checked.

mod backend;
mod checks;
mod device;
mod etcd;
mod file;
mod flags;
mod peers;
mod places;
pub mod store;
mod values;

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use log::LevelFilter;
use nix::unistd::Gid;
use pvrdma_backend::verbs::AdapterChoice;

pub use self::backend::{BackendArgs, BackendConfig};
pub use self::device::{DeviceConfig, Setting, SocketSource, Transport, split_settings, value_of};
pub use self::flags::{ServeArgs, read_config};
pub use self::peers::Peers;
pub use self::places::Places;
pub use self::values::parse_group;
use pvrdma_device::Tuning;

/// A wrong setting, with its key, so that the message can name the line in a file.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Mistake {
    key: String,
    /// The index of the device whose key it is.
    device: Option<usize>,
    message: String,
}

impl Mistake {
    pub fn new(key: &str, message: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            device: None,
            message: message.into(),
        }
    }

    pub fn of_device(self, index: usize) -> Self {
        let device = Some(index);
        Self { device, ..self }
    }
}

fn unknown_key(key: &str, known: Vec<&str>) -> String {
    let distance = |other: &str| strsim::damerau_levenshtein(&key.to_lowercase(), other);
    match known.iter().min_by_key(|other| distance(other)) {
        Some(near) if distance(near) <= 2 => format!("unknown key {key:?}; did you mean {near}?"),
        _ => format!("unknown key {key:?}; use one of {}", known.join(", ")),
    }
}

/// All paths are absolute.
#[derive(Clone, Debug)]
pub struct Config {
    pub devices: Vec<DeviceConfig>,
    pub backend: BackendConfig,
    pub peers: Peers,
    pub control: Option<PathBuf>,
    /// Where the sockets of `add` go, and those of devices that name none.
    pub socket_folder: Option<PathBuf>,
    /// Who may open the devices' sockets, besides their owner.
    pub socket_group: Option<Gid>,
    /// Where the devices of `add` are kept.
    pub state_file: Option<PathBuf>,
    pub sandbox: bool,
    pub workers: NonZeroUsize,
    /// One for each worker, or none.
    pub worker_cpus: Vec<usize>,
    pub tuning: Tuning,
    pub log_level: Option<LevelFilter>,
    /// Set if there is a configuration file.
    pub places: Option<Places>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            backend: BackendConfig::Local,
            peers: Peers::default(),
            control: None,
            socket_folder: None,
            socket_group: None,
            state_file: None,
            sandbox: true,
            workers: NonZeroUsize::MIN,
            worker_cpus: Vec::new(),
            tuning: Tuning::default(),
            log_level: None,
            places: None,
        }
    }
}

impl Config {
    /// Finds what the daemon cannot run with. This looks up groups, which the sandbox forbids.
    pub fn check(&self) -> anyhow::Result<()> {
        let checked = self.check_options().and_then(|()| {
            self.check_devices(|device, earlier| {
                if let Some(group) = &device.socket_group {
                    let wrong = |fix| format!("bad socket-group {group:?}: {fix}");
                    parse_group(group).map_err(|fix| Mistake::new("socket-group", wrong(fix)))?;
                }
                device.check(self, earlier)
            })
            .next()
            .map_or(Ok(()), Err)
        });
        checked.map_err(|mistake| self.locate(mistake))
    }

    fn check_options(&self) -> Result<(), Mistake> {
        let wrong = |key, message: &str| Err(Mistake::new(key, message));
        let (workers, cpus) = (self.workers.get(), self.worker_cpus.len());
        if self.devices.is_empty() && self.socket_folder.is_none() {
            return wrong(
                "device",
                "there is no device to serve; give --socket-path, --fd or --device, or \
                 --socket-folder to add devices later",
            );
        } else if self.devices.is_empty() && self.control.is_none() && self.places.is_none() {
            return wrong("socket-folder", "--socket-folder needs --control");
        } else if cpus != 0 && cpus != workers {
            let fix = format!(
                "give one CPU to each worker: workers is {workers}, and worker-cpus has {cpus}"
            );
            return wrong("worker-cpus", &fix);
        } else if HashSet::<_>::from_iter(&self.worker_cpus).len() < cpus {
            return wrong(
                "worker-cpus",
                "worker-cpus has a CPU twice; give each worker its own",
            );
        }
        self.peers
            .check(matches!(self.backend, BackendConfig::Verbs(_)))
    }

    /// Finds a peer key or a file for etcd that this process cannot use.
    pub fn check_files(&self) -> anyhow::Result<()> {
        let key = self.peers.read_key();
        let key = key.map_err(|error| Mistake::new("peer-key", format!("{error:#}")));
        (key.and_then(|_| self.peers.etcd.check_files())).map_err(|mistake| self.locate(mistake))
    }

    /// Each device's first setting that cannot be what was meant. The first release took these, so
    /// a file that has them must still start the daemon.
    pub fn senseless_settings(&self) -> impl Iterator<Item = Mistake> {
        self.check_devices(|device, earlier| device.check_sense(earlier))
    }

    /// Fails with the first of [`Self::senseless_settings`].
    pub fn check_sense(&self) -> anyhow::Result<()> {
        let first = self.senseless_settings().next();
        first.map_or(Ok(()), |mistake| Err(self.locate(mistake)))
    }

    fn check_devices(
        &self,
        check: impl Fn(&DeviceConfig, &[DeviceConfig]) -> Result<(), Mistake>,
    ) -> impl Iterator<Item = Mistake> {
        (0..self.devices.len()).filter_map(move |index| {
            let checked = check(&self.devices[index], &self.devices[..index]);
            checked.err().map(|mistake| mistake.of_device(index))
        })
    }

    /// Adds the file and the line, if there is one.
    pub fn locate(&self, mistake: Mistake) -> anyhow::Error {
        match &self.places {
            Some(places) => places.locate(mistake),
            None => mistake.into(),
        }
    }

    /// The group of the device's socket, by name or number.
    pub fn group_of(&self, device: &DeviceConfig) -> Option<String> {
        (device.socket_group.clone()).or(self.socket_group.map(|group| group.to_string()))
    }

    /// The options that differ in `new`, and that a running daemon cannot change.
    pub fn fixed_keys_changed_in(&self, new: &Self) -> Vec<&'static str> {
        let (tuning, new_tuning) = (self.tuning, new.tuning);
        // The first peer turns the default backend from the one into the other.
        let defaults = [
            BackendConfig::Local,
            BackendConfig::Auto(AdapterChoice::default()),
        ];
        let follows_peers = self.peers.is_empty() != new.peers.is_empty()
            && [self, new].iter().all(|it| defaults.contains(&it.backend));
        let changes = [
            (
                "backend and its device",
                self.backend != new.backend && !follows_peers,
            ),
            ("peers", self.peers != new.peers),
            ("control", self.control != new.control),
            ("socket-folder", self.socket_folder != new.socket_folder),
            ("state-file", self.state_file != new.state_file),
            ("sandbox", self.sandbox != new.sandbox),
            ("workers", self.workers != new.workers),
            ("worker-cpus", self.worker_cpus != new.worker_cpus),
            ("spin-time", tuning.linger != new_tuning.linger),
            ("pause-limit", tuning.pause_limit != new_tuning.pause_limit),
            (
                "empty-poll-warn",
                tuning.empty_poll_warn != new_tuning.empty_poll_warn,
            ),
        ];
        let changed = changes.into_iter().filter(|&(_, changed)| changed);
        changed.map(|(key, _)| key).collect()
    }
}
