//! Telling systemd that the daemon is ready, for `Type=notify`.

use std::io;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use sd_notify::NotifyState;

/// A thread that starts outside the sandbox, which lets no socket be opened, and ends before the
/// daemon reads anything from a VMM. If it is dropped unused, systemd is told nothing.
pub struct ReadyNotifier {
    cue: Sender<()>,
    thread: JoinHandle<()>,
}

impl ReadyNotifier {
    pub fn new() -> io::Result<Self> {
        let (cue, cued) = channel();
        let thread = std::thread::Builder::new().spawn(move || {
            if cued.recv().is_ok()
                && let Err(error) = sd_notify::notify(&[NotifyState::Ready])
            {
                log::warn!("cannot report readiness at NOTIFY_SOCKET: {error}");
            }
        })?;
        Ok(Self { cue, thread })
    }

    pub fn announce(self) {
        let _ = self.cue.send(());
        let _ = self.thread.join();
    }
}
