//! The bytes that a connection has read, on their way to becoming frames.

use std::io::{self, Read};
use std::ops::Range;

use super::cipher::{Cipher, TAG_BYTES};
use super::error::{Error, Result};
use super::record::{HEADER_BYTES, MAX_FRAMES_BYTES};

/// What a read asks for at least, so that it brings many short records at once.
const SHORT_READ: usize = 16 << 10;

#[derive(Default)]
pub struct Input {
    bytes: Vec<u8>,
    /// The frames of the current record that have not been handled.
    frames: Range<usize>,
    /// What has been read of the records after it.
    sealed: Range<usize>,
}

impl Input {
    /// The length of the next record with its header, once that has been read.
    fn next_len(&self) -> Result<Option<usize>> {
        let Some(&header) = self.bytes[self.sealed.clone()].first_chunk() else {
            return Ok(None);
        };
        match u32::from_be_bytes(header) as usize {
            body if body > MAX_FRAMES_BYTES + TAG_BYTES => {
                Err(Error::Violation("too long a record"))
            }
            body => Ok(Some(HEADER_BYTES + body)),
        }
    }

    /// Reads once, when [`Self::frames`] has none. Returns how much, and whether there may be more.
    pub fn read(&mut self, socket: &mut impl Read) -> Result<(usize, bool)> {
        // A read stops just after a long record, which leaves next to nothing to move to the front.
        let end = SHORT_READ.max(self.next_len()?.unwrap_or(0) + HEADER_BYTES);
        self.bytes.copy_within(self.sealed.clone(), 0);
        (self.frames, self.sealed) = (0..0, 0..self.sealed.len());
        if self.bytes.len() < end {
            self.bytes.reserve_exact(end - self.bytes.len());
            self.bytes.resize(end, 0);
        }
        match socket.read(&mut self.bytes[self.sealed.end..end]) {
            Ok(0) => Err(Error::Closed),
            Ok(count) => {
                self.sealed.end += count;
                Ok((count, self.sealed.end == end))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok((0, false)),
            Err(error) => Err(error.into()),
        }
    }

    /// Frames that wait to be handled, if a whole record has any.
    pub fn frames(&mut self, mut cipher: Option<&mut Cipher>) -> Result<Option<&[u8]>> {
        while self.frames.is_empty() {
            let Some(len) = self.next_len()?.filter(|&len| len <= self.sealed.len()) else {
                return Ok(None);
            };
            self.frames = self.sealed.start + HEADER_BYTES..self.sealed.start + len;
            self.sealed.start += len;
            if let Some(cipher) = &mut cipher {
                cipher.open(&mut self.bytes[self.frames.clone()])?;
                self.frames.end -= TAG_BYTES;
            }
        }
        Ok(Some(&self.bytes[self.frames.clone()]))
    }

    /// All but the last so many bytes of [`Self::frames`] have been handled.
    pub fn leave(&mut self, bytes: usize) {
        self.frames.start = self.frames.end - bytes;
    }

    /// Gives its memory back, unless that holds something.
    pub fn shrink(&mut self) {
        if self.frames.is_empty() && self.sealed.is_empty() {
            *self = Self::default();
        }
    }
}
