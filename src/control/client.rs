//! Asking the daemon whose control socket is at some path.

use std::io::{BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Request, Status};
use crate::config::split_settings;

/// Long enough for an inspection of many full devices, which takes its time on purpose.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn request_status(path: &Path) -> Result<Status> {
    request(path, &Request::Status)
}

/// Like [`request_status`], with the queues too.
pub fn request_inspection(path: &Path, device: Option<String>) -> Result<Status> {
    request(path, &Request::Inspect { device })
}

/// `words` are lists of `key=value`, of which the first may start with a bare name.
pub fn request_add(path: &Path, words: &[String]) -> Result<PathBuf> {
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
    for (_, socket) in settings.iter_mut().filter(|(key, _)| key == "socket") {
        let absolute = std::path::absolute(&socket).context("bad socket")?;
        *socket = absolute.to_string_lossy().into_owned();
    }
    request(path, &Request::Add { settings })
}

pub fn request_remove(path: &Path, name: String, force: bool) -> Result<()> {
    request(path, &Request::Remove { name, force })
}

fn request<T: DeserializeOwned>(path: &Path, request: &Request) -> Result<T> {
    let mut daemon = UnixStream::connect(path).map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => "run this as root, or as the daemon's user",
            _ => "start one with --control at that path, or give its --control here",
        };
        anyhow!("cannot reach a daemon at {path:?}: {error}; {fix}")
    })?;
    daemon.set_read_timeout(Some(PATIENCE))?;
    daemon.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
    let mut reader = serde_json::Deserializer::from_reader(BufReader::new(daemon));
    let answer = Result::<T, String>::deserialize(&mut reader)
        .with_context(|| format!("{path:?} does not answer as a control socket"))?;
    answer.map_err(|error| anyhow!(error))
}
