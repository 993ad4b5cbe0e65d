//! A daemon as a child process.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Instant;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::link::relax;
use crate::{Error, Result, TIMEOUT};

/// Killed when dropped.
pub struct DaemonProcess(Child);

impl DaemonProcess {
    /// Runs `command`, and waits until it has made all of `sockets`.
    pub fn start(command: &mut Command, sockets: &[PathBuf]) -> Result<Self> {
        let mut daemon = Self(command.spawn()?);
        for socket in sockets {
            wait_for("the daemon's sockets", || match daemon.0.try_wait()? {
                Some(status) => Err(io::Error::other(format!("the daemon ended: {status}")).into()),
                None => Ok(listens(socket)?.then_some(())),
            })?;
        }
        Ok(daemon)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// Sends `signal`, unless the daemon has ended, and waits for its end.
    pub fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        if self.0.try_wait()?.is_none() {
            kill(self.pid(), signal)?;
        }
        self.wait()
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for("the daemon's exit", || Ok(self.0.try_wait()?))
    }
}

impl Drop for DaemonProcess {
    fn drop(&mut self) {
        let _ = self.stop(Signal::SIGKILL);
    }
}

/// The file may be a dead daemon's. A datagram tells, whereas a connection would pass for a VMM.
fn listens(socket: &Path) -> io::Result<bool> {
    let refusal = UnixDatagram::unbound()?.connect(socket).err();
    Ok(refusal.and_then(|error| error.raw_os_error()) == Some(nix::libc::EPROTOTYPE))
}

/// Repeats `attempt` until it yields a value. `what` names that value in a timeout.
pub fn wait_for<T>(
    what: &'static str,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt()? {
            Some(value) => return Ok(value),
            None if start.elapsed() > TIMEOUT => return Err(Error::Timeout(what)),
            None => relax(start.elapsed()),
        }
    }
}
