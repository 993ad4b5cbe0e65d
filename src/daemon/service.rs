//! The daemon's answers to the control socket.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use pvrdma_device::Queues;

use super::devices::Devices;
use super::served::Served;
use crate::config::Setting;
use crate::control::{ServedDevice, Service, Status, WaitingDevice, WorkerStatus};
use crate::duty_cycle::DutyCycle;
use crate::logging;
use crate::worker::Worker;

impl Devices {
    fn describe(&self, served: &Served, queues: Option<Queues>) -> ServedDevice {
        let Served { config, slot, .. } = served;
        ServedDevice {
            status: slot.device.status(),
            transport: config.transport,
            // JSON has no way to say a path that is not UTF-8.
            socket: (config.path()).map(|path| path.to_string_lossy().into_owned().into()),
            mac: config.mac.map(|mac| mac.to_string().to_lowercase()),
            settings: config.settings().cloned().collect(),
            origin: Some(served.origin),
            pending: self.pending(served),
            worker: Some(served.worker),
            vmm_pid: *slot.vmm_process.lock(),
            queues,
        }
    }

    fn status_with(&self, devices: Vec<ServedDevice>) -> Status {
        let waiting = self.waiting.iter().map(|(name, obstacle)| WaitingDevice {
            name: name.to_string(),
            reason: obstacle.to_string(),
        });
        let describe = |(number, worker): (usize, &Worker)| WorkerStatus {
            cpu: self.config.worker_cpus.get(number).copied(),
            devices: self.served.iter().filter(|it| it.worker == number).count(),
            cpu_seconds: worker.cpu_time().as_secs_f64(),
        };
        Status {
            version: Some(env!("CARGO_PKG_VERSION").into()),
            backend: Some(self.config.backend.to_string()),
            devices,
            waiting: waiting.collect(),
            workers: self.workers.iter().enumerate().map(describe).collect(),
            peers: self.link.iter().flat_map(|it| it.peers()).collect(),
            etcd: self.fleet.as_ref().map(|it| it.state()),
            lost_log_lines: logging::lost_lines(),
        }
    }
}

impl Service for &Mutex<Devices> {
    fn status(&mut self) -> Status {
        let devices = self.lock();
        let described = devices.served.iter().map(|it| devices.describe(it, None));
        devices.status_with(described.collect())
    }

    fn inspect(&mut self, name: Option<&str>) -> Result<Status> {
        let devices = &mut *self.lock();
        let chosen = match name {
            None => 0..devices.served.len(),
            Some(name) if devices.waiting.contains_key(name) => 0..0,
            Some(name) => {
                let index = devices.find_served(name).with_context(|| {
                    format!("there is no device {name:?}; `pvrdmad status` lists them")
                })?;
                index..index + 1
            }
        };
        let inspect = |index: usize| {
            let Served { slot, ages, .. } = &mut devices.served[index];
            let queues = slot.device.inspect(ages, &mut DutyCycle::default());
            devices.describe(&devices.served[index], queues)
        };
        let described = chosen.map(inspect).collect();
        Ok(devices.status_with(described))
    }

    fn sample(&mut self) -> Duration {
        let mut pace = DutyCycle::default();
        for served in &mut self.lock().served {
            served.slot.device.sample(&mut served.ages, &mut pace);
        }
        pace.sampling_interval()
    }

    fn add(&mut self, settings: Vec<Setting>) -> Result<PathBuf> {
        self.lock().add(&settings)
    }

    fn remove(&mut self, name: &str, force: bool) -> Result<Option<String>> {
        self.lock().remove(name, force)
    }

    fn reload(&mut self) -> Result<Vec<String>> {
        self.lock().reload()
    }
}
