//! The daemon's side of the control socket. It answers one client at a time.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;

use super::{Request, Status};
use crate::config::Setting;
use crate::inspection::GentleWriter;
use crate::socket::Stopper;

const MAX_REQUEST_BYTES: u64 = 64 << 10;
/// How long a client may hold the others up.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the requests are about.
pub trait Service {
    fn status(&mut self) -> Status;

    fn inspect(&mut self, device: Option<&str>) -> Result<Status>;

    /// Returns the new device's socket.
    fn add(&mut self, settings: Vec<Setting>) -> Result<PathBuf>;

    fn remove(&mut self, name: &str, force: bool) -> Result<()>;

    /// Runs between requests. Returns how soon it is to run again.
    fn sample(&mut self) -> Duration;
}

pub fn serve(listener: &UnixListener, stopper: &Stopper, mut service: impl Service) -> Result<()> {
    let mut next_sample = Instant::now();
    while !stopper.is_stopped() {
        if next_sample <= Instant::now() {
            let interval = service.sample();
            next_sample = Instant::now() + interval;
        }
        // The wait is rounded down to milliseconds.
        let wait = next_sample.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        if !stopper.await_connection_for(listener, wait)? {
            continue;
        }
        let answered = listener.accept().and_then(|(client, _)| {
            let connection = client.try_clone()?;
            let hang_up = move || drop(connection.shutdown(std::net::Shutdown::Both));
            stopper.interruptible(hang_up, || answer(&client, &mut service))
        });
        if let Err(error) = answered {
            log::debug!("a control client went unanswered: {error}");
        }
    }
    Ok(())
}

fn answer(client: &UnixStream, service: &mut impl Service) -> io::Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    client.set_write_timeout(Some(PATIENCE))?;
    let mut line = Vec::new();
    BufReader::new(client.take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line)?;
    match serde_json::from_slice(&line).context("bad request") {
        Ok(Request::Status) => reply(client, Ok(service.status())),
        Ok(Request::Inspect { device }) => reply(client, service.inspect(device.as_deref())),
        Ok(Request::Add { settings }) => reply(client, service.add(settings)),
        Ok(Request::Remove { name, force }) => reply(client, service.remove(&name, force)),
        Err(error) => reply::<()>(client, Err(error)),
    }
}

fn reply<T: Serialize>(client: &UnixStream, answer: Result<T>) -> io::Result<()> {
    let answer = answer.map_err(|error| format!("{error:#}"));
    let mut writer = BufWriter::new(GentleWriter::new(client));
    serde_json::to_writer(&mut writer, &answer)?;
    writer.flush()
}
