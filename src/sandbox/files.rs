//! Landlock: which paths and TCP ports the system calls that are left may name.

use landlock::{
    ABI, Access, AccessFs, AccessNet, NetPort, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope, path_beneath_rules,
};

use super::Needs;

/// An older kernel enforces the part that it knows.
const VERSION: ABI = ABI::V6;

/// Returns whether the kernel enforces it.
pub(super) fn restrict(needs: &Needs) -> Result<bool, RulesetError> {
    // libibverbs reads GIDs there if the kernel has no ioctl for them.
    let readable = needs.verbs.then_some("/sys");
    // Opened once more with the final credentials, and for each device that is added.
    let devices = needs.verbs.then_some("/dev/infiniband");
    let mut ruleset = Ruleset::default().handle_access(AccessFs::from_all(VERSION))?;
    if needs.peer_ports.is_some() {
        ruleset = ruleset.handle_access(AccessNet::ConnectTcp)?;
    }
    let allow_port = |&port| Ok::<_, RulesetError>(NetPort::new(port, AccessNet::ConnectTcp));
    let status = ruleset
        .scope(Scope::from_all(VERSION))?
        .create()?
        .add_rules(needs.peer_ports.iter().flatten().map(allow_port))?
        .add_rules(path_beneath_rules(
            &needs.socket_folders,
            AccessFs::RemoveFile,
        ))?
        .add_rules(path_beneath_rules(
            readable,
            AccessFs::ReadFile | AccessFs::ReadDir,
        ))?
        .add_rules(path_beneath_rules(
            devices,
            AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev,
        ))?
        .restrict_self()?;
    let is_enforced = status.ruleset != RulesetStatus::NotEnforced;
    if !is_enforced {
        log::warn!("this kernel has no Landlock, so the sandbox does not limit paths");
        if needs.verbs && needs.later_devices {
            log::warn!(
                "without Landlock, adding a device to the verbs backend needs --sandbox off"
            );
        }
    }
    Ok(is_enforced)
}
