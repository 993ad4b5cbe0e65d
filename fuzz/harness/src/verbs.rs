//! The steps of [`sequences`] on the verbs backend, over the adapter of `strict_adapter.c`,
//! and the connection manager's messages that this backend reads.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use pvrdma_backend::verbs::{AdapterChoice, AdapterUse, CmMessage, OpenError, VerbsFabric};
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
    if input.one_in(64) {
        return parse_cm_message(input);
    }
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

fn parse_cm_message(input: &mut Input<'_>) -> Result<()> {
    let (kind, mut bytes) = (0x10 + input.below(8) as u8, input.any::<[u8; 257]>());
    // The versions, class and method; the kind; and the port space of a request's service.
    bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
    bytes[16..18].copy_from_slice(&[0, kind]);
    bytes[32..38].copy_from_slice(&[0, 0, 0, 0, 1, 6]);
    input.rarely_spoil(&mut bytes);
    let len = input.pick(&[256, 256, 256, 257, 24, 0]);
    // The host's connection manager refuses more private data than this.
    let fits = match CmMessage::parse(&bytes[..len]).map(|(_, message)| message) {
        Some(_) if len != 256 => false,
        Some(CmMessage::Request(_, offer)) => offer.private_data.len() <= 56,
        Some(CmMessage::Reply(offer)) => offer.private_data.len() <= 196,
        Some(CmMessage::Reject(private_data)) => private_data.len() <= 148,
        _ => true,
    };
    ensure!(fits, "a message of {len} bytes was misread");
    Ok(())
}
