//! One test for each class of mistake that earned QEMU's pvrdma device a CVE.

use std::fs;

use anyhow::Result;
use pvrdma_driver::abi::command::{Command, CreateCq, CreateMr, CreateQp};
use pvrdma_driver::abi::pci::{self, Control, Register, SharedRegion, doorbell};
use pvrdma_driver::abi::{Capabilities, EventType, MAX_PAGES, PAGE_SIZE, Status};
use pvrdma_driver::link::VfioUser;
use pvrdma_driver::{Node, Payload, Placement, SendWr};
use pvrdma_testkit::expect_errno;
use pvrdmad::config::Transport;
use zerocopy::FromBytes;

use crate::quotas::{creations, repetitive_mr, resident_kib};
use crate::{Scene, TRANSPORTS, connect_impatiently, run};

/// An address at which test guests have no RAM.
const NOWHERE: u64 = PAGE_SIZE;

fn link(node: &mut Node) -> &mut VfioUser {
    node.guest.link().expect("the guest is on vfio-user")
}

/// Repeats `attempt`, which must leave the daemon holding no more than after the first time.
fn expect_no_leak(
    scene: &mut Scene,
    mut attempt: impl FnMut(&mut Node) -> Result<()>,
) -> Result<()> {
    let holdings = |scene: &Scene| -> Result<_> {
        let maps = fs::read_to_string(scene.daemon.proc_path("maps"))?;
        let objects = scene.daemon.status(0)?.objects;
        Ok((objects, maps.matches("guest-ram").count()))
    };
    attempt(&mut scene.culprit)?;
    let (before, resident) = (holdings(scene)?, resident_kib(&scene.daemon)?);
    (0..300).try_for_each(|_| attempt(&mut scene.culprit))?;
    assert_eq!(holdings(scene)?, before);
    assert!(resident_kib(&scene.daemon)? < resident + 256);
    Ok(())
}

/// Starts the driver with a shared region that `spoil` has changed, which must be refused.
fn expect_failed_start(spoil: impl Fn(&mut SharedRegion)) -> Result<()> {
    let mut scene = Scene::new(Transport::VfioUser)?;
    let mut shared = link(&mut scene.culprit).shared_region();
    spoil(&mut shared);
    expect_no_leak(&mut scene, |node| {
        let ram = node.guest.ram().clone();
        let answer = link(node).offer(&ram, &shared)?;
        assert_eq!(answer.capabilities, Capabilities::default());
        assert_eq!(link(node).control(Control::ACTIVATE)?, libc::ENODEV as u32);
        Ok(())
    })?;
    scene.culprit.guest.load_driver()?;
    scene.culprit.reopen()?;
    scene.expect_all_work()
}

/// Requests for a CQ and a QP that the device accepts.
fn ring_requests(node: &mut Node) -> Result<(CreateCq, CreateQp)> {
    let [.., (_, cq), _, (_, qp)] = creations(node)?;
    node.guest.command::<()>(Command::CREATE_CQ, &cq[..])?;
    node.guest.command::<()>(Command::CREATE_QP, &qp[..])?;
    Ok((
        CreateCq::read_from_bytes(&cq).unwrap(),
        CreateQp::read_from_bytes(&qp).unwrap(),
    ))
}

fn on_each_transport(misbehave: impl Fn(&mut Scene) -> Result<()>) -> Result<()> {
    TRANSPORTS.into_iter().try_for_each(|transport| {
        let mut scene = Scene::new(transport)?;
        misbehave(&mut scene)?;
        scene.expect_all_work()
    })
}

#[test]
fn cve_2018_20123_failed_start_leaks_nothing() -> Result<()> {
    // The version is looked at after both rings are set up.
    expect_failed_start(|shared| shared.driver_version = 1)
}

#[test]
fn cve_2018_20124_sge_count_is_bounded() -> Result<()> {
    on_each_transport(|scene| {
        for count in [2, 17, 1 << 28, u32::MAX] {
            let qp = connect_impatiently(&mut scene.culprit, &mut scene.bystanders[0])?;
            let mut send = SendWr::send(Payload::EMPTY);
            send.header.num_sge = count;
            assert_eq!(
                run(&mut scene.culprit, qp, send)?,
                Status::LOCAL_QP_OPERATION
            );
        }
        Ok(())
    })
}

#[test]
fn cve_2018_20125_ring_page_counts_are_checked() -> Result<()> {
    on_each_transport(|scene| {
        let (cq, qp) = ring_requests(&mut scene.culprit)?;
        let guest = &mut scene.culprit.guest;
        for nchunks in [0, 1, MAX_PAGES as u32 + 1, u32::MAX] {
            let request = CreateCq { nchunks, ..cq };
            expect_errno(
                guest.command::<()>(Command::CREATE_CQ, &request),
                libc::EINVAL,
            );
        }
        for (total_chunks, send_chunks) in [(0, 0), (2, 1), (3, 0), (3, 2), (3, u16::MAX)] {
            let request = CreateQp {
                total_chunks,
                send_chunks,
                ..qp
            };
            expect_errno(
                guest.command::<()>(Command::CREATE_QP, &request),
                libc::EINVAL,
            );
        }
        Ok(())
    })
}

#[test]
fn cve_2018_20126_failed_creation_leaks_no_ring() -> Result<()> {
    on_each_transport(|scene| {
        let (cq, qp) = ring_requests(&mut scene.culprit)?;
        // Each brings a long page list, and fails after that was copied.
        let CreateMr {
            pdir_dma, nchunks, ..
        } = repetitive_mr(&mut scene.culprit, 1024)?;
        let cq = CreateCq {
            pdir_dma,
            nchunks,
            cqe: 3,
            ..cq
        };
        let qp = CreateQp {
            pdir_dma,
            total_chunks: 1024,
            send_chunks: 1023,
            ..qp
        };
        expect_no_leak(scene, |node| {
            expect_errno(
                node.guest.command::<()>(Command::CREATE_CQ, &cq),
                libc::EINVAL,
            );
            expect_errno(
                node.guest.command::<()>(Command::CREATE_QP, &qp),
                libc::EINVAL,
            );
            Ok(())
        })
    })
}

#[test]
fn cve_2018_20191_doorbell_pages_can_be_read() -> Result<()> {
    let mut scene = Scene::new(Transport::VfioUser)?;
    for offset in [0, 4, 8, PAGE_SIZE, 1024 * PAGE_SIZE - 4] {
        let client = &mut link(&mut scene.culprit).client;
        assert_eq!(client.read(pci::BAR_DOORBELLS, offset)?, 0);
    }
    scene.expect_all_work()
}

#[test]
fn cve_2018_20216_impossible_ring_counter_fails_the_qp() -> Result<()> {
    let mut scene = Scene::new(Transport::VfioUser)?;
    for tail in [129, 256, u32::MAX] {
        let node = &mut scene.culprit;
        let qp = connect_impatiently(node, &mut scene.bystanders[0])?;
        let state_page = node.guest.qp_pages(qp)?.physical(0);
        node.guest.ram().write(state_page, &tail)?;
        let page = u64::from(node.context.doorbell_page) * PAGE_SIZE;
        let client = &mut link(node).client;
        client.write(pci::BAR_DOORBELLS, page, doorbell::QP_SEND | qp.handle)?;
        let event = node.guest.wait_event()?;
        assert_eq!((event.kind, event.info), (EventType::QP_FATAL, qp.handle));
    }
    scene.expect_all_work()
}

#[test]
fn cve_2021_3582_page_count_must_fit_the_region() -> Result<()> {
    on_each_transport(|scene| {
        let node = &mut scene.culprit;
        let mr = repetitive_mr(node, 2)?;
        node.guest.command::<()>(Command::CREATE_MR, &mr)?;
        let ranges = [
            (0, 1),
            (0, mr.length + 1),
            (1, mr.length),
            (0, u64::MAX),
            (!0xfff, mr.length),
        ];
        for (start, length) in ranges {
            let request = CreateMr {
                start,
                length,
                ..mr
            };
            expect_errno(
                node.guest.command::<()>(Command::CREATE_MR, &request),
                libc::EINVAL,
            );
        }
        Ok(())
    })
}

#[test]
fn cve_2021_3607_device_ring_without_pages_is_refused() -> Result<()> {
    expect_failed_start(|shared| shared.event_ring.num_pages = 0)?;
    expect_failed_start(|shared| shared.notification_ring.num_pages = 0)
}

#[test]
fn cve_2021_3608_device_ring_that_fails_half_way_is_undone() -> Result<()> {
    expect_failed_start(|shared| shared.notification_ring.pdir_dma = NOWHERE)?;
    // A directory whose table is not in RAM.
    expect_failed_start(|shared| shared.notification_ring.pdir_dma = shared.cmd_slot_dma)
}

#[test]
fn cve_2022_1050_commands_need_a_valid_shared_region() -> Result<()> {
    let mut scene = Scene::new(Transport::VfioUser)?;
    let node = &mut scene.culprit;
    node.registered(1, Placement::Adjacent)?;
    link(node).write_register(Register::DSR_LOW, NOWHERE as u32)?;
    link(node).write_register(Register::DSR_HIGH, 0)?;
    expect_errno(node.guest.create_context(), libc::ENODEV);
    assert_eq!(scene.daemon.status(0)?.objects, Default::default());
    scene.expect_bystanders_work()
}

#[test]
fn cve_2023_1544_device_ring_cannot_outgrow_a_page_table() -> Result<()> {
    expect_failed_start(|shared| shared.event_ring.num_pages = 513)?;
    expect_failed_start(|shared| shared.notification_ring.num_pages = u32::MAX)
}
