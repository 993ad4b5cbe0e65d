//! One live migration, between two QEMUs that both run.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::qmp;

const POLL: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(300);
/// A busy host may not get down to QEMU's own limit, so that doubles after each such time.
const PATIENCE: Duration = Duration::from_secs(10);
const FIRST_DOWNTIME_MS: u64 = 300;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Course {
    Plain,
    /// The guest stays paused until its RAM at both ends has been compared.
    CompareRam,
    Cancel,
    /// The target ends when it has all of the guest, before it runs.
    LoseTarget,
}

impl Course {
    pub fn parse(word: &str) -> Result<Self> {
        Ok(match word {
            "plain" => Self::Plain,
            "--compare-ram" => Self::CompareRam,
            "--cancel" => Self::Cancel,
            "--lose-target" => Self::LoseTarget,
            _ => bail!("lab-migrate has no option {word:?}"),
        })
    }

    pub fn stays_at_source(self) -> bool {
        matches!(self, Self::Cancel | Self::LoseTarget)
    }
}

/// A QEMU.
pub struct End {
    pub monitor: PathBuf,
    pub pid: u32,
}

/// The target is paused, and awaits its migration. Returns a line for the guest that asked.
pub fn run(source: &End, target: &End, socket: &Path, course: Course) -> Result<String> {
    let (uri, start) = (
        json!({ "uri": format!("unix:{}", socket.display()) }),
        Instant::now(),
    );
    while let Err(error) = qmp::execute(&target.monitor, "query-status") {
        ensure!(
            start.elapsed() < TIMEOUT,
            "the target did not start: {error}"
        );
        thread::sleep(POLL);
    }
    qmp::call(&target.monitor, "migrate-incoming", &uri)?;
    let set = |parameters: Value| qmp::call(&source.monitor, "migrate-set-parameters", &parameters);
    let bandwidth: u64 = if course == Course::Cancel {
        1 << 20
    } else {
        1 << 36
    };
    set(json!({ "max-bandwidth": bandwidth, "downtime-limit": FIRST_DOWNTIME_MS }))?;
    qmp::call(&source.monitor, "migrate", &uri)?;

    let mut doublings = 0;
    let report = loop {
        let report = qmp::call(&source.monitor, "query-migrate", &json!({}))?;
        match report["status"].as_str() {
            Some("completed") => break report,
            Some("cancelled") => return Ok("cancelled".into()),
            Some("failed") => bail!("the migration failed: {}", report["error-desc"]),
            Some("active") if course == Course::Cancel => {
                qmp::execute(&source.monitor, "migrate_cancel")?
            }
            _ => {}
        }
        ensure!(
            start.elapsed() < TIMEOUT,
            "the migration does not end: {report}"
        );
        if start.elapsed() > PATIENCE * (doublings + 1) && doublings < 5 {
            doublings += 1;
            set(json!({ "downtime-limit": FIRST_DOWNTIME_MS << doublings }))?;
        }
        thread::sleep(POLL);
    };
    while qmp::call(&target.monitor, "query-status", &json!({}))?["status"] == "inmigrate" {
        ensure!(
            start.elapsed() < TIMEOUT,
            "the target does not take the guest"
        );
        thread::sleep(POLL / 10);
    }
    if course == Course::CompareRam {
        compare_ram(source.pid, target.pid)?;
    }
    if course == Course::LoseTarget {
        // It may hang up before it answers.
        let _ = qmp::execute(&target.monitor, "quit");
    }
    let runner = if course.stays_at_source() {
        source
    } else {
        target
    };
    qmp::execute(&runner.monitor, "cont")?;
    Ok(format!("QEMU's downtime was {} ms", report["downtime"]))
}

fn ram_of(pid: u32) -> Result<File> {
    let is_ram = |path: &PathBuf| {
        fs::read_link(path)
            .is_ok_and(|name| name.to_string_lossy().contains("memory-backend-memfd"))
    };
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let found = descriptors.map(|entry| entry.path()).find(is_ram);
    Ok(File::open(found.context("QEMU has no shared RAM")?)?)
}

fn compare_ram(source: u32, target: u32) -> Result<()> {
    const PAGE: usize = 4096;
    const STEP: usize = 1 << 20;
    let (mut ours, mut theirs) = (ram_of(source)?, ram_of(target)?);
    let (mut here, mut there, mut stale) = (vec![0; STEP], vec![0; STEP], Vec::new());
    for start in (0..ours.metadata()?.len()).step_by(STEP) {
        ours.read_exact(&mut here)?;
        theirs.read_exact(&mut there)?;
        let pages = (start..)
            .step_by(PAGE)
            .zip(here.chunks(PAGE).zip(there.chunks(PAGE)));
        stale.extend(pages.filter(|(_, (a, b))| a != b).map(|(offset, _)| offset));
    }
    let first = &stale[..stale.len().min(8)];
    ensure!(
        stale.is_empty(),
        "{} pages differ at the target, from {first:x?}",
        stale.len()
    );
    Ok(())
}
