//! A queue that moves to another ring while its entry numbers wrap around.

use pvrdma_ring::abi::{PAGE_SIZE, RecvHeader};
use pvrdma_ring::guest::{copy_entries, prepare_successor};
use pvrdma_ring::{Consumer, Error, GuestRam, Layout, Producer, Ring};
use vm_memory::{GuestAddress, GuestMemoryMmap};

#[test]
fn no_entry_appears_or_goes_missing() -> Result<(), Error> {
    let heads = (0..20).map(|before| 3u32.wrapping_sub(before));
    for (head, entries) in heads.flat_map(|head| [1, 2, 16].map(|entries| (head, entries))) {
        for waiting in 0..=entries.min(4) {
            let ranges = [(GuestAddress(0), 3 * PAGE_SIZE as usize)];
            let ram = GuestRam::new(GuestMemoryMmap::from_ranges(&ranges).unwrap());
            let ring =
                |page, entries| Ring::new(Layout::Stamped, 0, &[page * PAGE_SIZE], entries, 16);
            let (old, new) = (ring(1, 4)?, ring(2, entries)?);
            let mut producer = Producer::starting_at(old.clone(), head);
            let mut consumer = Consumer::starting_at(old.clone(), head);
            consumer.retire(&ram, 0)?;
            let entry = |id: u32| RecvHeader {
                wr_id: id.into(),
                ..Default::default()
            };
            (0..waiting).try_for_each(|id| producer.push(&ram, entry(id), &[]))?;

            prepare_successor(&ram, &new, head)?;
            copy_entries(&ram, &old, &new, head, waiting)?;
            producer.move_to(new.clone(), waiting);
            consumer.move_to(new);
            for ahead in 0..entries {
                assert_eq!(consumer.is_published(&ram, ahead), ahead < waiting);
            }
            (waiting..entries).try_for_each(|id| producer.push(&ram, entry(id), &[]))?;
            assert_eq!(producer.push(&ram, entry(0), &[]), Err(Error::Full));
            let ids = consumer
                .outstanding(&ram)?
                .map(|found| found.unwrap().wr_id);
            assert!(ids.eq(0..entries.into()));
        }
    }
    Ok(())
}
