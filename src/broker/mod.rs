//! A child process that does for the daemon what the sandbox forbids: it makes sockets, reads the
//! configuration again, keeps the added devices, looks up peers' names and starts the client of etcd.
//!
//! A sandbox that let the daemon make Unix sockets would, on the verbs backend, also let it connect
//! to any on the host. The child does not trust the daemon, and touches only the paths and names
//! that it has from the configuration itself.

mod channel;
mod child;

use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use nix::unistd::{ForkResult, Gid, fork};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::{Config, DeviceConfig, Places};
use crate::socket::SocketFile;

/// Reads the daemon's command line and configuration file again.
pub type ReadConfig<'a> = &'a dyn Fn() -> Result<Config>;

#[derive(Serialize, Deserialize)]
enum Request {
    Listen {
        path: PathBuf,
        group: Option<String>,
    },
    SetGroup {
        path: PathBuf,
        group: Option<String>,
    },
    RemoveSocket(PathBuf),
    ReadConfig,
    SaveDevices(Vec<DeviceConfig>),
    LookUp(String),
    /// For the attempt with this number.
    StartEtcdClient(usize),
}

/// The part of a configuration that a running daemon can take over.
#[derive(Serialize, Deserialize)]
struct Reread {
    devices: Vec<DeviceConfig>,
    socket_group: Option<u32>,
    log_level: Option<String>,
    places: Option<Places>,
    fixed_keys_changed: Vec<String>,
}

/// The child ends when this is dropped.
pub struct Broker {
    channel: UnixStream,
    /// Held from a request to its answer.
    turn: Mutex<()>,
}

impl Broker {
    /// # Safety
    ///
    /// The process must have no other thread, because this forks it.
    #[allow(unsafe_code)]
    pub unsafe fn start(config: &Config, read_config: ReadConfig<'_>) -> Result<Arc<Self>> {
        let (channel, childs_end) = UnixStream::pair()?;
        // SAFETY: there is no other thread, so the child inherits no lock that is held.
        if let ForkResult::Child = unsafe { fork() }.context("cannot start pvrdmad-broker")? {
            drop(channel);
            let _ = rustix::thread::set_name(c"pvrdmad-broker");
            child::serve(config, read_config, &childs_end);
        }
        let turn = Mutex::new(());
        Ok(Arc::new(Self { channel, turn }))
    }

    /// Fails the request that is under way, and all later ones.
    pub fn close(&self) {
        let _ = self.channel.shutdown(Shutdown::Both);
    }

    fn ask_for_file<T: DeserializeOwned>(&self, request: &Request) -> Result<(T, Option<OwnedFd>)> {
        let (request, _turn) = (channel::encode(request)?, self.turn.lock());
        let exchange = channel::send(&self.channel, &request, None)
            .and_then(|()| channel::receive::<Result<T, String>>(&self.channel));
        let (answer, file) = exchange
            .context("got no answer from pvrdmad-broker (if it has ended, restart the daemon)")?;
        Ok((answer.map_err(|error| anyhow!(error))?, file))
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        Ok(self.ask_for_file(request)?.0)
    }

    /// `path` must be in the configuration, or directly in the socket folder.
    pub fn listen(
        self: &Arc<Self>,
        path: &Path,
        group: Option<String>,
    ) -> Result<(UnixListener, SocketFile)> {
        let ((), listener) = self.ask_for_file(&Request::Listen {
            path: path.into(),
            group,
        })?;
        let broker = self.clone();
        let file = SocketFile::removed_by(path.into(), move |path| {
            if broker
                .ask::<()>(&Request::RemoveSocket(path.into()))
                .is_err()
            {
                let _ = std::fs::remove_file(path);
            }
        });
        let listener = listener.ok_or(std::io::Error::from_raw_os_error(libc::EMFILE))?;
        Ok((listener.into(), file))
    }

    pub fn set_group(&self, path: &Path, group: Option<String>) -> Result<()> {
        let path = path.into();
        self.ask(&Request::SetGroup { path, group })
    }

    /// Returns `running` as the file now has it, and the keys whose change needs a restart.
    pub fn read_config(&self, running: &Config) -> Result<(Config, Vec<String>)> {
        let reread: Reread = self.ask(&Request::ReadConfig)?;
        let config = Config {
            devices: reread.devices,
            socket_group: reread.socket_group.map(Gid::from_raw),
            log_level: reread.log_level.and_then(|level| level.parse().ok()),
            places: reread.places,
            ..running.clone()
        };
        Ok((config, reread.fixed_keys_changed))
    }

    pub fn save_devices(&self, devices: &[DeviceConfig]) -> Result<()> {
        self.ask(&Request::SaveDevices(devices.into()))
    }

    /// Ends the last client of etcd, and returns a socket to a new one.
    pub fn start_etcd_client(&self, attempt: usize) -> Result<UnixStream> {
        let ((), socket) = self.ask_for_file(&Request::StartEtcdClient(attempt))?;
        Ok(socket
            .ok_or(std::io::Error::from_raw_os_error(libc::EMFILE))?
            .into())
    }

    /// `peer` is a `host:port` of the configuration.
    pub fn look_up(&self, peer: &str) -> Result<Vec<SocketAddr>> {
        self.ask(&Request::LookUp(peer.into()))
    }
}
