//! A connection for payloads, over loopback TCP: its handshake, and records in any pieces.
//!
//! It stays open for as long as its records are whole, and no longer if they are encrypted.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pvrdma_backend::directory::Directory;
use pvrdma_backend::link::{DATA_GREETING, Key};
use pvrdma_backend::tcp::frame::Frame;
use pvrdma_backend::tcp::network::Socket;
use pvrdma_backend::tcp::{Handshake, Hosts, Poller, Settings, TAG_BYTES};
use pvrdma_device::{Activity, Lane};
use pvrdma_driver::wait_for;
use pvrdma_testkit::two_hosts::encode;

use crate::input::Input;

fn settings(key: u8, allows_plain_text: bool) -> Settings {
    Settings {
        key: Key::new([key; 32]),
        allows_plain_text,
        linger: Duration::ZERO,
    }
}

fn serve(poller: &mut Poller, now: Instant) {
    poller.send(now);
    while poller.run(now, false) == Activity::Worked {}
}

pub fn run(input: &mut Input<'_>) -> Result<()> {
    let directory = Arc::<Directory>::default();
    let peer = directory.add_unlinked_peer();
    let hosts = Hosts::new(directory, settings(0, input.one_in(2)), NonZeroUsize::MIN);
    let (mut poller, now) = (hosts.poller(0, || {})?, Instant::now());
    let is_open = || !hosts.host(peer).streams().is_empty();

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut socket = TcpStream::connect(listener.local_addr()?)?;
    let mut accepted = listener.accept()?.0;
    socket.reset_on_close()?;
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    let has_key = !input.one_in(8);
    let own = settings((!has_key).into(), input.one_in(2));
    let mut handshake = Handshake::new(Some(input.pick(&[Lane::Express, Lane::Bulk])), now);
    handshake.advance(&mut socket, &own, now)?;
    accepted.read_exact(&mut [0; DATA_GREETING.len()])?;
    accepted.set_nonblocking(true)?;
    hosts.accept(peer, accepted);
    if !has_key {
        socket.write_all(input.0)?;
        serve(&mut poller, now);
        ensure!(!is_open(), "a stranger has a connection");
        return Ok(());
    }
    let session = wait_for("the daemon's offer", || {
        serve(&mut poller, now);
        Ok(handshake.advance(&mut socket, &own, now).transpose())
    })??;
    let mut sealer = session.ciphers.map(|(sealer, _)| sealer);

    let mut is_spoilt = false;
    while !input.is_empty() && !is_spoilt {
        let frame = input.pick(&[Frame::Ping, Frame::Pong, Frame::Probe]);
        let mut body = encode(&vec![frame; input.pick(&[1, 1, 0, 2, 40])]);
        if let Some(sealer) = &mut sealer {
            body.extend([0; TAG_BYTES]);
            sealer.seal(&mut body);
        }
        let whole = [&(body.len() as u32).to_be_bytes(), &body[..]].concat();
        let mut record = whole.clone();
        input.rarely_spoil(&mut record[..]);
        is_spoilt = record != whole;
        let (first, rest) = record.split_at(input.below(record.len()));
        for piece in [first, rest] {
            // The daemon may have hung up after the first.
            let _ = socket.write_all(piece);
            if input.one_in(2) {
                serve(&mut poller, now);
            }
        }
    }
    let stays_open = !is_spoilt;
    if is_spoilt && sealer.is_none() {
        serve(&mut poller, now);
        return Ok(());
    }
    let settled = wait_for("the connection", || {
        if is_spoilt {
            // A spoilt length may have the daemon wait for more.
            let _ = socket.write(&[0; 1 << 16]);
        }
        serve(&mut poller, now);
        Ok((is_open() == stays_open).then_some(()))
    });
    settled.with_context(|| format!("it should be open: {stays_open}"))
}
