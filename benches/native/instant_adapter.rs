//! What the verbs backend adds to a message, on an adapter that takes no time.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures};

use crate::latency;
use crate::testbed::Pair;

pub const ROW: &str = "verbs_overhead_64b";
const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/instant-adapter");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The headers that the daemon is built with, so that the host needs none.
fn headers() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "metadata",
        "--format-version=1",
        "--filter-platform=host-tuple",
    ]);
    let output = cargo.current_dir(ROOT).output()?;
    ensure!(output.status.success(), "cargo failed: {output:?}");
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let bindings = packages.find(|package| package["name"] == "rdma-mummy-sys");
    let manifest = bindings.and_then(|package| package["manifest_path"].as_str());
    let manifest = Path::new(manifest.context("cargo knows no rdma-mummy-sys")?);
    Ok(manifest.with_file_name("rdma-core-mummy/include"))
}

fn build() -> Result<()> {
    std::fs::create_dir_all(FOLDER)?;
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-Wall", "-shared", "-fPIC", "-o", "libibverbs.so.1"]);
    cc.arg(format!("{ROOT}/benches/native/instant_adapter.c"));
    let status = cc.arg("-I").arg(headers()?).current_dir(FOLDER).status()?;
    ensure!(status.success(), "cannot build the adapter's stand-in");
    Ok(())
}

pub fn latency(cores: Cores) -> Result<Figures> {
    build()?;
    let mut command = Command::new(pvrdma_testkit::binary());
    command.env("LD_LIBRARY_PATH", FOLDER);
    let launch = || Daemon::launch(command, &["", ""], &["--workers=1", "--backend=verbs"]);
    let daemon = cores.visit(&[cores.daemon], launch)?;
    let pair = Pair::on(&daemon, 0, 1)?;
    latency::gauge_beside_cache_line(cores, latency::gauge_of(daemon, pair)?)
}
