//! One run of the lab: starts the processes, then serves the guests until their jobs end.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::barrier::{Barriers, Meeting};
use super::daemon::Daemon;
use super::guest::Guest;
use super::ingredients::Ingredients;
use super::interrupt::InterruptWatch;
use super::machine::Machine;
use super::process::{Event, Process, forward_lines};
use super::vmm::Launcher;
use super::{Job, Lab, Output, Rxe, Source, Transport, Vmm, kit, nested, qemu, qmp};

/// Starts a request among a guest's output: `@@lab@@ CALLER VERB ARGUMENTS`.
const REQUEST_MARK: &str = "@@lab@@ ";
/// How often the deadlines and Ctrl-C are looked at.
const TICK: Duration = Duration::from_millis(100);
/// Far more than a boot takes, on however busy a host.
const BOOT_TIME_PER_GUEST: Duration = Duration::from_secs(120);
/// Far more than a new daemon, QEMU's reconnection and the guests' drivers take.
const RESTART_TIME: Duration = Duration::from_secs(120);

const NO_DAEMON: &str = "no daemon is running";

pub fn run(lab: &Lab, job: &Job, output: &mut Output) -> Result<()> {
    // Built first: until the run folder exists, Ctrl-C leaves nothing to clean up.
    let script = job.script()?;
    let Ingredients {
        tree,
        vmm_tree,
        initramfs,
        boot_files,
        layers,
        daemon,
    } = Ingredients::build(lab)?;

    let interrupt = InterruptWatch::start()?;
    let folder = tempfile::Builder::new().prefix("pvrdmad-lab-").tempdir()?;
    let guests = Guest::all(lab, folder.path());
    let log_folder = folder.path().join("log");
    let shares = kit::shares(lab, script.as_deref(), &log_folder);
    let lans = if lab.rxe == Rxe::Beside { 2 } else { 1 };
    let launcher = Launcher::new(lab, &vmm_tree, &guests, lans)?;

    let mut session = Session::new(lab, &guests, &log_folder, interrupt, output)?;
    session.daemon_program = daemon.as_deref();
    let mut boot_and_serve = || {
        if daemon.is_some() {
            session.start_daemon()?;
            session.serve_until(|session| session.daemon.iter().all(Daemon::is_ready))?;
        }
        for (index, guest) in guests.iter().enumerate() {
            kit::assemble(&layers[index], lab, job, guest, &shares)?;
            let machine = Machine {
                tree: &tree,
                vmm_tree: &vmm_tree,
                initramfs: &initramfs,
                boot_files: boot_files.as_ref(),
                daemon: daemon.as_deref(),
                lab,
                guest,
                shares: &shares,
                terminal: matches!(job, Job::Shell) && index == 0,
            };
            session.boot(&machine, &launcher)?;
        }
        session.serve_until(|session| session.states.iter().all(|state| state.status.is_some()))
    };
    let served = boot_and_serve();
    let stopped = session.stop();
    served.and(stopped)?;

    let failures: Vec<_> = (guests.iter().zip(&session.states))
        .filter_map(|(guest, state)| Some((guest.name(), state.status.filter(|&s| s != 0)?)))
        .map(|(name, status)| format!("the job in {name} exited with status {status}"))
        .collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

/// Gives up once the lab's folder is gone.
fn connect_when_listening(socket: &Path) -> io::Result<UnixStream> {
    loop {
        match UnixStream::connect(socket) {
            Err(_) if socket.parent().is_some_and(Path::exists) => thread::sleep(TICK),
            connected => return connected,
        }
    }
}

/// What the host knows of a running guest.
#[derive(Default)]
struct GuestState {
    /// Its VMM first.
    processes: Vec<Process>,
    port: Option<UnixStream>,
    boots: u32,
    /// The exit status of its job.
    status: Option<u8>,
}

/// The process in a guest that waits for an answer.
struct Caller {
    guest: u8,
    id: String,
}

struct Session<'a, 'o> {
    lab: &'a Lab,
    run_folder: PathBuf,
    guests: &'a [Guest],
    states: Vec<GuestState>,
    daemon_program: Option<&'a Path>,
    daemon: Option<Daemon>,
    /// Daemons that a guest has had ended, and whose standard error is still open.
    ended_daemons: usize,
    /// Processes whose standard error is still open.
    running: usize,
    daemon_log: File,
    barriers: Barriers<Caller>,
    sender: Sender<Event>,
    events: Receiver<Event>,
    started: Instant,
    interrupt: InterruptWatch,
    output: &'a mut Output<'o>,
}

impl<'a, 'o> Session<'a, 'o> {
    fn new(
        lab: &'a Lab,
        guests: &'a [Guest],
        log_folder: &Path,
        interrupt: InterruptWatch,
        output: &'a mut Output<'o>,
    ) -> Result<Self> {
        fs::create_dir(log_folder)?;
        let (sender, events) = mpsc::channel();
        Ok(Self {
            lab,
            run_folder: log_folder.with_file_name(""),
            guests,
            states: guests.iter().map(|_| GuestState::default()).collect(),
            daemon_program: None,
            daemon: None,
            ended_daemons: 0,
            running: 0,
            daemon_log: File::create(log_folder.join("pvrdmad.log"))?,
            barriers: Barriers::new(guests.len()),
            sender,
            events,
            started: Instant::now(),
            interrupt,
            output,
        })
    }

    fn boot(&mut self, machine: &Machine, launcher: &Launcher) -> Result<()> {
        let number = machine.guest.number;
        for (purpose, source) in [
            ("console", Source::Kernel(number)),
            ("job", Source::Job(number)),
        ] {
            let path = machine.guest.path(purpose);
            // Its serial port can only listen.
            let vmm_listens = self.lab.vmm == Vmm::CloudHypervisor && purpose == "console";
            let listener = (!vmm_listens)
                .then(|| UnixListener::bind(&path))
                .transpose()?;
            let events = self.sender.clone();
            thread::spawn(move || -> Result<()> {
                let stream = match listener {
                    Some(listener) => listener.accept()?.0,
                    None => connect_when_listening(&path)?,
                };
                if source == Source::Job(number) {
                    events.send(Event::Connected(number, stream.try_clone()?))?;
                }
                forward_lines(stream, source, &events);
                Ok(())
            });
        }
        let spawn = match machine.terminal {
            true => Process::spawn_on_terminal,
            false => Process::spawn,
        };
        for command in launcher.commands(machine)? {
            let process = spawn(command, Source::Vmm(number), &self.sender)?;
            self.state(number).processes.push(process);
            self.running += 1;
        }
        Ok(())
    }

    fn serve_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<()> {
        while !done(self) {
            self.interrupt.check()?;
            self.check_deadlines()?;
            if let Ok(event) = self.events.recv_timeout(TICK) {
                self.handle(event)?;
            }
        }
        Ok(())
    }

    fn check_deadlines(&self) -> Result<()> {
        let elapsed = self.started.elapsed();
        if let Some(timeout) = self.lab.timeout {
            ensure!(elapsed < timeout, "timed out after {} s", timeout.as_secs());
        }
        if let Some(index) = self.states.iter().position(|state| state.boots == 0) {
            let slowdown = if nested::is_inside() { 5 } else { 1 };
            let allowed = BOOT_TIME_PER_GUEST * slowdown * u32::try_from(self.guests.len())?;
            ensure!(elapsed < allowed, "guest{} did not come up", index + 1);
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Connected(guest, port) => self.state(guest).port = Some(port),
            Event::Line(source @ Source::Job(guest), line) => match line.split_once(REQUEST_MARK) {
                Some((unfinished_line, request)) => {
                    if !unfinished_line.is_empty() {
                        self.show(source, unfinished_line);
                    }
                    self.serve_request(guest, request)?;
                }
                None => self.show(source, &line),
            },
            Event::Line(source, line) => {
                self.show(source, &line);
                if let Source::Kernel(guest) = source {
                    let panicked = line.contains("end Kernel panic");
                    ensure!(!panicked, "the kernel of guest{guest} panicked");
                }
            }
            Event::Closed(Source::Vmm(guest)) => {
                self.running -= 1;
                bail!("the VMM of guest{guest} ended before the lab did");
            }
            Event::Closed(Source::Daemon) => {
                self.running -= 1;
                if self.ended_daemons == 0 {
                    self.stop_daemon()?;
                    bail!("pvrdmad ended before the lab did");
                }
                self.ended_daemons -= 1;
            }
            Event::Closed(_) => {}
        }
        Ok(())
    }

    fn show(&mut self, source: Source, line: &str) {
        match source {
            Source::Daemon => drop(writeln!(self.daemon_log, "{line}")),
            // QEMU's remark on the way that we end it.
            Source::Vmm(_) if line.contains("terminating on signal 15") => return,
            _ => {}
        }
        (self.output)(source, line);
    }

    fn serve_request(&mut self, guest: u8, request: &str) -> Result<()> {
        let (id, request) = request.split_once(' ').unwrap_or((request, ""));
        let id = id.to_owned();
        let caller = Caller { guest, id };
        let words: Vec<_> = request.split_whitespace().collect();
        match words[..] {
            ["broken"] => bail!("guest{guest} could not set itself up"),
            ["booted"] => {
                let state = self.state(guest);
                state.boots += 1;
                let boots = state.boots.to_string();
                self.answer(&caller, &Ok(boots));
            }
            ["barrier"] => self.barriers.enter(Meeting::Barrier, guest, caller),
            ["checkpoint"] => self.barriers.enter(Meeting::Checkpoint, guest, caller),
            ["kill-daemon"] => {
                let killed = self.end_daemon(Daemon::kill);
                self.answer(&caller, &killed.map(|()| String::new()));
            }
            ["restart-daemon", how] => {
                let end = if how == "kill" {
                    Daemon::kill
                } else {
                    Daemon::stop
                };
                let restarted = self.restart_daemon(end);
                self.answer(&caller, &restarted.map(|()| String::new()));
            }
            ["exit", status] => {
                self.state(guest).status = Some(status.parse()?);
                self.barriers.end(guest);
            }
            _ => {
                let answer = self.query(guest, &words);
                self.answer(&caller, &answer);
            }
        }
        for (caller, verdict) in self.barriers.release() {
            self.answer(&caller, &verdict.map(|()| String::new()));
        }
        Ok(())
    }

    /// Serves the requests that are answered at once.
    fn query(&self, caller: u8, words: &[&str]) -> Result<String> {
        let guest = |number: &str| {
            let mut guests = self.guests.iter();
            let guest = guests.find(|guest| guest.number.to_string() == number);
            guest.with_context(|| format!("there is no guest {number:?}"))
        };
        let caller = &self.guests[usize::from(caller) - 1];
        let daemon = || self.daemon.as_ref().context(NO_DAEMON);
        match *words {
            ["hello"] => {}
            ["pause", number] => self.lab.vmm.set_paused(guest(number)?, true)?,
            ["resume", number] => self.lab.vmm.set_paused(guest(number)?, false)?,
            ["status", number] => return Ok(daemon()?.status(guest(number)?)?.to_string()),
            ["counter", name, number] => {
                return Ok(daemon()?.counter(guest(number)?, name)?.to_string());
            }
            ["spare-arguments"] => {
                let request = qemu::spare_device_request(self.lab, caller);
                return Ok(daemon()?.ask(&request)?.trim_end().into());
            }
            ["monitor", ref line @ ..] => {
                let printed = qmp::type_line(&caller.path("monitor"), &line.join(" "))?;
                return Ok(printed.replace(['\r', '\n'], " "));
            }
            _ => bail!("unknown request {:?}", words.join(" ")),
        }
        Ok(String::new())
    }

    fn answer(&mut self, caller: &Caller, answer: &Result<String>) {
        let answer = match answer {
            Ok(text) => format!("ok {text}"),
            Err(error) => format!("error {error:#}").replace('\n', " "),
        };
        if let Some(port) = &mut self.state(caller.guest).port {
            // A VMM that is gone is reported by its own event.
            let _ = port.write_all(format!("{} {answer}\n", caller.id).as_bytes());
        }
    }

    /// Ends the guests and then the daemon, and shows their last words.
    fn stop(&mut self) -> Result<()> {
        for state in &mut self.states {
            state.processes.clear();
        }
        let stopped = self.stop_daemon();
        while self.running > 0 {
            match self.events.recv_timeout(Duration::from_secs(1)) {
                Ok(Event::Closed(Source::Vmm(_) | Source::Daemon)) => self.running -= 1,
                Ok(Event::Line(source, line)) if !line.contains(REQUEST_MARK) => {
                    self.show(source, &line);
                }
                Ok(_) => {}
                Err(_) => break,
            }
        }
        stopped
    }

    fn start_daemon(&mut self) -> Result<()> {
        let program = self.daemon_program.context("the lab has no daemon")?;
        let (lab, folder) = (self.lab, &self.run_folder);
        let daemon = Daemon::start(program.into(), lab, self.guests, folder, &self.sender)?;
        self.daemon = Some(daemon);
        self.running += 1;
        Ok(())
    }

    fn stop_daemon(&mut self) -> Result<()> {
        self.daemon.take().map_or(Ok(()), Daemon::stop)
    }

    /// At a guest's request.
    fn end_daemon(&mut self, end: fn(Daemon) -> Result<()>) -> Result<()> {
        let daemon = self.daemon.take().context(NO_DAEMON)?;
        self.ended_daemons += 1;
        end(daemon)
    }

    /// Returns once each guest that was using a device which reconnects has its GIDs again.
    fn restart_daemon(&mut self, end: fn(Daemon) -> Result<()>) -> Result<()> {
        let mut before = vec![None; self.guests.len()];
        if let Some(daemon) = &self.daemon {
            for (guest, gids) in self.guests.iter().zip(&mut before) {
                if guest.transport == Some(Transport::VhostUser) && !self.lab.board.has_test_device
                {
                    *gids = daemon.gid_count(guest)?;
                }
            }
            self.end_daemon(end)?;
        }
        self.start_daemon()?;
        let daemon = self.daemon.as_ref().context(NO_DAEMON)?;
        let deadline = Instant::now() + RESTART_TIME;
        for (guest, before) in self.guests.iter().zip(before) {
            while !daemon.gid_count(guest).is_ok_and(|now| now >= before) {
                self.interrupt.check()?;
                let name = guest.name();
                ensure!(
                    Instant::now() < deadline,
                    "the device of {name} is not back"
                );
                thread::sleep(2 * TICK);
            }
        }
        Ok(())
    }

    fn state(&mut self, guest: u8) -> &mut GuestState {
        &mut self.states[usize::from(guest) - 1]
    }
}
