//! Starting everything that a configuration asks for, and stopping it on a signal.

use std::sync::Arc;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Pid};
use pvrdma_backend::Fabric;
use pvrdma_backend::link::Link;
use pvrdma_backend::local::LocalFabric;
use pvrdma_backend::verbs::{Tenant, VerbsFabric};

use crate::config::{BackendConfig, Config, DeviceConfig, SocketSource};
use crate::control::{self, ServedDevice, Status};
use crate::device::Device;
use crate::readiness::Herald;
use crate::sandbox::{self, Needs};
use crate::socket::{self, Endpoint, SocketFile, Stopper};
use crate::transport;
use crate::worker::{Seat, Worker};

type Job<'a> = Box<dyn FnOnce(&Stopper) -> anyhow::Result<()> + Send + 'a>;

/// Serves until SIGTERM or SIGINT, or until the VMM of a connected `--fd` leaves.
pub fn run(config: &Config) -> anyhow::Result<()> {
    config.check()?;
    // Blocked before any thread starts, so that all of them inherit it.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    // Whoever can open a socket can reach every guest in its network.
    umask(Mode::S_IXUSR | Mode::S_IRWXG | Mode::S_IRWXO);
    // Each VMM brings a dozen descriptors, and one more per memory region.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let mut inherited = match config.devices[0].socket {
        SocketSource::Inherited(fd) => Some(Endpoint::inherit(fd)?),
        SocketSource::Path(_) => None,
    };
    let (fabric, link) = open_fabric(config)?;
    let mut files = Vec::new();
    let control = (config.control.as_deref())
        .map(|path| listen(path, None, &mut files))
        .transpose()?;
    let open = |device: &DeviceConfig| match &device.socket {
        SocketSource::Path(path) => {
            listen(path, config.socket_group, &mut files).map(Endpoint::Listening)
        }
        SocketSource::Inherited(_) => inherited.take().context("--fd serves one device"),
    };
    let endpoints: Vec<_> = config.devices.iter().map(open).collect::<Result<_, _>>()?;
    let herald = Herald::new().context("cannot start a thread")?;
    // Before any thread that serves starts, since each has its own confinement.
    if config.sandbox {
        let needs = Needs {
            socket_folders: files.iter().map(SocketFile::folder).collect(),
            verbs: config.backend != BackendConfig::Local,
        };
        sandbox::enter_with(&needs, || fabric.reopen())
            .context("cannot enter the sandbox; --sandbox off does without")?;
    }

    let workers = (0..config.workers.get().min(config.devices.len()))
        .map(|number| Worker::spawn(format!("worker{number}")))
        .collect::<Result<Vec<_>, _>>()
        .context("cannot start a worker")?;
    let seat = |(device, worker): (&DeviceConfig, &Worker)| {
        let seat =
            worker.seat(|wake| Device::new(device.identity(), &*fabric, config.tuning, wake));
        seat.device.set_policy(device.policy.clone());
        seat
    };
    let seats: Vec<_> = config
        .devices
        .iter()
        .zip(workers.iter().cycle())
        .map(seat)
        .collect();
    seats.iter().try_for_each(|seat| seat.listen_to_backend())?;

    herald.announce();

    let mut jobs: Vec<(&str, Job<'_>)> = Vec::new();
    if let Some(link) = link.map(Arc::new) {
        let stoppable = link.clone();
        let stop = move || stoppable.stop();
        let serve = move |stopper: &Stopper| Ok(stopper.interruptible(stop, || link.run())?);
        jobs.push(("link", Box::new(serve)));
    }
    if let Some(listener) = control {
        let status = || status(config, &seats);
        jobs.push((
            "control",
            Box::new(move |stopper| control::serve(&listener, stopper, status)),
        ));
    }
    for ((device, seat), endpoint) in config.devices.iter().zip(&seats).zip(endpoints) {
        log::info!(target: &device.name, "ready for a {} VMM", device.transport);
        jobs.push((
            &device.name,
            Box::new(move |stopper| transport::serve(device, endpoint, seat, stopper)),
        ));
    }
    run_until_signal(jobs, signals)
}

fn open_fabric(config: &Config) -> anyhow::Result<(Box<dyn Fabric>, Option<Link>)> {
    Ok(match &config.backend {
        BackendConfig::Local => (Box::new(LocalFabric::default()), None),
        BackendConfig::Verbs(choice) => {
            let tenants = config.devices.iter().map(|device| Tenant {
                name: device.name.clone(),
                host_gid: device.host_gid.map(Into::into),
            });
            let fabric = VerbsFabric::open(choice, tenants)?;
            let link = config.peers.open(&fabric)?;
            (Box::new(fabric), link)
        }
    })
}

fn listen(
    path: &std::path::Path,
    group: Option<Gid>,
    files: &mut Vec<SocketFile>,
) -> anyhow::Result<std::os::unix::net::UnixListener> {
    let (listener, file) = socket::listen(path)?;
    if let Some(group) = group {
        file.share_with(group)?;
    }
    files.push(file);
    Ok(listener)
}

fn status(config: &Config, seats: &[Arc<Seat>]) -> Status {
    let served = |(device, seat): (&DeviceConfig, &Arc<Seat>)| ServedDevice {
        status: seat.device.status(),
        transport: device.transport,
    };
    Status {
        devices: config.devices.iter().zip(seats).map(served).collect(),
    }
}

/// Runs each job on a thread. The first one to end stops the rest, as a signal does.
fn run_until_signal(jobs: Vec<(&str, Job<'_>)>, signals: SigSet) -> anyhow::Result<()> {
    let stoppers = jobs
        .iter()
        .map(|_| Stopper::new())
        .collect::<Result<Vec<_>, _>>()?;
    std::thread::scope(|scope| {
        let threads = jobs
            .into_iter()
            .zip(&stoppers)
            .map(|((name, job), stopper)| {
                std::thread::Builder::new()
                    .name(name.into())
                    .spawn_scoped(scope, move || {
                        let result = job(stopper);
                        kill(Pid::this(), Signal::SIGTERM)?;
                        result
                    })
            });
        let threads: Result<Vec<_>, _> = threads.collect();
        if threads.is_ok() && signals.wait().is_ok() {
            log::info!("stopping");
        }
        stoppers.iter().for_each(Stopper::stop);
        let threads = threads.context("cannot start a thread")?;
        threads.into_iter().try_for_each(|thread| {
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
