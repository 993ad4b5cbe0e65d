//! `pvrdmad metrics`. No series describes a single queue, so their number does not grow with queues.

use anyhow::Result;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use pvrdma_backend::link::PeerState;
use pvrdma_device::{Counters, DeviceState, Path, Queues};
use pvrdmad::control::{ServedDevice, Status};

use super::text;

/// A name, its help, and where its value comes from.
type Metric<From, Value> = (&'static str, &'static str, fn(&From) -> Value);

#[rustfmt::skip]
const COUNTERS: &[Metric<Counters, u64>] = &[
    ("wakeups_total", "Doorbells that the guest rang.", |c| c.wakeups),
    ("commands_total", "Commands of the guest's driver.", |c| c.commands),
    ("failed_commands_total", "Commands that were refused.", |c| c.failed_commands),
    ("sent_messages_total", "Requests of the guest that succeeded.", |c| c.messages_sent),
    ("sent_bytes_total", "Payload of the guest's requests.", |c| c.bytes_sent),
    ("received_messages_total", "Requests of peers that it served.", |c| c.messages_received),
    ("received_bytes_total", "Payload of its peers' requests.", |c| c.bytes_received),
    ("dropped_datagrams_total", "Datagrams of the guest that nobody took.", |c| c.dropped_datagrams),
    ("error_completions_total", "Error completions, flushes included.", |c| c.error_completions),
    ("stale_completions_total", "Dropped completions of the host's device.", |c| c.stale_completions),
    ("watchdog_warnings_total", "Warnings of a program that spins on a CQ.", |c| c.watchdog_warnings),
];

#[rustfmt::skip]
const OF_QUEUES: &[Metric<Queues, f64>] = &[
    ("stalled_qps", "QPs that are stalled or have failed.", |q| {
        q.qps.iter().filter(|qp| qp.likely_cause.is_some()).count() as f64
    }),
    ("stalled_cqs", "CQs that are spun on in vain, left unpolled or broken.", |q| {
        q.cqs.iter().filter(|cq| cq.likely_cause.is_some()).count() as f64
    }),
    ("outstanding_sends", "Sends that are posted and not finished.", |q| {
        q.qps.iter().map(|qp| qp.sends).sum::<usize>() as f64
    }),
    ("oldest_send_age_seconds", "How long the oldest send has waited, at least.", |q| {
        q.qps.iter().filter_map(|qp| qp.oldest_send_seconds).fold(0.0, f64::max)
    }),
];

const STATES: [DeviceState; 4] = [
    DeviceState::Listening,
    DeviceState::Connected,
    DeviceState::Running,
    DeviceState::Stopped,
];

#[rustfmt::skip]
const OF_DEVICES: &[Metric<ServedDevice, Option<f64>>] = &[
    ("registered_bytes", "What counts against max-registered.", |d| Some(d.status.registered_bytes as f64)),
    ("tcp_bytes_total", "Payload of the guest's requests over TCP.", |d| Some(d.status.tcp_bytes as f64)),
    ("windows", "Memory windows, which also count as MRs.", |d| Some(d.status.windows as f64)),
    ("multicast_groups", "Groups that a QP of the guest is attached to.", |d| Some(d.status.multicast_groups as f64)),
    ("address_clashes", "Addresses that another device claims too.", |d| Some(d.status.clashes.len() as f64)),
    ("link_down", "1 while the guest says that its NIC is down.", |d| Some(d.status.link_down.into())),
    ("device_worker", "The number of a device's worker.", |d| d.worker.map(|number| number as f64)),
];

#[rustfmt::skip]
const OF_DAEMON: &[Metric<Status, f64>] = &[
    ("devices", "Devices that the daemon serves.", |s| s.devices.len() as f64),
    ("waiting_devices", "Devices that it should serve and does not.", |s| s.waiting.len() as f64),
    ("lost_log_lines_total", "Lines that standard error did not take.", |s| s.lost_log_lines as f64),
];

#[rustfmt::skip]
const OF_PEERS: &[Metric<PeerState, Option<f64>>] = &[
    ("peer_up", "1 while a peer is linked in both directions.", |p| Some(p.problem.is_none().into())),
    ("peer_round_trip_seconds", "The last round trip to a peer.", |p| p.round_trip_seconds),
    ("peer_sent_bytes_total", "Bytes of guests' traffic to a peer.", |p| Some(p.bytes_sent as f64)),
    ("peer_received_bytes_total", "Bytes of guests' traffic from a peer.", |p| Some(p.bytes_received as f64)),
    ("peer_connections", "Open connections for guests' traffic.", |p| Some(p.connections as f64)),
];

struct Metrics(Registry);

impl Metrics {
    /// Returns the function that sets the metric's series. As Prometheus's convention has it, a name
    /// that ends in `_total` is a counter's.
    fn add<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
    ) -> Result<impl Fn([&str; N], f64) + use<N>> {
        let counter = CounterVec::new(Opts::new(name, help), &labels)?;
        let gauge = GaugeVec::new(Opts::new(name, help), &labels)?;
        let is_counter = name.ends_with("_total");
        self.0.register(match is_counter {
            true => Box::new(counter.clone()),
            false => Box::new(gauge.clone()),
        })?;
        Ok(move |labels: [&str; N], value| match is_counter {
            true => counter.with_label_values(&labels).inc_by(value),
            false => gauge.with_label_values(&labels).set(value),
        })
    }

    /// Adds a metric with a series for each device that has a `value`.
    fn add_per_device(
        &self,
        name: &str,
        help: &str,
        devices: &[ServedDevice],
        value: impl Fn(&ServedDevice) -> Option<f64>,
    ) -> Result<()> {
        let set = self.add(name, help, ["device"])?;
        for device in devices {
            value(device).inspect(|&value| set([&device.status.name], value));
        }
        Ok(())
    }
}

pub fn render(status: &Status) -> Result<String> {
    let metrics = Metrics(Registry::new_custom(Some("pvrdmad".into()), None)?);
    add_daemon(&metrics, status)?;
    add_devices(&metrics, &status.devices)?;
    Ok(TextEncoder::new().encode_to_string(&metrics.0.gather())?)
}

fn add_daemon(metrics: &Metrics, status: &Status) -> Result<()> {
    for &(name, help, value) in OF_DAEMON {
        metrics.add(name, help, [])?([], value(status));
    }
    if let (Some(version), Some(backend)) = (&status.version, &status.backend) {
        let info = metrics.add("build_info", "The running daemon.", ["version", "backend"])?;
        info([version, backend], 1.0);
    }
    let help = "CPU time of a worker, spinning included.";
    let time = metrics.add("worker_cpu_seconds_total", help, ["worker"])?;
    let devices = metrics.add("worker_devices", "Devices of a worker.", ["worker"])?;
    for (number, worker) in status.workers.iter().enumerate() {
        time([&number.to_string()], worker.cpu_seconds);
        devices([&number.to_string()], worker.devices as f64);
    }
    for &(name, help, value) in OF_PEERS {
        let set = metrics.add(name, help, ["peer"])?;
        for peer in &status.peers {
            value(peer).inspect(|&value| set([&peer.name], value));
        }
    }
    if let Some(etcd) = &status.etcd {
        let help = "1 while the daemon is in step with etcd.";
        metrics.add("etcd_up", help, [])?([], etcd.problem.is_none().into());
        let help = "Other daemons that etcd last listed.";
        metrics.add("etcd_daemons", help, [])?([], etcd.daemons as f64);
    }
    Ok(())
}

fn add_devices(metrics: &Metrics, devices: &[ServedDevice]) -> Result<()> {
    for &(name, help, value) in COUNTERS {
        let value = |it: &ServedDevice| Some(value(&it.status.counters) as f64);
        metrics.add_per_device(name, help, devices, value)?;
    }
    for &(name, help, value) in OF_QUEUES {
        metrics.add_per_device(name, help, devices, |it| it.queues.as_ref().map(value))?;
    }
    for &(name, help, value) in OF_DEVICES {
        metrics.add_per_device(name, help, devices, value)?;
    }
    let help = "How a device is configured.";
    let info = metrics.add("device_info", help, ["device", "network", "transport"])?;
    let help = "1 for the state that a device is in.";
    let states = metrics.add("device_state", help, ["device", "state"])?;
    let objects = metrics.add("objects", "Objects that the guest has.", ["device", "kind"])?;
    let paths = metrics.add(
        "connected_qps",
        "QPs whose peer is reached by a path.",
        ["device", "path"],
    )?;
    for device in devices {
        let (status, counts) = (&device.status, device.status.objects);
        let name = &*status.name;
        info([name, &status.network, &device.transport.to_string()], 1.0);
        for state in STATES {
            states([name, &text::state(state)], (state == status.state).into());
        }
        if let Some(Queues { qps, .. }) = &device.queues {
            for path in [Path::Local, Path::Tcp, Path::Verbs] {
                let count = qps.iter().filter(|qp| qp.path == Some(path)).count();
                paths([name, &path.to_string()], count as f64);
            }
        }
        for (kind, count) in [
            ("context", counts.contexts),
            ("pd", counts.pds),
            ("mr", counts.mrs),
            ("cq", counts.cqs),
            ("srq", counts.srqs),
            ("qp", counts.qps),
        ] {
            objects([name, kind], count as f64);
        }
    }
    Ok(())
}
