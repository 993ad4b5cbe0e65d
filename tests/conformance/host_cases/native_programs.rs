//! Debian's programs on this host's bare device, against a guest at the second end.
//!
//! Each case plays the program's server: it speaks for the guest on the program's TCP socket.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;

use anyhow::{Context, Result};
use pvrdma_conformance::cases;
use pvrdma_conformance::end::{End, PAGE, usual};
use pvrdma_driver::abi::{Gid, Status};
use pvrdma_driver::{Connection, Qp, SendWr, TIMEOUT, wait_for};

use crate::host;

cases! {
    ibv_rc_pingpong,
    ib_read_bw,
}

/// Runs a client program and `serve` on its connection. Returns what the program printed.
fn with_client(words: &[&str], serve: impl FnOnce(TcpStream) -> Result<()>) -> Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    let port = listener.local_addr()?.port().to_string();
    let limit = (2 * TIMEOUT.as_secs()).to_string();
    let words = [&["timeout", &limit], words, &["--port", &port, "127.0.0.1"]].concat();
    thread::scope(|scope| {
        let client = scope.spawn(|| host::run(&words));
        let accepted = wait_for("the client", || Ok(listener.accept().ok()));
        let served = serve(accepted?.0);
        let output = client.join().expect("the thread does not panic")?;
        served.map(|()| output)
    })
}

/// The colon-separated fields of a message.
fn fields(message: &[u8]) -> Result<Vec<&str>> {
    Ok(str::from_utf8(message)?
        .trim_end_matches('\0')
        .split(':')
        .collect())
}

fn hex_pairs(gid: Gid) -> [String; 16] {
    gid.0.map(|byte| format!("{byte:02x}"))
}

/// Our own packet numbers start at 0.
fn connect(end: &mut End, qp: Qp, peer: Gid, [number, psn]: [&str; 2]) -> Result<()> {
    let connection = Connection::to(peer, u32::from_str_radix(number, 16)?);
    let mut transitions = connection.transitions();
    transitions[1].attributes.rq_psn = u32::from_str_radix(psn, 16)?;
    end.apply(qp, &transitions)
}

fn ibv_rc_pingpong(native: &mut End, guest: &mut End) -> Result<()> {
    const ROUNDS: u64 = 50;
    const SIZE: usize = 4 * PAGE;
    let command = format!("ibv_rc_pingpong --gid-idx 1 --events --iters {ROUNDS} --size {SIZE}");
    let (qp, buffer) = (guest.qp(usual)?, guest.area(SIZE)?);
    let output = with_client(&Vec::from_iter(command.split(' ')), |mut socket| {
        let mut hello = [0; 52];
        socket.read_exact(&mut hello)?;
        let hello = fields(&hello)?;
        connect(guest, qp, native.address(), [hello[1], hello[2]])?;
        guest.receive(qp, buffer, 0)?;
        let gid = hex_pairs(guest.address()).concat();
        socket.write_all(format!("0000:{:06x}:000000:{gid}\0", qp.number).as_bytes())?;
        for round in 0..ROUNDS {
            let mut awaited = vec![(round, Status::SUCCESS)];
            awaited.extend((round > 0).then_some((ROUNDS, Status::SUCCESS)));
            guest.expect_all(&awaited);
            // What the program fills its buffer with.
            guest.expect_bytes(buffer, &[(0, &[0x7b; SIZE])]);
            guest.receive(qp, buffer, round + 1)?;
            guest.post(qp, SendWr::send(buffer.sge(0, SIZE)).id(ROUNDS))?;
        }
        guest.succeeds(ROUNDS);
        Ok(())
    })?;
    assert!(output.contains(&format!("{ROUNDS} iters in")), "{output}");
    Ok(())
}

fn ib_read_bw(native: &mut End, guest: &mut End) -> Result<()> {
    /// The length of the message that describes a QP and its buffer.
    const DESCRIPTION: usize = 108;
    let command =
        "ib_read_bw --gid-index 1 --CPU-freq --mtu 1024 --outs 16 --size 65536 --iters 20";
    let (qp, (buffer, _)) = (guest.qp(usual)?, guest.source(1 << 18)?);
    let (rkey, address, gid) = (
        buffer.rkey,
        buffer.address,
        hex_pairs(guest.address()).join(":"),
    );
    let ours = format!(
        "0000:0010:{:06x}:000000:{rkey:08x}:{address:016x}:{gid}:00000000:\0",
        qp.number
    );
    let output = with_client(&Vec::from_iter(command.split(' ')), |mut socket| {
        let (mut message, mut connected) = ([0; 1024], false);
        // The two sides compare their settings in step, so an echo agrees to everything.
        while let Ok(len @ 1..) = socket.read(&mut message) {
            let mut answer = &message[..len];
            if len == DESCRIPTION {
                if !std::mem::replace(&mut connected, true) {
                    let theirs = fields(answer)?;
                    connect(guest, qp, native.address(), [theirs[2], theirs[3]])?;
                }
                answer = ours.as_bytes();
            }
            // The last message needs no answer, and the program may be gone.
            let _ = socket.write_all(answer);
        }
        Ok(())
    })?;
    let is_result = |line: &&str| line.split_whitespace().take(2).eq(["65536", "20"]);
    output
        .lines()
        .find(is_result)
        .map(drop)
        .context(output.clone())
}
