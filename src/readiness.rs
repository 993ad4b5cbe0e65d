//! Telling systemd that the daemon is ready, for `Type=notify`, and what to keep for the next one.

use std::io;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use sd_notify::NotifyState;

use crate::socket::HandoverQueue;

/// A thread that starts outside the sandbox, which lets no socket be opened, and ends before the
/// daemon reads anything from a VMM. If it is dropped unused, systemd is told nothing.
pub struct ReadyNotifier {
    cue: Sender<()>,
    thread: JoinHandle<()>,
}

impl ReadyNotifier {
    pub fn new(queue: Option<&HandoverQueue>) -> io::Result<Self> {
        let ends = queue.and_then(HandoverQueue::ends_to_store);
        let notify = move || {
            sd_notify::notify(&[NotifyState::Ready])?;
            let store = [
                NotifyState::FdStore,
                NotifyState::FdName(HandoverQueue::NAME),
            ];
            ends.map_or(Ok(()), |ends| sd_notify::notify_with_fds(&store, &ends))
        };
        let (cue, cued) = channel();
        let thread = std::thread::Builder::new().spawn(move || {
            if cued.recv().is_ok()
                && let Err(error) = notify()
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
