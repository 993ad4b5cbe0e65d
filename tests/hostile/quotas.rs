//! Past a quota comes an error, and the daemon's memory stays bounded.

use std::process::Command as Program;

use anyhow::Result;
use pvrdma_driver::abi::command::{
    Command, CreateCq, CreateMr, CreateQp, CreateSrq, SrqAttributes,
};
use pvrdma_driver::abi::{MAX_PAGES, PAGE_SIZE, QpType};
use pvrdma_driver::{Context, Layout, Node, Placement, QpConfig};
use pvrdma_testkit::{Daemon, binary, expect_errno, send_between};
use zerocopy::IntoBytes;

use crate::{Scene, TRANSPORTS};

/// What `docs/security.md` says one guest can cost, with room for stacks and the allocator.
const MEMORY_CAP_KIB: u32 = 280 << 10;
const CPU_CAP_SECONDS: u32 = 120;

/// The kernel ends this daemon if it passes either cap.
fn capped(devices: &[&str]) -> Result<Daemon> {
    let caps = format!("ulimit -d {MEMORY_CAP_KIB} && ulimit -t {CPU_CAP_SECONDS}");
    let mut shell = Program::new("sh");
    shell
        .args(["-c", &format!(r#"{caps} && exec "$0" "$@""#)])
        .arg(binary());
    Daemon::launch(shell, devices, &[])
}

/// A command of each kind that makes an object, with the smallest rings, all on one page.
pub fn creations(node: &mut Node) -> Result<[(Command, Vec<u8>); 6]> {
    let mr = repetitive_mr(node, 3)?;
    let (pdir_dma, pd_handle, cq) = (mr.pdir_dma, node.pd.handle, node.cq.handle);
    let ctx_handle = node.context.handle;
    let cq_request = CreateCq {
        pdir_dma,
        ctx_handle,
        cqe: 1,
        nchunks: 2,
        reserved: 0,
    };
    let attributes = SrqAttributes {
        max_wr: 1,
        ..Default::default()
    };
    let srq = CreateSrq {
        pdir_dma,
        pd_handle,
        nchunks: 2,
        attributes,
        ..Default::default()
    };
    let qp = CreateQp {
        pdir_dma,
        pd_handle,
        send_cq_handle: cq,
        recv_cq_handle: cq,
        sizes: QpConfig::rc(node.cq).depth(1).sizes,
        total_chunks: 3,
        send_chunks: 1,
        qp_type: QpType::RC,
        ..Default::default()
    };
    let doorbell_frame = match node.guest.device().doorbell_frame {
        0 => 0,
        first => first + 2,
    };
    Ok([
        (Command::CREATE_UC, doorbell_frame.as_bytes().into()),
        (Command::CREATE_PD, ctx_handle.as_bytes().into()),
        (Command::CREATE_MR, mr.as_bytes().into()),
        (Command::CREATE_CQ, cq_request.as_bytes().into()),
        (Command::CREATE_SRQ, srq.as_bytes().into()),
        (Command::CREATE_QP, qp.as_bytes().into()),
    ])
}

/// An MR that lists one page again and again.
pub fn repetitive_mr(node: &mut Node, pages: u64) -> Result<CreateMr> {
    let page = node.guest.alloc(1, Placement::Adjacent)?.physical(0);
    let directory = node.guest.memory().directory(&vec![page; pages as usize])?;
    Ok(CreateMr {
        length: pages * PAGE_SIZE,
        pdir_dma: directory.physical(0),
        pd_handle: node.pd.handle,
        nchunks: pages as u32,
        ..Default::default()
    })
}

/// Repeats a command until it is refused for want of room. Returns how often it succeeded.
fn exhaust(node: &mut Node, command: Command, body: &[u8]) -> usize {
    let mut created = 0;
    loop {
        match node.guest.command::<()>(command, body) {
            Ok(()) => created += 1,
            refusal => {
                expect_errno(refusal, libc::ENOMEM);
                return created;
            }
        }
    }
}

pub fn resident_kib(daemon: &Daemon) -> Result<u64> {
    let status = std::fs::read_to_string(daemon.proc_path("status"))?;
    let mut words = status
        .split_whitespace()
        .skip_while(|&word| word != "RssAnon:");
    Ok(words.nth(1).unwrap_or_default().parse()?)
}

#[test]
fn each_kind_of_object_has_its_quota() -> Result<()> {
    const KEYS: &str = "max-contexts=2,max-pds=4,max-mrs=5,max-cqs=7,max-srqs=0,max-qps=9";
    for transport in TRANSPORTS {
        let mut scene = Scene::with_keys(transport, KEYS)?;
        let culprit = &mut scene.culprit;
        // There one of the QPs can only be QP1, which its driver counts and ours does not.
        let is_stock = culprit.guest.device().layout == Layout::Stock;
        for _ in 0..2 {
            let made = creations(culprit)?.map(|(command, body)| exhaust(culprit, command, &body));
            // It starts with a context, a PD and a CQ.
            assert_eq!(made, [1, 3, 5, 6, 0, 9 - usize::from(is_stock)]);
            let told = culprit.guest.device().capabilities;
            let told = [
                told.max_pd,
                told.max_mr,
                told.max_cq,
                told.max_srq,
                told.max_qp,
            ];
            assert_eq!(told, [4, 5, 7, 0, 8 + u32::from(is_stock)]);
            culprit.guest.reset()?;
            culprit.reopen()?;
        }
        assert!(
            scene
                .daemon
                .log()
                .contains("the device's max-contexts= is reached")
        );
        scene.expect_all_work()?;
    }
    Ok(())
}

#[test]
fn guest_can_have_as_many_objects_as_it_is_told() -> Result<()> {
    for transport in TRANSPORTS {
        let Scene {
            mut culprit,
            daemon,
            ..
        } = Scene::new(transport)?;
        let guest = &mut culprit.guest;
        let (pd, cq) = (
            guest.create_pd(Context::KERNEL)?,
            guest.create_cq(Context::KERNEL, 1)?,
        );
        guest.create_qp(pd, &QpConfig::new(QpType::GSI, cq))?;
        let told = guest.device().capabilities;
        let uncounted_qp1 = u32::from(guest.device().layout == Layout::Stamped);
        for (command, body) in creations(&mut culprit)? {
            exhaust(&mut culprit, command, &body);
        }
        let has = daemon.status(0)?.objects;
        let told = [
            told.max_uar - 1,
            told.max_pd,
            told.max_mr,
            told.max_cq,
            told.max_srq,
            told.max_qp + uncounted_qp1,
        ];
        assert_eq!(
            [has.contexts, has.pds, has.mrs, has.cqs, has.srqs, has.qps],
            told.map(u64::from)
        );
    }
    Ok(())
}

#[test]
fn registered_bytes_have_a_quota_that_deregistering_gives_back() -> Result<()> {
    let daemon = capped(&["max-registered=10MiB"])?;
    let mut node = daemon.node(0)?;
    let (_, large) = node.registered(6 << 20, Placement::Adjacent)?;
    let mebibyte = repetitive_mr(&mut node, 256)?;
    // The ring of its CQ counts too.
    assert_eq!(
        exhaust(&mut node, Command::CREATE_MR, mebibyte.as_bytes()),
        3
    );
    expect_errno(node.guest.create_cq(node.context, 1 << 14), libc::ENOMEM);
    node.guest.deregister(large)?;
    assert_eq!(
        exhaust(&mut node, Command::CREATE_MR, mebibyte.as_bytes()),
        6
    );
    Ok(())
}

#[test]
fn guest_at_every_default_limit_fits_the_cap_and_refusals_leak_nothing() -> Result<()> {
    let daemon = capped(&[""; 3])?;
    let mut node = daemon.node(0)?;
    let gibibyte = repetitive_mr(&mut node, MAX_PAGES - 1)?;
    let mut commands = Vec::from(creations(&mut node)?);
    commands.insert(0, (Command::CREATE_MR, gibibyte.as_bytes().into()));
    // The rest of the 64 GiB is for the rings and small MRs.
    (0..62).try_for_each(|_| node.guest.command::<()>(Command::CREATE_MR, &gibibyte))?;
    let made: Vec<_> = (commands[1..].iter())
        .map(|(command, body)| exhaust(&mut node, *command, body))
        .collect();
    assert_eq!(made, [1022, 32767, 65536 - 62, 65535, 8192, 32767]);

    let (objects, lines) = (daemon.status(0)?.objects, daemon.log().lines().count());
    let resident = resident_kib(&daemon)?;
    println!("the daemon holds {resident} KiB");
    for (command, body) in &commands {
        for _ in 0..1000 {
            expect_errno(node.guest.command::<()>(*command, &body[..]), libc::ENOMEM);
        }
    }
    assert!(resident_kib(&daemon)? < resident + 64);
    assert!(daemon.log().lines().count() < lines + 100);
    assert_eq!(daemon.status(0)?.objects, objects);
    send_between(&mut daemon.node(1)?, &mut daemon.node(2)?)
}
