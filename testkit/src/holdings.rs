//! What a daemon holds of its host, for the tests that it gives all back.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::{fs, io};

use anyhow::{Context, Result};
use pvrdma_driver::{TIMEOUT, wait_for};

use crate::Daemon;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holdings {
    pub threads: usize,
    pub descriptors: usize,
    /// Of files, guest RAM and the host's device among them.
    pub mappings: usize,
    pub guest_ram_mappings: usize,
    /// Beside its control socket.
    pub files: usize,
}

impl Holdings {
    pub fn of(daemon: &Daemon) -> io::Result<Self> {
        await_control(daemon)?;
        let count = |folder| fs::read_dir(folder).map(Iterator::count);
        let maps = fs::read_to_string(daemon.proc_path("maps"))?;
        Ok(Self {
            threads: count(daemon.proc_path("task"))?,
            descriptors: count(daemon.proc_path("fd"))?,
            mappings: maps.matches(" /").count(),
            guest_ram_mappings: maps.matches("/memfd:").count(),
            files: count(daemon.control_socket().with_file_name(""))?,
        })
    }

    fn counts(self) -> [usize; 5] {
        [
            self.threads,
            self.descriptors,
            self.mappings,
            self.guest_ram_mappings,
            self.files,
        ]
    }

    /// Waits until `daemon` has no more than these of any kind.
    pub fn await_no_more(self, daemon: &Daemon) -> Result<()> {
        let mut now = self;
        let freed = wait_for("the daemon to let go", || {
            now = Self::of(daemon)?;
            let mut pairs = now.counts().into_iter().zip(self.counts());
            Ok(pairs.all(|(now, before)| now <= before).then_some(()))
        });
        freed.with_context(|| format!("{self:?} became {now:?}"))
    }
}

/// A device can serve its guest before the control thread, the last to start, has opened its
/// descriptors. Once that has hung up on a client, it has them, and none of an earlier client.
fn await_control(daemon: &Daemon) -> io::Result<()> {
    let mut client = UnixStream::connect(daemon.control_socket())?;
    client.set_read_timeout(Some(TIMEOUT))?;
    client.shutdown(Shutdown::Write)?;
    io::copy(&mut client, &mut io::sink()).map(drop)
}
