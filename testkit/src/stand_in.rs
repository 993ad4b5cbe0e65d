//! Building a library that takes the place of libibverbs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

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

/// `source` is a C file of this repository. The result goes to `folder`, for `LD_LIBRARY_PATH`.
pub fn build(source: &str, folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    // Another process may have the last one loaded.
    let library = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-g", "-Wall", "-Werror", "-shared", "-fPIC", "-o"])
        .arg(&library);
    cc.arg(Path::new(ROOT).join(source))
        .arg("-I")
        .arg(headers()?);
    ensure!(cc.status()?.success(), "cannot build {source}");
    Ok(library.persist(folder.join("libibverbs.so.1"))?)
}
