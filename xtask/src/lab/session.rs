//! One run of the lab: starts the processes, then serves the guests until their jobs end.

mod migration;

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pvrdma_fd_store::FdStore;

use self::migration::{Migration, Snapshot};
use super::barrier::{Barriers, Meeting};
use super::daemon::Daemon;
use super::guest::Guest;
use super::ingredients::Ingredients;
use super::interrupt::InterruptWatch;
use super::machine::Machine;
use super::process::{Event, Process, forward_lines};
use super::vmm::Launcher;
use super::{Job, Lab, Output, Rxe, Source, Transport, Vmm, disks, kit, nested, qemu, qmp};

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
        tree_disk,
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

    for share in shares.iter().filter(|_| lab.can_migrate()) {
        disks::of_share(&share.folder, &share.disk)?;
    }
    let first = Machine {
        tree: &tree,
        vmm_tree: &vmm_tree,
        initramfs: &initramfs,
        tree_disk: tree_disk.as_deref(),
        boot_files: boot_files.as_ref(),
        daemon: daemon.as_deref(),
        lab,
        guest: &guests[0],
        shares: &shares,
        terminal: matches!(job, Job::Shell),
    };

    let mut session = Session::new(first, &launcher, &guests, &log_folder, interrupt, output)?;
    let mut boot_and_serve = || {
        if daemon.is_some() {
            (1..=lab.hosts).try_for_each(|host| session.start_daemon(host))?;
            session.serve_until(|session| session.daemons.values().all(Daemon::is_ready))?;
            session.serve_until(Session::are_hosts_linked)?;
        }
        for (index, guest) in guests.iter().enumerate() {
            kit::assemble(&layers[index], lab, job, guest, &shares)?;
            session.state(guest.number).processes = session.launch(guest)?;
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
    /// How many VMMs were started for it after the first.
    later_vmms: u32,
    migration: Option<Migration>,
    snapshot: Option<Snapshot>,
    /// VMMs that a migration leaves over, and whose standard error is still open.
    spare_vmms: usize,
    /// The exit status of its job.
    status: Option<u8>,
}

/// The process in a guest that waits for an answer.
#[derive(Clone)]
struct Caller {
    guest: u8,
    id: String,
}

struct Session<'a, 'o> {
    lab: &'a Lab,
    run_folder: PathBuf,
    /// That of the first guest.
    machine: Machine<'a>,
    launcher: &'a Launcher,
    guests: Vec<Guest>,
    states: Vec<GuestState>,
    /// Those that run, by host.
    daemons: BTreeMap<u8, Daemon>,
    /// What each host keeps from one daemon to the next.
    stores: BTreeMap<u8, FdStore>,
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
        machine: Machine<'a>,
        launcher: &'a Launcher,
        guests: &[Guest],
        log_folder: &Path,
        interrupt: InterruptWatch,
        output: &'a mut Output<'o>,
    ) -> Result<Self> {
        fs::create_dir(log_folder)?;
        let (sender, events) = mpsc::channel();
        Ok(Self {
            lab: machine.lab,
            machine,
            launcher,
            run_folder: log_folder.with_file_name(""),
            guests: guests.into(),
            states: guests.iter().map(|_| GuestState::default()).collect(),
            daemons: BTreeMap::new(),
            stores: BTreeMap::new(),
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

    /// Starts a VMM for the guest, and whatever that needs.
    fn launch(&mut self, guest: &Guest) -> Result<Vec<Process>> {
        let number = guest.number;
        let machine = &Machine {
            guest,
            terminal: self.machine.terminal && number == 1,
            ..self.machine
        };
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
        let mut processes = Vec::new();
        for command in self.launcher.commands(machine)? {
            processes.push(spawn(command, Source::Vmm(number), &self.sender)?);
            self.running += 1;
        }
        Ok(processes)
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
            Event::Connected(guest, port) => {
                let state = self.state(guest);
                *state
                    .migration
                    .as_mut()
                    .map_or(&mut state.port, |it| &mut it.port) = Some(port);
            }
            Event::Migrated(guest, outcome) => self.finish_migration(guest, outcome)?,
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
                let spare = &mut self.state(guest).spare_vmms;
                ensure!(
                    *spare > 0,
                    "the VMM of guest{guest} ended before the lab did"
                );
                *spare -= 1;
            }
            Event::Closed(Source::Daemon(host)) => {
                self.running -= 1;
                if self.ended_daemons == 0 {
                    self.daemons
                        .remove(&host.unwrap_or(1))
                        .map(Daemon::stop)
                        .transpose()?;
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
            Source::Daemon(_) => drop(writeln!(self.daemon_log, "{line}")),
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
                let killed = self.end_daemon(self.host_of(guest), Daemon::kill);
                self.answer(&caller, &killed.map(|()| String::new()));
            }
            ["restart-daemon", how] => {
                let end = if how == "kill" {
                    Daemon::kill
                } else {
                    Daemon::stop
                };
                let restarted = self.restart_daemon(self.host_of(guest), end);
                self.answer(&caller, &restarted.map(|()| String::new()));
            }
            ["migrate", guest, host, course] => {
                if let Err(error) = self.start_migration(caller.clone(), [guest, host, course]) {
                    self.answer(&caller, &Err(error));
                }
            }
            ["save"] => {
                if let Err(error) = self.save(caller.clone()).and_then(|()| self.restore(guest)) {
                    self.answer(&caller, &Err(error));
                }
            }
            ["restore"] => {
                if let Err(error) = self.restore(guest) {
                    self.answer(&caller, &Err(error));
                }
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
        let guest = |number| self.guest(number);
        let caller = &self.guests[usize::from(caller) - 1];
        let daemon = |guest: &Guest| self.daemon(self.host_of(guest.number));
        match *words {
            ["hello"] => {}
            ["log"] => {
                let log = fs::read_to_string(self.run_folder.join("log/pvrdmad.log"))?;
                return Ok(log.trim_end().replace('\n', "\x1e"));
            }
            ["pause", number] => self.lab.vmm.set_paused(guest(number)?, true)?,
            ["resume", number] => self.lab.vmm.set_paused(guest(number)?, false)?,
            ["status", number] => {
                let guest = guest(number)?;
                return Ok(daemon(guest)?.status(guest)?.to_string());
            }
            ["counter", name, number] => {
                let guest = guest(number)?;
                return Ok(daemon(guest)?.counter(guest, name)?.to_string());
            }
            ["holdings", host] => {
                let (memory, descriptors) = self.daemon(host.parse()?)?.holdings()?;
                return Ok(format!("{memory} {descriptors}"));
            }
            ["spare-arguments"] => {
                let request = qemu::spare_device_request(self.lab, caller);
                return Ok(daemon(caller)?.ask(&request)?.trim_end().into());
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
        self.send_to(caller.guest, &format!("{} {answer}\n", caller.id));
    }

    fn send_to(&mut self, guest: u8, lines: &str) {
        let state = self.state(guest);
        if let Some(migration) = &mut state.migration {
            migration.held_answers += lines;
        } else if let Some(port) = &mut state.port {
            // A VMM that is gone is reported by its own event.
            let _ = port.write_all(lines.as_bytes());
        }
    }

    fn guest(&self, number: &str) -> Result<&Guest> {
        let mut guests = self.guests.iter();
        let guest = guests.find(|guest| guest.number.to_string() == number);
        guest.with_context(|| format!("there is no guest {number:?}"))
    }

    /// Ends the guests and then the daemons, and shows their last words.
    fn stop(&mut self) -> Result<()> {
        for state in &mut self.states {
            state.processes.clear();
            state.migration = None;
        }
        let daemons = std::mem::take(&mut self.daemons);
        let stopped = daemons.into_values().try_for_each(Daemon::stop);
        while self.running > 0 {
            match self.events.recv_timeout(Duration::from_secs(1)) {
                Ok(Event::Closed(Source::Vmm(_) | Source::Daemon(_))) => self.running -= 1,
                Ok(Event::Line(source, line)) if !line.contains(REQUEST_MARK) => {
                    self.show(source, &line);
                }
                Ok(_) => {}
                Err(_) => break,
            }
        }
        stopped
    }

    fn start_daemon(&mut self, host: u8) -> Result<()> {
        let program = self.machine.daemon.context("the lab has no daemon")?;
        let (lab, folder) = (self.lab, &self.run_folder);
        let store = match self.stores.entry(host) {
            Entry::Occupied(store) => store.into_mut(),
            Entry::Vacant(place) => {
                place.insert(FdStore::new(folder.join(format!("host{host}.notify")))?)
            }
        };
        let daemon = Daemon::start(
            program.into(),
            lab,
            host,
            &self.guests,
            folder,
            store,
            &self.sender,
        )?;
        self.daemons.insert(host, daemon);
        self.running += 1;
        Ok(())
    }

    fn host_of(&self, guest: u8) -> u8 {
        self.guests[usize::from(guest) - 1].host
    }

    fn daemon(&self, host: u8) -> Result<&Daemon> {
        self.daemons.get(&host).context(NO_DAEMON)
    }

    fn are_hosts_linked(&self) -> bool {
        self.daemons.len() < self.lab.hosts.max(2).into()
            || self.daemons.values().all(Daemon::is_linked)
    }

    /// At a guest's request.
    fn end_daemon(&mut self, host: u8, end: fn(Daemon) -> Result<()>) -> Result<()> {
        let daemon = self.daemons.remove(&host).context(NO_DAEMON)?;
        self.ended_daemons += 1;
        end(daemon)
    }

    /// Returns once each of the host's guests that was using a device which reconnects has its GIDs
    /// again, and the hosts are linked.
    fn restart_daemon(&mut self, host: u8, end: fn(Daemon) -> Result<()>) -> Result<()> {
        let is_own = |guest: &&Guest| self.host_of(guest.number) == host;
        let guests = Vec::from_iter(self.guests.iter().filter(is_own).cloned());
        let mut before = vec![None; guests.len()];
        if let Ok(daemon) = self.daemon(host) {
            for (guest, gids) in guests.iter().zip(&mut before) {
                if guest.transport == Some(Transport::VhostUser) && !self.lab.board.has_test_device
                {
                    *gids = daemon.gid_count(guest)?;
                }
            }
            self.end_daemon(host, end)?;
        }
        self.start_daemon(host)?;
        let daemon = self.daemon(host)?;
        let deadline = Instant::now() + RESTART_TIME;
        for (guest, before) in guests.iter().zip(before) {
            while !daemon.gid_count(guest).is_ok_and(|now| now >= before)
                || !self.are_hosts_linked()
            {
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
