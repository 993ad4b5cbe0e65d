//! The control socket: one JSON request line per connection, and one JSON answer.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};

use crate::config::Transport;
use crate::device::DeviceStatus;
use crate::socket::Stopper;

const MAX_REQUEST_BYTES: u64 = 4096;
/// How long either side waits for the other.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
enum Request {
    Status,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub devices: Vec<ServedDevice>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServedDevice {
    #[serde(flatten)]
    pub status: DeviceStatus,
    pub transport: Transport,
}

pub fn serve(
    listener: &UnixListener,
    stopper: &Stopper,
    status: impl Fn() -> Status,
) -> anyhow::Result<()> {
    while stopper.await_connection(listener)? {
        let answered = listener.accept().and_then(|(client, _)| {
            let connection = client.try_clone()?;
            let hang_up = move || drop(connection.shutdown(std::net::Shutdown::Both));
            stopper.interruptible(hang_up, || answer(&client, &status))
        });
        if let Err(error) = answered {
            log::debug!("a control client went unanswered: {error}");
        }
    }
    Ok(())
}

fn answer(mut client: &UnixStream, status: impl Fn() -> Status) -> std::io::Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    client.set_write_timeout(Some(PATIENCE))?;
    let mut line = Vec::new();
    BufReader::new(client.take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line)?;
    let answer = match serde_json::from_slice(&line) {
        Ok(Request::Status) => Ok(status()),
        Err(error) => Err(format!("bad request: {error}")),
    };
    client.write_all(&serde_json::to_vec(&answer)?)
}

/// Asks the daemon whose control socket is at `path`.
pub fn request_status(path: &Path) -> anyhow::Result<Status> {
    let mut daemon = UnixStream::connect(path).with_context(|| {
        format!("cannot reach a daemon at {path:?}; was it started with --control at that path?")
    })?;
    daemon.set_read_timeout(Some(PATIENCE))?;
    writeln!(daemon, "{}", serde_json::to_string(&Request::Status)?)?;
    let answer: Result<Status, String> = serde_json::from_reader(BufReader::new(daemon))
        .with_context(|| format!("{path:?} does not answer as a control socket"))?;
    answer.map_err(|error| anyhow!(error))
}
