//! One client of the control socket, for which the daemon never waits.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use event_manager::{EventSet, Events};

const MAX_REQUEST_BYTES: u64 = 64 << 10;

pub(super) struct Connection {
    socket: UnixStream,
    phase: Phase,
    /// When the client last sent or took something.
    pub last_active: Instant,
}

enum Phase {
    Reading(Vec<u8>),
    Writing { answer: Vec<u8>, sent: usize },
}

impl Connection {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            phase: Phase::Reading(Vec::new()),
            last_active: Instant::now(),
        })
    }

    /// Edge-triggered, so that the same events serve while it reads and while it writes.
    pub fn events(&self) -> Events {
        Events::new(
            &self.socket,
            EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED,
        )
    }

    /// Does what it can without waiting, and has `answer` carry out a whole request. Returns
    /// whether there is more to do.
    pub fn advance(&mut self, answer: impl FnOnce(&[u8]) -> io::Result<Vec<u8>>) -> bool {
        let outcome = self.exchange(answer);
        self.last_active = Instant::now();
        match outcome {
            Ok(()) => false,
            Err(error) if error.kind() == ErrorKind::WouldBlock => true,
            Err(error) => {
                log::debug!("a control client went unanswered: {error}");
                false
            }
        }
    }

    fn exchange(&mut self, answer: impl FnOnce(&[u8]) -> io::Result<Vec<u8>>) -> io::Result<()> {
        let mut socket = &self.socket;
        if let Phase::Reading(request) = &mut self.phase {
            let room = MAX_REQUEST_BYTES - request.len() as u64;
            let read = socket.take(room).read_to_end(request);
            let line = match request.iter().position(|&byte| byte == b'\n') {
                Some(end) => &request[..end],
                None => read.map(|_| &request[..])?,
            };
            // This write fails if the client has given up. Otherwise it tells the client that the
            // request will be carried out.
            socket.write_all(b" ")?;
            let answer = answer(line)?;
            self.phase = Phase::Writing { answer, sent: 0 };
        }
        while let Phase::Writing { answer, sent } = &mut self.phase
            && *sent < answer.len()
        {
            *sent += socket.write(&answer[*sent..])?;
        }
        Ok(())
    }
}
