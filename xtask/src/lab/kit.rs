//! A guest's kit: the files that it lays over the Debian tree when it boots.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::guest::Guest;
use super::{Job, Lab, Rxe, Transport, disks};
use crate::tree::Tree;
use crate::{parts, workspace};

/// A host folder that the guests see, read-only.
pub struct Share {
    pub tag: String,
    pub folder: PathBuf,
    /// Its image, if the guests can migrate.
    pub disk: PathBuf,
    mount_point: String,
    /// Whether its files change while the guests run.
    live: bool,
}

/// The script's folder, the lab's own shares, and `log_folder` at `/run/host`.
pub fn shares(lab: &Lab, script: Option<&Path>, log_folder: &Path) -> Vec<Share> {
    let mut folders = vec![(log_folder.to_owned(), "/run/host".to_owned())];
    folders.retain(|_| !lab.can_migrate());
    if let Some(folder) = script.and_then(Path::parent) {
        folders.push((folder.into(), "/share".into()));
    }
    folders.extend(lab.shares.iter().cloned());
    let shares = folders.into_iter().enumerate();
    let shares = shares.map(|(index, (folder, mount_point))| Share {
        tag: format!("share{index}"),
        live: folder == log_folder,
        disk: log_folder.with_file_name(format!("share{index}.disk")),
        folder,
        mount_point,
    });
    shares.collect()
}

/// The folders that make up the kit of a guest on `transport`, built if need be.
pub fn layers(tree: &Tree, transport: Option<Transport>) -> Result<Vec<PathBuf>> {
    let mut layers = vec![workspace::path("xtask/rootfs")];
    match transport {
        Some(Transport::VhostUser) => layers.extend([parts::module(tree)?, parts::provider(tree)?]),
        Some(Transport::VfioUser) => layers.push(parts::stock_driver(tree)?),
        None => {}
    }
    if workspace::path("guest/tests").exists() {
        layers.push(parts::test_programs(tree)?);
    }
    Ok(layers)
}

/// Writes the guest's kit to `guest.path("kit")`.
pub fn assemble(
    layers: &[PathBuf],
    lab: &Lab,
    job: &Job,
    guest: &Guest,
    shares: &[Share],
) -> Result<()> {
    let kit = guest.path("kit");
    let sh = Shell::new()?;
    sh.create_dir(&kit)?;
    for layer in layers {
        cmd!(sh, "cp --recursive {layer}/. {kit}").quiet().run()?;
    }
    // This becomes the mode of the guest's root, whatever our umask is.
    fs::set_permissions(&kit, fs::Permissions::from_mode(0o755))?;

    let hosts = (1..=lab.guests).map(|number| format!("192.0.2.{number} guest{number}\n"));
    let hosts = "127.0.0.1 localhost\n::1 localhost\n".to_owned() + &hosts.collect::<String>();
    let mounts = shares.iter().zip(2..).map(|(share, index)| {
        let cache = if share.live { "none" } else { "loose" };
        let source = match lab.can_migrate() {
            true => disks::device(index)?,
            false => share.tag.clone(),
        };
        Ok(format!("{source} {cache} {}\n", share.mount_point))
    });
    sh.change_dir(&kit);
    sh.write_file("etc/hosts", hosts)?;
    sh.write_file("etc/hostname", guest.name() + "\n")?;
    sh.write_file("etc/resolv.conf", "")?;
    sh.write_file("etc/lab/shares", mounts.collect::<Result<String>>()?)?;
    sh.write_file("etc/lab/environment", environment(lab, job, guest)?)?;
    if lab.can_migrate() {
        disks::of_share(&kit, &guest.lasting_path("disk"))?;
    }
    Ok(())
}

/// The shell commands that tell `lab-init`, and then the job, which guest this is.
fn environment(lab: &Lab, job: &Job, guest: &Guest) -> Result<String> {
    let (transport, driver, nic) = match guest.transport {
        Some(ours @ Transport::VhostUser) => (ours.name(), "virtio_pvrdma", "virtio-net"),
        Some(stock @ Transport::VfioUser) => (stock.name(), "vmw_pvrdma", "vmxnet3"),
        None => ("rxe", "rdma_rxe", "virtio-net"),
    };
    let (job, script) = match (job, guest.number) {
        (Job::Script(_), _) | (Job::ScriptInFirst(_), 1) => {
            let script = job.script()?.unwrap_or_default();
            let name = script.file_name().unwrap_or_default();
            ("script", format!("/share/{}", name.display()))
        }
        (Job::Shell, 1) => ("shell", String::new()),
        _ => ("idle", String::new()),
    };
    let gid = format!("0000:0000:0000:0000:0000:ffff:c000:02{:02x}", guest.number);
    let rxe_mac = (lab.rxe == Rxe::Beside).then(|| guest.mac(1));
    let ours = [
        ("GUEST", guest.number.to_string()),
        ("GUESTS", lab.guests.to_string()),
        ("HOSTS", lab.hosts.to_string()),
        ("VMM", lab.vmm.name().into()),
        ("TRANSPORT", transport.into()),
        ("LAB_DRIVER", if lab.clean { "" } else { driver }.into()),
        ("LAB_DISKS", lab.board.disks.map_or("", |_| "yes").into()),
        ("LAB_NIC", nic.into()),
        ("LAB_MAC", guest.mac(0)),
        ("LAB_RXE_MAC", rxe_mac.unwrap_or_default()),
        ("LAB_GID", gid),
        ("LAB_JOB", job.into()),
        ("LAB_SCRIPT", script),
    ];
    let callers = lab.environment.iter();
    let callers = callers.map(|(name, value)| (name.as_str(), value.clone()));
    ours.into_iter()
        .chain(callers)
        .map(|(name, value)| Ok(format!("export {name}={}\n", shlex::try_quote(&value)?)))
        .collect()
}
