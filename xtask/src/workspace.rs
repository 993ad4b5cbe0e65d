//! The checkout that this program was built from, and what cargo builds in it.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Not `env::current_exe`, whose file is gone once `cargo test` has put its own build there.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

/// A path inside the checkout.
pub fn path(relative: &str) -> PathBuf {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask).join(relative)
}

/// A shell at the root of the checkout.
pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(path(""));
    Ok(sh)
}

/// Cargo's target directory, wherever the user has put it.
pub fn target_dir() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let target = program.ancestors().nth(2);
    Ok(target.context("xtask is not in a target directory")?.into())
}

/// Builds the optimised daemon and returns its path.
pub fn release_daemon() -> Result<PathBuf> {
    release_program("pvrdmad")
}

/// The same for any package whose program has its name.
pub fn release_program(name: &str) -> Result<PathBuf> {
    crate::host::install(crate::host::RUST_BUILD)?;
    let sh = shell()?;
    cmd!(sh, "cargo build --release --package {name}").run()?;
    Ok(target_dir()?.join("release").join(name))
}
