//! The command line.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use log::LevelFilter;
use nix::unistd::Gid;
use pvrdma_backend::verbs::AdapterChoice;
use pvrdmad::config::{
    BackendConfig, Config, ConfigFile, DeviceConfig, Mistake, SocketSource, parse_group,
};
use pvrdmad::device::Tuning;
use pvrdmad::peers::Peers;

/// A paravirtual RDMA device for KVM guests.
#[derive(Parser)]
#[command(
    version,
    args_conflicts_with_subcommands = true,
    arg_required_else_help = true
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub serve: ServeArgs,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Setup(crate::setup::Command),
    #[command(flatten)]
    Watch(crate::watch::Command),
    /// Add a device to a running daemon, until it stops, and print the path of its socket
    Add {
        /// The device's name, which makes its socket NAME.sock in the daemon's --socket-folder; and
        /// any keys of --device
        #[arg(required = true, value_name = "NAME|KEY=VALUE")]
        settings: Vec<String>,
        #[command(flatten)]
        daemon: ChangeArgs,
    },
    /// Remove a device from a running daemon
    Remove {
        name: String,
        /// Even if a VMM is attached, whose guest then loses the device
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        daemon: ChangeArgs,
    },
    /// Print a shell's completions for this program
    Completions { shell: Shell },
    /// Print the manual page
    #[command(hide = true)]
    Manual,
}

#[derive(Args)]
pub struct ControlArgs {
    /// The daemon's control socket
    #[arg(
        long,
        value_name = "PATH",
        env = "PVRDMAD_CONTROL",
        hide_env_values = true
    )]
    #[arg(default_value = "/run/pvrdmad/control.sock")]
    pub control: PathBuf,
}

#[derive(Args)]
pub struct ChangeArgs {
    #[command(flatten)]
    pub socket: ControlArgs,
    /// Give up, with nothing changed, if the daemon has not started on it by then
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    pub timeout: Duration,
}

pub fn parse_seconds(text: &str) -> anyhow::Result<Duration> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .context("write it like 0.5, from 0.1 to 86400")
}

#[derive(Args)]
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
    device: Vec<DeviceConfig>,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    peers: Peers,
    /// Answer status, top, metrics, add and remove at this socket
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Let `pvrdmad add` make sockets in this folder
    #[arg(long, value_name = "FOLDER", conflicts_with = "fd")]
    socket_folder: Option<PathBuf>,
    /// Let this group open the devices' sockets too
    #[arg(long, value_name = "GROUP", value_parser = parse_group, conflicts_with = "fd")]
    socket_group: Option<Gid>,
    /// Give up system calls, files and capabilities that serving does not need
    #[arg(long, value_enum, ignore_case = true, default_value = "on")]
    sandbox: Switch,
    /// Threads that move data; a device goes to the one that has the fewest
    #[arg(long, value_name = "N", default_value = "1")]
    workers: NonZeroUsize,
    /// Warn after this many consecutive empty polls of a CQ; 0 is off
    #[arg(long, value_name = "N", default_value_t = Tuning::default().empty_poll_warn)]
    empty_poll_warn: u32,
    /// How long a worker may spin on an empty send queue; 0 is never
    #[arg(long, value_name = "MICROSECONDS", default_value_t = Tuning::default().linger.as_micros() as u32)]
    spin_time: u32,
    /// off, error, warn, info, debug or trace [default: RUST_LOG, or info]
    #[arg(long, value_name = "LEVEL", value_parser = parse_level)]
    log_level: Option<LevelFilter>,
    /// Print the vhost-user backend's capabilities as JSON, and exit
    #[arg(long)]
    pub print_capabilities: bool,
}

fn device_help() -> String {
    let keys = DeviceConfig::optional_keys().join(", ");
    format!("Serve a guest; repeat for more. Optional keys: {keys}")
}

fn parse_level(text: &str) -> anyhow::Result<LevelFilter> {
    (text.parse()).map_err(|_| anyhow!("use off, error, warn, info, debug or trace"))
}

#[derive(Args)]
pub struct BackendArgs {
    /// What carries the traffic
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    backend: BackendKind,
    /// The host's RDMA device, for --backend verbs [default: the only one]
    #[arg(long, value_name = "NAME")]
    ib_device: Option<String>,
    /// Its port [default: the only one]
    #[arg(long, value_name = "N")]
    ib_port: Option<u8>,
    /// The RoCE v2 GID that guests send from [default: the first IPv4 one, else IPv6]
    #[arg(long, value_name = "N")]
    ib_gid_index: Option<u8>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum BackendKind {
    /// Copy between the guests of this daemon
    #[default]
    Local,
    /// Post to an RDMA device of the host
    Verbs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Switch {
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

impl BackendArgs {
    /// The same choice, for another daemon's command line.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let backend = self.backend.to_possible_value();
        let arguments = [
            backend.map(|value| format!("--backend={}", value.get_name())),
            (self.ib_device.as_ref()).map(|name| format!("--ib-device={name}")),
            self.ib_port.map(|port| format!("--ib-port={port}")),
            (self.ib_gid_index).map(|index| format!("--ib-gid-index={index}")),
        ];
        arguments.into_iter().flatten().map(Into::into).collect()
    }

    pub fn into_config(self) -> Result<BackendConfig, Mistake> {
        let given = [
            ("ib-device", self.ib_device.is_some()),
            ("ib-port", self.ib_port.is_some()),
            ("ib-gid-index", self.ib_gid_index.is_some()),
        ];
        let choice = AdapterChoice {
            device: self.ib_device,
            port: self.ib_port,
            gid_index: self.ib_gid_index,
        };
        match (self.backend, given.into_iter().find(|&(_, given)| given)) {
            (BackendKind::Verbs, _) => Ok(BackendConfig::Verbs(choice)),
            (BackendKind::Local, None) => Ok(BackendConfig::Local),
            (BackendKind::Local, Some((key, _))) => {
                Err(Mistake::new(key, format!("--{key} needs --backend verbs")))
            }
        }
    }
}

impl ServeArgs {
    /// What the flags and their file say together, and the level to log at.
    pub fn resolve(self) -> anyhow::Result<(Config, Option<LevelFilter>)> {
        let Some(path) = &self.config else {
            let level = self.log_level;
            return Ok((self.into_config(Vec::new())?, level));
        };
        let file = ConfigFile::read(path, Cli::command())?;
        let both = Cli::parse_from(file.combine(std::env::args_os().collect())?).serve;
        let level = both.log_level;
        let config = both.into_config(file.devices.clone());
        Ok((config.map_err(|mistake| file.locate(mistake))?, level))
    }

    fn into_config(self, mut devices: Vec<DeviceConfig>) -> Result<Config, Mistake> {
        let single = self
            .socket_path
            .map(SocketSource::Path)
            .or(self.fd.map(SocketSource::Inherited));
        devices.extend(single.map(DeviceConfig::new).into_iter().chain(self.device));
        let config = Config {
            devices,
            backend: self.backend.into_config()?,
            peers: self.peers,
            control: self.control,
            socket_folder: self.socket_folder,
            socket_group: self.socket_group,
            sandbox: self.sandbox == Switch::On,
            workers: self.workers,
            tuning: Tuning {
                empty_poll_warn: self.empty_poll_warn,
                linger: Duration::from_micros(self.spin_time.into()),
            },
        };
        config.check().map(|()| config)
    }
}
