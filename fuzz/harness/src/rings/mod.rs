//! Page directories and both ends of a ring, over RAM whose words change at any time.

mod chunks;
mod copies;

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use pvrdma_ring::abi::{Cqe, PAGE_SIZE, RecvHeader, SendHeader};
use pvrdma_ring::{Consumer, Entry, GuestRam, Layout, PageList, Producer, Ring};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use crate::input::Input;
use crate::stage::PAGE;

/// Two regions that touch, and others apart. Among more than four, one is found by another way.
const REGIONS: [(GuestAddress, usize); 5] = [
    (GuestAddress(0), 4 * PAGE),
    (GuestAddress(4 * PAGE_SIZE), 2 * PAGE),
    (GuestAddress(7 * PAGE_SIZE), 2 * PAGE),
    (GuestAddress(1 << 32), PAGE),
    (GuestAddress(1 << 40), PAGE),
];
const PAGES: usize = 10;

fn page(input: &mut Input<'_>) -> u64 {
    let mut address = input.below(PAGES) as u64 * PAGE_SIZE;
    input.spoil(&mut address);
    address
}

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    match input.below(16) {
        1 | 2 => return chunks::run(input),
        3 => return copies::run(input),
        _ => {}
    }
    let regions = &REGIONS[..3 + bytes.len() % 3];
    let ram = GuestRam::new(GuestMemoryMmap::from_ranges(regions)?);
    for _ in 0..input.below(16) {
        let entry = page(input).wrapping_add(8 * input.below(4) as u64);
        let _ = ram.write(entry, &page(input));
    }
    let mut count = input.pick(&[2, 3, 4, 513]);
    input.spoil(&mut count);
    let Ok(list) = PageList::read(&ram, page(input), count) else {
        return Ok(());
    };
    ensure!(list.addresses().len() as u64 == count);
    for &address in list.addresses() {
        ensure!(address % PAGE_SIZE == 0 && ram.span(address, PAGE_SIZE).is_ok());
    }
    for &address in list.addresses().iter().take(4) {
        let (mapping, offset) = ram.mapping_of(address)?;
        ensure!(offset + PAGE_SIZE <= mapping.size() as u64);
    }
    let (offset, len) = (input.any::<u16>().into(), input.any());
    if let Ok(span) = list.span_up_to::<pvrdma_ring::Readable>(&ram, offset, len) {
        ensure!(span.len() as u64 <= len.min(count * PAGE_SIZE - offset));
    }
    match input.below(3) {
        0 => use_ring::<SendHeader>(input, &ram, list.addresses()),
        1 => use_ring::<RecvHeader>(input, &ram, list.addresses()),
        _ => use_ring::<Cqe>(input, &ram, list.addresses()),
    }
}

fn use_ring<T: Entry>(input: &mut Input<'_>, ram: &GuestRam, pages: &[u64]) -> Result<()> {
    let mut shape = [1u32 << input.below(7), 128];
    input.spoil(&mut shape);
    let ([entries, stride], layout) = (shape, input.pick(&[Layout::Stamped, Layout::Stock]));
    let Ok(ring) = Ring::<T>::new(layout, pages[0], &pages[1..], entries, stride.into()) else {
        return Ok(());
    };
    let others = || {
        let unlisted = (0..PAGES as u64)
            .map(|n| n * PAGE_SIZE)
            .filter(|page| !pages.contains(page));
        Vec::from_iter(unlisted.map(|page| ram.read::<[u64; PAGE / 8]>(page)))
    };
    let (before, start) = (others(), input.pick(&[0, u32::MAX - 2]));
    let mut producer = Producer::starting_at(ring.clone(), start);
    let mut consumer = Consumer::starting_at(ring, start);
    while !input.is_empty() {
        match input.below(8) {
            0 | 1 => {
                let len = input.below(64);
                let _ = producer.push(ram, T::new_zeroed(), input.bytes(len));
            }
            2 | 3 => {
                if let Ok(Some(slot)) = consumer.peek(ram) {
                    ensure!(slot.len() == stride as usize);
                    consumer.take();
                }
            }
            4 => consumer.retire(ram, input.instead_of(1))?,
            5 if input.one_in(4) => consumer.discard(ram)?,
            5 => ensure!(consumer.outstanding(ram).map_or(0, Iterator::count) <= entries as usize),
            _ => {
                let word = ram.word(input.pick(pages) + 4 * input.below(128) as u64)?;
                let old = word.load(Relaxed);
                word.store(input.instead_of(old), Relaxed);
            }
        }
        ensure!(consumer.in_flight() <= entries);
        ensure!(producer.unconsumed(ram).unwrap_or(0) <= entries);
    }
    ensure!(others() == before, "a page outside the ring has changed");
    Ok(())
}
