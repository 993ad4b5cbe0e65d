//! One direction's AES-256-GCM, with the nonces and the change of keys that Noise specifies.
//!
//! `snow` makes the keys. It would also seal, but not in place, and no more than 64 KiB at once.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use super::error::{Error, Result};

pub const TAG_BYTES: usize = 16;
/// Well within what one key of AES-GCM may protect.
const BYTES_PER_KEY: u64 = 64 << 30;

pub struct Cipher {
    key: LessSafeKey,
    next_nonce: u64,
    bytes_left: u64,
}

fn expand(key: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has the cipher's length"))
}

fn nonce(number: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

impl Cipher {
    pub fn new(key: &[u8; 32]) -> Self {
        Self {
            key: expand(key),
            next_nonce: 0,
            bytes_left: BYTES_PER_KEY,
        }
    }

    /// Encrypts all but the last [`TAG_BYTES`] of `body`, which become the tag.
    pub fn seal(&mut self, body: &mut [u8]) {
        let nonce = self.nonce_for(body.len());
        let (plain, room) = body.split_at_mut(body.len() - TAG_BYTES);
        let tag = self
            .key
            .seal_in_place_separate_tag(nonce, Aad::empty(), plain);
        room.copy_from_slice(tag.expect("a record is short enough").as_ref());
    }

    /// Undoes [`Self::seal`].
    pub fn open(&mut self, body: &mut [u8]) -> Result<()> {
        let nonce = self.nonce_for(body.len());
        let opened = self.key.open_in_place(nonce, Aad::empty(), body);
        opened.map(drop).or(Err(Error::Forged))
    }

    /// Both ends count the same bytes, and so change keys at the same record.
    fn nonce_for(&mut self, bytes: usize) -> Nonce {
        if self.bytes_left < bytes as u64 {
            let mut next = [0; 32];
            let _ = (self.key).seal_in_place_separate_tag(nonce(u64::MAX), Aad::empty(), &mut next);
            (self.key, self.bytes_left) = (expand(&next), BYTES_PER_KEY);
        }
        self.bytes_left -= bytes as u64;
        self.next_nonce += 1;
        nonce(self.next_nonce - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed(cipher: &mut Cipher) -> [u8; 48] {
        let mut body = [7; 48];
        cipher.seal(&mut body);
        body
    }

    #[test]
    fn a_record_opens_once_in_its_place_and_unchanged() {
        let mut sender = Cipher::new(&[1; 32]);
        let [first, second] = [(); 2].map(|()| sealed(&mut sender));
        assert!(!first.windows(4).any(|bytes| bytes == [7; 4]));
        let opens = |records: &[[u8; 48]]| {
            let mut receiver = Cipher::new(&[1; 32]);
            let mut open =
                |mut body: [u8; 48]| receiver.open(&mut body).is_ok() && body[..32] == [7; 32];
            records.iter().all(|&body| open(body))
        };
        assert!(opens(&[first, second]));
        assert!(!opens(&[second]) && !opens(&[first, first]));
        for index in 0..first.len() {
            let mut changed = first;
            changed[index] ^= 1;
            assert!(!opens(&[changed]));
        }
    }

    #[test]
    fn both_ends_change_keys_at_the_same_record() {
        let worn = || Cipher {
            bytes_left: 100,
            ..Cipher::new(&[1; 32])
        };
        let (mut sender, mut receiver, mut fresh) = (worn(), worn(), Cipher::new(&[1; 32]));
        let has_first_key = [(); 4].map(|()| {
            let mut body = sealed(&mut sender);
            let has_first_key = body == sealed(&mut fresh);
            receiver.open(&mut body).unwrap();
            has_first_key
        });
        assert_eq!(has_first_key, [true, true, false, false]);
    }
}
