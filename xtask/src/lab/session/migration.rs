//! Moving a guest to a new VMM: live, to a new device of any host, or from a snapshot.

use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::{Context, Result, ensure};

use super::{Caller, Session};
use crate::lab::guest::Guest;
use crate::lab::process::{Event, Process};
use crate::lab::transfer::{Course, End};
use crate::lab::{Transport, Vmm};

pub(super) struct Migration {
    caller: Caller,
    course: Course,
    /// The guest as it will be.
    target: Guest,
    processes: Vec<Process>,
    pub port: Option<UnixStream>,
    /// Answers that could get lost between the two VMMs.
    pub held_answers: String,
}

pub(super) struct Snapshot {
    /// Waits in the snapshot for its answer, and so gets one after each restore.
    caller: Caller,
    restores: u32,
}

impl Session<'_, '_> {
    /// The caller gets its answer from [`Self::finish_migration`], unless this fails.
    pub(super) fn start_migration(
        &mut self,
        caller: Caller,
        [guest, host, course]: [&str; 3],
    ) -> Result<()> {
        let (source, course) = (self.guest(guest)?.clone(), Course::parse(course)?);
        self.check_can_move(&source)?;
        let vmm = self.lab.vmm;
        let has_options = vmm == Vmm::Qemu || course == Course::Plain;
        ensure!(has_options, "lab-migrate has options only under QEMU");
        let host = host
            .parse()
            .ok()
            .filter(|host| (1..=self.lab.hosts).contains(host));
        let (number, host) = (source.number, host.context("there is no such host")?);
        let target = source.moved_to(host, self.count_vmm(number));

        let mac = format!("mac={}", target.mac(0));
        let name = target.device_name();
        // Two devices of one daemon cannot name the same MAC.
        let keys = (host != source.host).then_some(mac.as_str());
        let request = Vec::from_iter(["add", &name].into_iter().chain(keys));
        self.daemon(host)?.ask(&request)?;
        let source = End {
            guest: source,
            pid: self.state(number).processes[0].id(),
        };
        self.transfer(caller, target, course, move |target| {
            vmm.migrate(&source, target, course)
        })
    }

    /// Stops the caller's guest, which goes on only by [`Self::restore`].
    pub(super) fn save(&mut self, caller: Caller) -> Result<()> {
        let guest = &self.guests[usize::from(caller.guest) - 1];
        self.check_can_move(guest)?;
        self.lab.vmm.save(guest, &guest.lasting_path("snapshot"))?;
        self.state(guest.number).snapshot = Some(Snapshot {
            caller,
            restores: 0,
        });
        Ok(())
    }

    /// Ends the guest's VMM, and starts another from its snapshot, on the same device.
    pub(super) fn restore(&mut self, number: u8) -> Result<()> {
        let state = self.state(number);
        let snapshot = state.snapshot.as_mut().context("nothing was saved")?;
        let (caller, answer) = (snapshot.caller.clone(), snapshot.restores.to_string());
        snapshot.restores += 1;
        state.processes.clear();
        let (vmm, count) = (self.lab.vmm, self.count_vmm(number));
        let target = self.guests[usize::from(number) - 1].restarted(count);
        self.transfer(
            caller,
            target,
            Course::Plain,
            move |End { guest, .. }| {
                vmm.restore(guest, &guest.lasting_path("snapshot"))?;
                Ok(answer)
            },
        )
    }

    fn check_can_move(&self, guest: &Guest) -> Result<()> {
        ensure!(
            self.lab.can_migrate(),
            "guests move only on the local backend, with --hosts 2 or more, or --migration"
        );
        ensure!(
            guest.transport == Some(Transport::VhostUser),
            "a vfio-user device cannot migrate"
        );
        let state = &self.states[usize::from(guest.number) - 1];
        let name = guest.name();
        ensure!(state.migration.is_none(), "{name} is migrating already");
        Ok(())
    }

    fn count_vmm(&mut self, number: u8) -> u32 {
        let state = self.state(number);
        state.later_vmms += 1;
        state.later_vmms
    }

    /// Starts the target's VMM, and has `fill` bring the guest there meanwhile.
    fn transfer(
        &mut self,
        caller: Caller,
        target: Guest,
        course: Course,
        fill: impl FnOnce(&End) -> Result<String> + Send + 'static,
    ) -> Result<()> {
        let (number, processes) = (target.number, self.launch(&target)?);
        let end = End {
            guest: target.clone(),
            pid: processes[0].id(),
        };
        let events = self.sender.clone();
        thread::spawn(move || events.send(Event::Migrated(number, fill(&end))).is_ok());
        // One of the two VMMs has ended, or will soon.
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
        let report = outcome.with_context(|| format!("cannot move guest{number}"))?;
        let (mut left_behind, index) = (migration.target, usize::from(number) - 1);
        if !migration.course.stays_at_source() {
            std::mem::swap(&mut self.guests[index], &mut left_behind);
            let state = self.state(number);
            std::mem::swap(&mut state.processes, &mut migration.processes);
            state.port = migration.port;
        }
        migration.processes.clear();
        let device = left_behind.device_name();
        if let Ok(daemon) = self.daemon(left_behind.host)
            && device != self.guests[index].device_name()
        {
            // A daemon that was restarted meanwhile does not have it.
            let _ = daemon.ask(&["remove", "--force", &device]);
        }
        self.send_to(number, &migration.held_answers);
        self.answer(&migration.caller, &Ok(report));
        Ok(())
    }
}
