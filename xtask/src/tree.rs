//! A Debian tree: QEMU's home, the guests' root, and where guest code is compiled.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};

use crate::cache::{Build, Entry};
use crate::{host, workspace};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Release {
    Debian12,
    #[default]
    Debian13,
}

pub struct Tree {
    pub root: PathBuf,
}

impl Tree {
    /// The Debian 13 tree, which `xtask/tree` describes.
    pub fn base() -> Result<Self> {
        Self::of(Release::Debian13)
    }

    /// A release's own programs, kernel and headers.
    pub fn of(release: Release) -> Result<Self> {
        if !crate::lab::nested::is_inside() {
            host::install(host::LAB)?;
        }
        let (name, recipe, entry) = match release {
            Release::Debian12 => {
                let packages = fs::read(workspace::path("xtask/tree/packages"))?;
                let entry = Entry::new("tree-debian12").input(packages);
                ("Debian 12", "xtask/tree-debian12", entry)
            }
            Release::Debian13 => ("Debian 13", "xtask/tree", Entry::new("tree")),
        };
        let recipe = workspace::path(recipe);
        let what = format!("the {name} tree, once, in a few minutes");
        let root = entry.input_folder(&recipe)?.get(&what, |build| {
            let mut bootstrap = Command::new(recipe.join("bootstrap.sh"));
            bootstrap.arg(&build.out);
            if Uid::effective().is_root() {
                return build.run(&mut bootstrap);
            }
            host::install(host::UNPRIVILEGED_LAB)?;
            build
                .run(bootstrap.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"))
                .context("without root, the lab needs user namespaces and a range in /etc/subuid")
        })?;
        Ok(Self { root })
    }

    /// This tree with more packages, each a name, `NAME/RELEASE` or the absolute path of a `.deb`.
    /// The two share the files of `/usr`.
    pub fn with(&self, packages: &[impl AsRef<str>]) -> Result<Self> {
        let packages: BTreeSet<_> = packages.iter().map(AsRef::as_ref).collect();
        let packages = Vec::from_iter(packages);
        if packages.is_empty() {
            let root = self.root.clone();
            return Ok(Self { root });
        }
        for package in &packages {
            let is_valid = is_package_name(package) || is_package_file(package);
            ensure!(is_valid, "{package:?} is no package name");
        }
        self.install(&packages, None)
    }

    /// This tree with the `packages` of another Debian release, be they newer or older.
    pub fn with_from(&self, release: &str, packages: &[&str]) -> Result<Self> {
        let packages = packages.iter().map(|name| format!("{name}/{release}"));
        let packages: Vec<_> = packages.collect();
        self.install(
            &Vec::from_iter(packages.iter().map(String::as_str)),
            Some(release),
        )
    }

    fn install(&self, packages: &[&str], release: Option<&str>) -> Result<Self> {
        let list = packages.join(" ");
        let files = || packages.iter().filter(|package| is_package_file(package));
        let mut entry = self.derive("tree-with").input(&list);
        for file in files() {
            entry = entry.input(fs::read(file).with_context(|| format!("cannot read {file:?}"))?);
        }
        let root = entry.get(&format!("a tree with {list}"), |build| {
            self.copy(build)?;
            if let Some(release) = release {
                add_release(&build.out, release)?;
            }
            let apt_get = || {
                let mut command = enter("--bind", &build.out);
                for file in ["/etc/hosts", "/etc/resolv.conf"] {
                    command.args(["--ro-bind-try", file, file]);
                }
                for file in files() {
                    command.args(["--ro-bind", file, file]);
                }
                // Packages give files away to system users, which one mapped user cannot.
                command
                    .env("FAKEROOTDONTTRYCHOWN", "1")
                    .env("DEBIAN_FRONTEND", "noninteractive")
                    .env("INITRD", "No")
                    .args(["fakeroot", "apt-get", "--option=APT::Sandbox::User=root"]);
                command
            };
            build.run(apt_get().arg("update"))?;
            let install = ["install", "--yes", "--allow-downgrades", "--reinstall"];
            build.run(apt_get().args(install).args(packages))?;
            build.run(apt_get().arg("clean"))
        })?;
        Ok(Self { root })
    }

    /// This tree after `change.sh` of the folder `recipe`, which must edit no file of `/usr`.
    pub fn changed_by(&self, recipe: &Path, what: &str) -> Result<Self> {
        let entry = self.derive("tree-changed").input_folder(recipe)?;
        let root = entry.get(what, |build| {
            self.copy(build)?;
            let mut command = enter("--bind", &build.out);
            command.arg("--ro-bind").arg(recipe).arg("/srv");
            build.run(command.arg("/srv/change.sh"))
        })?;
        Ok(Self { root })
    }

    /// dpkg replaces files in /usr by renaming, so those are shared. Others are edited in place.
    fn copy(&self, build: &Build) -> Result<()> {
        for top in fs::read_dir(&self.root)? {
            let top = top?;
            let link = (top.file_name() == "usr").then_some("--link");
            let mut copy = Command::new("cp");
            copy.arg("--archive").args(link);
            build.run(copy.arg(top.path()).arg(&build.out))?;
        }
        Ok(())
    }

    /// A cache entry that depends on this tree.
    pub fn derive(&self, name: &'static str) -> Entry {
        Entry::new(name).input(self.root.as_os_str().as_bytes())
    }

    /// A command, still without its program, that runs in this tree and can change only
    /// `out`, at `/mnt`, and a fresh `/tmp`. It sees `sources` at `/srv`.
    pub fn command(&self, sources: &Path, out: &Path) -> Command {
        let mut command = enter("--ro-bind", &self.root);
        command.arg("--ro-bind-try").arg(sources).arg("/srv");
        command.arg("--bind").arg(out).arg("/mnt");
        command
    }

    pub fn kernel(&self) -> Result<PathBuf> {
        Ok(self
            .root
            .join(format!("boot/vmlinuz-{}", self.kernel_version()?)))
    }

    pub fn kernel_version(&self) -> Result<String> {
        let link = fs::read_link(self.root.join("vmlinuz")).context("the tree has no kernel")?;
        let link = link.to_string_lossy();
        Ok(link.trim_start_matches("boot/vmlinuz-").to_owned())
    }
}

/// Lets apt see `release`, on the mirror that the tree has.
fn add_release(root: &Path, release: &str) -> Result<()> {
    let path = root.join("etc/apt/sources.list");
    let list = fs::read_to_string(&path)?;
    let main = list.lines().find(|line| line.contains(" trixie main"));
    let line = main
        .context("the tree has no mirror")?
        .replace(" trixie ", &format!(" {release} "));
    if !list.contains(&line) {
        fs::write(path, format!("{list}{line}\n"))?;
    }
    Ok(())
}

fn enter(bind: &str, root: &Path) -> Command {
    let mut command = Command::new("bwrap");
    if !Uid::effective().is_root() {
        command.args(["--unshare-user", "--uid", "0", "--gid", "0"]);
    }
    let proxies = std::env::vars_os().filter(|(name, _)| name.as_bytes().ends_with(b"_proxy"));
    command
        .env_clear()
        .envs(proxies)
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .args(["--unshare-pid", "--die-with-parent", bind])
        .args([root, Path::new("/")])
        .args(["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"])
        .args(["--chdir", "/"]);
    command
}

fn is_package_file(name: &str) -> bool {
    name.starts_with('/') && name.ends_with(".deb")
}

/// Keeps apt from taking a name for an option or a pattern.
fn is_package_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "+-./".contains(c))
}
