//! Giving up all that serving does not need. See `docs/security.md`.

mod files;
mod system_calls;

use std::path::PathBuf;

use anyhow::Context;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

/// What the daemon still needs once its sockets and the host's device are open.
#[derive(Debug, Default)]
pub struct Needs {
    /// Where it has sockets to remove at the end.
    pub socket_folders: Vec<PathBuf>,
    pub verbs: bool,
    /// It makes TCP connections to other daemons.
    pub peers: bool,
    /// The only ports that those go to, if they are known beforehand.
    pub peer_ports: Option<Vec<u16>>,
    /// Devices may be added, for each of which the verbs backend opens the host's.
    pub later_devices: bool,
    /// It writes files in memory for the next daemon.
    pub handover: bool,
}

/// Confines this thread and those that it starts from now on, for good.
/// `reopen` runs with the final credentials, while it can still open devices.
pub fn enter(needs: &Needs, reopen: impl FnOnce() -> std::io::Result<()>) -> anyhow::Result<()> {
    let has_landlock = files::restrict(needs).context("cannot apply Landlock")?;
    drop_capabilities(needs).context("cannot drop capabilities")?;
    reopen().context("cannot open the host's device without capabilities")?;
    // This also sets "no new privileges".
    system_calls::restrict(needs, has_landlock).context("cannot apply seccomp")
}

fn drop_capabilities(needs: &Needs) -> std::io::Result<()> {
    let mut kept = CapabilitySet::empty();
    // An operator who grants this one means it to lift the limit on registered memory.
    kept.set(CapabilitySet::IPC_LOCK, needs.verbs);
    kept &= capabilities(None)?.effective;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(set_capabilities(None, sets)?)
}
