//! The Debian packages that the host needs.

use std::io;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use xshell::{Shell, cmd};

/// What the bindings to libibverbs and the client of etcd need to build.
pub const RUST_BUILD: &[&str] = &[
    "build-essential",
    "clang",
    "cmake",
    "libclang-dev",
    "libprotobuf-dev",
    "protobuf-compiler",
];

/// What makes the Debian tree and runs commands in it.
pub const LAB: &[&str] = &["bubblewrap", "debian-archive-keyring", "mmdebstrap"];

/// The peer that the native benchmarks measure beside us.
pub const BENCH: &[&str] = &["ucx-utils"];

/// What builds the host's Debian package.
pub const PACKAGING: &[&str] = &["build-essential", "debhelper"];

pub const LINT: &[&str] = &["shellcheck"];

/// What lets mmdebstrap work without root.
pub const UNPRIVILEGED_LAB: &[&str] = &["uidmap"];

/// Installs all that building, linting and testing need.
pub fn set_up() -> Result<()> {
    install(&[RUST_BUILD, LAB, LINT].concat())?;
    install_test_tools()
}

/// Installs the programs that cargo's tests run.
pub fn install_test_tools() -> Result<()> {
    install(&["etcd-client", "iproute2", "openssl"])?;
    if Shell::new()?
        .cmd("etcd")
        .arg("--version")
        .quiet()
        .output()
        .is_err()
    {
        apt_get().arg("update").status()?;
        extract("etcd", "etcd-server")?;
    }
    install_promtool()
}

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

/// Installs `promtool`, which a test runs, unless it is on the `PATH`. Older releases have it only
/// in the package `prometheus`.
fn install_promtool() -> Result<()> {
    let sh = Shell::new()?;
    if cmd!(sh, "promtool --version").quiet().output().is_ok() {
        return Ok(());
    }
    apt_get().arg("update").status()?;
    if cmd!(sh, "apt-cache show promtool")
        .output()
        .is_ok_and(|known| !known.stdout.is_empty())
    {
        return install(&["promtool"]);
    }
    extract("promtool", "prometheus")
}

/// Takes one program out of a package whose installation would also start a server.
fn extract(program: &str, package: &str) -> Result<()> {
    eprintln!("xtask: installing /usr/local/bin/{program}, from the package {package}");
    let sh = Shell::new()?;
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    cmd!(sh, "apt-get -qq download {package}").quiet().run()?;
    let package = sh.read_dir(".")?;
    cmd!(sh, "dpkg-deb --extract {package...} .")
        .quiet()
        .run()?;
    let as_root = as_root();
    cmd!(sh, "{as_root} install usr/bin/{program} /usr/local/bin")
        .quiet()
        .run()?;
    Ok(())
}

fn is_installed(package: &str) -> Result<bool> {
    let output = Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}", package])
        .output()
        .context("cannot run dpkg-query; the lab needs a Debian or Ubuntu host")?;
    Ok(output.stdout.starts_with(b"installed"))
}

/// The program that runs its arguments as root.
fn as_root() -> &'static str {
    if Uid::effective().is_root() {
        "env"
    } else {
        "sudo"
    }
}

fn apt_get() -> Command {
    let mut command = Command::new(as_root());
    command
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"])
        .stdout(io::stderr());
    command
}
