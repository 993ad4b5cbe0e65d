//! Starting everything that a configuration asks for, and stopping it on a signal.

mod backend;
mod devices;
mod job;

use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use parking_lot::Mutex;
use pvrdma_backend::link::Link;

use self::backend::Backend;
use self::devices::Devices;
use self::job::Job;
use crate::config::{BackendConfig, Config, DeviceConfig, SocketSource};
use crate::readiness::Herald;
use crate::sandbox::{self, Needs};
use crate::socket::{self, Endpoint, SocketFile, SocketFolder};
use crate::{control, limits, logging};

/// Serves a checked `config` until SIGTERM or SIGINT, or until the VMM of a connected `--fd` leaves.
pub fn run(config: &Config) -> Result<()> {
    serve(config).map_err(limits::explain)
}

fn serve(config: &Config) -> Result<()> {
    // Blocked before any thread starts, so that all of them inherit it.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    // Whoever can open a socket can reach every guest in its network.
    umask(Mode::S_IXUSR | Mode::S_IRWXG | Mode::S_IRWXO);

    let mut inherited = inherit(config)?;
    limits::raise().context("cannot raise the limits on files, threads and address space")?;
    let folder = (config.socket_folder.as_deref())
        .map(|path| SocketFolder::open(path, config.socket_group))
        .transpose()?;
    let (backend, link) = Backend::open(config)?;
    (config.devices.iter()).try_for_each(|device| backend.admit(device))?;
    let control = (config.control.as_deref()).map(|path| socket::listen(path, None));
    let (control, control_file) = control.transpose()?.unzip();
    let open = |device: &DeviceConfig| match &device.socket {
        SocketSource::Path(path) => socket::listen(path, config.socket_group)
            .map(|(listener, file)| (Endpoint::Listening(listener), Some(file))),
        SocketSource::Inherited(_) => {
            Ok((inherited.take().context("--fd serves one device")?, None))
        }
    };
    let sockets: Vec<_> = config.devices.iter().map(open).collect::<Result<_>>()?;

    let herald = Herald::new().context("cannot start a thread")?;
    // Before any thread that serves starts, since each has its own confinement.
    if config.sandbox {
        let files = sockets
            .iter()
            .flat_map(|(_, file)| file)
            .chain(&control_file);
        let declared = folder.iter().map(|folder| folder.path().into());
        let needs = Needs {
            socket_folders: files.map(SocketFile::folder).chain(declared).collect(),
            verbs: config.backend != BackendConfig::Local,
            later_devices: folder.is_some(),
        };
        sandbox::enter_with(&needs, || backend.fabric().reopen())
            .context("cannot enter the sandbox; --sandbox off does without")?;
    }
    logging::start_writer().context("cannot start a thread")?;
    let mut devices = Devices::new(config, backend, folder)?;
    // Whoever connects from now on waits in a socket's queue until it is served.
    herald.announce();

    for (device, (endpoint, file)) in config.devices.iter().zip(sockets) {
        devices.start(device.clone(), endpoint, file)?;
    }
    let devices = Arc::new(Mutex::new(devices));
    let mut jobs = Vec::from_iter(link.map(start_link).transpose()?);
    if let Some(listener) = control {
        let devices = devices.clone();
        jobs.push(Job::start("control", move |stopper| {
            control::serve(&listener, stopper, &*devices)
        })?);
    }
    signals.wait()?;
    log::info!("stopping");
    let finished = jobs.into_iter().try_for_each(|mut job| job.finish());
    finished.and(devices.lock().finish())
}

/// Takes over the socket of `--fd`. This must come before the daemon opens anything itself.
fn inherit(config: &Config) -> Result<Option<Endpoint>> {
    let fd = config
        .devices
        .iter()
        .find_map(|device| match device.socket {
            SocketSource::Inherited(fd) => Some(fd),
            SocketSource::Path(_) => None,
        });
    fd.map(Endpoint::inherit).transpose()
}

fn start_link(link: Link) -> Result<Job> {
    let link = Arc::new(link);
    let stoppable = link.clone();
    Job::start("link", move |stopper| {
        Ok(stopper.interruptible(move || stoppable.stop(), || link.run())?)
    })
}
