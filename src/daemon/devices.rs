//! The devices that a daemon serves, as they come and go.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::backend::Backend;
use super::job::Job;
use crate::config::{Config, DeviceConfig, Setting, SocketSource};
use crate::control::{ServedDevice, Service, Status};
use crate::device::{Device, DeviceState};
use crate::inspection::{Ages, Gentle, Queues};
use crate::limits::Claim;
use crate::socket::{Endpoint, SocketFile, SocketFolder};
use crate::transport;
use crate::worker::{Seat, Worker};

struct Served {
    config: DeviceConfig,
    file: Option<SocketFile>,
    job: Job,
    seat: Arc<Seat>,
    worker: usize,
    ages: Ages,
    _descriptors: Claim,
}

impl Served {
    fn describe(&self, queues: Option<Queues>) -> ServedDevice {
        // JSON has no way to say a path that is not UTF-8.
        let socket = self.file.as_ref().map(|file| file.path().to_string_lossy());
        ServedDevice {
            status: self.seat.device.status(),
            transport: self.config.transport,
            socket: socket.map(|path| path.into_owned().into()),
            mac: self.config.mac.map(|mac| mac.to_string().to_lowercase()),
            queues,
        }
    }
}

pub struct Devices {
    config: Config,
    served: Vec<Served>,
    workers: Vec<Worker>,
    backend: Backend,
    folder: Option<SocketFolder>,
}

impl Devices {
    /// Starts the workers, and no device yet.
    pub fn new(config: &Config, backend: Backend, folder: Option<SocketFolder>) -> Result<Self> {
        let most_devices = (folder.as_ref()).map_or(config.devices.len(), |_| usize::MAX);
        let workers = (0..config.workers.get().min(most_devices))
            .map(|number| Worker::spawn(format!("worker{number}")))
            .collect::<Result<_, _>>();
        Ok(Self {
            config: config.clone(),
            served: Vec::new(),
            workers: workers.context("cannot start a worker")?,
            backend,
            folder,
        })
    }

    /// Serves a device that the backend has admitted, on the worker that has the fewest.
    pub fn start(
        &mut self,
        config: DeviceConfig,
        endpoint: Endpoint,
        file: Option<SocketFile>,
    ) -> Result<()> {
        let descriptors = Claim::new(self.backend.descriptors_per_device())?;
        let load = |worker: &usize| self.served.iter().filter(|it| it.worker == *worker).count();
        let worker = (0..self.workers.len()).min_by_key(load).unwrap_or(0);
        let (fabric, tuning) = (self.backend.fabric(), self.config.tuning);
        let seat =
            self.workers[worker].seat(|wake| Device::new(config.identity(), fabric, tuning, wake));
        seat.device.set_policy(config.policy());
        let job = seat.listen_to_backend().map_err(Into::into).and_then(|()| {
            let (device, seat) = (config.clone(), seat.clone());
            Job::start(&config.name, move |stopper| {
                log::info!(target: &device.name, "ready for a {} VMM", device.transport);
                transport::serve(&device, endpoint, &seat, stopper)
            })
        });
        let job = job.inspect_err(|_| stop_listening_to_backend(&seat))?;
        self.served.push(Served {
            config,
            file,
            job,
            seat,
            worker,
            ages: Ages::default(),
            _descriptors: descriptors,
        });
        Ok(())
    }

    /// Stops them all. The error is that of the first one that had failed.
    pub fn finish(&mut self) -> Result<()> {
        self.served.iter().for_each(|served| served.job.stop());
        (self.served.drain(..)).try_for_each(|mut served| served.job.finish())
    }

    fn find(&self, name: &str) -> Result<usize> {
        let found = self.served.iter().position(|it| &*it.config.name == name);
        found.with_context(|| format!("there is no device {name:?}; `pvrdmad status` lists them"))
    }
}

/// Closing is not enough: devices share a file, which stays in a worker's set while one has it.
fn stop_listening_to_backend(seat: &Seat) {
    let _ = (seat.device).for_each_descriptor(|_, descriptor| seat.stop_listening(descriptor));
}

impl Service for &Mutex<Devices> {
    fn status(&mut self) -> Status {
        let devices = self.lock();
        let devices = devices.served.iter().map(|it| it.describe(None)).collect();
        Status { devices }
    }

    fn inspect(&mut self, name: Option<&str>) -> Result<Status> {
        let devices = &mut *self.lock();
        let chosen = match name.map(|name| devices.find(name)).transpose()? {
            Some(index) => &mut devices.served[index..=index],
            None => &mut devices.served,
        };
        let inspect = |served: &mut Served| {
            let queues = served
                .seat
                .device
                .inspect(&mut served.ages, &mut Gentle::default());
            served.describe(queues)
        };
        let devices = chosen.iter_mut().map(inspect).collect();
        Ok(Status { devices })
    }

    fn sample(&mut self) -> Duration {
        let mut pace = Gentle::default();
        for served in &mut self.lock().served {
            served.seat.device.sample(&mut served.ages, &mut pace);
        }
        pace.sampling_interval()
    }

    fn add(&mut self, mut settings: Vec<Setting>) -> Result<PathBuf> {
        let devices = &mut *self.lock();
        let folder = (devices.folder.as_ref())
            .context("the daemon cannot make sockets; start it with --socket-folder")?;
        let value = |wanted| settings.iter().find(|(key, _)| key == wanted);
        if let (None, Some((_, name))) = (value("socket"), value("name")) {
            let socket = folder.path().join(format!("{name}.sock"));
            settings.push(("socket".into(), socket.to_string_lossy().into_owned()));
        }
        let device = DeviceConfig::from_settings(&settings)?;
        let others = devices.served.iter().map(|served| &served.config);
        device.check(&devices.config.backend, others)?;
        let SocketSource::Path(path) = &device.socket else {
            bail!("a device that is added needs a path");
        };
        let (listener, file) = folder.listen(path)?;
        let path = file.path().into();
        devices.backend.admit(&device)?;
        devices.start(device, Endpoint::Listening(listener), Some(file))?;
        Ok(path)
    }

    fn remove(&mut self, name: &str, force: bool) -> Result<()> {
        let devices = &mut *self.lock();
        let index = devices.find(name)?;
        ensure!(
            force || devices.served[index].seat.device.status().state == DeviceState::Listening,
            "{name} has a VMM attached; stop that VM first, or give --force"
        );
        let Served {
            file,
            mut job,
            seat,
            ..
        } = devices.served.remove(index);
        drop(file);
        let served = job.finish();
        stop_listening_to_backend(&seat);
        // The worker lets go after one more turn. Closing the host's device here spares it the wait.
        let mut seat = seat;
        while let Err(shared) = Arc::try_unwrap(seat) {
            seat = shared;
            std::thread::sleep(Duration::from_millis(1));
        }
        log::info!(target: name, "removed");
        served
    }
}
