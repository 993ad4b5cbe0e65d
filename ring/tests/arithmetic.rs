//! Property tests of rings and page directories, against plain models.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use pvrdma_ring::abi::{Event, MAX_PAGES, PAGE_SIZE, QpSizes, RecvHeader};
use pvrdma_ring::guest::{table_count, write_directory};
use pvrdma_ring::{Consumer, Error, GuestRam, Layout, PageList, Producer, QpShape, Ring};
use vm_memory::{GuestAddress, GuestMemoryMmap};

const RAM_PAGES: u64 = 2048;
/// The stock receive ring's counters, in page 0.
const TAIL: u64 = 8;
const HEAD: u64 = 12;

fn ram() -> GuestRam {
    let ranges = [(GuestAddress(0), (RAM_PAGES * PAGE_SIZE) as usize)];
    GuestRam::new(GuestMemoryMmap::from_ranges(&ranges).unwrap())
}

/// A ring on pages that run backwards.
fn ring(layout: Layout, entries: u32, stride: u64) -> Ring<RecvHeader> {
    let pages: Vec<_> = (1..=16).rev().map(|page| page * PAGE_SIZE).collect();
    Ring::new(layout, 0, &pages, entries, stride).unwrap()
}

fn entry(wr_id: u64) -> RecvHeader {
    RecvHeader {
        wr_id,
        ..RecvHeader::default()
    }
}

/// Both ends, in the state in which `count` entries would have left them.
fn ends(
    ram: &GuestRam,
    ring: Ring<RecvHeader>,
    count: u32,
) -> (Producer<RecvHeader>, Consumer<RecvHeader>) {
    let lap_before = count.wrapping_sub(ring.entries());
    let mut producer = Producer::starting_at(ring.clone(), lap_before);
    for _ in 0..ring.entries() {
        producer.push(ram, entry(u64::MAX), &[]).unwrap();
    }
    let mut consumer = Consumer::starting_at(ring, count);
    consumer.retire(ram, 0).unwrap();
    (producer, consumer)
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Push,
    Take,
    Retire,
}

fn bursts() -> impl Strategy<Value = Vec<(Step, usize)>> {
    let step = prop_oneof![Just(Step::Push), Just(Step::Take), Just(Step::Retire)];
    prop::collection::vec((step, 1..40usize), 1..40)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0x0820),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_ring_is_a_bounded_queue_across_every_wrap(
        layout in prop_oneof![Just(Layout::Stock), Just(Layout::Stamped)],
        entries in (0..6u32).prop_map(|log| 1u32 << log),
        stride in (4..10u32).prop_map(|log| 1u64 << log),
        start in prop_oneof![Just(0), u32::MAX - 100..=u32::MAX, any::<u32>()],
        bursts in bursts(),
    ) {
        let ram = ram();
        let (mut producer, mut consumer) = ends(&ram, ring(layout, entries, stride), start);
        let (mut model, mut taken, mut next_id) = (VecDeque::new(), 0, 0);
        for step in bursts.into_iter().flat_map(|(step, count)| vec![step; count]) {
            match step {
                Step::Push if model.len() == entries as usize => {
                    prop_assert_eq!(producer.push(&ram, entry(next_id), &[]), Err(Error::Full));
                }
                Step::Push => {
                    producer.push(&ram, entry(next_id), &[])?;
                    model.push_back(next_id);
                    next_id += 1;
                }
                Step::Take => {
                    let id = consumer.peek(&ram)?.map(|slot| slot.read::<u64>(0)).transpose()?;
                    prop_assert_eq!(id, model.get(taken).copied());
                    if id.is_some() {
                        consumer.take();
                        taken += 1;
                    }
                }
                Step::Retire => {
                    consumer.retire(&ram, 1)?;
                    if taken > 0 {
                        model.pop_front();
                        taken -= 1;
                    }
                }
            }
            prop_assert_eq!(consumer.waiting(&ram)? as usize, model.len() - taken);
            prop_assert_eq!(producer.unconsumed(&ram)? as usize, model.len());
        }
        let outstanding = consumer.outstanding(&ram)?.map(|header| header.unwrap().wr_id);
        prop_assert_eq!(outstanding.collect::<VecDeque<_>>(), model);
    }

    #[test]
    fn a_stock_counter_is_accepted_only_within_one_lap(
        entries in (0..6u32).prop_map(|log| 1u32 << log),
        own in any::<u32>(),
        theirs in prop_oneof![0..80u32, any::<u32>()],
    ) {
        let ram = ram();
        let ring = ring(Layout::Stock, entries, 16);
        let modulus = 2 * entries;
        let distance = |from: u32, to: u32| {
            let distance = (to % modulus + modulus - from % modulus) % modulus;
            (theirs < modulus && distance <= entries).then_some(distance).ok_or(Error::Counter(theirs))
        };
        ram.word(TAIL)?.store(theirs, Relaxed);
        ram.word(HEAD)?.store(theirs, Relaxed);
        prop_assert_eq!(Consumer::starting_at(ring.clone(), own).waiting(&ram), distance(own, theirs));
        prop_assert_eq!(Producer::starting_at(ring, own).unconsumed(&ram), distance(theirs, own));
    }

    #[test]
    fn a_directory_maps_each_offset_to_its_page(
        runs in prop::collection::vec((16..RAM_PAGES - 300, 1..300u64), 1..6),
        at in any::<prop::sample::Index>(),
        len in 1..20 * PAGE_SIZE,
    ) {
        let ram = ram();
        let pages: Vec<_> = runs.iter().flat_map(|&(first, count)| first..first + count).map(|page| page * PAGE_SIZE).collect();
        let tables: Vec<_> = (1..=table_count(pages.len()) as u64).map(|page| page * PAGE_SIZE).collect();
        write_directory(&ram, 0, &tables, &pages)?;
        let list = PageList::read(&ram, 0, pages.len() as u64)?;
        prop_assert_eq!(list.addresses(), &pages[..]);

        let size = pages.len() as u64 * PAGE_SIZE;
        let physical = |offset: u64| pages[(offset / PAGE_SIZE) as usize] + offset % PAGE_SIZE;
        let offset = at.index(size as usize) as u64;
        let adjacent = (0..len.min(size - offset)).take_while(|n| physical(offset + n) == physical(offset) + n).count();
        let mut span: pvrdma_ring::SpanMut<'_> = list.span_up_to(&ram, offset, len)?;
        prop_assert_eq!(span.len(), adjacent);
        span.write(0, &0xa5u8)?;
        let mut byte = [0];
        ram.span(physical(offset), 1)?.read_payload(0, &mut byte)?;
        prop_assert_eq!(byte, [0xa5]);
        let beyond = list.span_up_to::<pvrdma_ring::Readable>(&ram, size, 1).err();
        prop_assert_eq!(beyond, Some(pvrdma_ring::Error::OutOfBounds));
    }

    #[test]
    fn no_sizes_give_a_ring_beyond_its_pages(
        wr in prop_oneof![(0..32u32).prop_map(|log| 1 << log), any::<u32>()],
        sge in prop_oneof![0..20u32, any::<u32>()],
        inline in prop_oneof![0..500u32, any::<u32>()],
        page_count in 0..10u64,
        send_chunks in 0..12usize,
    ) {
        let shape = QpShape(QpSizes {
            max_send_wr: wr,
            max_recv_wr: wr,
            max_send_sge: sge,
            max_recv_sge: sge,
            max_inline_data: inline,
        });
        let pages: Vec<_> = (0..page_count).map(|page| page * PAGE_SIZE).collect();
        let data = page_count.saturating_sub(1);
        if let Ok(ring) = shape.send_ring(Layout::Stamped, &pages, send_chunks) {
            prop_assert!(u64::from(ring.stride()) >= 80 + (16 * u64::from(sge)).max(inline.into()));
            prop_assert!(u64::from(wr) * u64::from(ring.stride()) <= data.min(send_chunks as u64) * PAGE_SIZE);
        }
        if let Ok(ring) = shape.recv_ring(Layout::Stamped, &pages, send_chunks) {
            prop_assert!(u64::from(wr) * u64::from(ring.stride()) <= (data - send_chunks as u64) * PAGE_SIZE);
        }
    }
}

#[test]
fn a_bad_directory_is_refused() {
    let ram = ram();
    let beyond = RAM_PAGES * PAGE_SIZE;
    let read = |page: u64, count| {
        write_directory(&ram, 0, &[PAGE_SIZE], &[page]).unwrap();
        PageList::read(&ram, 0, count).map(drop)
    };
    assert_eq!(read(beyond - PAGE_SIZE, 1), Ok(()));
    assert_eq!(read(beyond, 1), Err(Error::Unmapped(beyond)));
    assert_eq!(read(8, 1), Err(Error::Misaligned(8)));
    assert_eq!(read(0, 0), Err(Error::PageCount(0)));
    assert_eq!(read(0, MAX_PAGES + 1), Err(Error::PageCount(MAX_PAGES + 1)));
}

#[test]
fn the_stock_device_rings_wrap_within_their_first_data_page() {
    let pages = [0, 1, 2, 3].map(|page| page * PAGE_SIZE);
    assert_eq!(Ring::<Event>::for_device(&pages).unwrap().entries(), 512);
    assert_eq!(Ring::<u32>::for_device(&pages).unwrap().entries(), 1024);
}
