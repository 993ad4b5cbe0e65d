//! The changes that an operator asks for: `add`, `remove` and a reload.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pvrdma_device::DeviceState;

use super::devices::{Devices, Obstacle};
use super::served::Served;
use crate::config::{Config, DeviceConfig, Setting, SocketSource, value_of};
use crate::control::Origin;
use crate::logging;

/// Drops the added devices that `config` has too, so that each has one definition. Returns a line
/// for each.
pub fn drop_configured(config: &Config, added: &mut Vec<DeviceConfig>) -> Vec<String> {
    let is_configured =
        |device: &mut DeviceConfig| config.devices.iter().any(|it| it.name == device.name);
    let line = |device: DeviceConfig| {
        format!(
            "{}: the configuration has it, which replaces the settings of `pvrdmad add`",
            device.name
        )
    };
    added.extract_if(.., is_configured).map(line).collect()
}

/// Returns `path` as `folder` plus a file name, or fails if it is not directly in that folder.
fn place_in(folder: &Path, path: &Path) -> Result<PathBuf> {
    let identify = |folder: &Path| folder.metadata().map(|it| (it.dev(), it.ino())).ok();
    let identity = identify(folder).with_context(|| format!("{folder:?} is gone"))?;
    let name = (path.file_name()).filter(|_| path.parent().and_then(identify) == Some(identity));
    let name = name.with_context(|| {
        format!("{path:?} is not directly in the daemon's socket folder, {folder:?}")
    })?;
    Ok(folder.join(name))
}

impl Devices {
    pub fn add(&mut self, settings: &[Setting]) -> Result<PathBuf> {
        let folder = (self.config.socket_folder.as_deref())
            .context("the daemon cannot make sockets; start it with --socket-folder")?;
        let setting = |key: &str| Some((key.into(), value_of(settings, key)?.into()));
        let identity = Vec::from_iter(["name", "socket"].into_iter().filter_map(setting));
        let bare = DeviceConfig::from_settings(&identity, Some(folder))?;
        let existing = self.find_wanted(&bare.name);
        let mut device = match existing {
            Some((old, _)) => old.amended(settings, Some(folder))?,
            None => DeviceConfig::from_settings(settings, Some(folder))?,
        };
        let name = device.name.clone();
        ensure!(name == bare.name, "give the device a name");
        if let Some((old, Origin::Config)) = existing {
            ensure!(
                device.means_the_same(old),
                "{name} is in the daemon's configuration, with other settings; change it there, and \
                 run `pvrdmad reload`"
            );
        } else {
            let path = place_in(folder, device.path().context("it has no socket")?)?;
            device.socket = SocketSource::Path(path);
            let others = || self.wanted().map(|(it, _)| it).filter(|it| it.name != name);
            device.check(&self.config, others())?;
            device.check_sense(others())?;
        }
        let path = device.path().context("its socket was inherited")?.into();

        let (before, mut added) = (self.added.clone(), self.added.clone());
        match added.iter_mut().find(|it| it.name == name) {
            Some(old) if !old.means_the_same(&device) => *old = device,
            None if existing.is_none() => added.push(device),
            _ => {}
        }
        self.change(self.config.clone(), added)?;
        // The caller is about to start a VMM, which needs the socket.
        if let Some(obstacle) = self.waiting.get(&name) {
            let reason = obstacle.to_string();
            self.change(self.config.clone(), before)?;
            bail!("{name} cannot be served: {reason}");
        }
        Ok(path)
    }

    pub fn remove(&mut self, name: &str, force: bool) -> Result<Option<String>> {
        let served = self.find_served(name);
        let origin = self.find_wanted(name).map(|(_, origin)| origin);
        ensure!(
            served.is_some() || origin.is_some(),
            "there is no device {name:?}; `pvrdmad status` lists them"
        );
        let is_free =
            |index: usize| self.served[index].slot.device.status().state == DeviceState::Listening;
        ensure!(
            force || served.is_none_or(is_free),
            "{name} has a VMM attached; stop that VM first, or give --force"
        );
        let (mut config, mut added) = (self.config.clone(), self.added.clone());
        config.devices.retain(|it| &*it.name != name);
        added.retain(|it| &*it.name != name);
        self.change(config, added)?;
        if let Some(index) = self.find_served(name) {
            self.served[index].job.stopper().stop();
            self.reconcile(Vec::new());
        }
        Ok((origin == Some(Origin::Config)).then(|| {
            format!("{name} is in the daemon's configuration, so the next reload or start brings it back")
        }))
    }

    /// Returns a line for each change. The log gets them too, and the error.
    pub fn reload(&mut self) -> Result<Vec<String>> {
        let lines = self.take_new_config().context("nothing was changed");
        let lines = lines.inspect_err(|error| log::error!("cannot reload: {error:#}"))?;
        log::info!("reloaded: {}", lines.join("; "));
        for (name, obstacle) in &self.waiting {
            if let (Obstacle::Failure(error), Some((_, Origin::Config))) =
                (obstacle, self.find_wanted(name))
            {
                bail!("the file is in force, but {name} cannot be served: {error}");
            }
        }
        Ok(lines)
    }

    fn take_new_config(&mut self) -> Result<Vec<String>> {
        let (config, fixed_keys_changed) = self.broker()?.read_config(&self.config)?;
        let mut added = self.added.clone();
        let mut lines = drop_configured(&config, &mut added);
        // An added device that is not served anyway is no reason to refuse the file.
        let is_served = |it: &&DeviceConfig| self.find_served(&it.name).is_some();
        let served_added = || added.iter().filter(is_served);
        for (index, device) in config.devices.iter().enumerate() {
            let checked = device.check(&config, served_added());
            let checked = checked.and_then(|()| device.check_mac(served_added()));
            checked.map_err(|mistake| config.locate(mistake.of_device(index)))?;
        }

        let by_name = |it: &Served| (it.config.name.clone(), it.config.clone());
        let mut old: HashMap<_, _> = self.served.iter().map(by_name).collect();
        let (old_group, old_level) = (self.config.socket_group, self.config.log_level);
        (self.change(config.clone(), added)).map_err(|mistake| config.locate(mistake))?;
        logging::set_level(config.log_level);

        for served in &self.served {
            let name = &served.config.name;
            match old.remove(name) {
                None => lines.push(format!("{name}: added")),
                Some(old) if old.means_the_same(&served.config) => {}
                Some(_) => lines.push(format!("{name}: changed")),
            }
            lines.extend(self.pending(served).map(|it| format!("{name}: {it}")));
        }
        for (name, obstacle) in &self.waiting {
            old.remove(name);
            lines.push(format!("{name}: not served: {obstacle}"));
        }
        lines.extend(old.keys().map(|name| format!("{name}: removed")));
        lines.sort();
        if old_group != config.socket_group {
            lines.push("socket-group: changed".into());
        }
        if old_level != config.log_level {
            lines.push("log-level: changed".into());
        }
        if !fixed_keys_changed.is_empty() {
            let keys = fixed_keys_changed.join(", ");
            let line = format!("unchanged until a restart: {keys}");
            log::warn!("{line}");
            lines.push(line);
        }
        if lines.is_empty() {
            lines.push("no change".into());
        }
        Ok(lines)
    }
}
