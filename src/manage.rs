//! The subcommands that change a running daemon's devices, and the one that checks a file.

use std::ffi::{CString, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::unistd::{Uid, User, initgroups, setgid, setuid};
use pvrdmad::config::{Mistake, Setting, read_config, split_settings};
use pvrdmad::control::{Request, request, request_status};
use pvrdmad::socket;

use crate::arguments::ChangeArgs;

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

/// Root can read files that a running daemon cannot. Returns that one's user, if it is another.
fn become_owner_of(control: Option<&Path>) -> Result<Option<String>> {
    let owner = control.and_then(|path| Some(Uid::from_raw(path.metadata().ok()?.uid())));
    let owner = owner.filter(|owner| Uid::effective().is_root() && !owner.is_root());
    let Some(user) = owner.map(User::from_uid).transpose()?.flatten() else {
        return Ok(None);
    };
    initgroups(&CString::new(user.name.as_str())?, user.gid)
        .and_then(|()| setgid(user.gid))
        .and_then(|()| setuid(user.uid))
        .with_context(|| format!("cannot check as the daemon's user {:?}", user.name))?;
    Ok(Some(user.name))
}

/// Of all that the daemon would open, this opens only the peers' key and the files for etcd.
pub fn check(file: &Path) -> Result<String> {
    let mut flag = OsString::from("--config=");
    flag.push(file);
    let config = read_config(vec!["pvrdmad".into(), flag])?;
    config.check_sense()?;
    let wrong = |key, error: anyhow::Error| Mistake::new(key, format!("{error:#}"));
    match become_owner_of(config.control.as_deref())? {
        Some(user) => (config.check_files())
            .with_context(|| format!("the daemon, which runs as {user:?}, would not start"))?,
        None => config.check_files()?,
    }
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
