//! The subcommands that change a running daemon's devices, and the one that checks a file.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use pvrdmad::config::{Mistake, Setting, split_settings};
use pvrdmad::control::{Request, request, request_status};
use pvrdmad::socket;

use crate::arguments::ChangeArgs;
use crate::cli::read_config;

/// `words` are lists of `key=value`, of which the first may start with a bare name.
pub fn add(daemon: &ChangeArgs, words: &[String]) -> Result<String> {
    let mut text = words.join(",");
    if !text.split(',').next().unwrap_or_default().contains('=') {
        text.insert_str(0, "name=");
    }
    let mut settings = split_settings(&text)?;
    // The daemon has another working folder.
    let is_socket = |(key, path): &&mut Setting| key == "socket" && !path.is_empty();
    for (_, socket) in settings.iter_mut().filter(is_socket) {
        let absolute = std::path::absolute(&socket).context("bad socket")?;
        *socket = absolute.to_string_lossy().into_owned();
    }
    let control = &daemon.socket.control;
    let socket: String = request(control, &Request::Add { settings }, daemon.timeout)?;
    // The device is added, whether or not this succeeds.
    for device in request_status(control).unwrap_or_default().devices {
        if let Some(pending) = device.pending
            && pending.socket.as_deref() == Some(Path::new(&socket))
        {
            eprintln!("pvrdmad: {}: {pending}", device.status.name);
        }
    }
    Ok(socket)
}

pub fn remove(daemon: &ChangeArgs, name: String, force: bool) -> Result<()> {
    let removal = Request::Remove { name, force };
    let note: Option<String> = request(&daemon.socket.control, &removal, daemon.timeout)?;
    note.inspect(|note| eprintln!("pvrdmad: {note}"));
    Ok(())
}

pub fn reload(daemon: &ChangeArgs) -> Result<String> {
    let lines: Vec<String> = request(&daemon.socket.control, &Request::Reload, daemon.timeout)?;
    Ok(lines.join("\n"))
}

/// Of all that the daemon would open, this opens only the peers' key and the files for etcd.
pub fn check(file: &Path) -> Result<String> {
    let mut flag = OsString::from("--config=");
    flag.push(file);
    let config = read_config(vec!["pvrdmad".into(), flag])?;
    config.check_sense()?;
    let wrong = |key, error: anyhow::Error| Mistake::new(key, format!("{error:#}"));
    let key = config.peers.read_key();
    key.map_err(|error| config.locate(wrong("peer-key", error)))?;
    (config.peers.etcd.check_files()).map_err(|mistake| config.locate(mistake))?;
    let mut lines = vec!["The file is valid.".to_owned()];
    for (index, device) in config.devices.iter().enumerate() {
        let mut words = vec![device.name.to_string()];
        if let Some(path) = device.path() {
            let locate = |error| config.locate(wrong("socket", error).of_device(index));
            socket::check_length(path).map_err(locate)?;
            words.push(format!("socket={}", path.display()));
        }
        let written = |(key, value): &Setting| format!("{key}={value}");
        words.extend(device.settings().map(written));
        lines.push(words.join(" ").escape_debug().to_string());
    }
    Ok(lines.join("\n"))
}
