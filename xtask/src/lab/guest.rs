//! One guest's identity: its names, addresses and files on the host.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{Lab, Transport};

#[derive(Clone)]
pub struct Guest {
    pub number: u8,
    /// The one that it is on, from 1.
    pub host: u8,
    /// How many VMMs were started for it before this one, by migrations and restores.
    pub earlier_vmms: u32,
    /// That count when it came to its device.
    device: u32,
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
                earlier_vmms: 0,
                device: 0,
                transport,
                folder: run_folder.into(),
            })
            .collect()
    }

    /// In a new VMM, with sockets of its own, and on the same device.
    pub fn restarted(&self, earlier_vmms: u32) -> Self {
        Self {
            earlier_vmms,
            ..self.clone()
        }
    }

    /// In a new VMM, on a new device.
    pub fn moved_to(&self, host: u8, earlier_vmms: u32) -> Self {
        Self {
            host,
            device: earlier_vmms,
            ..self.restarted(earlier_vmms)
        }
    }

    fn numbered_name(&self, count: u32) -> String {
        match count {
            0 => self.name(),
            count => format!("{}-{count}", self.name()),
        }
    }

    pub fn device_name(&self) -> String {
        self.numbered_name(self.device)
    }

    /// Where `pvrdmad add` puts it.
    pub fn device_socket(&self) -> PathBuf {
        self.folder.join(self.device_name() + ".sock")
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
        let vmm = self.numbered_name(self.earlier_vmms);
        self.folder.join(format!("{vmm}.{purpose}"))
    }

    /// One that is the same after a migration.
    pub fn lasting_path(&self, purpose: &str) -> PathBuf {
        self.folder.join(format!("{}.{purpose}", self.name()))
    }

    /// A lasting path that leads to `target` from now on. libvirt and cloud-hypervisor take a
    /// guest's paths along, as hosts have the same ones.
    pub fn lasting_link(&self, purpose: &str, target: &Path) -> io::Result<PathBuf> {
        let link = self.lasting_path(&format!("{purpose}-link"));
        let _ = fs::remove_file(&link);
        symlink(target, &link).map(|()| link)
    }
}
