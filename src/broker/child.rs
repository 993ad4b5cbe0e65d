//! The broker's own side, outside the sandbox.

use std::collections::{HashMap, HashSet};
use std::net::ToSocketAddrs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::Gid;
use serde_json::{Value, to_value};

use super::{ReadConfig, Request, Reread, channel};
use crate::config::{Config, DeviceConfig, parse_group, store};
use crate::socket::{self, SocketFile};

struct Child<'a> {
    /// As the daemon started with it.
    config: &'a Config,
    read_config: ReadConfig<'a>,
    /// The sockets that the configuration has named.
    configured: HashSet<PathBuf>,
    made: HashMap<PathBuf, SocketFile>,
    etcd_client: Option<std::process::Child>,
}

/// Answers until the daemon has gone.
pub(super) fn serve(config: &Config, read_config: ReadConfig<'_>, daemon: &UnixStream) -> ! {
    let mut child = Child {
        config,
        read_config,
        configured: sockets_of(config),
        made: HashMap::new(),
        etcd_client: None,
    };
    while child.answer_next(daemon).is_ok() {}
    // The files of a daemon that crashed stay, since its successor may have replaced them already.
    std::process::exit(0)
}

fn sockets_of(config: &Config) -> HashSet<PathBuf> {
    let paths = config.devices.iter().filter_map(DeviceConfig::path);
    paths.map(Into::into).collect()
}

fn find_group(group: Option<String>) -> Result<Option<Gid>> {
    let find =
        |name: String| parse_group(&name).with_context(|| format!("bad socket-group {name:?}"));
    group.map(find).transpose()
}

impl Child<'_> {
    fn answer_next(&mut self, daemon: &UnixStream) -> Result<()> {
        let (request, _) = channel::receive(daemon)?;
        let mut socket = None;
        let answer = self.carry_out(request, &mut socket);
        let answer = channel::encode(&answer.map_err(|error| format!("{error:#}")))?;
        channel::send(daemon, &answer, socket.as_ref().map(AsRawFd::as_raw_fd))
    }

    fn carry_out(&mut self, request: Request, passed: &mut Option<OwnedFd>) -> Result<Value> {
        match request {
            Request::Listen { path, group } => {
                if !self.configured.contains(&path) {
                    self.check_in_folder(&path)?;
                }
                ensure!(!self.made.contains_key(&path), "{path:?} is in use");
                let (made, file) = socket::listen(&path, find_group(group)?)?;
                self.made.insert(path, file);
                *passed = Some(made.into());
            }
            Request::SetGroup { path, group } => {
                let is_first = |device: &DeviceConfig| device.path() == Some(&path);
                let is_ours =
                    self.made.contains_key(&path) || self.config.devices.iter().any(is_first);
                ensure!(is_ours, "{path:?} is no device's socket");
                socket::set_group(&path, find_group(group)?)?;
            }
            Request::RemoveSocket(path) => drop(self.made.remove(&path)),
            Request::ReadConfig => return Ok(to_value(self.reread()?)?),
            Request::SaveDevices(devices) => {
                for device in &devices {
                    self.check_in_folder(device.path().context("a device has no path")?)?;
                }
                let path = (self.config.state_file.as_ref()).context("there is no --state-file")?;
                store::save(path, &devices)?;
            }
            Request::StartEtcdClient(attempt) => *passed = Some(self.start_etcd_client(attempt)?),
            Request::LookUp(peer) => {
                ensure!(
                    self.config.peers.names().any(|name| name == peer),
                    "no such peer"
                );
                return Ok(to_value(Vec::from_iter(peer.to_socket_addrs()?))?);
            }
        }
        Ok(Value::Null)
    }

    fn start_etcd_client(&mut self, attempt: usize) -> Result<OwnedFd> {
        if let Some(mut last) = self.etcd_client.take() {
            last.kill()?;
            last.wait()?;
        }
        let mut command = self
            .config
            .peers
            .etcd
            .client(attempt, self.config.sandbox)?;
        let (ours, theirs) = UnixStream::pair()?;
        command
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs));
        let started = command.spawn();
        self.etcd_client =
            Some(started.with_context(|| format!("cannot run {:?}", command.get_program()))?);
        Ok(ours.into())
    }

    fn check_in_folder(&self, path: &Path) -> Result<()> {
        let folder = self.config.socket_folder.as_deref();
        ensure!(
            path.file_name().is_some() && path.parent() == folder,
            "{path:?} is neither in the configuration nor directly in the socket folder"
        );
        Ok(())
    }

    fn reread(&mut self) -> Result<Reread> {
        let new = (self.read_config)()?;
        let fixed_keys_changed = self.config.fixed_keys_changed_in(&new);
        // Otherwise the restart that applies them would leave all guests without a daemon.
        if new.peers != self.config.peers {
            new.check_files()?;
        }
        // The devices must also suit the options that stay as they are.
        let merged = Config {
            devices: new.devices,
            places: new.places,
            ..self.config.clone()
        };
        merged.check()?;
        merged.check_sense()?;
        // The daemon may yet refuse this file, and go on with an earlier one's devices.
        self.configured.extend(sockets_of(&merged));
        Ok(Reread {
            devices: merged.devices,
            socket_group: new.socket_group.map(Gid::as_raw),
            log_level: new.log_level.map(|level| level.to_string()),
            places: merged.places,
            fixed_keys_changed: fixed_keys_changed.into_iter().map(Into::into).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::config::SocketSource;

    #[test]
    fn the_daemon_gets_nothing_outside_its_configuration() -> Result<()> {
        let top = tempfile::tempdir()?;
        let folder = top.path().join("sockets");
        std::fs::create_dir(&folder)?;
        let (outside, inside) = (top.path().join("a"), folder.join("a"));
        let control = folder.join("control");
        let _control = UnixListener::bind(&control)?;
        let config = Config {
            socket_folder: Some(folder.clone()),
            state_file: Some(folder.join("state")),
            ..Config::default()
        };
        let mut child = Child {
            config: &config,
            read_config: &|| unreachable!(),
            configured: HashSet::new(),
            made: HashMap::new(),
            etcd_client: None,
        };
        let mut is_done = |request| child.carry_out(request, &mut None).is_ok();
        let listen = |path: &Path| Request::Listen {
            path: path.into(),
            group: None,
        };
        let save = |path: &Path| {
            Request::SaveDevices(vec![DeviceConfig::new(SocketSource::Path(path.into()))])
        };
        for path in [&outside, &folder.join("../a"), &folder.join("..")] {
            assert!(!is_done(listen(path)) && !is_done(save(path)), "{path:?}");
        }
        assert!(is_done(listen(&inside)) && is_done(save(&inside)));
        assert!(!is_done(Request::SetGroup {
            path: control.clone(),
            group: None
        }));
        assert!(!is_done(Request::LookUp("localhost:7820".into())));
        is_done(Request::RemoveSocket(control.clone()));
        assert!(control.exists() && !outside.exists());
        Ok(())
    }
}
