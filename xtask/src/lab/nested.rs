//! A lab inside a lab guest, on a host that lacks the RDMA device for the verbs backend, or
//! the KVM for cloud-hypervisor.
//!
//! The outer guest has both, sees all that the lab needs at the paths that it has here, and runs
//! this program again.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use super::ingredients::Ingredients;
use super::machine::has_kvm;
use super::{Backend, Job, Lab, Output, Source, Vmm, cloud_hypervisor};
use crate::programs::Programs;
use crate::{cache, workspace};

/// Set in the outer guest.
const INSIDE: &str = "LAB_NESTED";
/// For the outer guest's own kernel, the daemon, the VMMs and the files that they read.
const OVERHEAD_MIB: u64 = 1536;
const OUTER_BOOT_TIME: Duration = Duration::from_secs(120);

pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

fn host_has_rdma() -> bool {
    fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// What `lab` needs and this host does not have.
pub fn host_lacks(lab: &Lab) -> Option<&'static str> {
    if lab.backend == Backend::Verbs && !host_has_rdma() {
        return Some("RDMA device");
    }
    (lab.vmm == Vmm::CloudHypervisor && !has_kvm()).then_some("usable KVM")
}

/// Whether the guests of `lab`, its daemon and their host all share one emulated processor.
pub fn is_under_emulation(lab: &Lab) -> bool {
    host_lacks(lab).is_some() && !has_kvm()
}

pub fn run(inner: &Lab, lacking: &str, job: &Job, output: &mut Output) -> Result<()> {
    ensure!(
        !is_inside(),
        "the guest that plays the host has no {lacking}"
    );
    let script = job.script()?;
    let script = script.with_context(|| format!("this host has no {lacking}, so use --run"))?;
    // The outer guest cannot build anything.
    let daemon = Ingredients::build(inner)?.daemon;
    let programs = Programs::new()?;
    programs.add(Path::new(workspace::THIS_PROGRAM), "xtask")?;
    if let Some(daemon) = daemon {
        programs.add(&daemon, "pvrdmad")?;
    }
    if inner.vmm == Vmm::CloudHypervisor {
        programs.add(&cloud_hypervisor::program()?, cloud_hypervisor::NAME)?;
    }

    let job = match job {
        Job::ScriptInFirst(_) => Job::ScriptInFirst(script.clone()),
        _ => Job::Script(script.clone()),
    };
    let mut sent = inner.clone();
    sent.daemon = Some(Programs::in_guest("pvrdmad"));
    fs::write(programs.path("lab.json"), serde_json::to_vec(&(sent, job))?)?;

    let mut outer = programs.on_rxe(&Lab::default(), 1);
    let cache = cache::root()?;
    let folders = [workspace::path(""), cache.clone()].into_iter();
    let folders = folders.chain(script.parent().map(PathBuf::from));
    for folder in folders.chain(inner.shares.iter().map(|(folder, _)| folder.clone())) {
        outer.shares.push((folder.clone(), text(&folder)?));
    }
    let caches = text(cache.parent().context("the cache is the root")?)?;
    outer.environment.push(("XDG_CACHE_HOME".into(), caches));
    outer.environment.push((INSIDE.into(), "1".into()));
    // A migration's target needs RAM too, and the guests' disks need mke2fs.
    outer
        .packages
        .extend(inner.can_migrate().then(|| "e2fsprogs".into()));
    let vmms = u64::from(inner.guests) + u64::from(inner.can_migrate());
    let guests_mib = vmms * inner.memory_mebibytes()?;
    outer.memory = format!("{}M", guests_mib + OVERHEAD_MIB);
    // With two, nested KVM under emulation has crashed the outer kernel and reset inner guests.
    outer.cpus = 1;
    outer.timeout = inner.timeout.map(|timeout| timeout + OUTER_BOOT_TIME);

    eprintln!("xtask: this host has no {lacking}, so a guest plays the host");
    let job = Job::Script(workspace::path("tests/guest/nested.sh"));
    let mut complaint = None;
    let ended = outer.run(
        &job,
        &mut |_, line| match serde_json::from_str::<(_, String)>(line) {
            Ok((Some(source), line)) => output(source, &line),
            Ok((None, line)) => complaint = Some(line),
            Err(_) => output(Source::Host, line),
        },
    );
    match complaint {
        Some(complaint) => bail!(complaint),
        None => ended,
    }
}

/// Runs the lab that `file` describes. Each line of output is JSON; an error's has no source.
pub fn run_inside(file: &Path) -> Result<()> {
    let (lab, job): (Lab, Job) = serde_json::from_slice(&fs::read(file)?)?;
    // The first touch of each page of a guest's RAM is an exit, which emulation makes dear.
    fs::write(
        "/sys/kernel/mm/transparent_hugepage/shmem_enabled",
        "always",
    )?;
    if lab.vmm == Vmm::CloudHypervisor {
        // No udev is there to offer /dev/net/tun before its module is loaded.
        Command::new("modprobe").arg("tun").status()?;
    }
    let say =
        |source: Option<Source>, line: &str| println!("{}", serde_json::json!([source, line]));
    if let Err(error) = lab.run(&job, &mut |source, line| say(Some(source), line)) {
        say(None, &format!("{error:#}"));
    }
    Ok(())
}

fn text(path: &Path) -> Result<String> {
    let text = path.to_str().map(String::from);
    text.with_context(|| format!("{path:?} is not UTF-8"))
}
