//! The lines that wait for standard error. Only the thread that writes them ever waits for it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

const MAX_WAITING_BYTES: usize = 256 << 10;

pub(super) struct LineQueue {
    state: Mutex<State>,
    filled: Condvar,
    drained: Condvar,
}

struct State {
    lines: VecDeque<Vec<u8>>,
    /// Of `lines`, and of the one that is being written.
    waiting_bytes: usize,
    lost: u64,
    /// The part of `lost` that the log has not mentioned yet.
    unreported: u64,
}

impl LineQueue {
    pub const fn new() -> Self {
        Self {
            state: Mutex::new(State {
                lines: VecDeque::new(),
                waiting_bytes: 0,
                lost: 0,
                unreported: 0,
            }),
            filled: Condvar::new(),
            drained: Condvar::new(),
        }
    }

    /// If too much is waiting, the oldest lines are lost, so that the last words get out.
    pub fn push(&self, line: Vec<u8>) {
        let mut state = self.state.lock();
        state.waiting_bytes += line.len();
        while state.waiting_bytes > MAX_WAITING_BYTES
            && let Some(oldest) = state.lines.pop_front()
        {
            state.waiting_bytes -= oldest.len();
            state.lost += 1;
            state.unreported += 1;
        }
        state.lines.push_back(line);
        self.filled.notify_one();
    }

    pub fn lost_lines(&self) -> u64 {
        self.state.lock().lost
    }

    /// Waits until all is written, or for `timeout`.
    pub fn await_drained(&self, timeout: Duration) {
        let state = &mut self.state.lock();
        (self.drained).wait_while_for(state, |state| state.waiting_bytes > 0, timeout);
    }

    pub fn write_for_ever(&self, mut output: impl Write) -> ! {
        loop {
            (self.filled).wait_while(&mut self.state.lock(), |state| state.lines.is_empty());
            self.write_waiting(&mut output);
        }
    }

    pub fn write_waiting(&self, output: &mut impl Write) {
        let mut state = self.state.lock();
        while let Some(line) = state.lines.pop_front() {
            let gap = std::mem::take(&mut state.unreported);
            let written = MutexGuard::unlocked(&mut state, || write_line(output, gap, &line));
            state.waiting_bytes -= line.len();
            if written.is_err() {
                state.lost += 1;
                state.unreported += gap + 1;
            }
        }
        self.drained.notify_all();
    }
}

fn write_line(output: &mut impl Write, gap: u64, line: &[u8]) -> io::Result<()> {
    if gap > 0 {
        let notice = format!("pvrdmad: {gap} log lines were lost; standard error took no more\n");
        output.write_all(notice.as_bytes())?;
    }
    output.write_all(line)
}

/// The logger writes each record in one call.
impl Write for &LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_find_no_room_or_cannot_be_written_are_counted() {
        let queue = LineQueue::new();
        let mut full: &mut [u8] = &mut [];
        queue.push(b"refused\n".into());
        queue.write_waiting(&mut full);
        for letter in b'a'..=b'f' {
            queue.push(vec![letter; MAX_WAITING_BYTES / 4]);
        }
        assert_eq!(queue.lost_lines(), 3);

        let mut output = Vec::new();
        queue.write_waiting(&mut output);
        output.dedup_by(|a, b| a == b && (b'c'..=b'f').contains(a));
        let expected = "pvrdmad: 3 log lines were lost; standard error took no more\ncdef";
        assert_eq!(String::from_utf8_lossy(&output), expected);
    }
}
