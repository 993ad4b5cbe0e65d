//! What only a guest's kernel may use: QP1, the DMA MR, fast registration and invalidation.

use anyhow::Result;
use pvrdma_driver::abi::command::NO_VLAN;
use pvrdma_driver::abi::{
    Access, CqeFlags, CqeOpcode, EventType, FastRegisterOperands, GRH_SIZE, GSI_QKEY, GSI_QPN, Gid,
    Opcode, PORT, QpType, Sge, Status,
};
use pvrdma_driver::{
    Context, FULL_ACCESS, FastMr, Layout, Mr, Payload, Qp, QpConfig, RecvWr, SendWr,
};

use super::datagrams::expect_datagram;
use crate::end::{Area, End, PAGE, pair};
use crate::expect_errno;
use crate::news::spread_news;

cases! {
    qp1_carries_management_datagrams [Device, Gsi],
    qp1_carries_them_over_ipv6 [Device, Gsi],
    qp1_reaches_its_own_address [Device, Gsi],
    qp1_datagram_waits_for_a_receive_and_its_sender_does_not [Device, Gsi],
    qp1_names_the_vlan_of_a_datagram [Device, Gsi, OwnDriver],
    qp1_loses_none_of_a_burst [Device, Gsi],
    qp1_exists_once_and_only_for_the_kernel [Device, Gsi],
    dma_mr_uses_physical_addresses [Device, DmaMr],
    dma_mr_ends_where_ram_ends [Device, DmaMr],
    dma_mr_is_closed_to_peers [Device, DmaMr],
    process_cannot_use_a_dma_mr [Device, DmaMr],
    fast_registration_maps_pages_again_and_again [Device, FastRegistration],
    fast_mr_is_closed_until_registered [Device, FastRegistration],
    fast_registration_keeps_to_its_limits [Device, FastRegistration],
    valid_fast_mr_cannot_be_registered_again [Device, FastRegistration],
    local_invalidate_closes_the_region [Device, FastRegistration],
    send_with_invalidate_closes_the_region [Device, FastRegistration],
    process_answers_a_kernel_with_an_invalidation [Device, FastRegistration],
    ordinary_region_cannot_be_invalidated [Device, FastRegistration],
    process_cannot_register_fast_or_invalidate [Device, FastRegistration],
}

const MAD_SIZE: usize = 256;

fn enter_kernels(a: &mut End, b: &mut End) -> Result<()> {
    a.enter(Context::KERNEL)?;
    b.enter(Context::KERNEL)
}

/// An SGE under a new DMA MR, for bytes within one page of `area`.
fn physical(end: &mut End, area: Area, offset: usize, len: usize) -> Result<Sge> {
    let pd = end.pd;
    let dma = end.guest().create_dma_mr(pd, Access::LOCAL_WRITE)?;
    let (buffer, start) = end.inner().locate(area.address)?;
    Ok(dma.sge(buffer.physical(start + offset) as usize, len))
}

/// QP1 as the kernel sets it up, with a message to send and room for one to arrive.
struct Manager {
    qp: Qp,
    message: Vec<u8>,
    halves: [Sge; 2],
    inbox: Area,
    room: Sge,
}

impl Manager {
    fn new(end: &mut End) -> Result<Self> {
        Self::with(end, |config| QpConfig {
            signal_all: true,
            ..config
        })
    }

    fn with(end: &mut End, adjust: impl Fn(QpConfig) -> QpConfig) -> Result<Self> {
        end.enter(Context::KERNEL)?;
        let mut config = adjust(QpConfig::new(QpType::GSI, end.cq));
        config.sizes.max_send_sge = 2;
        let qp = end.datagram_qp(config, GSI_QKEY)?;
        assert_eq!(qp.number, GSI_QPN);
        let ((outbox, message), inbox) = (end.source(MAD_SIZE)?, end.area(GRH_SIZE + MAD_SIZE)?);
        let header = physical(end, outbox, 0, 24)?;
        Ok(Self {
            qp,
            message,
            halves: [header, physical(end, outbox, 24, MAD_SIZE - 24)?],
            inbox,
            room: physical(end, inbox, 0, inbox.len)?,
        })
    }

    fn listen(&self, end: &mut End) -> Result<()> {
        end.post_recvs(self.qp, &[RecvWr::new(self.room).id(1)])
    }

    fn send(&self, end: &mut End, gid_index: u8, to: Gid) -> Result<()> {
        let mut address = end.address_handle(to);
        address.gid_index = gid_index;
        let send = SendWr::send(&self.halves[..]).to(address, GSI_QPN, GSI_QKEY);
        end.post(self.qp, send.unsignalled())
    }

    #[track_caller]
    fn expect(&self, end: &mut End, route: [Gid; 2], sender: &Self) {
        let cqe = end.succeeds(1);
        assert_eq!(
            (cqe.src_qp, cqe.pkey_index, cqe.port_num),
            (GSI_QPN, 0, PORT)
        );
        expect_datagram(end, self.inbox, cqe, route, &sender.message);
    }
}

fn request_and_reply(
    a: &mut End,
    b: &mut End,
    gid_index: u8,
    [here, there]: [Gid; 2],
) -> Result<()> {
    let (client, server) = (Manager::new(a)?, Manager::new(b)?);
    client.listen(a)?;
    server.listen(b)?;
    client.send(a, gid_index, there)?;
    a.succeeds(0);
    server.expect(b, [here, there], &client);
    server.send(b, gid_index, here)?;
    b.succeeds(0);
    client.expect(a, [there, here], &server);
    Ok(())
}

fn qp1_carries_management_datagrams(a: &mut End, b: &mut End) -> Result<()> {
    request_and_reply(a, b, 0, [a.address(), b.address()])
}

fn qp1_carries_them_over_ipv6(a: &mut End, b: &mut End) -> Result<()> {
    let gids = [a.spare_address(1), b.spare_address(1)];
    a.guest().bind_gid(1, gids[0])?;
    b.guest().bind_gid(1, gids[1])?;
    spread_news(a, b)?;
    request_and_reply(a, b, 1, gids)
}

fn qp1_reaches_its_own_address(a: &mut End, _: &mut End) -> Result<()> {
    let manager = Manager::new(a)?;
    manager.listen(a)?;
    manager.send(a, 0, a.address())?;
    a.expect_all(&[(0, Status::SUCCESS), (1, Status::SUCCESS)]);
    assert_eq!(
        a.bytes(manager.inbox.address + GRH_SIZE as u64, MAD_SIZE),
        manager.message
    );
    Ok(())
}

fn qp1_datagram_waits_for_a_receive_and_its_sender_does_not(
    a: &mut End,
    b: &mut End,
) -> Result<()> {
    let (client, server) = (Manager::new(a)?, Manager::new(b)?);
    client.send(a, 0, b.address())?;
    a.succeeds(0);
    b.expect_no_completion();
    server.listen(b)?;
    server.expect(b, [a.address(), b.address()], &client);
    Ok(())
}

fn qp1_names_the_vlan_of_a_datagram(a: &mut End, b: &mut End) -> Result<()> {
    let (client, server) = (Manager::new(a)?, Manager::new(b)?);
    let [here, there] = [a.spare_address(1), b.spare_address(1)];
    // Both have one address on several VLANs, as with link-local ones.
    for (index, vlan) in [(1, NO_VLAN), (2, 10), (3, 20)] {
        a.guest()
            .bind_gid_on(index, here, [2, 0, 0, 0, 0, 1], vlan)?;
        b.guest()
            .bind_gid_on(index, there, [2, 0, 0, 0, 0, 2], vlan)?;
    }
    spread_news(a, b)?;
    for (index, vlan) in [(1, None), (2, Some(10)), (3, Some(20))] {
        server.listen(b)?;
        client.send(a, index, there)?;
        let cqe = b.succeeds(1);
        assert_eq!(
            cqe.wc_flags.contains(CqeFlags::VLAN).then_some(cqe.vlan_id),
            vlan
        );
    }
    Ok(())
}

/// As when thousands of connections are asked for at once, of a guest that is slow to answer.
fn qp1_loses_none_of_a_burst(a: &mut End, b: &mut End) -> Result<()> {
    const BURST: u32 = 6000;
    const RECEIVES: u32 = 100;
    let client = Manager::with(a, |config| config.depth(BURST))?;
    let server = Manager::with(b, |config| config.depth(RECEIVES))?;
    let (address, body) = (a.address_handle(b.address()), client.halves[1]);
    let length_of = |number: u32| 1 + number % body.length;
    let requests = (0..BURST).map(|number| {
        let length = length_of(number);
        let send = SendWr::send(Sge { length, ..body });
        send.to(address, GSI_QPN, GSI_QKEY).unsignalled()
    });
    a.post_sends(client.qp, &Vec::from_iter(requests))?;
    b.expect_no_completion();
    let receives = [RecvWr::new(server.room).id(1); RECEIVES as usize];
    for number in 0..BURST {
        if number % RECEIVES == 0 {
            b.post_recvs(server.qp, &receives)?;
        }
        assert_eq!(b.succeeds(1).byte_len, GRH_SIZE as u32 + length_of(number));
    }
    Ok(())
}

fn qp1_exists_once_and_only_for_the_kernel(a: &mut End, _: &mut End) -> Result<()> {
    let gsi = |config: QpConfig| QpConfig::new(QpType::GSI, config.send_cq);
    expect_errno(a.qp(gsi), libc::EINVAL);
    a.enter(Context::KERNEL)?;
    let first = a.qp(gsi)?;
    expect_errno(a.qp(gsi), libc::ENOMEM);
    a.destroy_qp(first)?;
    assert_eq!(a.qp(gsi)?.number, GSI_QPN);
    Ok(())
}

fn dma_mr_uses_physical_addresses(a: &mut End, b: &mut End) -> Result<()> {
    enter_kernels(a, b)?;
    let (qa, qb) = pair(a, b)?;
    let ((from, bytes), into, back) = (a.source(PAGE)?, b.area(PAGE)?, a.area(PAGE)?);
    let (source, target) = (physical(a, from, 3, 1000)?, physical(b, into, 5, 1000)?);
    b.post_recvs(qb, &[RecvWr::new(target)])?;
    a.run(qa, SendWr::send(source), Status::SUCCESS);
    b.succeeds(0);
    b.expect_bytes(into, &[(5, &bytes[3..1003])]);
    let read = SendWr::read(physical(a, back, 0, 1000)?, into.remote(5));
    a.run(qa, read, Status::SUCCESS);
    a.expect_bytes(back, &[(0, &bytes[3..1003])]);
    Ok(())
}

fn dma_mr_ends_where_ram_ends(a: &mut End, b: &mut End) -> Result<()> {
    enter_kernels(a, b)?;
    let (from, into) = (a.area(8)?, b.area(8)?);
    for addr in [1 << 50, u64::MAX - 3] {
        let (qa, _) = pair(a, b)?;
        let nowhere = Sge {
            addr,
            ..physical(a, from, 0, 8)?
        };
        a.run(
            qa,
            SendWr::write(nowhere, into.remote(0)),
            Status::LOCAL_PROTECTION,
        );
    }
    Ok(())
}

fn dma_mr_is_closed_to_peers(a: &mut End, b: &mut End) -> Result<()> {
    enter_kernels(a, b)?;
    let (qa, _) = pair(a, b)?;
    let ((from, _), into, pd) = (a.source(8)?, b.area(8)?, b.pd);
    expect_errno(b.guest().create_dma_mr(pd, FULL_ACCESS), libc::EINVAL);
    let dma = b.guest().create_dma_mr(pd, Access::LOCAL_WRITE)?;
    let target = dma.remote(physical(b, into, 0, 8)?.addr as usize);
    a.run(
        qa,
        SendWr::write(from.sge(0, 8), target),
        Status::REMOTE_ACCESS,
    );
    b.expect_untouched(into);
    Ok(())
}

fn process_cannot_use_a_dma_mr(a: &mut End, b: &mut End) -> Result<()> {
    let process = a.pd.context;
    a.enter(Context::KERNEL)?;
    let (secret, _) = a.source(8)?;
    let kernel_sge = physical(a, secret, 0, 8)?;
    a.enter(process)?;
    expect_errno(physical(a, secret, 0, 8), libc::EINVAL);
    let ((qa, _), into) = (pair(a, b)?, b.area(8)?);
    a.run(
        qa,
        SendWr::write(kernel_sge, into.remote(0)),
        Status::LOCAL_PROTECTION,
    );
    b.expect_untouched(into);
    Ok(())
}

fn fast_mr(end: &mut End, max_pages: u32) -> Result<FastMr> {
    let pd = end.pd;
    Ok(end.guest().create_fast_mr(pd, max_pages)?)
}

/// Prepares the registration of all of `area` under the next key of `fast`.
fn map(
    end: &mut End,
    fast: &mut FastMr,
    area: Area,
    access: Access,
) -> Result<FastRegisterOperands> {
    let (buffer, start) = end.inner().locate(area.address)?;
    let range = start..start + area.len;
    Ok(end.guest().map_fast_mr(fast, &buffer, range, access)?)
}

/// Kernels at both ends, and a fast MR that is registered at `b`.
struct Mapped {
    qa: Qp,
    qb: Qp,
    fast: FastMr,
    area: Area,
}

impl Mapped {
    fn new(a: &mut End, b: &mut End, access: Access) -> Result<Self> {
        enter_kernels(a, b)?;
        let ((qa, qb), mut fast, area) = (pair(a, b)?, fast_mr(b, 4)?, b.area(8)?);
        let register = SendWr::fast_register(map(b, &mut fast, area, access)?);
        b.run(qb, register, Status::SUCCESS);
        Ok(Self { qa, qb, fast, area })
    }

    #[track_caller]
    fn expect_closed_to_writes(&self, a: &mut End, b: &mut End, mr: Mr) -> Result<()> {
        let write = SendWr::write(a.source(8)?.0.sge(0, 8), mr.remote(0));
        a.run(self.qa, write, Status::REMOTE_ACCESS);
        if !b.on_rxe {
            b.expect_event(EventType::QP_ACCESS_ERROR, self.qb.handle);
        }
        b.expect_untouched(self.area);
        Ok(())
    }
}

fn fast_registration_maps_pages_again_and_again(a: &mut End, b: &mut End) -> Result<()> {
    enter_kernels(a, b)?;
    let ((qa, qb), mut fast) = (pair(a, b)?, fast_mr(b, 128)?);
    for (skew, len) in [(0, 1), (PAGE - 1, 2), (100, 3 * PAGE), (0, 128 * PAGE)] {
        let ((from, bytes), into) = (a.source(len)?, b.area_in(b.pd, skew, len, FULL_ACCESS)?);
        let register = SendWr::fast_register(map(b, &mut fast, into, FULL_ACCESS)?);
        assert_eq!(
            b.run(qb, register, Status::SUCCESS).opcode,
            CqeOpcode::FAST_REGISTER
        );
        // The device must have its own copy of the page list by now.
        b.guest().write(&fast.directory, 0, &[0; 2 * PAGE])?;
        a.run(
            qa,
            SendWr::write(from.sge(0, len), fast.mr.remote(0)),
            Status::SUCCESS,
        );
        b.expect_bytes(into, &[(0, &bytes)]);

        a.wipe(from)?;
        let echo = SendWr::write(fast.mr.sge(0, len), from.remote(0)).unsignalled();
        b.post_sends(qb, &[echo, SendWr::local_invalidate(fast.mr.rkey).fenced()])?;
        assert_eq!(b.succeeds(0).opcode, CqeOpcode::LOCAL_INV);
        a.expect_bytes(from, &[(0, &bytes)]);
    }
    Ok(())
}

fn fast_mr_is_closed_until_registered(a: &mut End, b: &mut End) -> Result<()> {
    let mapped = Mapped::new(a, b, FULL_ACCESS)?;
    let mut unregistered = fast_mr(b, 4)?;
    map(b, &mut unregistered, mapped.area, FULL_ACCESS)?;
    mapped.expect_closed_to_writes(a, b, unregistered.mr)
}

fn fast_registration_keeps_to_its_limits(a: &mut End, b: &mut End) -> Result<()> {
    let read_only = Mapped::new(a, b, Access::REMOTE_READ)?;
    read_only.expect_closed_to_writes(a, b, read_only.fast.mr)?;

    let renewed = Mapped::new(a, b, FULL_ACCESS)?;
    let mut old_key = renewed.fast.mr;
    old_key.rkey ^= 1;
    renewed.expect_closed_to_writes(a, b, old_key)?;

    let spoilers: [fn(&mut FastRegisterOperands); 7] = [
        |operands| operands.page_list_len = 5,
        |operands| operands.page_shift = 13,
        |operands| operands.length += 1,
        |operands| operands.access_flags |= Access::ZERO_BASED,
        |operands| operands.access_flags = Access::REMOTE_WRITE,
        |operands| operands.pl_pdir_dma = 1 << 50,
        |operands| operands.rkey ^= 0x5a << 24,
    ];
    for spoil in spoilers {
        let ((_, qb), mut fast, area) = (pair(a, b)?, fast_mr(b, 4)?, b.area(4 * PAGE)?);
        let mut operands = map(b, &mut fast, area, FULL_ACCESS)?;
        spoil(&mut operands);
        expect_error(b, qb, SendWr::fast_register(operands))?;
    }
    Ok(())
}

fn valid_fast_mr_cannot_be_registered_again(a: &mut End, b: &mut End) -> Result<()> {
    let mut mapped = Mapped::new(a, b, FULL_ACCESS)?;
    let (first, other, (_, qb)) = (mapped.fast.mr, b.area(8)?, pair(a, b)?);
    let again = SendWr::fast_register(map(b, &mut mapped.fast, other, FULL_ACCESS)?);
    b.run(qb, again, Status::MEMORY_BIND);
    let (from, bytes) = a.source(8)?;
    a.run(
        mapped.qa,
        SendWr::write(from.sge(0, 8), first.remote(0)),
        Status::SUCCESS,
    );
    b.expect_bytes(mapped.area, &[(0, &bytes)]);
    b.expect_untouched(other);
    Ok(())
}

/// As SPDK's target answers the kernel's NVMe host.
fn process_answers_a_kernel_with_an_invalidation(a: &mut End, b: &mut End) -> Result<()> {
    let process = a.pd.context;
    let mapped = Mapped::new(a, b, FULL_ACCESS)?;
    a.enter(process)?;
    let ((qa, qb), (from, bytes), into) = (pair(a, b)?, a.source(16)?, b.area(16)?);
    let (key, mut answer) = (mapped.fast.mr.rkey, SendWr::send(from.sge(0, 16)));
    let passes_the_key = a.guest().device().layout == Layout::Stamped;
    match passes_the_key {
        true => answer = answer.invalidating(key),
        false => answer.header.opcode = Opcode::STOCK_USER_SEND_WITH_INV,
    }
    b.receive(qb, into, 1)?;
    a.run(qa, answer, Status::SUCCESS);
    let cqe = b.succeeds(1);
    b.expect_bytes(into, &[(0, &bytes)]);
    let invalidated = cqe
        .wc_flags
        .contains(CqeFlags::INVALIDATE)
        .then_some(cqe.immediate);
    assert_eq!(invalidated, passes_the_key.then_some(key));
    if invalidated.is_none() {
        b.run(qb, SendWr::local_invalidate(key), Status::SUCCESS);
    }
    a.run(
        qa,
        SendWr::write(from.sge(0, 8), mapped.fast.mr.remote(0)),
        Status::REMOTE_ACCESS,
    );
    Ok(())
}

/// For failures whose status adapters disagree on.
#[track_caller]
fn expect_error(end: &mut End, qp: Qp, request: SendWr<'_>) -> Result<()> {
    end.post(qp, request)?;
    let status = end.next_completion(end.cq).status;
    assert!(
        !matches!(status, Status::SUCCESS | Status::FLUSHED),
        "{status:?} for {request:?}"
    );
    Ok(())
}

fn local_invalidate_closes_the_region(a: &mut End, b: &mut End) -> Result<()> {
    let mapped = Mapped::new(a, b, FULL_ACCESS)?;
    b.run(
        mapped.qb,
        SendWr::local_invalidate(mapped.fast.mr.rkey),
        Status::SUCCESS,
    );
    mapped.expect_closed_to_writes(a, b, mapped.fast.mr)
}

fn send_with_invalidate_closes_the_region(a: &mut End, b: &mut End) -> Result<()> {
    let mapped = Mapped::new(a, b, FULL_ACCESS)?;
    let ((from, bytes), into, key) = (a.source(100)?, b.area(100)?, mapped.fast.mr.rkey);
    b.receive(mapped.qb, into, 1)?;
    a.run(
        mapped.qa,
        SendWr::send(from.sge(0, 100)).invalidating(key),
        Status::SUCCESS,
    );
    let cqe = b.succeeds(1);
    assert!(cqe.wc_flags.contains(CqeFlags::INVALIDATE));
    assert!(!cqe.wc_flags.contains(CqeFlags::IMMEDIATE));
    assert_eq!(cqe.immediate, key);
    b.expect_bytes(into, &[(0, &bytes)]);
    mapped.expect_closed_to_writes(a, b, mapped.fast.mr)
}

fn ordinary_region_cannot_be_invalidated(a: &mut End, b: &mut End) -> Result<()> {
    enter_kernels(a, b)?;
    let (from, area) = (a.area(8)?, b.area(8)?);
    let (_, qb) = pair(a, b)?;
    expect_error(b, qb, SendWr::local_invalidate(area.rkey))?;
    let (qa, qb) = pair(a, b)?;
    b.receive(qb, area, 1)?;
    let invalidation = SendWr::send(Payload::EMPTY).invalidating(area.rkey);
    match a.on_rxe {
        // If rxe carries the message, it acknowledges it and fails only the receive.
        true => {
            let cq = a.cq;
            a.post(qa, invalidation)?;
            a.next_completion(cq);
        }
        false => expect_error(a, qa, invalidation)?,
    }
    let (qa, _) = pair(a, b)?;
    a.run(
        qa,
        SendWr::write(from.sge(0, 8), area.remote(0)),
        Status::SUCCESS,
    );
    Ok(())
}

fn process_cannot_register_fast_or_invalidate(a: &mut End, b: &mut End) -> Result<()> {
    let process = b.pd.context;
    let mapped = Mapped::new(a, b, FULL_ACCESS)?;
    let (mut spare, key) = (fast_mr(b, 4)?, mapped.fast.mr.rkey);
    b.enter(process)?;
    expect_errno(fast_mr(b, 4), libc::EINVAL);

    let register = SendWr::fast_register(map(b, &mut spare, mapped.area, FULL_ACCESS)?);
    for request in [register, SendWr::local_invalidate(key)] {
        let (_, qb) = pair(a, b)?;
        expect_error(b, qb, request)?;
    }
    // Nor can a peer reach the kernel's key through the process's QP. rxe does not check that.
    if !b.on_rxe {
        let (qa, qb) = pair(a, b)?;
        b.post_recvs(qb, &[RecvWr::new(Payload::EMPTY)])?;
        expect_error(a, qa, SendWr::send(Payload::EMPTY).invalidating(key))?;
    }

    let write = SendWr::write(a.area(8)?.sge(0, 8), mapped.fast.mr.remote(0));
    a.run(mapped.qa, write, Status::SUCCESS);
    Ok(())
}
