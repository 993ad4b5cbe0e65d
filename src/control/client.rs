//! Asking the daemon whose control socket is at some path.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Request, Status};
use crate::config::{Setting, split_settings};

/// Long enough for an inspection of many full devices, which takes its time on purpose.
const STATUS_TIMEOUT: Duration = Duration::from_secs(60);

pub fn request_status(path: &Path) -> Result<Status> {
    request(path, &Request::Status, STATUS_TIMEOUT)
}

/// Like [`request_status`], with the queues too.
pub fn request_inspection(path: &Path, device: Option<String>) -> Result<Status> {
    request(path, &Request::Inspect { device }, STATUS_TIMEOUT)
}

/// `words` are lists of `key=value`, of which the first may start with a bare name.
pub fn request_add(path: &Path, words: &[String], timeout: Duration) -> Result<PathBuf> {
    let mut text = words.join(",");
    if text
        .split(',')
        .next()
        .is_some_and(|first| !first.contains('='))
    {
        text.insert_str(0, "name=");
    }
    let mut settings = split_settings(&text)?;
    // The daemon has another working folder.
    let is_socket = |(key, path): &&mut Setting| key == "socket" && !path.is_empty();
    for (_, socket) in settings.iter_mut().filter(is_socket) {
        let absolute = std::path::absolute(&socket).context("bad socket")?;
        *socket = absolute.to_string_lossy().into_owned();
    }
    request(path, &Request::Add { settings }, timeout)
}

/// Returns a remark, if the daemon has one.
pub fn request_remove(
    path: &Path,
    name: String,
    force: bool,
    timeout: Duration,
) -> Result<Option<String>> {
    request(path, &Request::Remove { name, force }, timeout)
}

/// Returns a line for each change.
pub fn request_reload(path: &Path, timeout: Duration) -> Result<Vec<String>> {
    request(path, &Request::Reload, timeout)
}

/// `timeout` is for the daemon to start on it. Giving up later would not stop the daemon.
fn request<T: DeserializeOwned>(path: &Path, request: &Request, timeout: Duration) -> Result<T> {
    let daemon = UnixStream::connect(path).map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => "run this as root, or as the daemon's user",
            _ => "start one with --control at that path, or give its --control here",
        };
        anyhow!("cannot reach a daemon at {path:?}: {error}; {fix}")
    })?;
    daemon.set_read_timeout(Some(timeout))?;
    // A daemon that refuses the connection says why, so there is an answer to read in any case.
    let _ = (&daemon).write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes());
    let mut reader = BufReader::new(&daemon);
    if let Err(error) = reader.fill_buf()
        && error.kind() == ErrorKind::WouldBlock
    {
        daemon.shutdown(Shutdown::Read)?;
        let outcome = match reader.fill_buf()?.is_empty() {
            true => "and will not do it later",
            false => "but has started just now; `pvrdmad status` shows the outcome",
        };
        bail!("the daemon at {path:?} did not get to the request in {timeout:?}, {outcome}");
    }
    let is_change = !matches!(request, Request::Status | Request::Inspect { .. });
    if is_change {
        daemon.set_read_timeout(None)?;
    }
    let mut reader = serde_json::Deserializer::from_reader(reader);
    let answer = Result::<T, String>::deserialize(&mut reader).with_context(|| {
        format!("{path:?} gave no whole answer; is it the control socket of a running daemon?")
    })?;
    answer.map_err(|error| match error.starts_with("bad request") {
        true => anyhow!("the running daemon is of another release, and needs a restart: {error}"),
        false => anyhow!(error),
    })
}
