//! The subcommands that change a running daemon's devices, and the one that checks a file.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use pvrdmad::config::Mistake;
use pvrdmad::{control, socket};

use crate::arguments::ChangeArgs;
use crate::cli::read_config;

pub fn add(daemon: &ChangeArgs, settings: &[String]) -> Result<String> {
    let control = &daemon.socket.control;
    let socket = control::request_add(control, settings, daemon.timeout)?;
    // The device is added, whether or not this succeeds.
    for device in control::request_status(control)
        .into_iter()
        .flat_map(|it| it.devices)
    {
        if let Some(pending) = device
            .pending
            .filter(|it| it.socket.as_ref() == Some(&socket))
        {
            eprintln!("pvrdmad: {}: {pending}", device.status.name);
        }
    }
    Ok(socket.display().to_string())
}

pub fn remove(daemon: &ChangeArgs, name: String, force: bool) -> Result<()> {
    let note = control::request_remove(&daemon.socket.control, name, force, daemon.timeout)?;
    note.inspect(|note| eprintln!("pvrdmad: {note}"));
    Ok(())
}

pub fn reload(daemon: &ChangeArgs) -> Result<String> {
    Ok(control::request_reload(&daemon.socket.control, daemon.timeout)?.join("\n"))
}

/// Opens nothing that the daemon would, but for the peers' key.
pub fn check(file: &Path) -> Result<String> {
    let mut flag = OsString::from("--config=");
    flag.push(file);
    let config = read_config(vec!["pvrdmad".into(), flag])?;
    config.check_sense()?;
    let wrong = |key, error: anyhow::Error| Mistake::new(key, format!("{error:#}"));
    let key = config.peers.read_key();
    key.map_err(|error| config.locate(wrong("peer-key", error)))?;
    let mut lines = vec!["The file is valid.".to_owned()];
    for (index, device) in config.devices.iter().enumerate() {
        let mut words = vec![device.name.to_string()];
        if let Some(path) = device.path() {
            let locate = |error| config.locate(wrong("socket", error).of_device(index));
            socket::check_length(path).map_err(locate)?;
            words.push(format!("socket={}", path.display()));
        }
        words.extend(
            device
                .settings()
                .map(|(key, value)| format!("{key}={value}")),
        );
        lines.push(words.join(" ").escape_debug().to_string());
    }
    Ok(lines.join("\n"))
}
