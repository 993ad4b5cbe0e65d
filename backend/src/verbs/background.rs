//! A thread for the host's commands that work requests need, and that no worker may wait for.

use std::sync::mpsc;

use pvrdma_device::{Error, HostWork, Result};

/// The thread does its work in order, and ends when the last copy of this is dropped.
#[derive(Clone, Default)]
pub(super) struct Background(Option<mpsc::Sender<HostWork>>);

impl Background {
    /// A command calls this, since a worker's child would share its CPU.
    pub fn start(&mut self) -> Result<()> {
        if self.0.is_none() {
            let (sender, queued) = mpsc::channel::<HostWork>();
            let thread = std::thread::Builder::new().name("adapter".into());
            let spawned = thread.spawn(move || queued.into_iter().for_each(|work| work()));
            spawned.map_err(|error| Error::host("start a thread", error))?;
            self.0 = Some(sender);
        }
        Ok(())
    }

    pub fn run(&self, work: impl FnOnce() + Send + 'static) {
        let sender = self.0.as_ref().expect("the thread was started");
        // It ends early only by a panic, and the daemon with it.
        let _ = sender.send(Box::new(work));
    }
}
