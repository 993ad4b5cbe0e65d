//! Whether the VMM's user can open what it needs. `None` stands for the caller.

use std::ffi::CString;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::unistd::{AccessFlags, Gid, Group, User, eaccess, getgrouplist};

use super::{Finding, Level};

const KVM: &str = "/dev/kvm";

pub fn parse_user(name: &str) -> anyhow::Result<User> {
    User::from_name(name)?.context("there is no such user")
}

/// Debian's name, or Fedora's.
pub fn libvirt_user() -> Option<User> {
    let mut names = ["libvirt-qemu", "qemu"].into_iter();
    names.find_map(|name| parse_user(name).ok())
}

pub fn check_kvm(user: Option<&User>) -> Finding {
    let note = |fact: &str, fix: &str| Finding::new(Level::Note, "KVM", fact, fix);
    // Some virtual machines have the file although their CPU cannot back it.
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let can_virtualise = (cpu.split_whitespace()).any(|flag| matches!(flag, "vmx" | "svm"));
    match obstacle(Path::new(KVM), user) {
        Ok(None) if can_virtualise => Finding::ok("KVM", format!("{} can open {KVM}", who(user))),
        Ok(Some((_, metadata))) if can_virtualise => note(
            &format!("{} cannot open {KVM}", who(user)),
            &format!("add that user to the group {}", group_name(&metadata)),
        ),
        _ => note(
            "this host has none, so only QEMU can run guests, slowly",
            "turn virtualisation on in the firmware, and load kvm_intel or kvm_amd",
        ),
    }
}

pub fn check_socket(socket: &Path, user: Option<&User>) -> Finding {
    let fix = match obstacle(socket, user) {
        Ok(None) => return Finding::ok("socket", format!("{} can open {socket:?}", who(user))),
        Ok(Some((folder, metadata))) if metadata.is_dir() => {
            format!("let that user through the folder {folder:?}, or move the socket")
        }
        Ok(Some((_, metadata))) if metadata.mode() & 0o020 != 0 => {
            format!("add that user to the group {}", group_name(&metadata))
        }
        Ok(Some(_)) => "start the daemon with --socket-group and a group of that user's".into(),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            "it is gone; remove the device and add it again, or restart the daemon".into()
        }
        Err(error) => format!("{error}; run this as root to see more"),
    };
    let fact = format!("{} cannot open {socket:?}", who(user));
    Finding::new(Level::Problem, "socket", &fact, &fix)
}

/// The first folder on the way to `path` that keeps `user` out, or else `path` if it does.
fn obstacle(path: &Path, user: Option<&User>) -> io::Result<Option<(PathBuf, Metadata)>> {
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    let mut steps: Vec<_> = real.ancestors().chain(path.ancestors()).collect();
    steps.reverse();
    for step in steps {
        let metadata = fs::metadata(step)?;
        let wanted = match metadata.is_dir() {
            true => AccessFlags::X_OK,
            false => AccessFlags::W_OK,
        };
        let is_allowed = match user {
            Some(user) => granted(&metadata, user)?.contains(wanted),
            None => eaccess(step, wanted).is_ok(),
        };
        if !is_allowed {
            return Ok(Some((step.into(), metadata)));
        }
    }
    Ok(None)
}

/// By the file's mode: the kernel answers only for the caller.
fn granted(file: &Metadata, user: &User) -> io::Result<AccessFlags> {
    let groups = getgrouplist(&CString::new(user.name.as_str())?, user.gid)?;
    let bits = if user.uid.is_root() {
        0o7
    } else if user.uid.as_raw() == file.uid() {
        file.mode() >> 6
    } else if groups.contains(&Gid::from_raw(file.gid())) {
        file.mode() >> 3
    } else {
        file.mode()
    };
    Ok(AccessFlags::from_bits_truncate(bits.cast_signed()))
}

fn who(user: Option<&User>) -> String {
    user.map_or("you".into(), |user| format!("user {:?}", user.name))
}

fn group_name(file: &Metadata) -> String {
    match Group::from_gid(Gid::from_raw(file.gid())) {
        Ok(Some(group)) => format!("{:?}", group.name),
        _ => file.gid().to_string(),
    }
}
