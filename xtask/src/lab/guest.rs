//! One guest's identity: its names, addresses and files on the host.

use std::path::{Path, PathBuf};

use super::{Lab, Transport};

#[derive(Clone)]
pub struct Guest {
    pub number: u8,
    /// The one that it is on, from 1.
    pub host: u8,
    /// Which of its migrations has brought it there, or 0.
    pub migration: u32,
    /// How it reaches our device, if it has one.
    pub transport: Option<Transport>,
    folder: PathBuf,
}

impl Guest {
    pub fn all(lab: &Lab, run_folder: &Path) -> Vec<Self> {
        (1..=lab.guests)
            .zip(lab.guest_transports())
            .map(|(number, transport)| Self {
                number,
                host: (number - 1) % lab.hosts + 1,
                migration: 0,
                transport,
                folder: run_folder.into(),
            })
            .collect()
    }

    pub fn moved_to(&self, host: u8, migration: u32) -> Self {
        Self {
            host,
            migration,
            ..self.clone()
        }
    }

    /// Each migration takes it to a new device, and to a new VMM with sockets of its own.
    pub fn device_name(&self) -> String {
        match self.migration {
            0 => self.name(),
            migration => format!("{}-{migration}", self.name()),
        }
    }

    /// Where `pvrdmad add` puts it.
    pub fn device_socket(&self) -> PathBuf {
        self.path("sock")
    }

    /// Its host name.
    pub fn name(&self) -> String {
        format!("guest{}", self.number)
    }

    /// The name of its second device, if the board has one.
    pub fn spare_name(&self) -> String {
        self.name() + "-spare"
    }

    /// The address of its NIC on `lan`. The switch finds the guest by the last byte.
    pub fn mac(&self, lan: usize) -> String {
        format!("52:54:00:00:{lan:02x}:{:02x}", self.number)
    }

    /// One of its VMM's sockets or folders on the host.
    pub fn path(&self, purpose: &str) -> PathBuf {
        self.folder
            .join(format!("{}.{purpose}", self.device_name()))
    }

    /// One that is the same after a migration.
    pub fn lasting_path(&self, purpose: &str) -> PathBuf {
        self.folder.join(format!("{}.{purpose}", self.name()))
    }
}
