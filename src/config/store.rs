//! The file that keeps the devices of `pvrdmad add` from one start to the next.
//!
//! Every later release must open it. A change that an older release would misread needs a new
//! version, with a sample in `tests/operation/stored`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::DeviceConfig;

const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: u32,
    /// The keys of each as `add` takes them. A socket is a file's name in the socket folder.
    devices: Vec<BTreeMap<String, String>>,
}

/// There are no devices if there is no file.
pub fn load(path: &Path, socket_folder: &Path) -> Result<Vec<DeviceConfig>> {
    let read = || -> Result<_> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            bytes => bytes?,
        };
        let Versioned { version } = serde_json::from_slice(&bytes)?;
        ensure!(
            version == VERSION,
            "it has version {version}, and this release of pvrdmad knows only {VERSION}"
        );
        let Stored { devices, .. } = serde_json::from_slice(&bytes)?;
        let devices = devices.into_iter();
        devices.map(|keys| restore(keys, socket_folder)).collect()
    };
    read().with_context(|| {
        format!("cannot use the added devices in {path:?} (to start without them, move it away)")
    })
}

fn restore(mut keys: BTreeMap<String, String>, folder: &Path) -> Result<DeviceConfig> {
    if let Some(socket) = keys.get_mut("socket") {
        ensure!(
            Path::new(socket).file_name() == Some(socket.as_ref()),
            "the socket {socket:?} is not a file's name"
        );
        *socket = folder.join(&socket).to_string_lossy().into_owned();
    }
    let settings = Vec::from_iter(keys);
    Ok(DeviceConfig::from_settings(&settings, Some(folder))?)
}

/// After a crash at any moment, the file has either the old devices or the new ones.
pub fn save(path: &Path, devices: &[DeviceConfig]) -> Result<()> {
    let write = || -> Result<()> {
        let folder = path.parent().context("it names no file")?;
        if devices.is_empty() {
            match fs::remove_file(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                removed => removed?,
            }
        } else {
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            let stored = Stored {
                version: VERSION,
                devices: devices.iter().map(keys_of).collect(),
            };
            draft.write_all((serde_json::to_string_pretty(&stored)? + "\n").as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(path)?;
        }
        Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot keep the added devices in {path:?}; see --state-file"))
}

fn keys_of(device: &DeviceConfig) -> BTreeMap<String, String> {
    let socket = device.path().and_then(Path::file_name).unwrap_or_default();
    device.all_settings(socket.as_ref()).collect()
}
