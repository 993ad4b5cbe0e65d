//! The unit that is sealed and written: its length as a big-endian `u32`, whole frames, and a tag.

use super::cipher::{Cipher, TAG_BYTES};
use super::frame::{Frame, MAX_FRAME_BYTES, MAX_SLICE};

pub const HEADER_BYTES: usize = 4;
/// Records are short so that a worker soon gets to other work, and they stay in its cache.
pub const SLICES_PER_RECORD: usize = 4;
pub const MAX_FRAMES_BYTES: usize = SLICES_PER_RECORD * (MAX_SLICE as usize + 4 * MAX_FRAME_BYTES);

pub struct Record {
    /// It never shrinks, so that room for a payload need not be cleared each time.
    bytes: Vec<u8>,
    len: usize,
    /// How much of it this daemon's guests have asked to send, as opposed to replies.
    pub own_bytes: usize,
}

impl Default for Record {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            len: HEADER_BYTES,
            own_bytes: 0,
        }
    }
}

impl Record {
    pub fn clear(&mut self) {
        (self.len, self.own_bytes) = (HEADER_BYTES, 0);
    }

    pub fn frames(&self) -> &[u8] {
        self.bytes.get(HEADER_BYTES..self.len).unwrap_or_default()
    }

    pub fn has_room_for(&self, payload: usize) -> bool {
        self.len - HEADER_BYTES + MAX_FRAME_BYTES + payload <= MAX_FRAMES_BYTES
    }

    /// Adds `frame` and a payload that `fill` writes, unless that fails. Returns the bytes added.
    #[inline]
    pub fn push<E>(
        &mut self,
        frame: &Frame,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<usize, E> {
        let payload = frame.payload_len();
        let needed = self.len + MAX_FRAME_BYTES + payload + TAG_BYTES;
        if self.bytes.len() < needed {
            let most = HEADER_BYTES + MAX_FRAMES_BYTES + TAG_BYTES;
            let len = needed.max(most.min(2 * self.bytes.len()));
            self.bytes.reserve_exact(len - self.bytes.len());
            self.bytes.resize(len, 0);
        }
        let room = &mut self.bytes[self.len..];
        let header = postcard::to_slice(frame, room)
            .expect("no frame is longer")
            .len();
        fill(&mut room[header..][..payload])?;
        self.len += header + payload;
        Ok(header + payload)
    }

    /// After this it takes no more frames.
    pub fn seal(&mut self, cipher: Option<&mut Cipher>) {
        if let Some(cipher) = cipher {
            self.len += TAG_BYTES;
            cipher.seal(&mut self.bytes[HEADER_BYTES..self.len]);
        }
        let body = (self.len - HEADER_BYTES) as u32;
        self.bytes[..HEADER_BYTES].copy_from_slice(&body.to_be_bytes());
    }

    pub fn sealed(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
