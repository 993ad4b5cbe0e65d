//! What a user installs: both Debian packages, and the daemon by `cargo install`.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;
use xshell::{Shell, cmd};

use super::{PREFIX, Selection, Tally, checks};
use crate::lab::{Lab, Rxe};
use crate::tree::{Release, Tree};
use crate::{host, package, parts, workspace};

/// Where a guest sees the host's package.
const MOUNT_POINT: &str = "/opt/packages";

/// Where it sees the kernel and initramfs of libvirt's guests.
const GUEST_MOUNT_POINT: &str = "/opt/guest";

const CHECK_SECONDS: u32 = 900;
const LAB_TIME: Duration = Duration::from_secs(2400);

const RELEASES: &[(&str, Release)] = &[
    ("installed", Release::Debian13),
    ("installed-debian12", Release::Debian12),
];

const LIBVIRT_HOST: &[&str] = &[
    "apparmor",
    "libvirt-clients",
    "libvirt-daemon-system",
    "qemu-system-common",
    "qemu-system-data",
    "qemu-system-x86",
    "virtinst",
];

type Test = fn(&HostPackage) -> Result<()>;

const ON_THE_HOST: &[(&str, Test)] = &[
    ("guest-package/lintian", |_| {
        lintian(&package::for_guest(Release::Debian13)?)
    }),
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
    for &(name, release) in RELEASES {
        let base = Lab {
            release,
            timeout: Some(LAB_TIME),
            ..base.clone()
        };
        let mut run_suite = |suite, lab: &dyn Fn() -> Result<Lab>| {
            checks::run(name, &[suite], CHECK_SECONDS, lab, selection, tally)
        };
        run_suite("guest-package", &|| with_guest_package(&base))?;
        if release == Release::Debian13 {
            run_suite("host-package", &|| as_host(&base, &host_package))?;
        }
        run_suite("libvirt", &|| as_libvirt_host(&base, &host_package))?;
    }

    for (name, test) in ON_THE_HOST {
        let name = format!("{PREFIX}installed/{name}");
        if selection.includes(&name) {
            tally.record(name, test(&host_package));
        }
    }
    Ok(())
}

/// Installed before the boot, as into a disk image, so that DKMS's compiler is not emulated.
fn with_guest_package(base: &Lab) -> Result<Lab> {
    Ok(Lab {
        clean: true,
        packages: vec![package::for_guest(base.release)?.display().to_string()],
        ..base.clone()
    })
}

/// One guest that plays a host, and has yet to install the host's package.
fn as_host(base: &Lab, package: &HostPackage) -> Result<Lab> {
    package.get()?;
    Ok(Lab {
        guests: 1,
        rxe: Rxe::Instead,
        shares: vec![(package.folder.path().into(), MOUNT_POINT.into())],
        environment: vec![("PACKAGES".into(), MOUNT_POINT.into())],
        ..base.clone()
    })
}

/// Such a host with its release's own libvirt and QEMU, and a guest for them to boot.
fn as_libvirt_host(base: &Lab, package: &HostPackage) -> Result<Lab> {
    let installed = Tree::of(base.release)?.with(&with_guest_package(base)?.packages)?;
    let guest = parts::libvirt_guest(&installed)?;
    let suite = match base.release {
        Release::Debian12 => "bookworm",
        Release::Debian13 => "trixie",
    };
    let packages = LIBVIRT_HOST.iter().map(|name| format!("{name}/{suite}"));

    let mut lab = as_host(base, package)?;
    lab.packages = packages.collect();
    lab.memory = "3G".into();
    lab.shares.push((guest, GUEST_MOUNT_POINT.into()));
    lab.environment
        .push(("GUEST_IMAGE".into(), GUEST_MOUNT_POINT.into()));
    Ok(lab)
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
    let tree = Tree::base()?.with(&["lintian"])?;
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
