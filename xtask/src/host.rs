//! The Debian packages that the host needs.

use std::io;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;

/// What the bindings to libibverbs need to build.
pub const RUST_BUILD: &[&str] = &["build-essential", "clang", "cmake", "libclang-dev"];

/// What makes the Debian tree and runs commands in it.
pub const LAB: &[&str] = &["bubblewrap", "debian-archive-keyring", "mmdebstrap"];

/// The peer that the native benchmarks measure beside us.
pub const BENCH: &[&str] = &["ucx-utils"];

pub const LINT: &[&str] = &["shellcheck"];

/// What lets mmdebstrap work without root.
pub const UNPRIVILEGED_LAB: &[&str] = &["uidmap"];

/// Installs those of `packages` that are missing, and says so.
pub fn install(packages: &[&str]) -> Result<()> {
    let mut missing = Vec::new();
    for &package in packages {
        if !is_installed(package)? {
            missing.push(package);
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    eprintln!("xtask: installing host packages: {names}");
    // One unreachable third-party source fails the update, yet spoils no install.
    let installed = apt_get().arg("update").status().and_then(|_| {
        apt_get()
            .args(["install", "--yes", "--no-install-recommends"])
            .args(&missing)
            .status()
    });
    ensure!(
        installed.is_ok_and(|status| status.success()),
        "could not install host packages; as root, run: apt-get install {names}"
    );
    Ok(())
}

fn is_installed(package: &str) -> Result<bool> {
    let output = Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}", package])
        .output()
        .context("cannot run dpkg-query; the lab needs a Debian or Ubuntu host")?;
    Ok(output.stdout.starts_with(b"installed"))
}

fn apt_get() -> Command {
    let root = Uid::effective().is_root();
    let mut command = Command::new(if root { "env" } else { "sudo" });
    command
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"])
        .stdout(io::stderr());
    command
}
