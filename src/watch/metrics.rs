//! `pvrdmad metrics`. Every series is of a device, so their number does not grow with queues.

use anyhow::Result;
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};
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

pub fn render(status: &Status) -> Result<String> {
    let registry = Registry::new_custom(Some("pvrdmad".into()), None)?;
    let gauge = |name: &str, help: &str, labels: &[&str]| -> Result<_> {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone()))?;
        Ok(gauge)
    };
    gauge("devices", "Devices that the daemon serves.", &[])?
        .with_label_values::<&str>(&[])
        .set(status.devices.len() as f64);
    for &(name, help, value) in COUNTERS {
        let counter = IntCounterVec::new(Opts::new(name, help), &["device"])?;
        for ServedDevice { status, .. } in &status.devices {
            (counter.with_label_values(&[&status.name])).inc_by(value(&status.counters));
        }
        registry.register(Box::new(counter))?;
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
    for ServedDevice {
        status, transport, ..
    } in &status.devices
    {
        let (name, counts) = (&*status.name, status.objects);
        (info.with_label_values(&[name, &status.network, &transport.to_string()])).set(1.0);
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
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}
