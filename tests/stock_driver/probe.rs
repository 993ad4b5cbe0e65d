//! The PCI function, the driver's start, and resets.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use pvrdma_driver::abi::pci::{self, Control, Register, SharedRegion};
use pvrdma_driver::abi::vfio_user::{
    DmaMap, IRQ_MSIX, IrqInfo, Permissions, REGION_CONFIG, RegionInfo, Request,
};
use pvrdma_driver::abi::{Capabilities, GidType, PAGE_SIZE};
use pvrdma_driver::link::{Link, VfioUser};
use pvrdma_driver::{Memory, Node, QpConfig};
use pvrdma_testkit::{Daemon, Objects, RAM_SIZE, expect_errno};

use crate::{STOCK, boot, expect_health, link};

#[test]
fn function_offers_three_msix_vectors() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let client = &mut link(&mut node).client;
    assert_eq!(client.read(REGION_CONFIG, 0)?, 0x0820_15ad);
    let capability = client.read(REGION_CONFIG, 0x34)?;
    assert_eq!(client.read(REGION_CONFIG, capability.into())?, 0x0002_0011);
    let question = IrqInfo {
        index: IRQ_MSIX,
        ..Default::default()
    };
    let info: IrqInfo = client.call(Request::GET_IRQ_INFO, &question, &[])?;
    assert_eq!(info.count, 3);
    Ok(())
}

#[test]
fn bars_are_memory_and_have_a_page_for_each_context() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let contexts = node.guest.device().capabilities.max_uar;
    assert!(contexts.is_power_of_two());
    let client = &mut link(&mut node).client;
    for (index, pages) in (0..).zip([2, 1, contexts, 0, 0, 0]) {
        let (bar, size) = (0x10 + 4 * u64::from(index), pages * PAGE_SIZE as u32);
        client.write(REGION_CONFIG, bar, !0)?;
        assert_eq!(client.read(REGION_CONFIG, bar)?, size.wrapping_neg());
        let question = RegionInfo {
            index,
            ..Default::default()
        };
        let info: RegionInfo = client.call(Request::GET_REGION_INFO, &question, &[])?;
        assert_eq!(info.size, u64::from(size));
    }
    Ok(())
}

#[test]
fn lower_of_the_two_versions_is_used() -> Result<()> {
    let (daemon, mut node) = boot()?;
    assert_eq!(link(&mut node).read_register(Register::VERSION)?, 20);
    for version in 17..=21 {
        link(&mut node).driver_version = version;
        node.guest.load_driver()?;
        node.reopen()?;
        let gid_type = match version {
            17 => GidType::ROCE_V1,
            _ => GidType::ROCE_V2,
        };
        assert_eq!(node.guest.device().capabilities.gid_types, gid_type);
        let config = QpConfig::rc(node.cq);
        let qp = node.guest.create_qp(node.pd, &config)?;
        let response = link(&mut node).shared_region().resp_slot_dma;
        let after_number = match version {
            ..20 => config.sizes.max_send_wr,
            _ => qp.handle,
        };
        assert_eq!(node.guest.ram().read::<u32>(response + 20)?, after_number);
        expect_health(&mut node)?;
        let log = daemon.log();
        assert!(log.ends_with(&format!("ABI version {}\n", version.min(20))));
    }
    Ok(())
}

#[test]
fn bad_shared_region_gets_no_capabilities_and_cannot_be_activated() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    let ram = node.guest.ram().clone();
    let faults: [fn(&mut SharedRegion); 5] = [
        |shared| shared.driver_version = 16,
        |shared| shared.event_ring.num_pages = 0,
        |shared| shared.event_ring.pdir_dma = 0,
        |shared| shared.notification_ring.num_pages = u32::MAX,
        |shared| shared.notification_ring.pdir_dma += 1,
    ];
    for fault in faults {
        let link = link(&mut node);
        let mut shared = link.shared_region();
        assert_ne!(link.offer(&ram, &shared)?.capabilities.max_qp, 0);
        assert_eq!(link.control(Control::ACTIVATE)?, 0);
        fault(&mut shared);
        let capabilities = link.offer(&ram, &shared)?.capabilities;
        assert_eq!(capabilities, Capabilities::default());
        assert_eq!(link.control(Control::ACTIVATE)?, libc::ENODEV as u32);
        expect_errno(node.guest.query_port(), libc::ENODEV);
    }
    Ok(())
}

fn expect_full_reset(reset: fn(&mut Node) -> pvrdma_driver::Result<()>) -> Result<()> {
    let (daemon, mut node) = boot()?;
    expect_health(&mut node)?;
    reset(&mut node)?;
    let status = daemon.status(0)?;
    assert_eq!((status.objects, status.gids), (Objects::default(), vec![]));
    node.guest.load_driver()?;
    node.reopen()?;
    expect_health(&mut node).map(drop)
}

#[test]
fn pci_reset_is_a_full_reset() -> Result<()> {
    expect_full_reset(|node| node.guest.reset_machine())
}

#[test]
fn any_write_to_dsr_high_is_a_full_reset() -> Result<()> {
    expect_full_reset(|node| link(node).write_register(Register::DSR_HIGH, !0))
}

#[test]
fn control_reset_is_a_full_reset() -> Result<()> {
    expect_full_reset(|node| node.guest.unload_driver())
}

#[test]
fn nothing_runs_without_bus_mastering() -> Result<()> {
    let (_daemon, mut node) = boot()?;
    link(&mut node).set_bus_master(false)?;
    expect_errno(node.guest.query_port(), libc::EFAULT);
    link(&mut node).set_bus_master(true)?;
    expect_health(&mut node).map(drop)
}

#[test]
fn posted_writes_earn_one_hint() -> Result<()> {
    const OPTION: &str = "x-no-posted-writes=on";
    let (daemon, mut node) = boot()?;
    assert!(!daemon.log().contains(OPTION));
    link(&mut node).client.posts_writes = true;
    for _ in 0..3 {
        // Not even a failure may be answered.
        link(&mut node).client.write(pci::BAR_REGISTERS, !0, 0)?;
        node.guest.query_port()?;
    }
    assert_eq!(daemon.log().matches(OPTION).count(), 1);
    Ok(())
}

#[test]
fn unshared_ram_earns_one_hint() -> Result<()> {
    // With `share=off`, QEMU may send a file that the guest's writes never reach.
    let blank = tempfile::tempfile()?;
    blank.set_len(RAM_SIZE)?;
    for files in [&[][..], &[blank.as_raw_fd()]] {
        let daemon = Daemon::with_devices(&[STOCK], &[])?;
        let mut memory = Memory::new(RAM_SIZE)?;
        let mut link = VfioUser::new(UnixStream::connect(daemon.socket(0))?, &mut memory)?;
        let range = DmaMap {
            permissions: Permissions::all(),
            address: Memory::BOOT_REGION.0,
            size: RAM_SIZE,
            ..Default::default()
        };
        link.client.unmap(range.address, range.size)?;
        link.client.call::<()>(Request::DMA_MAP, &range, files)?;
        assert!(!daemon.log().contains("share=on"), "it could be a ROM");
        for _ in 0..2 {
            expect_errno(link.start(memory.ram()), libc::ENODEV);
        }
        assert_eq!(daemon.log().matches("share=on").count(), 1);
    }
    Ok(())
}
