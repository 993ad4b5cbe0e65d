//! The steps of [`sequences`] on the verbs backend, over the adapter of `strict_adapter.c`.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use pvrdma_backend::verbs::{AdapterChoice, AdapterUse, OpenError, VerbsFabric};
use pvrdma_driver::wait_for;
use pvrdma_testkit::stand_in;

use crate::input::Input;
use crate::sequences;
use crate::stage::Stage;

/// Each is opened once, which takes longer than most inputs.
static FABRICS: LazyLock<[Arc<VerbsFabric>; 4]> = LazyLock::new(|| {
    [
        ("plain", AdapterUse::Everything),
        ("failing", AdapterUse::Everything),
        ("ample", AdapterUse::Everything),
        ("failing", AdapterUse::OtherHosts),
    ]
    .map(|(device, adapter_use)| open(device, adapter_use).expect("it is there").into())
});

fn open(device: &str, adapter_use: AdapterUse) -> Result<VerbsFabric, OpenError> {
    let choice = AdapterChoice {
        device: Some(device.into()),
        ..AdapterChoice::default()
    };
    VerbsFabric::open(&choice, adapter_use, None)
}

/// libibverbs is loaded as a process starts, so this one starts again unless it has the stand-in.
pub fn load_adapter() -> Result<()> {
    let program = std::env::current_exe()?;
    let folder = program.with_file_name("strict-adapter");
    if std::env::var_os("LD_LIBRARY_PATH").is_some_and(|path| path == folder) {
        return Ok(());
    }
    stand_in::build("fuzz/harness/src/strict_adapter.c", &folder)?;
    let mut again = Command::new(program);
    again.args(std::env::args_os().skip(1));
    again
        .env("LD_LIBRARY_PATH", folder)
        .env("MLX5_SCATTER_TO_CQE", "0");
    Err(again.exec().into())
}

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    let fabric = FABRICS[input.below(FABRICS.len())].clone();
    let stage = Stage::new(input, Some(fabric))?;
    sequences::play(input, stage)?;
    // A device's own thread may have the last of them.
    let is_gone = || {
        let listed = open("", AdapterUse::Everything);
        let is_busy = |names: &[String]| names.iter().any(|name| name == "busy");
        Ok(
            matches!(listed, Err(OpenError::UnknownDevice(_, names)) if !is_busy(&names))
                .then_some(()),
        )
    };
    wait_for("the adapter", is_gone).context("host objects outlive their devices")
}
