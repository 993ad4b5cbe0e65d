//! The daemon's side of the control socket. It carries out one request at a time, as each is
//! complete, and waits for no client.

use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags};
use serde::Serialize;

use super::connection::Connection;
use super::{Request, Status};
use crate::config::Setting;
use crate::inspection::PacedWriter;
use crate::limits;
use crate::socket::Stopper;

/// A client that neither sends nor takes anything for so long is dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Beyond these, a new client takes the place of the one that has been idle longest.
const MAX_CLIENTS: usize = 256;
const MAX_CLIENTS_WHEN_SHORT_OF_DESCRIPTORS: usize = 4;

/// What the requests are about.
pub trait Service {
    fn status(&mut self) -> Status;

    fn inspect(&mut self, device: Option<&str>) -> Result<Status>;

    /// Returns the socket of the device, which may have been there already.
    fn add(&mut self, settings: Vec<Setting>) -> Result<PathBuf>;

    /// Returns a remark, if there is one.
    fn remove(&mut self, name: &str, force: bool) -> Result<Option<String>>;

    /// Returns a line for each change.
    fn reload(&mut self) -> Result<Vec<String>>;

    /// Runs between requests. Returns how soon it is to run again.
    fn sample(&mut self) -> Duration;
}

pub fn serve(listener: &UnixListener, stopper: &Stopper, mut service: impl Service) -> Result<()> {
    let mut next_sample = Instant::now();
    let mut clients: Vec<Connection> = Vec::new();
    while !stopper.is_stopped() {
        if next_sample <= Instant::now() {
            let interval = service.sample();
            next_sample = Instant::now() + interval;
        }
        // The wait is rounded down to milliseconds.
        let wait = next_sample.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        let mut interests: Vec<_> = clients.iter().map(Connection::interest).collect();
        interests.push(PollFd::new(listener.as_fd(), PollFlags::POLLIN));
        let mut ready = match stopper.await_any(&interests, wait) {
            // The limit on open files was lowered below their number.
            Err(_) if !clients.is_empty() => {
                clients.clear();
                continue;
            }
            ready => ready?.into_iter(),
        };
        let now = Instant::now();
        clients.retain_mut(|client| match ready.next() {
            Some(true) if !stopper.is_stopped() => {
                client.advance(|line| answer(line, &mut service))
            }
            _ => now < client.last_active + IDLE_TIMEOUT,
        });
        if ready.next() == Some(true) {
            admit(listener, &mut clients);
        }
    }
    Ok(())
}

fn admit(listener: &UnixListener, clients: &mut Vec<Connection>) {
    let most = match limits::has_spare_descriptors(1) {
        true => MAX_CLIENTS,
        false => MAX_CLIENTS_WHEN_SHORT_OF_DESCRIPTORS,
    };
    let idlest = (0..clients.len()).min_by_key(|&index| clients[index].last_active);
    if let Some(index) = idlest.filter(|_| clients.len() >= most) {
        clients.remove(index);
    }
    match listener.accept() {
        Ok((client, _)) => clients.extend(Connection::new(client)),
        Err(error) => {
            let error = limits::explain(error.into());
            log::warn!("refused a control client: {error:#}");
            let refusal = encode::<()>(Err(error)).unwrap_or_default();
            limits::refuse_next(listener, |mut client| drop(client.write_all(&refusal)));
        }
    }
}

fn answer(line: &[u8], service: &mut impl Service) -> io::Result<Vec<u8>> {
    match serde_json::from_slice(line).context("bad request") {
        Ok(Request::Status) => encode(Ok(service.status())),
        Ok(Request::Inspect { device }) => encode(service.inspect(device.as_deref())),
        Ok(Request::Add { settings }) => encode(service.add(settings)),
        Ok(Request::Remove { name, force }) => encode(service.remove(&name, force)),
        Ok(Request::Reload) => encode(service.reload()),
        Err(error) => encode::<()>(Err(error)),
    }
}

fn encode<T: Serialize>(answer: Result<T>) -> io::Result<Vec<u8>> {
    let (answer, mut bytes) = (answer.map_err(|error| format!("{error:#}")), Vec::new());
    let mut writer = BufWriter::new(PacedWriter::new(&mut bytes));
    serde_json::to_writer(&mut writer, &answer)?;
    writer.flush()?;
    drop(writer);
    Ok(bytes)
}
