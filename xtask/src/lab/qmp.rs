//! Just enough of QEMU's machine protocol to run one command.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Deserializer, Value, json};

/// Runs a command that takes no arguments, and waits until it is done.
pub fn execute(socket: &Path, command: &str) -> Result<()> {
    exchange(socket, &json!({ "execute": command })).map(drop)
}

pub fn call(socket: &Path, command: &str, arguments: &Value) -> Result<Value> {
    exchange(
        socket,
        &json!({ "execute": command, "arguments": arguments }),
    )
}

/// Types `line` into the human monitor, and returns what that prints.
pub fn type_line(socket: &Path, line: &str) -> Result<String> {
    let arguments = json!({ "command-line": line });
    let command = json!({ "execute": "human-monitor-command", "arguments": arguments });
    let printed = exchange(socket, &command)?;
    Ok(printed.as_str().unwrap_or_default().into())
}

fn exchange(socket: &Path, command: &Value) -> Result<Value> {
    let stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    let mut messages = Deserializer::from_reader(&stream).into_iter::<Value>();
    let mut run = |command: &Value| {
        writeln!(&stream, "{command}")?;
        loop {
            let message = messages.next().context("QEMU hung up")??;
            if let Some(error) = message.get("error") {
                bail!("QEMU refused {command}: {error}");
            }
            if let Some(result) = message.get("return") {
                return Ok(result.clone());
            }
        }
    };
    run(&json!({ "execute": "qmp_capabilities" }))?;
    run(command)
}
