//! Taking a guest from one QEMU to another: live, or through a file.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::guest::Guest;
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

/// A guest in one of the two VMMs.
pub struct End {
    pub guest: Guest,
    pub pid: u32,
}

/// Repeats `attempt` for as long as it fails, up to the time that a transfer may take.
pub fn patiently<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < TIMEOUT => thread::sleep(POLL),
            outcome => return outcome,
        }
    }
}

pub fn migrate(source: &End, target: &End, course: Course) -> Result<String> {
    let [from, to] = [source, target].map(|end| end.guest.path("monitor"));
    let uri = format!("unix:{}", target.guest.path("incoming").display());
    start_receiving(&to, &uri)?;
    let Some(downtime) = send(&from, &uri, course)? else {
        return Ok("cancelled".into());
    };
    finish_receiving(&to)?;
    if course == Course::CompareRam {
        compare_ram(source.pid, target.pid)?;
    }
    if course == Course::LoseTarget {
        // It may hang up before it answers.
        let _ = qmp::execute(&to, "quit");
    }
    qmp::execute(if course.stays_at_source() { &from } else { &to }, "cont")?;
    Ok(format!("QEMU's downtime was {downtime} ms"))
}

pub fn save(guest: &Guest, file: &Path) -> Result<()> {
    let monitor = guest.path("monitor");
    qmp::execute(&monitor, "stop")?;
    send(&monitor, &through_cat('>', file)?, Course::Plain).map(drop)
}

pub fn restore(guest: &Guest, file: &Path) -> Result<()> {
    let monitor = guest.path("monitor");
    start_receiving(&monitor, &through_cat('<', file)?)?;
    finish_receiving(&monitor)?;
    qmp::execute(&monitor, "cont")
}

/// QEMU 7.2 has no `file:`.
fn through_cat(redirection: char, file: &Path) -> Result<String> {
    let file = file.to_string_lossy();
    Ok(format!(
        "exec:cat {redirection}{}",
        shlex::try_quote(&file)?
    ))
}

fn start_receiving(monitor: &Path, uri: &str) -> Result<()> {
    patiently(|| qmp::execute(monitor, "query-status")).context("the target did not start")?;
    qmp::call(monitor, "migrate-incoming", &json!({ "uri": uri })).map(drop)
}

/// The guest is paused afterwards.
fn finish_receiving(monitor: &Path) -> Result<()> {
    patiently(|| {
        let status = qmp::call(monitor, "query-status", &json!({}));
        let is_receiving = status.as_ref().is_ok_and(|it| it["status"] == "inmigrate");
        ensure!(!is_receiving, "the target does not take the guest");
        Ok(status)
    })?
    .map(drop)
}

/// Returns the downtime in milliseconds, unless the migration was cancelled.
fn send(monitor: &Path, uri: &str, course: Course) -> Result<Option<Value>> {
    let set = |parameters: Value| qmp::call(monitor, "migrate-set-parameters", &parameters);
    let bandwidth: u64 = if course == Course::Cancel {
        1 << 20
    } else {
        1 << 36
    };
    set(json!({ "max-bandwidth": bandwidth, "downtime-limit": FIRST_DOWNTIME_MS }))?;
    qmp::call(monitor, "migrate", &json!({ "uri": uri }))?;

    let (start, mut doublings) = (Instant::now(), 0);
    loop {
        let report = qmp::call(monitor, "query-migrate", &json!({}))?;
        match report["status"].as_str() {
            Some("completed") => return Ok(Some(report["downtime"].clone())),
            Some("cancelled") => return Ok(None),
            Some("failed") => bail!("the migration failed: {}", report["error-desc"]),
            Some("active") if course == Course::Cancel => qmp::execute(monitor, "migrate_cancel")?,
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
    }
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
    let size = ours.metadata()?.len();
    for start in (0..size).step_by(STEP) {
        here.truncate((size - start) as usize);
        there.truncate(here.len());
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
