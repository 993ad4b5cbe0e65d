//! Rust programs that are built on the host and run in lab guests that play hosts.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use tempfile::TempDir;
use xshell::cmd;

use crate::lab::{Lab, Rxe};
use crate::{host, workspace};

/// Where guests see the programs.
const MOUNT_POINT: &str = "/opt/programs";

/// Copies, so that a build meanwhile does not change them under a guest.
pub struct Programs(TempDir);

impl Programs {
    pub fn new() -> Result<Self> {
        Ok(Self(TempDir::new()?))
    }

    /// A test target, and the same optimised `pvrdmad` that the other labs run.
    pub fn for_tests(lab: &Lab, suite: &str) -> Result<Self> {
        let programs = Self::build(lab, &["test", "--no-run", "--test", suite])?;
        if lab.daemon.is_none() {
            programs.add(&workspace::release_daemon()?, "pvrdmad")?;
        }
        Ok(programs)
    }

    /// `pvrdmad` and `verbs`, optimised.
    pub fn for_benchmarks(lab: &Lab) -> Result<Self> {
        Self::build(lab, &["bench", "--no-run", "--bench", "verbs"])
    }

    /// Gathers all that cargo makes. The lab's own daemon, if it has one, replaces cargo's.
    fn build(lab: &Lab, arguments: &[&str]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Message {
            executable: Option<PathBuf>,
            target: Option<Target>,
        }
        #[derive(Deserialize)]
        struct Target {
            name: String,
        }

        host::install(host::RUST_BUILD)?;
        let programs = Self::new()?;
        let sh = workspace::shell()?;
        let format = "--message-format=json-render-diagnostics";
        for line in cmd!(sh, "cargo {arguments...} {format}").read()?.lines() {
            let Message { executable, target } = serde_json::from_str(line)?;
            if let Some((program, target)) = executable.zip(target) {
                programs.add(&program, &target.name)?;
            }
        }
        if let Some(daemon) = &lab.daemon {
            programs.add(daemon, "pvrdmad")?;
        }
        Ok(programs)
    }

    pub fn add(&self, program: &Path, name: &str) -> Result<()> {
        let copied = fs::copy(program, self.path(name));
        copied.with_context(|| format!("cannot copy {program:?}"))?;
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn in_guest(name: &str) -> PathBuf {
        Path::new(MOUNT_POINT).join(name)
    }

    /// A lab whose guests have rxe and these programs. The daemon is `$PVRDMAD`.
    pub fn on_rxe(&self, base: &Lab, hosts: u8) -> Lab {
        Lab {
            guests: hosts,
            rxe: Rxe::Instead,
            memory: "2G".into(),
            shares: vec![(self.0.path().into(), MOUNT_POINT.into())],
            environment: vec![
                ("PROGRAMS".into(), MOUNT_POINT.into()),
                ("PVRDMAD".into(), format!("{MOUNT_POINT}/pvrdmad")),
            ],
            ..base.clone()
        }
    }
}
