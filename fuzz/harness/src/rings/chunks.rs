//! A large region's list of chunks: one that is taken leads to the pages that the guest has named.

use anyhow::{Result, ensure};
use pvrdma_ring::abi::PAGE_SIZE;
use pvrdma_ring::abi::extension::CONTIGUOUS_CHUNK;
use pvrdma_ring::{CHUNK_PAGES, ChunkDirectory, ChunkList, GuestRam, Span};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use crate::input::Input;

const CHUNK_SIZE: u64 = CHUNK_PAGES * PAGE_SIZE;
const ROOT: u64 = 0;
const ENTRIES: u64 = PAGE_SIZE;
const TABLE: u64 = 2 * PAGE_SIZE;

pub fn run(input: &mut Input<'_>) -> Result<()> {
    let halves = [0, CHUNK_SIZE].map(|start| (GuestAddress(start), CHUNK_SIZE as usize));
    let ram = GuestRam::new(GuestMemoryMmap::from_ranges(&halves)?);
    let entry = |input: &mut Input<'_>| {
        let start = input.pick(&[0, CHUNK_SIZE / 2, CHUNK_SIZE]);
        input.pick(&[TABLE, start | CONTIGUOUS_CHUNK])
    };
    let step = input.pick(&[1, 2]) * PAGE_SIZE;
    let table = Vec::from_iter((0..CHUNK_PAGES).map(|index| index * step));
    ram.write(ROOT, &ENTRIES)?;
    ram.write(ENTRIES, &[entry(input); CHUNK_PAGES as usize])?;
    ram.write(TABLE, &table[..])?;
    for _ in 0..input.below(3) {
        let mut value = entry(input);
        input.spoil(&mut value);
        ram.write(
            input.pick(&[ENTRIES, TABLE]) + 8 * input.below(4) as u64,
            &value,
        )?;
    }

    // The longest takes more than one batch of tables.
    let pages = input.pick(&[1, 40, 600, 1500, 130 * CHUNK_PAGES]);
    let mut named = [ROOT, input.pick(&[0, 1, CHUNK_PAGES - 1]), pages];
    input.spoil(&mut named);
    let [root, lead, pages] = named;
    let Ok(directory) = ChunkDirectory::new(root, lead as u32, pages) else {
        return Ok(());
    };
    // The device's quota refuses more.
    if directory.pages() > 1 << 18 {
        return Ok(());
    }
    let mut list = ChunkList::new(directory);
    while let Some(first) = list.first_missing() {
        let read = || directory.read_batch(&ram, first);
        let Ok(batch) = read() else {
            return Ok(());
        };
        list.append(batch)?;
        if input.one_in(8) {
            ensure!(list.append(read()?).is_err(), "a batch was taken twice");
        }
    }

    for _ in 0..=input.below(8) {
        let offset = u64::from(input.any::<u32>()) % (pages * PAGE_SIZE);
        let len = 1 + u64::from(input.any::<u32>()) % (pages * PAGE_SIZE - offset);
        let span: Span<'_> = list.span_up_to(&ram, offset, len)?;
        ensure!((1..=len).contains(&(span.len() as u64)));
        let (start, last) = (ram.address_of(&span), span.len() as u64 - 1);
        ensure!(start == Some(look_up(&ram, directory, offset)?));
        ensure!(start.map(|it| it + last) == Some(look_up(&ram, directory, offset + last)?));
    }
    Ok(())
}

/// The address of the byte at `offset`, straight from the guest's lists.
fn look_up(ram: &GuestRam, directory: ChunkDirectory, offset: u64) -> Result<u64> {
    let lead = u64::from(directory.lead()) * PAGE_SIZE;
    let (chunk, within) = ((lead + offset) / CHUNK_SIZE, (lead + offset) % CHUNK_SIZE);
    let entries: u64 = ram.read(directory.root() + chunk / CHUNK_PAGES * 8)?;
    let entry: u64 = ram.read(entries + chunk % CHUNK_PAGES * 8)?;
    Ok(match entry & CONTIGUOUS_CHUNK {
        0 => ram.read::<u64>(entry + within / PAGE_SIZE * 8)? + within % PAGE_SIZE,
        _ => entry - CONTIGUOUS_CHUNK + within.min(offset),
    })
}
