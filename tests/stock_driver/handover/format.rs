//! Every release takes over what earlier ones have handed over.
//!
//! `samples/N.txt` has a description of format N, two addresses, the device's state and the guest's
//! RAM. A sample is never changed. `WRITE_SAMPLE=path` makes that of a new format.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use pvrdma_driver::abi::pci::{BAR_REGISTERS, Register, VECTOR_CQ};
use pvrdma_driver::abi::{Cqe, CqeOpcode, PAGE_SIZE, Status};
use pvrdma_driver::link::VfioClient;
use pvrdma_driver::{Memory, Placement, QpConfig, RecvWr, SendWr, pattern, wait_for};
use pvrdma_testkit::{Daemon, Objects, RAM_SIZE, dump, service_command};
use serde_json::Value;
use vm_memory::GuestMemoryRegion;

use super::{Message, boot, config, stop};
use crate::{link, loopback_in, run};

fn index(value: &Value) -> Result<usize> {
    Ok(value.as_u64().context("it is an index")?.try_into()?)
}

fn objects_index(description: &Value) -> Result<usize> {
    index(&description["session"]["function"]["driver"]["objects"])
}

/// Leaves a QP with some history, an armed CQ, and work that needs an SRQ and a long page list.
fn write_sample(path: &Path) -> Result<()> {
    let (mut daemon, mut node) = boot("")?;
    let (buffer, mr) = node.registered(40 * PAGE_SIZE as usize, Placement::Adjacent)?;
    let (pd, cq) = (node.pd, node.cq);
    let srq = node.guest.create_srq(pd, 4, 1)?;
    let qp = loopback_in(&mut node, pd, QpConfig::rc(cq).sharing(srq))?;
    let last_page = 39 * PAGE_SIZE as usize;
    node.guest.write(&buffer, last_page, &pattern(1, 64))?;
    node.guest
        .post_srq_recvs(srq, [RecvWr::new(mr.sge(64, 64)).id(2)])?;
    let add = SendWr::fetch_add(mr.sge(8, 8), mr.remote(0), 21);
    run(&mut node, qp, add)?;
    node.guest.arm(cq, false)?;

    let mut message = Message::left_by(&mut daemon)?;
    link(&mut node).client.posts_writes = true;
    let send = SendWr::send(mr.sge(last_page, 64)).unsignalled();
    node.guest.post_sends(qp, [add.id(1), send])?;
    message.description["socket"] = "".into();
    let (mut state, objects) = (Vec::new(), objects_index(&message.description)?);
    let mut file = File::from(message.files.swap_remove(objects));
    file.rewind()?;
    file.read_to_end(&mut state)?;
    let cqes = node.guest.cq_pages(cq)?.physical(PAGE_SIZE as usize);
    let (start, ram) = &node.guest.memory().snapshot()?[0];
    let parts = [
        format!("{}\n", message.description),
        format!("{:x} {cqes:x} {:x}\n", buffer.physical(0), state.len()),
        dump::to_lines(0, &state),
        dump::to_lines(*start, ram),
    ];
    Ok(std::fs::write(path, parts.join("\n"))?)
}

#[test]
fn format_1_opens_and_its_guest_goes_on() -> Result<()> {
    if let Some(path) = std::env::var_os("WRITE_SAMPLE") {
        write_sample(path.as_ref())?;
    }
    let parts = Vec::from_iter(include_str!("samples/1.txt").split("\n\n"));
    let numbers = parts[1]
        .split(' ')
        .map(|word| u64::from_str_radix(word, 16));
    let [buffer, cqes, state_size] = numbers.collect::<Result<Vec<_>, _>>()?[..] else {
        panic!("the second part has three numbers");
    };
    let (memory, state) = (Memory::new(RAM_SIZE)?, tempfile::tempfile()?);
    state.set_len(state_size)?;
    for (offset, bytes) in dump::from_lines(parts[2])? {
        state.write_all_at(&bytes, offset)?;
    }
    for (address, bytes) in dump::from_lines(parts[3])? {
        memory.ram().write(address, &bytes[..])?;
    }

    let mut daemon = Daemon::launch_with_config(service_command(), &config(""))?;
    stop(&mut daemon)?;
    let mut description: Value = serde_json::from_str(parts[0])?;
    description["socket"] = daemon.socket(0).to_str().into();
    let (session, (ours, theirs)) = (&description["session"], UnixStream::pair()?);
    let backing = memory.mapping(Memory::BOOT_REGION)?.file_offset();
    let mut files: Vec<(_, OwnedFd)> = vec![
        (index(&description["connection"])?, theirs.into()),
        (objects_index(&description)?, state.into()),
        (
            index(&session["ranges"][0]["file"])?,
            backing
                .context("RAM has a file")?
                .file()
                .try_clone()?
                .into(),
        ),
    ];
    let mut vectors = Vec::new();
    for vector in 0..3 {
        vectors.push(EventFd::from_flags(
            EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC,
        )?);
        let copy = vectors[vector].as_fd().try_clone_to_owned()?;
        files.push((index(&session["vectors"]["eventfds"][vector])?, copy));
    }
    files.sort_by_key(|&(index, _)| index);
    let files = files.into_iter().map(|(_, file)| file).collect();
    Message { description, files }.put(&mut daemon)?;
    daemon.start_again()?;

    let mut client = VfioClient::negotiated(ours)?;
    assert_eq!(client.read(BAR_REGISTERS, Register::INTERRUPT_MASK.0)?, 0);
    let ram = memory.ram();
    let cqe = |number: u64| ram.read::<Cqe>(cqes + number * size_of::<Cqe>() as u64);
    wait_for("an interrupt", || Ok(vectors[VECTOR_CQ].read().ok()))?;
    let status = daemon.status(0)?;
    let objects = Objects {
        contexts: 1,
        pds: 1,
        mrs: 1,
        cqs: 1,
        srqs: 1,
        qps: 1,
    };
    assert_eq!((status.objects, status.gids.len()), (objects, 1));
    wait_for("both completions", || {
        Ok((cqe(1)?.wr_id + cqe(2)?.wr_id == 3).then_some(()))
    })?;
    for cqe in [cqe(1)?, cqe(2)?] {
        let opcode = [CqeOpcode::FETCH_ADD, CqeOpcode::RECV][cqe.wr_id as usize - 1];
        assert_eq!((cqe.opcode, cqe.status), (opcode, Status::SUCCESS));
    }
    assert_eq!(ram.read::<[u64; 2]>(buffer)?, [42, 21]);
    assert_eq!(ram.read::<[u8; 64]>(buffer + 64)?[..], pattern(1, 64));
    Ok(())
}
