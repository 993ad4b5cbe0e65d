//! The link between daemons, over loopback TCP: bytes from a stranger, and messages from a peer
//! that has the key. Half of the inputs go to a connection for payloads instead.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use pvrdma_backend::directory::{Datagram, Directory, Message};
use pvrdma_backend::link::{Key, Link, Sender};
use pvrdma_driver::{TIMEOUT, numbered_gid};
use socket2::SockRef;

use crate::directory::{change, has_its_place, own_guest, routed};
use crate::input::Input;
use crate::peer_records;

const KEY: [u8; 32] = [7; 32];

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    if input.one_in(2) {
        return peer_records::run(input);
    }
    let directory = Arc::<Directory>::default();
    let (mut guest, own) = (own_guest(&directory), numbered_gid(0));
    let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let (listener, silent_peer) = (listen()?, listen()?);
    let address = listener.local_addr()?;
    let link = Link::new(
        &directory,
        listener,
        &[silent_peer.local_addr()?],
        &Key::new(KEY),
    );
    std::thread::scope(|scope| {
        let server = scope.spawn(|| link.run());
        let outcome = play_peer(input, address);
        link.stop();
        server.join().expect("the link does not panic")?;
        outcome
    })?;

    ensure!(has_its_place(&mut guest), "a peer took a guest's place");
    for gid in (0..4).map(numbered_gid) {
        let _ = (
            guest.route(routed(gid), 1),
            guest.source(gid, 1),
            guest.is_host(gid),
        );
    }
    while let Some(datagram) = guest.take_datagram() {
        ensure!(datagram.destination == own && datagram.payload.len() <= Datagram::MAX_BYTES);
        ensure!(datagram.source != own, "a peer spoke as our guest");
    }
    Ok(())
}

/// Returns once the daemon has hung up.
fn play_peer(input: &mut Input<'_>, address: SocketAddr) -> Result<()> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    // Otherwise closed connections would use up the machine's ports.
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    if !input.one_in(8) {
        let mut sender = Sender::open(stream.try_clone()?, &Key::new(KEY))?;
        while input.0.len() > 16 && sender.send_bytes(&frame(input)?).is_ok() {}
    }
    // This ends whatever frame the input has begun, which then fails authentication.
    let _ = stream.write_all(&[input.0, &[0; 2 + u16::MAX as usize]].concat());
    match stream.read_to_end(&mut Vec::new()) {
        Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(error.into()),
        _ => Ok(()),
    }
}

fn frame(input: &mut Input<'_>) -> Result<Vec<u8>> {
    let messages: Vec<_> = (0..input.below(32)).map(|_| message(input)).collect();
    let mut bytes = postcard::to_stdvec(&messages)?;
    input.spoil(&mut bytes[..]);
    Ok(bytes)
}

fn message(input: &mut Input<'_>) -> Message {
    let guest = input.below(3) as u32;
    match input.below(16) {
        0 => [Message::BeginTable, Message::EndTable, Message::Probe][input.below(3)].clone(),
        1..=3 => {
            let datagram = Datagram {
                source: numbered_gid(input.below(4)),
                destination: numbered_gid(input.below(3)),
                payload: vec![0; input.pick(&[0, 256, 257])],
                ..Default::default()
            };
            Message::Datagram(guest, datagram)
        }
        _ => Message::Change(guest, change(input)),
    }
}
