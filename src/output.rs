//! What subcommands print.

use std::io::{ErrorKind, Write};

/// Prints `text` as whole lines. False if the reader, such as `head`, has had enough.
pub fn print(text: &str) -> anyhow::Result<bool> {
    let lines = format!("{}\n", text.strip_suffix('\n').unwrap_or(text));
    match std::io::stdout().write_all(lines.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}
