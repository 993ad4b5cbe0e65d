//! The daemon's flags, which are also the keys of its configuration file.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::{CommandFactory, Parser, ValueEnum};
use log::LevelFilter;
use nix::unistd::Gid;
use pvrdma_device::Tuning;

use super::file::ConfigFile;
use super::values::{parse_cpus, parse_group};
use super::{
    BackendArgs, Config, DeviceConfig, Mistake, Peers, Setting, SocketSource, split_settings,
};

#[derive(Parser)]
pub struct ServeArgs {
    /// Read options from this TOML file, by their names here. Flags override it, or add to its lists
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve one guest over vhost-user, at this socket
    #[arg(long, value_name = "PATH", conflicts_with_all = ["fd", "device"])]
    socket_path: Option<PathBuf>,
    /// Serve one guest over vhost-user, on this inherited socket (listening or connected)
    #[arg(long, value_name = "N", conflicts_with = "device", value_parser = clap::value_parser!(RawFd).range(0..))]
    fd: Option<RawFd>,
    #[arg(long, value_name = "socket=PATH[,KEY=VALUE...]", help = device_help())]
    #[arg(value_parser = parse_device)]
    device: Vec<DeviceSettings>,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    peers: Peers,
    /// Answer status, top, metrics, add, remove and reload at this socket
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Make sockets in this folder for `pvrdmad add`, and for devices that have a name and no socket
    #[arg(long, value_name = "FOLDER", conflicts_with = "fd")]
    socket_folder: Option<PathBuf>,
    /// Keep the devices of `pvrdmad add` in this file [default: the --control path, plus .devices]
    #[arg(long, value_name = "FILE")]
    state_file: Option<PathBuf>,
    /// Let this group open the devices' sockets too
    #[arg(long, value_name = "GROUP", value_parser = parse_group, conflicts_with = "fd")]
    socket_group: Option<Gid>,
    /// Give up system calls, files and capabilities that serving does not need
    #[arg(long, value_enum, ignore_case = true, default_value = "on")]
    sandbox: Switch,
    /// Threads that move data; a device goes to the one that has the fewest [default: 1, or one for each of --worker-cpus]
    #[arg(long, value_name = "N")]
    workers: Option<NonZeroUsize>,
    /// Pin the workers to these CPUs, one each and in order, such as 2,4-7
    #[arg(long, value_name = "CPUS", value_delimiter = ',', value_parser = parse_cpus)]
    worker_cpus: Vec<RangeInclusive<usize>>,
    /// Warn after this many consecutive empty polls of a CQ; 0 is off
    #[arg(long, value_name = "N", default_value_t = Tuning::default().empty_poll_warn)]
    empty_poll_warn: u32,
    /// How long a worker may spin on an empty send queue; 0 is never
    #[arg(long, value_name = "MICROSECONDS", default_value_t = Tuning::default().linger.as_micros() as u32)]
    spin_time: u32,
    /// How long a connection waits for a guest that is paused, migrating or not yet restored
    #[arg(long, value_name = "SECONDS", default_value_t = Tuning::default().pause_limit.as_secs() as u32)]
    pause_limit: u32,
    /// off, error, warn, info, debug or trace [default: RUST_LOG, or info]
    #[arg(long, value_name = "LEVEL", value_parser = parse_level)]
    log_level: Option<LevelFilter>,
    /// Print the vhost-user backend's capabilities as JSON, and exit
    #[arg(long)]
    pub print_capabilities: bool,
}

/// The socket may depend on --socket-folder, so the device is made later.
#[derive(Clone)]
struct DeviceSettings(Vec<Setting>);

fn parse_device(text: &str) -> anyhow::Result<DeviceSettings> {
    let settings = split_settings(text)?;
    DeviceConfig::from_settings(&settings, Some(Path::new("/")))?;
    Ok(DeviceSettings(settings))
}

fn device_help() -> String {
    let keys = DeviceConfig::optional_keys().join(", ");
    format!("Serve a guest; repeat for more. Optional keys: {keys}")
}

fn parse_level(text: &str) -> anyhow::Result<LevelFilter> {
    (text.parse()).map_err(|_| anyhow!("use off, error, warn, info, debug or trace"))
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Switch {
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

/// What a daemon's `command_line` and its file say together, checked.
pub fn read_config(command_line: Vec<OsString>) -> anyhow::Result<Config> {
    let flags = ServeArgs::try_parse_from(&command_line)?;
    let config = match &flags.config {
        None => flags.into_config(Vec::new())?,
        Some(path) => {
            let file = ConfigFile::read(path, ServeArgs::command())?;
            let both = ServeArgs::try_parse_from(file.combine(command_line)?)?;
            let config = both.into_config(file.devices);
            let config = config.map_err(|mistake| file.places.locate(mistake))?;
            Config {
                places: Some(file.places),
                ..config
            }
        }
    };
    config.check().map(|()| config)
}

impl ServeArgs {
    /// Whether the configuration can be read a second time, which that of a pipe cannot.
    pub fn check_rereadable(&self) -> anyhow::Result<()> {
        let path = (self.config.as_ref()).context("the daemon was started without --config")?;
        let is_file = !path.exists() || path.is_file();
        anyhow::ensure!(is_file, "{path:?} is not a file that can be read again");
        Ok(())
    }

    fn into_config(self, mut devices: Vec<Vec<Setting>>) -> Result<Config, Mistake> {
        let absolute = |key, path: Option<PathBuf>| {
            let path = path.map(std::path::absolute).transpose();
            path.map_err(|error| Mistake::new(key, format!("bad {key}: {error}")))
        };
        let control = absolute("control", self.control)?;
        let socket_folder = absolute("socket-folder", self.socket_folder)?;
        let beside_control = control
            .as_ref()
            .map(|it| it.with_added_extension("devices"));

        devices.extend(self.device.into_iter().map(|settings| settings.0));
        let devices = devices.iter().enumerate().map(|(index, settings)| {
            let device = DeviceConfig::from_settings(settings, socket_folder.as_deref());
            device.map_err(|mistake| mistake.of_device(index))
        });
        let mut devices = devices.collect::<Result<Vec<_>, _>>()?;
        let single = absolute("socket-path", self.socket_path)?.map(SocketSource::Path);
        devices.extend((single.or(self.fd.map(SocketSource::Inherited))).map(DeviceConfig::new));

        let worker_cpus = Vec::from_iter(self.worker_cpus.into_iter().flatten());
        let workers = self.workers.or(NonZeroUsize::new(worker_cpus.len()));
        Ok(Config {
            devices,
            backend: self.backend.into_config(!self.peers.is_empty())?,
            peers: self.peers,
            control,
            socket_folder,
            socket_group: self.socket_group,
            state_file: absolute("state-file", self.state_file)?.or(beside_control),
            sandbox: self.sandbox == Switch::On,
            workers: workers.unwrap_or(NonZeroUsize::MIN),
            worker_cpus,
            tuning: Tuning {
                empty_poll_warn: self.empty_poll_warn,
                linger: Duration::from_micros(self.spin_time.into()),
                pause_limit: Duration::from_secs(self.pause_limit.into()),
            },
            log_level: self.log_level,
            places: None,
        })
    }
}
