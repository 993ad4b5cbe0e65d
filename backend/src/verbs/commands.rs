//! The host's commands, which take an adapter's firmware milliseconds, and so run with no lock held.
//!
//! A guest's command that needs one queues it and is deferred. When the guest's command is tried
//! again, it finds the outcome. What a command destroys is gone before the guest gets its response.

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pvrdma_device::{Error, HostWork, QpId, Result};

/// So many doublings pass over more names than a guest can have.
const MOST_SKIPS: u32 = 18;

#[derive(Default)]
pub(super) struct HostCommands {
    queued: Vec<HostWork>,
    outcome: Arc<Mutex<Option<Box<dyn Any + Send>>>>,
    /// The host is resetting this QP, so its turns leave it alone.
    pub changing: Option<QpId>,
    /// Since when the guest's command has been waiting for something other than the host.
    waiting_since: Option<Instant>,
    /// How often it was given a name that it cannot use, and the objects that now hold such names.
    skips: u32,
    name_holders: Arc<Mutex<Vec<Box<dyn Send>>>>,
}

impl HostCommands {
    /// The outcome of `command`, once it has run.
    pub fn run<T: Send + 'static>(
        &mut self,
        command: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        self.take_outcome().ok_or_else(|| self.defer(command))
    }

    pub fn defer<T: Send + 'static>(
        &mut self,
        command: impl FnOnce() -> T + Send + 'static,
    ) -> Error {
        let outcome = self.outcome.clone();
        self.queue(move || {
            let result = command();
            *outcome.lock() = Some(Box::new(result));
        });
        Error::Deferred
    }

    pub fn take_outcome<T: 'static>(&mut self) -> Option<T> {
        let found = self.outcome.lock().take_if(|outcome| outcome.is::<T>())?;
        found.downcast().ok().map(|outcome| *outcome)
    }

    pub fn queue(&mut self, command: impl FnOnce() + Send + 'static) {
        self.queued.push(Box::new(command));
    }

    pub fn discard(&mut self, objects: impl Send + 'static) {
        self.queue(move || drop(objects));
    }

    pub fn waited(&mut self, now: Instant) -> Duration {
        now - *self.waiting_since.get_or_insert(now)
    }

    /// The host has chosen a key or a QP number that the guest has already, as from an earlier daemon.
    /// Ever more small objects from `make` use up such names, and the command is tried again.
    pub fn skip_names<T: Send + 'static>(
        &mut self,
        make: impl Fn() -> io::Result<T> + Send + 'static,
    ) -> Error {
        if self.skips == MOST_SKIPS {
            return Error::Exhausted("names that both the guest and the adapter have free");
        }
        // With fixed steps, a guest that has one name at the end of each would need them all.
        let least = 1 << self.skips;
        let count = least + RandomState::new().hash_one(()) % least;
        let holders = self.name_holders.clone();
        self.skips += 1;
        self.queue(move || {
            let made = (0..count).map_while(|_| Some(Box::new(make().ok()?) as Box<dyn Send>));
            holders.lock().extend(made);
        });
        Error::Deferred
    }

    /// An outcome is left over if the guest's command was refused when it was tried again.
    pub fn end_guest_command(&mut self) {
        (self.changing, self.waiting_since) = (None, None);
        if std::mem::take(&mut self.skips) > 0 {
            let holders = std::mem::take(&mut self.name_holders);
            self.discard(holders);
        }
        let unused = self.outcome.lock().take();
        if let Some(unused) = unused {
            self.discard(unused);
        }
    }

    pub fn take(&mut self) -> Option<HostWork> {
        let queued = Some(std::mem::take(&mut self.queued)).filter(|all| !all.is_empty())?;
        Some(Box::new(move || queued.into_iter().for_each(|run| run())))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// As a guest does that makes one object after each restart, on an adapter that gives out the
    /// lowest free name.
    #[test]
    fn few_names_never_take_many_objects_to_pass() {
        let (mut commands, mut names) = (HostCommands::default(), HashSet::new());
        for _ in 0..40 {
            while !names.insert(commands.name_holders.lock().len()) {
                assert!(matches!(commands.skip_names(|| Ok(())), Error::Deferred));
                commands.take().unwrap()();
            }
            commands.end_guest_command();
        }
        assert!(names.iter().all(|&name| name < 8192), "{names:?}");
    }

    #[test]
    fn an_outcome_serves_only_the_command_that_asked_for_it() {
        let (mut commands, object) = (HostCommands::default(), Arc::new(()));
        assert!(matches!(commands.run(|| 1), Err(Error::Deferred)));
        commands.take().unwrap()();
        assert!(matches!(commands.run(|| 2), Ok(1)));

        let copy = object.clone();
        commands.defer(move || copy);
        commands.take().unwrap()();
        commands.end_guest_command();
        assert!(commands.take_outcome::<Arc<()>>().is_none());
        assert_eq!(Arc::strong_count(&object), 2);
        commands.take().unwrap()();
        assert_eq!(Arc::strong_count(&object), 1);
        assert!(commands.take().is_none());
    }
}
