//! `pvrdmad metrics`. No series is of a queue, so their number does not grow with queues.

use anyhow::Result;
use prometheus::{CounterVec, GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};
use pvrdma_backend::objects::Counters;
use pvrdmad::control::{ServedDevice, Status};
use pvrdmad::device::DeviceState;
use pvrdmad::inspection::Queues;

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

struct Metrics(Registry);

impl Metrics {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(gauge.clone()))?;
        Ok(gauge)
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<CounterVec> {
        let counter = CounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(counter.clone()))?;
        Ok(counter)
    }
}

pub fn render(status: &Status) -> Result<String> {
    let metrics = Metrics(Registry::new_custom(Some("pvrdmad".into()), None)?);
    add_daemon(&metrics, status)?;
    add_devices(&metrics, status)?;
    Ok(TextEncoder::new().encode_to_string(&metrics.0.gather())?)
}

fn add_daemon(metrics: &Metrics, status: &Status) -> Result<()> {
    const NO_LABELS: &[&str] = &[];
    for (name, help, value) in [
        (
            "devices",
            "Devices that the daemon serves.",
            status.devices.len(),
        ),
        (
            "waiting_devices",
            "Devices that it should serve and does not.",
            status.waiting.len(),
        ),
    ] {
        let gauge = metrics.gauge(name, help, NO_LABELS)?;
        gauge.with_label_values(NO_LABELS).set(value as f64);
    }
    let lost = metrics.counter(
        "lost_log_lines_total",
        "Lines that standard error did not take.",
        NO_LABELS,
    )?;
    (lost.with_label_values(NO_LABELS)).inc_by(status.lost_log_lines as f64);
    if let (Some(version), Some(backend)) = (&status.version, &status.backend) {
        let info = metrics.gauge("build_info", "The running daemon.", &["version", "backend"])?;
        info.with_label_values(&[version, backend]).set(1.0);
    }
    let time = metrics.counter(
        "worker_cpu_seconds_total",
        "CPU time of a worker, spinning included.",
        &["worker"],
    )?;
    let devices = metrics.gauge("worker_devices", "Devices of a worker.", &["worker"])?;
    for (number, worker) in status.workers.iter().enumerate() {
        let label = [number.to_string()];
        time.with_label_values(&label).inc_by(worker.cpu_seconds);
        devices.with_label_values(&label).set(worker.devices as f64);
    }
    let linked = metrics.gauge(
        "peer_up",
        "1 while a peer is linked in both directions.",
        &["peer"],
    )?;
    for peer in &status.peers {
        (linked.with_label_values(&[&peer.name])).set(peer.problem.is_none().into());
    }
    Ok(())
}

fn add_devices(metrics: &Metrics, status: &Status) -> Result<()> {
    let gauge = |name, help, labels| metrics.gauge(name, help, labels);
    for &(name, help, value) in COUNTERS {
        let counter = IntCounterVec::new(Opts::new(name, help), &["device"])?;
        for ServedDevice { status, .. } in &status.devices {
            (counter.with_label_values(&[&status.name])).inc_by(value(&status.counters));
        }
        metrics.0.register(Box::new(counter))?;
    }
    for &(name, help, value) in OF_QUEUES {
        let gauge = gauge(name, help, &["device"])?;
        for ServedDevice { status, queues, .. } in &status.devices {
            if let Some(queues) = queues {
                gauge.with_label_values(&[&status.name]).set(value(queues));
            }
        }
    }
    let info = gauge(
        "device_info",
        "How a device is configured.",
        &["device", "network", "transport"],
    )?;
    let states = gauge(
        "device_state",
        "1 for the state that a device is in.",
        &["device", "state"],
    )?;
    let objects = gauge(
        "objects",
        "Objects that the guest has.",
        &["device", "kind"],
    )?;
    let registered = gauge(
        "registered_bytes",
        "What counts against max-registered.",
        &["device"],
    )?;
    let clashes = gauge(
        "address_clashes",
        "Addresses that another device claims too.",
        &["device"],
    )?;
    let link_down = gauge(
        "link_down",
        "1 while the guest says that its NIC is down.",
        &["device"],
    )?;
    let workers = gauge(
        "device_worker",
        "The number of a device's worker.",
        &["device"],
    )?;
    for ServedDevice {
        status,
        transport,
        worker,
        ..
    } in &status.devices
    {
        let (name, counts) = (&*status.name, status.objects);
        (info.with_label_values(&[name, &status.network, &transport.to_string()])).set(1.0);
        (registered.with_label_values(&[name])).set(status.registered_bytes as f64);
        (clashes.with_label_values(&[name])).set(status.clashes.len() as f64);
        (link_down.with_label_values(&[name])).set(status.link_down.into());
        if let Some(worker) = worker {
            workers.with_label_values(&[name]).set(*worker as f64);
        }
        for state in STATES {
            (states.with_label_values(&[name, &text::state(state)]))
                .set((state == status.state).into());
        }
        for (kind, count) in [
            ("context", counts.contexts),
            ("pd", counts.pds),
            ("mr", counts.mrs),
            ("cq", counts.cqs),
            ("srq", counts.srqs),
            ("qp", counts.qps),
        ] {
            objects.with_label_values(&[name, kind]).set(count as f64);
        }
    }
    Ok(())
}
