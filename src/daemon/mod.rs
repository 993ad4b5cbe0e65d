//! Starting everything that a configuration asks for, and changing or stopping it on a signal.

mod backend;
mod changes;
mod devices;
mod job;
mod served;
mod service;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use parking_lot::Mutex;
use pvrdma_backend::fleet::Fleet;
use pvrdma_backend::link::Link;

use self::backend::Backend;
use self::devices::Devices;
use self::job::{JOB_STOPPED, Job};
use self::served::DeviceSocket;
use crate::broker::{Broker, ReadConfig};
use crate::config::{Config, DeviceConfig, Mistake, SocketSource, parse_group, store};
use crate::control::{self, Origin};
use crate::limits::{self, Claim};
use crate::logging;
use crate::readiness::ReadyNotifier;
use crate::sandbox::{self, Needs};
use crate::socket::{self, Endpoint, HandoverQueue, SocketFile};
use crate::transport::Handover;

/// Serves a checked `config` until SIGTERM or SIGINT, or until the VMM of a connected `--fd` leaves.
///
/// # Safety
///
/// The process must have no other thread, and must own no descriptor that `config` can name.
#[allow(unsafe_code)]
pub unsafe fn run(config: Config, read_config: ReadConfig<'_>) -> Result<()> {
    // Blocked before any thread or child starts, so that all of them inherit it.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, JOB_STOPPED]);
    signals.thread_block()?;
    // Whoever can open a socket can reach every guest in its network.
    umask(Mode::S_IXUSR | Mode::S_IRWXG | Mode::S_IRWXO);
    tolerate_old_mistakes(&config)?;
    let fd = config.devices.iter().find_map(|it| match it.socket {
        SocketSource::Inherited(fd) => Some(fd),
        SocketSource::Path(_) => None,
    });
    // SAFETY: the caller owns no such descriptor, and nothing has been opened here yet.
    let inherited = fd.map(|fd| unsafe { Endpoint::inherit(fd) }).transpose()?;
    limits::raise().context("cannot raise the limits on files, threads and address space")?;
    // `--fd` could name one of its ends.
    let queue = fd.is_none().then(HandoverQueue::open).transpose();
    let queue = queue.context("cannot open the queue for the next daemon")?;
    let queue = queue.flatten().map(Arc::new);
    let _queue_claim = queue.as_ref().map(|_| Claim::new(2)).transpose()?;

    let needs_broker = config.places.is_some() || config.socket_folder.is_some();
    // A name server can take its time, so names go to a second broker, as does the client of etcd.
    let needs_resolver = config.peers.names().next().is_some() || config.peers.etcd.is_used();
    (config.peers.etcd.check_files()).map_err(|mistake| config.locate(mistake))?;
    // SAFETY: the caller has started no thread, and neither has anything above.
    let (broker, resolver) = unsafe {
        let start = || Broker::start(&config, read_config);
        let broker = needs_broker.then(start).transpose()?;
        let resolver = needs_resolver.then(start).transpose()?;
        logging::capture_c_streams().context("cannot take over the output of libraries")?;
        (broker, resolver)
    };
    let backend = Backend::open(&config)?;
    let link = backend.link(&config, resolver.as_ref())?.map(Arc::new);
    let fleet = link
        .clone()
        .zip(resolver.clone())
        .filter(|_| config.peers.etcd.is_used());
    let fleet = fleet
        .map(|(link, broker)| open_fleet(link, broker))
        .transpose()?;
    (config.devices.iter()).try_for_each(|device| backend.admit(device))?;
    let control = (config.control.as_deref()).map(|path| socket::listen(path, None));
    let (control, control_file) = control.transpose()?.unzip();
    let sockets = open_sockets(&config, &backend, inherited)?;
    // Only now is it certain that no other daemon has this configuration.
    let added = load_added(&config)?;

    let notifier = ReadyNotifier::new(queue.as_deref()).context("cannot start a thread")?;
    // A thread is confined only if it starts after this.
    if config.sandbox {
        let files = sockets.iter().flat_map(|it| &it.file).chain(&control_file);
        let folders = files.map(SocketFile::folder);
        let needs = Needs {
            socket_folders: folders.chain(config.socket_folder.clone()).collect(),
            verbs: backend.has_adapter(),
            peers: link.is_some(),
            peer_ports: config.peers.ports(),
            later_devices: broker.is_some(),
            handover: queue.is_some(),
        };
        sandbox::enter(&needs, || backend.fabric().reopen())
            .context("cannot enter the sandbox; --sandbox off does without")?;
    }
    logging::start_writer().context("cannot start a thread")?;
    let configured = config.devices.clone();
    let mut devices = Devices::new(config, added, backend, link.clone(), broker)?;
    devices.fleet.clone_from(&fleet);
    let added_sockets = devices.listen_for_added();
    // Whoever connects from now on waits in a socket's queue until it is served.
    notifier.announce();

    // Taken last, so that no broker has them, and a start that fails leaves them for the next.
    devices.handovers = queue.as_deref().map_or(Vec::new(), Handover::take_all);
    devices.handover_queue = queue;
    for (device, socket) in configured.into_iter().zip(sockets) {
        devices.start(device, Origin::Config, socket)?;
    }
    devices.reconcile(added_sockets);
    for handover in devices.handovers.drain(..) {
        log::warn!(
            target: handover.device(),
            "dropped the VMM: no vfio-user device has this name and its socket any more"
        );
    }
    let devices = Arc::new(Mutex::new(devices));
    // The fleet's job ends first, so that etcd keeps the claims of a daemon that restarts.
    let mut jobs = Vec::from_iter(fleet.map(start_fleet).transpose()?);
    jobs.extend(link.map(|link| start_link(link, resolver)).transpose()?);
    if let Some(listener) = control {
        let devices = devices.clone();
        jobs.push(Job::start("control", move |stopper| {
            control::serve(&listener, stopper, &*devices)
        })?);
    }
    loop {
        match signals.wait()? {
            // The reload logs its own outcome.
            Signal::SIGHUP => drop(devices.lock().reload()),
            JOB_STOPPED => devices.lock().reconcile(Vec::new()),
            _ => break,
        }
    }
    log::info!("stopping");
    let finished = jobs.into_iter().try_for_each(|mut job| job.finish());
    finished.and(devices.lock().finish())
}

/// A file that started an earlier release starts this one too, since VMs wait for their devices.
fn tolerate_old_mistakes(config: &Config) -> Result<()> {
    for mistake in config.senseless_settings() {
        let line = config.places.as_ref().and_then(|it| it.line_of(&mistake));
        ensure!(line.is_some(), mistake);
        log::warn!("{}", config.locate(mistake));
    }
    Ok(())
}

fn open_sockets(
    config: &Config,
    backend: &Backend,
    mut inherited: Option<Endpoint>,
) -> Result<Vec<DeviceSocket>> {
    if let Some(folder) = &config.socket_folder {
        ensure!(
            folder.is_dir(),
            "the socket folder {folder:?} is not a folder; create it"
        );
    }
    let mut open = |device: &DeviceConfig| -> Result<_> {
        let claim = Claim::new(backend.descriptors_per_device())?;
        let (endpoint, file) = match device.path() {
            Some(path) => {
                let own = device.socket_group.as_deref().map(parse_group);
                let (listener, file) =
                    socket::listen(path, own.transpose()?.or(config.socket_group))?;
                (Endpoint::Listening(listener), Some(file))
            }
            None => (inherited.take().context("--fd serves one device")?, None),
        };
        Ok(DeviceSocket {
            file,
            source: device.socket.clone(),
            endpoint: endpoint.into(),
            group: config.group_of(device),
            _claim: claim,
        })
    };
    let sockets = config.devices.iter().enumerate().map(|(index, device)| {
        let wrong = |error| Mistake::new("socket", format!("{error:#}")).of_device(index);
        open(device).map_err(|error| config.locate(wrong(error)))
    });
    sockets.collect()
}

fn load_added(config: &Config) -> Result<Vec<DeviceConfig>> {
    let Some(path) = &config.state_file else {
        return Ok(Vec::new());
    };
    let Some(folder) = &config.socket_folder else {
        if path.exists() {
            log::warn!("the added devices in {path:?} are not served without --socket-folder");
        }
        return Ok(Vec::new());
    };
    let mut added = store::load(path, folder)?;
    let lines = changes::drop_configured(config, &mut added);
    if !lines.is_empty() {
        log::warn!("{}", lines.join("; "));
        // The next change saves them again, and a full disk must not keep the daemon from starting.
        if let Err(error) = store::save(path, &added) {
            log::warn!("{error:#}");
        }
    }
    Ok(added)
}

fn start_link(link: Arc<Link>, resolver: Option<Arc<Broker>>) -> Result<Job> {
    let stoppable = link.clone();
    let stop = move || {
        stoppable.stop();
        resolver.inspect(|resolver| resolver.close());
    };
    Job::start("link", move |stopper| {
        Ok(stopper.interruptible(stop, || link.run())?)
    })
}

fn open_fleet(link: Arc<Link>, broker: Arc<Broker>) -> Result<Arc<Fleet>> {
    let connect = move |attempt| {
        let started = broker.start_etcd_client(attempt);
        started.map_err(|error| std::io::Error::other(format!("{error:#}")))
    };
    Ok(Arc::new(Fleet::new(link, connect)?))
}

fn start_fleet(fleet: Arc<Fleet>) -> Result<Job> {
    let stoppable = fleet.clone();
    Job::start("etcd", move |stopper| {
        stopper.interruptible(move || stoppable.stop(), || fleet.run());
        Ok(())
    })
}
