//! Running a VMM's program to learn what it is.

use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::time::Duration;

use anyhow::Context;
use wait_timeout::ChildExt;

pub const QEMU_PROGRAMS: [&str; 2] = ["qemu-system-x86_64", "qemu-kvm"];
pub const QEMU_BANNER: &str = "QEMU emulator version ";

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// Major and minor.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QemuVersion(pub u32, pub u32);

impl QemuVersion {
    pub fn in_path() -> Option<Self> {
        QEMU_PROGRAMS.iter().find_map(|program| {
            let banner = ask(Path::new(program), &["--version"]).ok()?;
            version_after(QEMU_BANNER, &banner)?.parse().ok()
        })
    }
}

impl FromStr for QemuVersion {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut numbers = text.split('.').map(|number| number.parse().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten());
        let (major, minor) = version.context("write it like 7.2 or 10.0")?;
        Ok(Self(major, minor))
    }
}

/// Only digits and dots, so that nothing else of a program's reaches the terminal.
pub fn version_after<'a>(prefix: &str, banner: &'a str) -> Option<&'a str> {
    let rest = banner.strip_prefix(prefix)?;
    rest.split(|c: char| !c.is_ascii_digit() && c != '.').next()
}

pub fn ask(program: &Path, arguments: &[&str]) -> io::Result<String> {
    // A pipe would fill up while we wait.
    let mut output = tempfile::tempfile().map_err(io::Error::other)?;
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(Stdio::null())
        .spawn()?;
    let failure = |how| Err(io::Error::other(format!("{} {how}", arguments.join(" "))));
    match child.wait_timeout(ANSWER_TIMEOUT)? {
        Some(status) if status.success() => {}
        Some(status) => return failure(format!("ended with {status}")),
        None => {
            child.kill()?;
            child.wait()?;
            return failure(format!("did not end in {ANSWER_TIMEOUT:?}"));
        }
    }
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
