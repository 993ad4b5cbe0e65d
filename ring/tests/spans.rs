//! Each access of a span, against a plain slice.
//!
//! The spans end where their heap blocks do, so that a sanitizer sees any step past the end. It
//! would see none within a mapping of guest RAM.

use std::sync::atomic::Ordering::Relaxed;

use pvrdma_ring::{Error, GuestRam, Span, SpanMut, StreamingStores};
use vm_memory::{GuestAddress, GuestMemoryMmap};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const COPIES: [fn(SpanMut<'_>, Span<'_>) -> usize; 4] = [
    |mut target, source| target.copy_from(source),
    |mut target, source| target.copy_piece(source),
    |mut target, source| target.copy_last_byte_last(source),
    |mut target, source| StreamingStores::default().copy(source, &mut target),
];

fn numbered(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

/// On both sides of each length at which a copy changes its method.
fn lengths() -> impl Iterator<Item = usize> {
    (0..10)
        .chain(1022..1156)
        .chain(16383..16450)
        .chain(65535..65539)
}

#[test]
fn a_copy_moves_as_much_as_both_ends_have() {
    for len in lengths() {
        for (source_len, target_len) in [(len, len), (len + 3, len), (len, len + 3)] {
            let source = numbered(source_len);
            let mut expected = source[..len].to_vec();
            expected.resize(target_len, 0);
            for copy in COPIES {
                let mut target = vec![0; target_len];
                assert_eq!(copy((&mut target[..]).into(), (&source[..]).into()), len);
                assert!(target == expected, "{source_len} into {target_len} bytes");
            }
        }
    }
}

#[test]
fn the_ends_of_a_copy_may_overlap() {
    let ram = GuestRam::new(GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 18)]).unwrap());
    for len in lengths() {
        for (from, to) in [(0, 1), (1, 0), (0, len / 2), (len / 2, 0), (0, len)] {
            let before = numbered(len + from + to);
            let mut expected = before.clone();
            expected.copy_within(from..from + len, to);
            for copy in COPIES {
                // Only guest RAM can be both ends of a copy.
                let mut bytes = vec![0; before.len()];
                ram.write(0, &before[..]).unwrap();
                let target = ram.span_mut(to as u64, len as u64).unwrap();
                assert_eq!(
                    copy(target, ram.span(from as u64, len as u64).unwrap()),
                    len
                );
                ram.span(0, 1 << 18)
                    .unwrap()
                    .read_payload(0, &mut bytes)
                    .unwrap();
                assert!(bytes == expected, "{len} bytes from {from} to {to}");
            }
        }
    }
}

fn check_reads_and_writes<T: FromBytes + IntoBytes + Immutable>() {
    let model = numbered(32);
    for offset in (0..40).chain([usize::MAX - 3, usize::MAX]) {
        let mut words = Box::new([0u64; 4]);
        words.as_mut_bytes().copy_from_slice(&model);
        let mut span = SpanMut::from(words.as_mut_bytes());
        let inside = model.get(offset..offset.saturating_add(size_of::<T>()));
        let value = span.read::<T>(offset);
        let value = value.as_ref().map(T::as_bytes).map_err(|&error| error);
        match inside {
            None => assert_eq!(value, Err(Error::OutOfBounds)),
            Some(bytes) if offset % 4 == 0 => assert_eq!(value, Ok(bytes)),
            Some(_) => assert!(matches!(value, Err(Error::Misaligned(_))), "{value:?}"),
        }

        let mut expected = model.clone();
        if inside.is_some() {
            expected[offset..][..size_of::<T>()].fill(0);
        }
        let written = span.write(offset, &T::new_zeroed());
        assert_eq!(written, inside.map(drop).ok_or(Error::OutOfBounds));
        assert_eq!(words.as_bytes(), expected);
    }
}

#[test]
fn a_value_must_lie_inside_and_a_read_be_aligned() {
    check_reads_and_writes::<u32>();
    check_reads_and_writes::<u64>();
    check_reads_and_writes::<[u32; 3]>();
    check_reads_and_writes::<[u64; 4]>();
}

#[test]
fn words_must_lie_inside_and_be_aligned() {
    let mut words = Box::new([7u64, 8, 9]);
    let mut span = SpanMut::from(words.as_mut_bytes());
    for offset in 0..40 {
        let fits = |size: usize| match offset % size {
            _ if offset + size > 24 => Err(Error::OutOfBounds),
            0 => Ok(()),
            _ => Err(Error::Misaligned(offset as u64)),
        };
        assert_eq!(span.word(offset).map(drop), fits(4));
        let found = span.double_word(offset).map(|word| word.load(Relaxed));
        assert_eq!(found, fits(8).map(|()| 7 + offset as u64 / 8));
    }
    let span = Span::from(words.as_bytes());
    let all = |span: Span<'_>| span.double_words().ok().map(Vec::from_iter);
    assert_eq!(all(span), Some(vec![7, 8, 9]));
    assert_eq!(all(span.part(8, 15).unwrap()), Some(vec![8]));
    assert_eq!(all(span.split_at(4).1), None);
}
