//! Asking the daemon whose control socket is at some path.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Request, Status};

/// Long enough for an inspection of many full devices, which takes its time on purpose.
const STATUS_TIMEOUT: Duration = Duration::from_secs(60);

pub fn request_status(path: &Path) -> Result<Status> {
    request(path, &Request::Status, STATUS_TIMEOUT)
}

/// Like [`request_status`], with the queues too.
pub fn request_inspection(path: &Path, device: Option<String>) -> Result<Status> {
    request(path, &Request::Inspect { device }, STATUS_TIMEOUT)
}

/// `timeout` is how long the daemon may take to start on the request. Giving up after it has started
/// would not stop it.
pub fn request<T: DeserializeOwned>(
    path: &Path,
    request: &Request,
    timeout: Duration,
) -> Result<T> {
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
