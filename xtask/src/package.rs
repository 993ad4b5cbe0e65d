//! `cargo xtask package`: the Debian packages that `packaging/` describes.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;
use xshell::cmd;

use crate::tree::{Release, Tree};
use crate::{host, parts, workspace};

/// What a tree lacks to build the guest package.
const TOOLS: &[&str] = &["debhelper", "dh-dkms"];

#[derive(Args)]
pub struct Arguments {
    /// Where the packages go [default: packages, in cargo's target directory]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// What the guests run; a list builds a package for each
    #[arg(long, value_delimiter = ',', default_value = "debian13")]
    release: Vec<Release>,
}

/// Prints the path of each package.
pub fn run(arguments: Arguments, daemon: Option<&Path>) -> Result<()> {
    let default = workspace::target_dir()?.join("packages");
    let out = arguments.out.unwrap_or(default);
    fs::create_dir_all(&out).with_context(|| format!("cannot create {out:?}"))?;
    println!("{}", for_host(daemon, &out)?.display());
    for release in arguments.release {
        println!("{}", deliver(&for_guest(release)?, &out)?.display());
    }
    Ok(())
}

/// Builds `pvrdmad` into `out`, around `daemon` or else the checkout's.
pub fn for_host(daemon: Option<&Path>, out: &Path) -> Result<PathBuf> {
    let daemon = daemon.map_or_else(workspace::release_daemon, |path| Ok(path.into()))?;
    host::install(host::PACKAGING)?;
    let (files, built) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (files, built) = (files.path(), built.path());
    fs::copy(&daemon, files.join("pvrdmad")).with_context(|| format!("cannot copy {daemon:?}"))?;
    fs::copy(
        workspace::release_program("pvrdmad-etcd")?,
        files.join("pvrdmad-etcd"),
    )?;
    fs::write(files.join("third-party-notices"), third_party_notices()?)?;

    let sh = workspace::shell()?;
    let build = cmd!(sh, "packaging/build host {files} {built}");
    let build = build.ignore_status().output()?;
    let complaint = String::from_utf8_lossy(&build.stderr);
    ensure!(
        build.status.success(),
        "cannot build the host package:\n{complaint}"
    );
    deliver(&package_in(built)?, out)
}

/// Builds `pvrdmad-guest` in the cache.
pub fn for_guest(release: Release) -> Result<PathBuf> {
    let tree = Tree::of(release)?.with(TOOLS)?;
    let mut entry = (tree.derive("guest-package"))
        .input(env!("CARGO_PKG_VERSION"))
        .input(fs::read(workspace::path("packaging/build"))?);
    for folder in [
        "packaging/guest",
        "guest/include",
        "guest/module",
        "guest/provider",
    ] {
        entry = entry.input_folder(&workspace::path(folder))?;
    }
    let built = entry.get("the guest package", |build| {
        let mut command = tree.command(&workspace::path(""), &build.out);
        parts::show_rdma_core(&mut command)?;
        build.run(command.args(["/srv/packaging/build", "guest", parts::RDMA_CORE, "/mnt"]))
    })?;
    package_in(&built)
}

fn package_in(folder: &Path) -> Result<PathBuf> {
    let package = fs::read_dir(folder)?.next();
    Ok(package.context("no package was built")??.path())
}

fn deliver(package: &Path, out: &Path) -> Result<PathBuf> {
    let copy = out.join(package.file_name().unwrap_or_default());
    fs::copy(package, &copy).with_context(|| format!("cannot write {copy:?}"))?;
    Ok(copy)
}

/// The terms and licence files of every crate that is linked into the daemon or its client of etcd.
fn third_party_notices() -> Result<String> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Crate>,
    }
    #[derive(Deserialize)]
    struct Crate {
        name: String,
        version: String,
        license: Option<String>,
        /// Ours have none.
        source: Option<String>,
        manifest_path: PathBuf,
    }

    let sh = workspace::shell()?;
    let tree = "tree --locked --package pvrdmad --package pvrdmad-etcd --edges normal,no-proc-macro --prefix none";
    let linked = cmd!(sh, "cargo").args(tree.split(' ')).read()?;
    let linked: BTreeSet<_> = linked.lines().collect();
    let metadata = cmd!(
        sh,
        "cargo metadata --locked --format-version 1 --filter-platform host-tuple"
    );
    let Metadata { packages } = serde_json::from_str(&metadata.read()?)?;

    let mut notices = String::new();
    for package in packages {
        let title = format!("{} v{}", package.name, package.version);
        if package.source.is_none() || !linked.contains(title.as_str()) {
            continue;
        }
        let terms = package.license.unwrap_or_default();
        writeln!(notices, "==== {title}: {terms} ====\n")?;
        for file in sh.read_dir(package.manifest_path.with_file_name(""))? {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            let is_notice = ["LICENSE", "COPYING", "COPYRIGHT", "NOTICE"]
                .iter()
                .any(|start| name.to_uppercase().starts_with(start));
            if is_notice && file.is_file() {
                writeln!(notices, "{}", sh.read_file(&file)?)?;
            }
        }
    }
    Ok(notices)
}
