//! What the verbs backend needs of the host. On the local backend a lack is only noted.

use std::fs;

use bytesize::ByteSize;
use pvrdma_backend::verbs::{AdapterChoice, AdapterUse, VerbsFabric};
use pvrdmad::config::BackendConfig;
use rustix::thread::CapabilitySet;

use super::{Finding, Level};

/// Less is used up by the first large registration.
const LEAST_USEFUL_MEMLOCK: ByteSize = ByteSize::gib(1);

pub fn check_device(backend: &BackendConfig) -> Finding {
    let choice = match backend {
        BackendConfig::Verbs(choice) | BackendConfig::Auto(choice) => choice,
        BackendConfig::Local => &AdapterChoice::default(),
    };
    match (
        VerbsFabric::open(choice, AdapterUse::Everything, None),
        backend,
    ) {
        (Ok(fabric), _) => {
            let gid = fabric.host_gid();
            Finding::ok("RDMA", format!("the host's port is active, with GID {gid}"))
        }
        (Err(error), BackendConfig::Verbs(_)) => {
            Finding::of_error(Level::Problem, "RDMA", &error.into())
        }
        (Err(_), _) => {
            let fix =
                "guests need none; to use one, give --backend verbs here to see what to change";
            Finding::new(Level::Note, "RDMA", "no host device is ready", fix)
        }
    }
}

/// Looks at the running daemon if there is one, and else at what one started from here would get.
pub fn check_memlock(backend: &BackendConfig, daemon: Option<i32>) -> Finding {
    let (who, process) = match daemon {
        Some(pid) => ("the daemon", pid.to_string()),
        None => ("a daemon started from here", "self".into()),
    };
    // The daemon raises its soft limit to the hard one, which is the second.
    let limit = field(&process, "limits", "Max locked memory", 1);
    let capabilities = field(&process, "status", "CapEff:", 0);
    let capabilities = capabilities.and_then(|bits| u64::from_str_radix(&bits, 16).ok());
    let capabilities = CapabilitySet::from_bits_retain(capabilities.unwrap_or_default());
    if limit.as_deref() == Some("unlimited") || capabilities.contains(CapabilitySet::IPC_LOCK) {
        return Finding::ok("memlock", format!("{who} may lock any amount of memory"));
    }
    let limit = limit.and_then(|limit| limit.parse().ok()).map(ByteSize::b);
    let fix = "LimitMEMLOCK=infinity in its unit, or `ulimit -l unlimited` before it starts";
    let (level, fix) = match backend {
        BackendConfig::Local | BackendConfig::Auto(_) => (
            Level::Note,
            format!("only an RDMA adapter needs more: {fix}"),
        ),
        BackendConfig::Verbs(_) if limit.is_some_and(|limit| limit < LEAST_USEFUL_MEMLOCK) => (
            Level::Problem,
            format!("all that guests register must fit; use {fix}"),
        ),
        BackendConfig::Verbs(_) => (Level::Note, format!("if guests register more, use {fix}")),
    };
    let limit = limit.map_or("an unknown amount".into(), |limit| limit.to_string());
    Finding::new(level, "memlock", &format!("{who} may lock {limit}"), &fix)
}

/// A word of the row that starts with `label`, in one of the process's files.
fn field(process: &str, file: &str, label: &str, index: usize) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{process}/{file}")).ok()?;
    let row = text.lines().find_map(|line| line.strip_prefix(label))?;
    row.split_whitespace().nth(index).map(String::from)
}
