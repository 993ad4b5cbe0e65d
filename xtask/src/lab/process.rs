//! Child processes that never outlive the lab, and their output as events.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::Sender;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Source;

/// How long a process has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(10);

pub enum Event {
    Line(Source, String),
    Closed(Source),
    /// A guest's serial port, for the answers to its requests.
    Connected(u8, UnixStream),
    /// A guest's migration has ended.
    Migrated(u8, Result<String>),
}

/// Sends every line of `reader` as an event, until it ends.
pub fn forward_lines(reader: impl Read, source: Source, events: &Sender<Event>) {
    for line in BufReader::new(reader)
        .split(b'\n')
        .map_while(io::Result::ok)
    {
        let line = String::from_utf8_lossy(&line);
        let _ = events.send(Event::Line(source, line.trim_end_matches('\r').into()));
    }
    let _ = events.send(Event::Closed(source));
}

/// A command whose process the kernel ends with us, even if we are killed outright.
pub fn tethered(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "TERM", "--"]).arg(program);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    command
}

pub struct Process(Child);

impl Process {
    /// Starts `command` away from the terminal, so that on Ctrl-C we choose who ends first.
    pub fn spawn(mut command: Command, source: Source, events: &Sender<Event>) -> Result<Self> {
        command.process_group(0);
        Self::start(command, source, events)
    }

    pub fn spawn_on_terminal(
        mut command: Command,
        source: Source,
        events: &Sender<Event>,
    ) -> Result<Self> {
        command.stdin(Stdio::inherit()).stdout(Stdio::inherit());
        Self::start(command, source, events)
    }

    fn start(mut command: Command, source: Source, events: &Sender<Event>) -> Result<Self> {
        let (reader, writer) = io::pipe()?;
        let child = command.stderr(writer).spawn();
        let events = events.clone();
        thread::spawn(move || forward_lines(reader, source, &events));
        Ok(Self(child.context("cannot run setpriv")?))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn kill(&mut self) -> Result<()> {
        Ok(self.0.kill()?)
    }

    /// Ends the process, gently at first, unless it has ended already.
    pub fn stop(&mut self) -> Result<ExitStatus> {
        if self.0.try_wait()?.is_none() {
            kill(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGTERM)?;
        }
        let deadline = Instant::now() + GRACE;
        while self.0.try_wait()?.is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
        self.0.kill()?;
        Ok(self.0.wait()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
