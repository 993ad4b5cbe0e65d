//! One guest's identity: its names, addresses and files on the host.

use std::path::{Path, PathBuf};

use super::{Lab, Transport};

pub struct Guest {
    pub number: u8,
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
                transport,
                folder: run_folder.into(),
            })
            .collect()
    }

    /// Its host name, and the name of its device in the daemon.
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

    /// One of its sockets or folders on the host.
    pub fn path(&self, purpose: &str) -> PathBuf {
        self.folder.join(format!("{}.{purpose}", self.name()))
    }
}
