//! The part of `pvrdmad status` that says how the daemon and its devices are set up.

use pvrdmad::control::{ServedDevice, Status};

use super::text::Column::{Number, Text};
use super::text::table;

pub fn render(status: &Status) -> Vec<String> {
    // A daemon of the first release says none of this.
    let (Some(version), Some(backend)) = (&status.version, &status.backend) else {
        return Vec::new();
    };
    let workers = match status.workers.len() {
        1 => "1 worker".into(),
        count => format!("{count} workers"),
    };
    let mut daemon = format!("pvrdmad {version}, {backend} backend, {workers}");
    let cpus = status.workers.iter().filter_map(|worker| worker.cpu);
    let cpus = Vec::from_iter(cpus.map(|cpu| cpu.to_string()));
    if !cpus.is_empty() {
        daemon += &format!(" on CPU {}", cpus.join(","));
    }
    if status.lost_log_lines > 0 {
        daemon += &format!("; {} log lines were lost", status.lost_log_lines);
    }
    if !status.devices.is_empty() {
        let columns = [
            Text("DEVICE"),
            Number("WORKER"),
            Number("VMM PID"),
            Text("SETTINGS"),
        ];
        daemon += &format!("\n{}", table(columns, status.devices.iter().map(row)));
    }
    [vec![daemon], super::peers::render(status)].concat()
}

fn row(device: &ServedDevice) -> [String; 4] {
    let words = device
        .settings
        .iter()
        .map(|(key, value)| format!("{key}={}", value.replace(',', ", ").escape_debug()));
    let mut settings = Vec::from_iter(words).join(" ");
    if settings.is_empty() {
        settings = "defaults".into();
    }
    if let Some(pending) = &device.pending {
        settings += &format!("\n({pending})");
    }
    [
        device.status.name.clone(),
        device.worker.map_or("-".into(), |it| it.to_string()),
        device.vmm_pid.map_or("-".into(), |it| it.to_string()),
        settings,
    ]
}

/// The devices that should be served and are not.
pub fn waiting(status: &Status) -> Option<String> {
    let rows = (status.waiting.iter()).map(|device| [device.name.clone(), device.reason.clone()]);
    (!status.waiting.is_empty()).then(|| table([Text("DEVICE"), Text("NOT SERVED, BECAUSE")], rows))
}
