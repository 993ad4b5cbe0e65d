//! Waits for completions, CQ notifications and async events.

use std::time::{Duration, Instant};

use pvrdma_ring::abi::{Cqe, Event, EventType};

use super::Guest;
use crate::{Cq, Error, Result};

impl Guest {
    /// Polls until there is a CQE, and gives the processor away if that takes long.
    pub fn wait_completion(&mut self, cq: Cq) -> Result<Cqe> {
        self.wait_until("a completion", |guest| guest.poll(cq))
    }

    /// Repeats `attempt` until it yields a value. `what` names that value in a timeout.
    pub fn wait_until<T>(
        &mut self,
        what: &'static str,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut start = None;
        loop {
            if let Some(value) = attempt(self)? {
                return Ok(value);
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited > self.timeout {
                return Err(Error::Timeout(what));
            }
            self.link.idle(self.memory.ram(), waited)?;
        }
    }

    /// Sleeps until an armed CQ fires, and returns that CQ.
    pub fn wait_notification(&mut self) -> Result<Cq> {
        self.next_notification(self.timeout)?
            .ok_or(Error::Timeout("a CQ notification"))
    }

    /// Sleeps until there is an async event.
    pub fn wait_event(&mut self) -> Result<Event> {
        self.next_event(self.timeout)?
            .ok_or(Error::Timeout("an async event"))
    }

    pub fn next_notification(&mut self, patience: Duration) -> Result<Option<Cq>> {
        self.sort_events_until(patience, |guest| guest.notifications.pop_front())
    }

    pub fn next_event(&mut self, patience: Duration) -> Result<Option<Event>> {
        self.sort_events_until(patience, |guest| guest.events.pop_front())
    }

    fn sort_events_until<T>(
        &mut self,
        patience: Duration,
        take: impl Fn(&mut Self) -> Option<T>,
    ) -> Result<Option<T>> {
        let start = Instant::now();
        loop {
            if let Some(wanted) = take(self) {
                return Ok(Some(wanted));
            }
            let left = patience.saturating_sub(start.elapsed());
            match self.link.next_event(self.memory.ram(), left)? {
                None => return Ok(None),
                Some(Event {
                    kind: EventType::CQ_NOTIFICATION,
                    info: handle,
                }) => self.notifications.push_back(Cq { handle }),
                Some(event) => self.events.push_back(event),
            }
        }
    }
}
