//! Real guests under a real VMM, attached to one daemon or several. `docs/lab.md` is the manual.
//!
//! Fill in a [`Lab`] and call [`Lab::run`]:
//!
//! ```ignore
//! let lab = Lab { guests: 3, ..Lab::default() };
//! lab.run(&Job::Script(script), &mut lab::print)?;
//! ```

mod barrier;
mod board;
mod bridge;
mod cloud_hypervisor;
mod daemon;
mod disks;
mod guest;
mod ingredients;
mod interrupt;
mod kit;
mod libvirt;
mod machine;
pub mod nested;
mod network;
mod process;
mod qemu;
mod qmp;
mod session;
mod transfer;
mod vmm;

use std::fmt;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::kernel::Kernel;
use crate::tree::Release;

pub use board::{Board, Chipset, Disks, Firmware};
pub use interrupt::Interrupted;
pub use qemu::{Qemu, program as qemu};
pub use vmm::Vmm;

/// Guest K has the address 192.0.2.K.
pub const MAX_GUESTS: u8 = 254;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Transport {
    /// Our driver and provider
    VhostUser,
    /// Linux's vmw_pvrdma and Debian's provider
    VfioUser,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::VhostUser => "vhost-user",
            Self::VfioUser => "vfio-user",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Backend {
    Local,
    /// On the host's RDMA device, or else inside a guest with rxe
    Verbs,
}

/// Whether the guests have Soft-RoCE. Its device is `rxe0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rxe {
    Off,
    /// In place of our device; no daemon runs.
    Instead,
    /// As well as our device, on a virtio NIC of its own with the address 198.51.100.K.
    Beside,
}

/// What the guests do once they are up.
#[derive(Serialize, Deserialize)]
pub enum Job {
    /// All run this script, whose folder they see at `/share`.
    Script(PathBuf),
    /// Guest 1 runs this script, and the others idle.
    ScriptInFirst(PathBuf),
    /// Guest 1 has a shell on our terminal, and the others idle.
    Shell,
}

impl Job {
    /// The real path of its script, if it has one.
    fn script(&self) -> Result<Option<PathBuf>> {
        let (Self::Script(script) | Self::ScriptInFirst(script)) = self else {
            return Ok(None);
        };
        let found = script.canonicalize();
        let found = found.with_context(|| format!("cannot find the script {script:?}"))?;
        ensure!(found.is_file(), "the script {script:?} is not a file");
        Ok(Some(found))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Lab {
    pub guests: u8,
    /// How many linked daemons the guests are dealt to, in turn.
    pub hosts: u8,
    /// Whether guests can migrate even with only one of those, from device to device.
    pub migration: bool,
    pub vmm: Vmm,
    /// Without one, the oldest of Debian 13's that has the transports.
    pub qemu: Option<Qemu>,
    pub board: Board,
    /// Dealt to the guests in turn.
    pub transports: Vec<Transport>,
    pub backend: Backend,
    pub rxe: Rxe,
    /// The daemon to run; without one, the checkout's is built.
    pub daemon: Option<PathBuf>,
    pub daemon_arguments: Vec<String>,
    /// Whose programs the guests run.
    pub release: Release,
    /// For Debian 13's programs. Debian 12's run on its own.
    pub kernel: Kernel,
    /// Whether the guests boot without an RDMA driver, and have none of ours to load.
    pub clean: bool,
    /// Debian packages, on top of the base tree's.
    pub packages: Vec<String>,
    /// Each guest's RAM, such as 512M or 2G.
    pub memory: String,
    pub cpus: u8,
    /// Whether time passes ten to twenty times slower for the guests. Only under QEMU with KVM.
    pub slow_clock: bool,
    /// Host folders, and where the guests see each, read-only.
    pub shares: Vec<(PathBuf, String)>,
    /// Variables for the job.
    pub environment: Vec<(String, String)>,
    /// Counts from the boot, after all building.
    pub timeout: Option<Duration>,
}

impl Default for Lab {
    fn default() -> Self {
        Self {
            guests: 2,
            hosts: 1,
            migration: false,
            vmm: Vmm::Qemu,
            qemu: None,
            board: Board::default(),
            transports: vec![Transport::VhostUser],
            backend: Backend::Local,
            rxe: Rxe::Off,
            daemon: None,
            daemon_arguments: Vec::new(),
            release: Release::default(),
            kernel: Kernel::default(),
            clean: false,
            packages: Vec::new(),
            memory: "1G".into(),
            cpus: 1,
            slow_clock: false,
            shares: Vec::new(),
            environment: Vec::new(),
            timeout: None,
        }
    }
}

impl Lab {
    /// Builds what is missing, boots the guests and gives `output` each line as it comes.
    ///
    /// Succeeds only if every guest's job does. Nothing is running when it returns.
    pub fn run(&self, job: &Job, output: &mut Output) -> Result<()> {
        self.vmm.find()?;
        self.memory_mebibytes()?;
        if self.has_stock_guests() {
            let has_device = self.qemu() == Qemu::V11_1;
            ensure!(has_device, "vfio-user needs --qemu 11.1");
            let has_driver = self.release == Release::Debian13;
            ensure!(has_driver, "vfio-user needs guests of Debian 13");
        }
        let is_for_qemu = self.qemu.is_none() || self.vmm == Vmm::Qemu;
        ensure!(is_for_qemu, "--qemu needs --vmm qemu");
        let has_daemons = self.hosts == 1 || self.rxe != Rxe::Instead;
        ensure!(has_daemons, "--rxe runs no daemon, so it takes no --hosts");
        let has_terminal = self.vmm == Vmm::Qemu || !matches!(job, Job::Shell);
        ensure!(has_terminal, "only QEMU gives a shell; use --run");
        match nested::host_lacks(self) {
            Some(lacking) => nested::run(self, lacking, job, output),
            None => session::run(self, job, output),
        }
    }

    /// Such guests get their files on disks.
    fn can_migrate(&self) -> bool {
        (self.hosts > 1 || self.migration)
            && self.backend == Backend::Local
            && self.board.disks.is_none()
            && self
                .guest_transports()
                .any(|it| it == Some(Transport::VhostUser))
    }

    fn has_stock_guests(&self) -> bool {
        self.guest_transports()
            .any(|transport| transport == Some(Transport::VfioUser))
    }

    fn qemu(&self) -> Qemu {
        let needs_backport = self.has_stock_guests() || self.board.has_test_device;
        self.qemu.unwrap_or(match needs_backport {
            true => Qemu::V11_1,
            false => Qemu::V10_0,
        })
    }

    fn memory_mebibytes(&self) -> Result<u64> {
        let size = &self.memory;
        let number = |suffix| size.strip_suffix(suffix)?.parse::<u32>().ok();
        let scaled = |suffix, scale| Some(u64::from(number(suffix)?) * scale);
        let mebibytes = scaled(['M', 'm'], 1).or_else(|| scaled(['G', 'g'], 1024));
        mebibytes.with_context(|| format!("write the memory size {size:?} like 512M or 2G"))
    }

    /// With room for only one CPU the emulator drops the guest's fences, which order its
    /// stores against the daemon's.
    fn possible_cpus(&self) -> u8 {
        self.cpus.max(2)
    }

    /// How each guest reaches our device, if it has one.
    fn guest_transports(&self) -> impl Iterator<Item = Option<Transport>> {
        let dealt = self.transports.iter().cycle().take(self.guests.into());
        dealt.map(|&transport| (self.rxe != Rxe::Instead).then_some(transport))
    }
}

pub type Output<'a> = dyn FnMut(Source, &str) + 'a;

/// Where a line of output comes from. Guests are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Job(u8),
    Kernel(u8),
    Vmm(u8),
    /// With the number of its host, if there are several.
    Daemon(Option<u8>),
    /// The guest that plays the host of a nested lab.
    Host,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Job(guest) => write!(f, "guest{guest}:"),
            Self::Kernel(guest) => write!(f, "guest{guest}: kernel:"),
            Self::Vmm(guest) => write!(f, "guest{guest}: vmm:"),
            Self::Daemon(None) => write!(f, "pvrdmad:"),
            Self::Daemon(Some(host)) => write!(f, "pvrdmad: host{host}:"),
            Self::Host => write!(f, "host:"),
        }
    }
}

/// The usual [`Output`]: standard output, each line after the name of its source.
pub fn print(source: Source, line: &str) {
    // A reader that has seen enough, such as `head`, must not keep us from cleaning up.
    let _ = writeln!(io::stdout(), "{source} {line}");
}
