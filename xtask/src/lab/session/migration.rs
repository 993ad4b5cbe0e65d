//! Moving a guest to a new QEMU, on a new device of any host.

use std::thread;

use anyhow::{Context, Result, ensure};

use super::{Caller, Session};
use crate::lab::Transport;
use crate::lab::guest::Guest;
use crate::lab::process::{Event, Process};
use crate::lab::transfer::{self, Course, End};

pub(super) struct Migration {
    caller: Caller,
    course: Course,
    /// The guest as it will be.
    target: Guest,
    processes: Vec<Process>,
    pub port: Option<std::os::unix::net::UnixStream>,
    /// Answers that could get lost between the two QEMUs.
    pub held_answers: String,
}

impl Session<'_, '_> {
    /// The caller gets its answer from [`Self::finish_migration`], unless this fails.
    pub(super) fn start_migration(
        &mut self,
        caller: Caller,
        [guest, host, course]: [&str; 3],
    ) -> Result<()> {
        ensure!(
            self.lab.can_migrate(),
            "guests migrate only under QEMU on the local backend, with --hosts 2 or more, or --migration"
        );
        let (source, course) = (self.guest(guest)?.clone(), Course::parse(course)?);
        let host = host
            .parse()
            .ok()
            .filter(|host| (1..=self.lab.hosts).contains(host));
        let (number, host) = (source.number, host.context("there is no such host")?);
        ensure!(
            source.transport == Some(Transport::VhostUser),
            "a vfio-user device cannot migrate"
        );
        let state = self.state(number);
        ensure!(
            state.migration.is_none(),
            "guest{number} is migrating already"
        );
        state.migrations += 1;
        let target = source.moved_to(host, state.migrations);

        let mac = format!("mac={}", target.mac(0));
        let name = target.device_name();
        // Two devices of one daemon cannot name the same MAC.
        let keys = (host != source.host).then_some(mac.as_str());
        let request = Vec::from_iter(["add", &name].into_iter().chain(keys));
        self.daemon(host)?.ask(&request)?;
        let processes = self.launch(&target)?;
        let end = |guest: &Guest, processes: &[Process]| End {
            monitor: guest.path("monitor"),
            pid: processes[0].id(),
        };
        let ends = (
            end(&source, &self.state(number).processes),
            end(&target, &processes),
        );
        let (events, socket) = (self.sender.clone(), target.path("incoming"));
        thread::spawn(move || {
            let outcome = transfer::run(&ends.0, &ends.1, &socket, course);
            let _ = events.send(Event::Migrated(number, outcome));
        });
        // One of the two ends now, or soon.
        self.state(number).spare_vmms += 1;
        self.state(number).migration = Some(Migration {
            caller,
            course,
            target,
            processes,
            port: None,
            held_answers: String::new(),
        });
        Ok(())
    }

    pub(super) fn finish_migration(&mut self, number: u8, outcome: Result<String>) -> Result<()> {
        let mut migration =
            (self.state(number).migration.take()).context("no migration is under way")?;
        // The guest may be paused, and nobody left to hear of it.
        let report = outcome.with_context(|| format!("cannot migrate guest{number}"))?;
        let mut left_behind = migration.target;
        if !migration.course.stays_at_source() {
            std::mem::swap(&mut self.guests[usize::from(number) - 1], &mut left_behind);
            let state = self.state(number);
            std::mem::swap(&mut state.processes, &mut migration.processes);
            state.port = migration.port;
        }
        migration.processes.clear();
        if let Ok(daemon) = self.daemon(left_behind.host) {
            // A daemon that was restarted meanwhile does not have it.
            let _ = daemon.ask(&["remove", "--force", &left_behind.device_name()]);
        }
        self.send_to(number, &migration.held_answers);
        self.answer(&migration.caller, &Ok(report));
        Ok(())
    }
}
