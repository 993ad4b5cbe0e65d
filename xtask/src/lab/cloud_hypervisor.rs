//! One guest under cloud-hypervisor, which has neither 9p nor virtio serial ports: folders
//! come by virtio-fs unless the guest can migrate, and the job has the virtio console.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use nix::pty::{OpenptyResult, openpty};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use serde_json::json;

use super::bridge::{Bridges, tap};
use super::guest::Guest;
use super::machine::{Folder, KERNEL_ARGUMENTS, Machine, tree_program};
use super::nested;
use super::transfer::patiently;
use crate::programs::Programs;

pub const NAME: &str = "cloud-hypervisor";
pub const PACKAGES: &[&str] = &["virtiofsd"];

/// The variables are for `init` and `lab-init`.
const OWN_KERNEL_ARGUMENTS: &str = "console=ttyS0 nowatchdog LAB_PORT=/dev/hvc0";

pub fn program() -> Result<PathBuf> {
    if nested::is_inside() {
        return Ok(Programs::in_guest(NAME));
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&path).map(|folder| folder.join(NAME));
    let found = candidates.find(|candidate| candidate.is_file());
    found.with_context(|| format!("there is no {NAME} in PATH; install version 52 or later"))
}

/// The VMM, and then a file server for each folder. The VMM waits for them to listen.
pub fn commands(machine: &Machine, bridges: &Bridges, lans: usize) -> Result<Vec<Command>> {
    let Machine { lab, guest, .. } = machine;
    let socket = |purpose: &str| quote(&guest.path(purpose));
    let mut vmm = bridges.command(program()?);
    vmm.args(["--api-socket", &format!("path={}", socket("monitor"))]);
    let job = UnixStream::connect(guest.path("job"))?;
    vmm.stdin(as_terminal(job.try_clone()?)?);
    vmm.stdout(OwnedFd::from(job));
    let device = machine.attach_arguments(&[NAME])?;
    let console = guest.lasting_path("serial");
    let _ = fs::remove_file(&console);
    symlink(&console, guest.path("console"))?;
    if guest.earlier_vmms > 0 {
        // All else comes with the guest.
        (0..lans).try_for_each(|lan| bridges.replace_tap(machine.vmm_tree, guest, lan))?;
        return Ok(vec![vmm]);
    }

    let (disks, mut folders) = (machine.disks(), machine.folders());
    let file_system = if let Some(disks) = disks {
        folders.clear();
        let disk = |image: &PathBuf| format!("path={},readonly=on,image_type=raw", quote(image));
        vmm.arg("--disk").args(disks.iter().map(disk));
        "ext4"
    } else {
        let mount =
            |Folder { tag, .. }: &Folder| format!("tag={tag},socket={}", socket(&tag_socket(tag)));
        vmm.arg("--fs").args(folders.iter().map(mount));
        "virtiofs"
    };
    vmm.args(["--cpus", &format!("boot={}", lab.cpus)])
        .arg("--kernel")
        .arg(machine.tree.kernel()?)
        .arg("--initramfs")
        .arg(machine.initramfs)
        .arg("--cmdline")
        .arg(format!(
            "{OWN_KERNEL_ARGUMENTS} LAB_FS={file_system} {KERNEL_ARGUMENTS}"
        ))
        .args(["--serial", &format!("socket={}", quote(&console))])
        .args(["--console", "tty"]);
    let nic = |lan| format!("tap={},mac={}", tap(guest, lan), guest.mac(lan));
    vmm.arg("--net").args((0..lans).map(nic));
    match device {
        Some(arguments) => vmm.args(arguments),
        None => vmm.args(["--memory", &format!("size={},shared=on", lab.memory)]),
    };
    let servers = folders.iter().map(|folder| file_server(machine, folder));
    Ok([vmm].into_iter().chain(servers).collect())
}

/// Its console takes input only from a terminal.
fn as_terminal(mut input: UnixStream) -> Result<File> {
    let OpenptyResult { master, slave } = openpty(None, None)?;
    let mut modes = tcgetattr(&slave)?;
    cfmakeraw(&mut modes);
    tcsetattr(&slave, SetArg::TCSANOW, &modes)?;
    // Unlike these two, their copies are not passed on to every later child.
    let mut master = File::from(master.try_clone()?);
    thread::spawn(move || io::copy(&mut input, &mut master));
    Ok(slave.try_clone()?.into())
}

fn tag_socket(tag: &str) -> String {
    format!("{tag}-fs")
}

fn file_server(machine: &Machine, folder: &Folder) -> Command {
    // The daemon's log grows, and is the only folder that changes.
    let live = Some(folder.path.as_path()) == machine.shares.first().map(|s| s.folder.as_path());
    let mut server = tree_program(machine.vmm_tree, "usr/libexec/virtiofsd");
    server
        .args(["--readonly", "--sandbox=none", "--log-level=error"])
        .arg("--inode-file-handles=never")
        .args(["--cache", if live { "never" } else { "always" }])
        .arg("--socket-path")
        .arg(machine.guest.path(&tag_socket(folder.tag)))
        .arg("--shared-dir")
        .arg(&folder.path);
    server
}

/// The source ends by itself, and the target resumes the guest.
pub fn migrate(source: &Guest, target: &Guest) -> Result<String> {
    let (incoming, api) = (target.path("incoming"), target.path("monitor"));
    let url = format!("unix:{}", incoming.display());
    let sending = json!({ "destination_url": url, "timeout_s": 60, "timeout_strategy": "Ignore" });
    patiently(|| Ok(UnixStream::connect(&api)?))?;
    // It answers once it has the guest.
    let receiving = json!({ "receiver_url": url });
    let receiver = thread::spawn(move || put(&api, "vm.receive-migration", &receiving.to_string()));
    patiently(|| Ok(incoming.metadata()?))?;
    put(
        &source.path("monitor"),
        "vm.send-migration",
        &sending.to_string(),
    )?;
    receiver.join().expect("a request does not panic")?;
    Ok(String::new())
}

/// Sends its API a request that takes no arguments, such as `vm.pause`.
pub fn request(socket: &Path, name: &str) -> Result<()> {
    put(socket, name, "")
}

fn put(socket: &Path, name: &str, body: &str) -> Result<()> {
    let mut api = UnixStream::connect(socket)?;
    let length = body.len();
    let request = format!("PUT /api/v1/{name} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}");
    api.write_all(request.as_bytes())?;
    let mut status = String::new();
    BufReader::new(api).read_line(&mut status)?;
    let succeeded = status.starts_with("HTTP/1.1 2");
    ensure!(succeeded, "{NAME} refused {name}: {status}");
    Ok(())
}

fn quote(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('"', "\"\""))
}
