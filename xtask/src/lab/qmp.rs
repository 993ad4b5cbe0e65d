//! Just enough of QEMU's machine protocol to pause and resume a guest.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Deserializer, Value, json};

/// Runs a command that takes no arguments, and waits until it is done.
pub fn execute(socket: &Path, command: &str) -> Result<()> {
    let stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    let mut messages = Deserializer::from_reader(&stream).into_iter::<Value>();
    for command in ["qmp_capabilities", command] {
        writeln!(&stream, "{}", json!({ "execute": command }))?;
        loop {
            let message = messages.next().context("QEMU hung up")??;
            if let Some(error) = message.get("error") {
                bail!("QEMU refused {command}: {error}");
            }
            if message.get("return").is_some() {
                break;
            }
        }
    }
    Ok(())
}
