//! Commands as raw bytes: nearly valid, cut short, or anything at all.

use anyhow::{Result, ensure};
use pvrdma_device::{NegotiatedAbi, Policy, Quotas};
use pvrdma_driver::abi::command::{
    Command, CreateBind, CreateCq, CreateMr, CreateQp, CreateSrq, MAX_REQUEST_SIZE, ModifyQp,
    MrKind, ResponseHeader, SrqAttributes,
};
use pvrdma_driver::abi::extension::{GroupAttachment, Reregister, ReregisterMr, ResizeQueue};
use pvrdma_driver::abi::{self, Gid, GidType, PAGE_SIZE, QpType};
use pvrdma_driver::{
    Connection, Cq, FULL_ACCESS, Guest, Placement, QpConfig, datagram_transitions, numbered_gid,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::input::Input;
use crate::stage::{MOMENT, PAGE, Stage, Watched};

/// The most commands in one run.
const STEPS: usize = 64;
const LISTED_PAGES: u32 = 4;
pub(crate) const GROUP: Gid = Gid([0xff; 16]);

/// The address of a directory of pages that the device may do anything to.
pub(crate) fn scratch_directory(guest: &mut Guest) -> Result<u64> {
    let pages = guest.alloc(LISTED_PAGES as usize * PAGE, Placement::Scattered)?;
    Ok(guest.memory().directory(pages.pages())?.physical(0))
}

fn body(input: &mut Input<'_>, command: Command, pdir_dma: u64) -> Vec<u8> {
    // Handles are given out in order.
    let mut handle = || input.below(4) as u32;
    let (first, second, nchunks) = (handle(), handle(), LISTED_PAGES);
    let gid = numbered_gid(second as usize);
    let kind = input.pick(&[QpType::RC, QpType::UC, QpType::UD, QpType::GSI]);
    match command {
        Command::CREATE_MR => CreateMr {
            start: 0,
            length: u64::from(nchunks) * PAGE_SIZE,
            pdir_dma,
            pd_handle: first,
            access_flags: input.pick(&[FULL_ACCESS, abi::Access::LOCAL_WRITE]),
            kind: MrKind(input.pick(&[0, MrKind::CHUNKED.0]) + second),
            nchunks,
        }
        .as_bytes()
        .into(),
        Command::CREATE_CQ => {
            let cq = CreateCq {
                pdir_dma,
                ctx_handle: first,
                cqe: 2,
                nchunks,
                reserved: 0,
            };
            cq.as_bytes().into()
        }
        Command::CREATE_SRQ => {
            let attributes = SrqAttributes {
                max_wr: 2,
                ..Default::default()
            };
            let srq = CreateSrq {
                pdir_dma,
                pd_handle: first,
                nchunks,
                attributes,
                ..Default::default()
            };
            srq.as_bytes().into()
        }
        Command::CREATE_QP => CreateQp {
            pdir_dma,
            pd_handle: first,
            send_cq_handle: first,
            recv_cq_handle: first,
            srq_handle: second,
            is_srq: (second > 1).into(),
            sizes: QpConfig::rc(Cq { handle: first }).depth(2).sizes,
            total_chunks: nchunks as u16,
            send_chunks: 1,
            qp_type: kind,
            ..Default::default()
        }
        .as_bytes()
        .into(),
        Command::MODIFY_QP => {
            let step = input.pick(&match kind {
                QpType::RC => Connection::to(gid, first).transitions(),
                QpType::UC => Connection::to(gid, first).unreliable_transitions(),
                _ => datagram_transitions(kind, 1),
            });
            let modify = ModifyQp {
                qp_handle: first,
                attr_mask: step.mask,
                attributes: step.attributes,
            };
            modify.as_bytes().into()
        }
        Command::CREATE_BIND => {
            let bind = CreateBind {
                index: first,
                gid,
                gid_type: GidType::ROCE_V2,
                ..Default::default()
            };
            bind.as_bytes().into()
        }
        Command::REREGISTER_MR => ReregisterMr {
            mr_handle: first,
            changes: input.any::<Reregister>() & Reregister::all(),
            pd_handle: second,
            access_flags: FULL_ACCESS,
            donor_handle: second,
            reserved: 0,
        }
        .as_bytes()
        .into(),
        Command::MOVE_CQ | Command::MOVE_SRQ => ResizeQueue {
            pdir_dma,
            handle: first,
            entries: 1 << second,
            nchunks,
            reserved: 0,
        }
        .as_bytes()
        .into(),
        Command::ATTACH_TO_GROUP | Command::DETACH_FROM_GROUP => GroupAttachment {
            qp_handle: first,
            reserved: 0,
            gid: input.pick(&[GROUP, GROUP, gid]),
        }
        .as_bytes()
        .into(),
        _ => [first, second, 0, 0, 0, 0].as_bytes().into(),
    }
}

/// A whole request, with its header.
pub(crate) fn request(input: &mut Input<'_>, directory: u64) -> Vec<u8> {
    let command = match input.below(38) as u32 {
        stock @ ..=20 => Command(stock),
        21 => input.pick(&[Command::HEARTBEAT, Command::HELLO, Command::GOODBYE]),
        22 => return input.bytes(MAX_REQUEST_SIZE).into(),
        23..=25 => Command::CREATE_QP,
        added @ 32.. => Command(Command::LOAD_MR.0 + added - 32),
        _ => Command::MODIFY_QP,
    };
    let mut request =
        pvrdma_driver::link::with_header(command, 0, &body(input, command, directory));
    input.spoil(&mut request[..]);
    if input.one_in(32) {
        request.truncate(input.below(MAX_REQUEST_SIZE));
    }
    request
}

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    let stage = Stage::new(input, None)?;
    let mut guest = stage.world.boot()?.guest;
    let mut unlisted = Watched::new(&mut guest, 1, 1)?;
    let directory = scratch_directory(&mut guest)?;
    let device = stage.world.device(1);
    if input.one_in(4) {
        let few = Some(2);
        let quotas = Quotas {
            pds: few,
            qps: few,
            registered_bytes: Some(300 << 10),
            ..Quotas::default()
        };
        let nowhere = std::iter::empty().collect();
        device.set_policy(Policy {
            quotas,
            reach: nowhere,
            ..Policy::default()
        });
    }
    // Once at most, since an old version has all QP numbers shuffled, which outweighs the rest.
    let restart = input.below(2 * STEPS);
    for step in 1..=STEPS {
        if input.is_empty() {
            break;
        } else if step == restart {
            let _ = device.start(NegotiatedAbi {
                layout: guest.device().layout,
                version: abi::VERSION - input.below(5) as u32,
                doorbell_frame: Some(0),
            });
        }
        let before = device.status().objects;
        let reply = device.execute(&request(input, directory), stage.world.now());
        let header = ResponseHeader::read_from_prefix(reply.bytes());
        ensure!(header.is_ok_and(|(header, _)| header.err == reply.errno));
        ensure!(
            reply.errno == 0 || device.status().objects == before,
            "a refused command had an effect"
        );
        stage.world.pass(MOMENT);
    }
    unlisted.check(&guest, |_| false)?;
    stage.finish(1)
}
