//! Data arrives whole, where it should and nowhere else.

use anyhow::Result;
use pvrdma_driver::abi::command::{Command, CreateMr, CreateMrResponse};
use pvrdma_driver::abi::{CqeFlags, CqeOpcode, Sge, Status};
use pvrdma_driver::{FULL_ACCESS, Payload, Qp, RecvWr, Remote, SendWr, pattern};

use super::operation::{IMMEDIATE, Operation};
use crate::end::{Area, End, PAGE, pair, pair_with, usual};

cases! {
    send_at_every_size,
    send_with_immediate_at_every_size,
    write_at_every_size,
    write_with_immediate_at_every_size,
    read_at_every_size,
    long_messages,
    compare_swap,
    fetch_add,
    atomics_from_both_ends_lose_no_update,
    no_sges_at_all,
    empty_rdma_checks_no_key,
    sixteen_sges,
    inline_data [Inline],
    unaligned_regions,
    queues_16384_deep,
    rings_wrap_around,
    region_of_one_gibibyte [HugeMr],
    largest_region_may_start_anywhere [Device, HugeMr],
    region_may_be_empty [Device],
    qp_connected_to_itself,
    two_qps_in_one_process,
}

/// Around the path MTU of 1024 and the page size, and over several pages.
const SIZES: [usize; 11] = [0, 1, 64, 1023, 1024, 1025, 4095, 4096, 4097, 8192, 20_001];
/// Offsets of the local and the remote bytes.
const OFFSETS: [(usize, usize); 3] = [(0, 0), (1, PAGE - 3), (PAGE - 1, 7)];

/// One end's QP and memory.
type Side<'a> = (&'a mut End, Qp, Area);

fn transfer(
    (a, qa, local): Side<'_>,
    (b, qb, remote): Side<'_>,
    operation: Operation,
    (here, there): (usize, usize),
    size: usize,
) -> Result<()> {
    let bytes = pattern((size + here) as u64, size);
    a.wipe(local)?;
    b.wipe(remote)?;
    match operation {
        Operation::Read => b.store(remote.address + there as u64, &bytes)?,
        _ => a.store(local.address + here as u64, &bytes)?,
    }
    // The id tells which transfer it was, should it fail.
    let id = (size * 10_000 + here) as u64;
    if let Some(opcode) = operation.arrives_as() {
        let room = match opcode {
            CqeOpcode::RECV => remote.sge(there, remote.len - there).into(),
            _ => Payload::EMPTY,
        };
        b.post_recvs(qb, &[RecvWr::new(room).id(!id)])?;
    }
    let request = operation.request(local.sge(here, size), remote.remote(there));
    let done = a.run(qa, request.id(id), Status::SUCCESS);
    assert_eq!(done.opcode, operation.completes_as());
    assert_eq!(done.qp_number, qa.number);
    if operation == Operation::Read {
        assert_eq!(done.byte_len as usize, size);
    }
    if let Some(opcode) = operation.arrives_as() {
        let arrived = b.succeeds(!id);
        assert_eq!((arrived.opcode, arrived.qp_number), (opcode, qb.number));
        assert_eq!(arrived.byte_len as usize, size);
        let flagged = arrived.wc_flags.contains(CqeFlags::IMMEDIATE);
        assert_eq!(flagged, operation.has_immediate());
        assert!(!flagged || arrived.immediate == IMMEDIATE);
    }
    a.expect_bytes(local, &[(here, &bytes)]);
    b.expect_bytes(remote, &[(there, &bytes)]);
    Ok(())
}

fn at_sizes(a: &mut End, b: &mut End, operation: Operation, sizes: &[usize]) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let room = sizes[sizes.len() - 1] + PAGE;
    let (local, remote) = (a.area(room)?, b.area(room)?);
    for &size in sizes {
        for offsets in OFFSETS {
            transfer((a, qa, local), (b, qb, remote), operation, offsets, size)?;
        }
    }
    b.expect_no_completion();
    Ok(())
}

fn send_at_every_size(a: &mut End, b: &mut End) -> Result<()> {
    at_sizes(a, b, Operation::Send, &SIZES)
}

fn send_with_immediate_at_every_size(a: &mut End, b: &mut End) -> Result<()> {
    at_sizes(a, b, Operation::SendWithImmediate, &SIZES)
}

fn write_at_every_size(a: &mut End, b: &mut End) -> Result<()> {
    at_sizes(a, b, Operation::Write, &SIZES)
}

fn write_with_immediate_at_every_size(a: &mut End, b: &mut End) -> Result<()> {
    at_sizes(a, b, Operation::WriteWithImmediate, &SIZES)
}

fn read_at_every_size(a: &mut End, b: &mut End) -> Result<()> {
    at_sizes(a, b, Operation::Read, &SIZES)
}

/// Long enough to be copied in several slices.
fn long_messages(a: &mut End, b: &mut End) -> Result<()> {
    use Operation::*;
    [Send, WriteWithImmediate, Read]
        .into_iter()
        .try_for_each(|operation| at_sizes(a, b, operation, &[(1 << 20) + 1]))
}

/// Runs atomics on a word that starts as `first`. Each comes with the value that it leaves.
fn atomics(
    a: &mut End,
    b: &mut End,
    opcode: CqeOpcode,
    first: u64,
    steps: impl Fn(Sge, Remote) -> [(SendWr<'static>, u64); 2],
) -> Result<()> {
    let (qa, _) = pair(a, b)?;
    let (result, target) = (a.area(2 * PAGE)?, b.area(2 * PAGE)?);
    // The word ends a page, and the result straddles two.
    let (word_at, result_at) = (PAGE - 8, PAGE - 3);
    let mut value = first;
    b.store(target.address + word_at as u64, &value.to_le_bytes())?;
    for (request, after) in steps(result.sge(result_at, 8), target.remote(word_at)) {
        let done = a.run(qa, request, Status::SUCCESS);
        assert_eq!((done.opcode, done.byte_len), (opcode, 8));
        a.expect_bytes(result, &[(result_at, &value.to_le_bytes())]);
        b.expect_bytes(target, &[(word_at, &after.to_le_bytes())]);
        value = after;
    }
    Ok(())
}

fn compare_swap(a: &mut End, b: &mut End) -> Result<()> {
    let (old, new) = (0x0102_0304_0506_0708, 0xf1f2_f3f4_f5f6_f7f8);
    atomics(a, b, CqeOpcode::COMPARE_SWAP, old, |result, word| {
        [
            (SendWr::compare_swap(result, word, old ^ 1 << 63, new), old),
            (SendWr::compare_swap(result, word, old, new), new),
        ]
    })
}

fn fetch_add(a: &mut End, b: &mut End) -> Result<()> {
    atomics(a, b, CqeOpcode::FETCH_ADD, 0xffff_ffff, |result, word| {
        [
            (SendWr::fetch_add(result, word, 2), 0x1_0000_0001),
            (SendWr::fetch_add(result, word, u64::MAX), 0x1_0000_0000),
        ]
    })
}

fn atomics_from_both_ends_lose_no_update(a: &mut End, b: &mut End) -> Result<()> {
    const EACH: usize = 512;
    let (far, _) = pair_with(a, b, |config| config.depth(EACH as u32), usual)?;
    let near = b.qp(|config| config.depth(EACH as u32))?;
    b.connect(near, b.route(b.address(), near))?;
    let (counter, far_results, near_results) = (b.area(8)?, a.area(8 * EACH)?, b.area(8 * EACH)?);
    b.store(counter.address, &[0; 8])?;
    for index in 0..EACH {
        let add =
            |results: Area| SendWr::fetch_add(results.sge(8 * index, 8), counter.remote(0), 1);
        a.post(far, add(far_results))?;
        b.post(near, add(near_results))?;
    }
    let mut seen = Vec::new();
    for (end, results) in [(a, far_results), (b, near_results)] {
        for _ in 0..EACH {
            end.succeeds(0);
        }
        let bytes = end.bytes(results.address, results.len);
        seen.extend(
            bytes
                .as_chunks()
                .0
                .iter()
                .map(|&word| u64::from_le_bytes(word)),
        );
    }
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..2 * EACH as u64));
    Ok(())
}

fn no_sges_at_all(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    b.post_recvs(qb, &[RecvWr::new(Payload::EMPTY).id(1)])?;
    a.run(qa, SendWr::send(Payload::EMPTY), Status::SUCCESS);
    assert_eq!(b.succeeds(1).byte_len, 0);
    Ok(())
}

fn empty_rdma_checks_no_key(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, _) = pair(a, b)?;
    let nowhere = Remote {
        address: 1,
        rkey: 0xdead_beef,
    };
    a.run(qa, SendWr::write(Payload::EMPTY, nowhere), Status::SUCCESS);
    a.run(qa, SendWr::read(Payload::EMPTY, nowhere), Status::SUCCESS);
    Ok(())
}

/// Sixteen pieces of an area, last first, with gaps between them.
struct Pieces {
    area: Area,
    sges: Vec<Sge>,
}

impl Pieces {
    fn new(end: &mut End, lengths: impl Iterator<Item = usize>) -> Result<Self> {
        const SPACING: usize = 5003;
        let area = end.area(16 * SPACING)?;
        let places = (0..16).rev().zip(lengths);
        let sges = places.map(|(slot, len)| area.sge(slot * SPACING, len));
        let sges = sges.collect();
        Ok(Self { area, sges })
    }

    /// The offset of each piece, with its share of `message`.
    fn share_out<'a>(&self, mut message: &'a [u8]) -> Vec<(usize, &'a [u8])> {
        let share = |sge: &Sge| {
            let bytes = message.split_off(..sge.length as usize).expect("it fits");
            ((sge.addr - self.area.address) as usize, bytes)
        };
        self.sges.iter().map(share).collect()
    }
}

fn sixteen_sges(a: &mut End, b: &mut End) -> Result<()> {
    let lengths = [
        1, 4097, 2, 1024, 7, 4096, 300, 1, 63, 64, 65, 5000, 9, 1023, 11, 2,
    ];
    let message = pattern(1, lengths.iter().sum());
    let (qa, qb) = pair_with(a, b, |config| config.sges(16), usual)?;
    let gathered = Pieces::new(a, lengths.into_iter())?;
    let scattered = Pieces::new(b, lengths.into_iter().rev())?;
    for (offset, bytes) in gathered.share_out(&message) {
        a.store(gathered.area.address + offset as u64, bytes)?;
    }
    let list = &gathered.sges[..];

    b.post_recvs(qb, &[RecvWr::new(&scattered.sges[..])])?;
    a.run(qa, SendWr::send(list), Status::SUCCESS);
    assert_eq!(b.succeeds(0).byte_len as usize, message.len());
    b.expect_bytes(scattered.area, &scattered.share_out(&message));

    let whole = b.area(message.len())?;
    a.run(qa, SendWr::write(list, whole.remote(0)), Status::SUCCESS);
    b.expect_bytes(whole, &[(0, &message)]);

    a.wipe(gathered.area)?;
    a.run(qa, SendWr::read(list, whole.remote(0)), Status::SUCCESS);
    a.expect_bytes(gathered.area, &gathered.share_out(&message));
    Ok(())
}

fn inline_data(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair_with(a, b, |config| config.inline(128), usual)?;
    let into = b.area(2 * PAGE)?;
    for size in [0, 1, 15, 16, 17, 48, 49, 127, 128] {
        let (sent, written) = (pattern(1, size), pattern(2, size));
        b.wipe(into)?;
        let write = SendWr::write(Payload::Inline(&written), into.remote(PAGE - 5));
        a.post_sends(
            qa,
            &[write.unsignalled(), SendWr::send(Payload::Inline(&sent))],
        )?;
        b.receive(qb, into, 1)?;
        a.succeeds(0);
        assert_eq!(b.succeeds(1).byte_len as usize, size);
        b.expect_bytes(into, &[(0, &sent), (PAGE - 5, &written)]);
    }
    Ok(())
}

/// Regions whose misalignment adds a page, used from their first byte to their last.
fn unaligned_regions(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    for (skew, len) in [(1, PAGE), (PAGE - 1, 2), (PAGE - 1, 1), (100, 3 * PAGE)] {
        let local = a.area_in(a.pd, skew, len, FULL_ACCESS)?;
        let remote = b.area_in(b.pd, PAGE - skew, len, FULL_ACCESS)?;
        for operation in [Operation::Send, Operation::Write, Operation::Read] {
            transfer((a, qa, local), (b, qb, remote), operation, (0, 0), len)?;
        }
    }
    Ok(())
}

/// Fills both queues with one-word messages, `rounds` times over.
fn fill_queues(a: &mut End, b: &mut End, depth: usize, rounds: usize) -> Result<()> {
    (a.cq, b.cq) = (a.create_cq(depth as u32)?, b.create_cq(depth as u32)?);
    let (qa, qb) = pair_with(a, b, |config| config.depth(depth as u32), usual)?;
    let total = depth * rounds;
    let ((from, bytes), into) = (a.source(4 * total)?, b.area(4 * total)?);
    for first in (0..total).step_by(depth) {
        let round = first..first + depth;
        let send = |n| SendWr::send(from.sge(4 * n, 4)).id(n as u64);
        let receive = |n| RecvWr::new(into.sge(4 * n, 4)).id(n as u64);
        b.post_recvs(qb, &round.clone().map(receive).collect::<Vec<_>>())?;
        a.post_sends(qa, &round.clone().map(send).collect::<Vec<_>>())?;
        for n in round {
            a.succeeds(n as u64);
            b.succeeds(n as u64);
        }
    }
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

fn queues_16384_deep(a: &mut End, b: &mut End) -> Result<()> {
    fill_queues(a, b, 16384, 1)
}

/// Also shows that a slot is free by the time that its completion is seen.
fn rings_wrap_around(a: &mut End, b: &mut End) -> Result<()> {
    fill_queues(a, b, 1, 40)?;
    fill_queues(a, b, 8, 40)
}

fn region_of_one_gibibyte(a: &mut End, b: &mut End) -> Result<()> {
    const SIZE: usize = 1 << 30;
    let (qa, _) = pair(a, b)?;
    let (pd, address) = (b.pd, b.alloc(SIZE)?);
    let huge = b.register(pd, address, SIZE, FULL_ACCESS)?;
    let ((from, bytes), back) = (a.source(2 * PAGE)?, a.area(2 * PAGE)?);
    // The middle places lie across two of the page directory's tables.
    for offset in [0, (2 << 20) - 100, SIZE / 2 - 1, SIZE - from.len] {
        let place = huge.remote(offset);
        a.run(
            qa,
            SendWr::write(from.sge(0, from.len), place),
            Status::SUCCESS,
        );
        assert!(b.bytes(place.address, from.len) == bytes, "at {offset}");
        a.wipe(back)?;
        a.run(
            qa,
            SendWr::read(back.sge(0, back.len), place),
            Status::SUCCESS,
        );
        a.expect_bytes(back, &[(0, &bytes)]);
    }
    let beyond = SendWr::write(from.sge(0, 2), huge.remote(SIZE - 1));
    a.run(qa, beyond, Status::REMOTE_ACCESS);
    Ok(())
}

fn largest_region_may_start_anywhere(a: &mut End, b: &mut End) -> Result<()> {
    // Those beyond one page directory have cases of their own.
    let size = (b.guest().device().capabilities.max_mr_size).min(1 << 30) as usize;
    let ((qa, _), (from, bytes)) = (pair(a, b)?, a.source(8)?);
    let (pd, address) = (b.pd, b.alloc(size + PAGE)?);
    for skew in [16, PAGE as u64 - 1] {
        let largest = b.register(pd, address + skew, size, FULL_ACCESS)?;
        let end = largest.remote(size - 8);
        a.run(qa, SendWr::write(from.sge(0, 8), end), Status::SUCCESS);
        assert_eq!(b.bytes(end.address, 8), bytes);
    }
    Ok(())
}

fn region_may_be_empty(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, _), (from, _), area, pd) = (pair(a, b)?, a.source(8)?, b.area(32)?, b.pd);
    let request = CreateMr {
        start: area.address + 16,
        pd_handle: pd.handle,
        access_flags: FULL_ACCESS,
        ..CreateMr::default()
    };
    let CreateMrResponse { rkey, .. } = b.guest().command(Command::CREATE_MR, &request)?;
    let empty = pvrdma_driver::Mr { rkey, ..area.mr }.remote(16);
    a.run(qa, SendWr::write(from.sge(0, 0), empty), Status::SUCCESS);
    a.run(
        qa,
        SendWr::write(from.sge(0, 1), empty),
        Status::REMOTE_ACCESS,
    );
    b.expect_untouched(area);
    Ok(())
}

fn within_one_process(end: &mut End, requester: Qp, responder: Qp) -> Result<()> {
    const SIZE: usize = PAGE + 1;
    let ((from, bytes), into) = (end.source(SIZE)?, end.area(3 * SIZE)?);
    end.receive(responder, into, 1)?;
    let requests = [
        SendWr::send(from.sge(0, SIZE)).id(2),
        SendWr::write(from.sge(0, SIZE), into.remote(SIZE)).id(3),
        SendWr::read(into.sge(2 * SIZE, SIZE), from.remote(0)).id(4),
    ];
    end.post_sends(requester, &requests)?;
    end.expect_all(&[1, 2, 3, 4].map(|id| (id, Status::SUCCESS)));
    end.expect_bytes(into, &[(0, &bytes), (SIZE, &bytes), (2 * SIZE, &bytes)]);
    Ok(())
}

fn qp_connected_to_itself(a: &mut End, _: &mut End) -> Result<()> {
    let qp = a.qp(usual)?;
    a.connect(qp, a.route(a.address(), qp))?;
    within_one_process(a, qp, qp)
}

fn two_qps_in_one_process(a: &mut End, _: &mut End) -> Result<()> {
    let (first, second) = (a.qp(usual)?, a.qp(usual)?);
    a.connect(first, a.route(a.address(), second))?;
    a.connect(second, a.route(a.address(), first))?;
    within_one_process(a, first, second)?;
    within_one_process(a, second, first)
}
