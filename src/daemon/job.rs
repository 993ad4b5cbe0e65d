//! A thread that serves something until it is stopped.

use std::thread::JoinHandle;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::socket::Stopper;

/// Tells the main thread that a job has ended after a stop, which may have waited for a VMM.
pub const JOB_STOPPED: Signal = Signal::SIGUSR1;

/// A job that ends by itself stops the daemon, as a signal does. Dropping a job finishes it.
pub struct Job {
    stopper: Stopper,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Job {
    pub fn start(
        name: &str,
        serve: impl FnOnce(&Stopper) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let stopper = Stopper::new()?;
        let own = stopper.clone();
        let thread = std::thread::Builder::new()
            .name(name.into())
            .spawn(move || {
                let result = serve(&own);
                let signal = match own.is_stopped() {
                    true => JOB_STOPPED,
                    false => Signal::SIGTERM,
                };
                kill(Pid::this(), signal)?;
                result
            });
        let thread = Some(thread.context("cannot start a thread")?);
        Ok(Self { stopper, thread })
    }

    pub fn stopper(&self) -> &Stopper {
        &self.stopper
    }

    /// Stops the thread, and waits for its end.
    pub fn finish(&mut self) -> Result<()> {
        self.stopper.stop();
        self.thread.take().map_or(Ok(()), |thread| {
            (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
