//! What a user installs: both Debian packages, and the daemon by `cargo install`.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;
use xshell::{Shell, cmd};

use super::{PREFIX, Selection, Tally, checks};
use crate::lab::{Lab, Rxe};
use crate::tree::Tree;
use crate::{host, package, workspace};

/// Where a guest sees the host's package.
const MOUNT_POINT: &str = "/opt/packages";

const CHECK_SECONDS: u32 = 400;

type Test = fn(&HostPackage) -> Result<()>;

const ON_THE_HOST: &[(&str, Test)] = &[
    ("guest-package/lintian", |_| lintian(&package::for_guest()?)),
    ("host-package/lintian", |package| lintian(package.get()?)),
    ("from-deb", |package| from_deb(package.get()?)),
    ("from-git", |_| from_git()),
];

pub fn run(selection: &Selection, base: &Lab, tally: &mut Tally) -> Result<()> {
    let host_package = HostPackage {
        daemon: base.daemon.as_deref(),
        folder: TempDir::new()?,
        built: OnceCell::new(),
    };
    let base = Lab {
        timeout: Some(Duration::from_secs(1200)),
        ..base.clone()
    };
    let mut run_suite = |suite, lab: &dyn Fn() -> Result<Lab>| {
        checks::run("installed", &[suite], CHECK_SECONDS, lab, selection, tally)
    };
    // Installed before the boot, as into a disk image, so that DKMS's compiler is not emulated.
    run_suite("guest-package", &|| {
        Ok(Lab {
            clean: true,
            packages: vec![package::for_guest()?.display().to_string()],
            ..base.clone()
        })
    })?;
    run_suite("host-package", &|| {
        host_package.get()?;
        Ok(Lab {
            guests: 1,
            rxe: Rxe::Instead,
            shares: vec![(host_package.folder.path().into(), MOUNT_POINT.into())],
            environment: vec![("PACKAGES".into(), MOUNT_POINT.into())],
            ..base.clone()
        })
    })?;

    for (name, test) in ON_THE_HOST {
        let name = format!("{PREFIX}installed/{name}");
        if selection.includes(&name) {
            tally.record(name, test(&host_package));
        }
    }
    Ok(())
}

/// Built when a test first asks for it.
struct HostPackage<'a> {
    daemon: Option<&'a Path>,
    folder: TempDir,
    built: OnceCell<PathBuf>,
}

impl HostPackage<'_> {
    fn get(&self) -> Result<&Path> {
        if let Some(path) = self.built.get() {
            return Ok(path);
        }
        let path = package::for_host(self.daemon, self.folder.path())?;
        Ok(self.built.get_or_init(|| path))
    }
}

fn lintian(package: &Path) -> Result<()> {
    let (folder, scratch) = (package.with_file_name(""), TempDir::new()?);
    let tree = Tree::base()?.with(package::TOOLS)?;
    let mut command = tree.command(&folder, scratch.path());
    command.args(["lintian", "--allow-root", "--fail-on=error,warning"]);
    command.arg(Path::new("/srv").join(package.strip_prefix(&folder)?));
    ensure!(command.status()?.success(), "lintian objects");
    Ok(())
}

/// Only unpacked, to leave this host alone. The `host-package` suite installs it.
fn from_deb(package: &Path) -> Result<()> {
    let (sh, root) = (Shell::new()?, TempDir::new()?);
    let root = root.path();
    cmd!(sh, "dpkg-deb --extract {package} {root}").run()?;
    works_on_its_own(&root.join("usr/bin/pvrdmad"))
}

/// The last commit.
fn from_git() -> Result<()> {
    host::install(host::RUST_BUILD)?;
    let (sh, root) = (workspace::shell()?, TempDir::new()?);
    let (checkout, root) = (workspace::path(""), root.path());
    // Only dependencies are kept from run to run: cargo would take our crates for up to date,
    // whichever commit or checkout they were built from.
    let target = workspace::target_dir()?.join("from-git");
    cmd!(
        sh,
        "cargo clean --release --workspace --target-dir {target}"
    )
    .run()?;
    let install = cmd!(
        sh,
        "cargo install --locked --git file://{checkout} --root {root} pvrdmad"
    );
    install.arg("--target-dir").arg(target).run()?;
    works_on_its_own(&root.join("bin/pvrdmad"))
}

fn works_on_its_own(daemon: &Path) -> Result<()> {
    let (sh, xtask) = (Shell::new()?, workspace::THIS_PROGRAM);
    let script = workspace::path("tests/guest/pingpong.sh");
    sh.change_dir("/");
    cmd!(sh, "{daemon} selftest").run()?;
    cmd!(
        sh,
        "{xtask} lab --daemon {daemon} --timeout 600 --run {script}"
    )
    .run()?;
    Ok(())
}
