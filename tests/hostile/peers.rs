//! A daemon that has the key, and misuses the connections that carry payloads.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use pvrdma_backend::link::{DATA_GREETING, Key};
use pvrdma_backend::tcp::frame::{Addressee, Frame, MAX_SLICE, QpName, Route, Slice};
use pvrdma_backend::tcp::{Cipher, Handshake, Settings, TAG_BYTES};
use pvrdma_device::{Destination, Lane, Op, Remote};
use pvrdma_driver::{Node, Placement, TIMEOUT, numbered_gid, pattern, wait_for};
use pvrdma_testkit::holdings::Holdings;
use pvrdma_testkit::linked::{PEER_KEY, Peering};
use pvrdma_testkit::two_hosts::encode;
use pvrdma_testkit::{Daemon, send_between};
use socket2::{Domain, Socket, Type};

/// Three hosts with a guest each. The test makes further connections from the culprit's address.
struct Fleet {
    victim: Node,
    culprit: Node,
    bystander: Node,
    /// The victim's and the culprit's.
    addresses: [SocketAddr; 2],
    /// In the order of the guests.
    daemons: [Daemon; 3],
}

struct Connection(TcpStream, Cipher);

impl Fleet {
    fn new() -> Result<Self> {
        let (peering, mut other) = (Peering::new()?, Peering::new()?);
        other.addresses[0] = peering.addresses[0];
        let second_peer = format!("--peer={}", other.addresses[1]);
        let daemons = [
            peering.start(0, &[""], &[&second_peer])?,
            peering.start(1, &[""], &["--log-level=debug"])?,
            other.start(1, &[""], &[])?,
        ];
        let boot =
            |host: usize| anyhow::Ok(Node::new(daemons[host].guest(0)?, numbered_gid(host))?);
        let mut fleet = Self {
            victim: boot(0)?,
            culprit: boot(1)?,
            bystander: boot(2)?,
            addresses: peering.addresses,
            daemons,
        };
        send_between(&mut fleet.culprit, &mut fleet.victim)?;
        fleet.expect_bystander_works().map(|()| fleet)
    }

    fn expect_bystander_works(&mut self) -> Result<()> {
        send_between(&mut self.victim, &mut self.bystander)?;
        send_between(&mut self.bystander, &mut self.victim)
    }

    fn dial(&self) -> Result<TcpStream> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::new(self.addresses[1].ip(), 0).into())?;
        socket.connect(&self.addresses[0].into())?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        Ok(socket.into())
    }

    fn connect(&self, key: [u8; 32]) -> Result<Connection> {
        let settings = Settings {
            key: Key::new(key),
            allows_plain_text: false,
            linger: Duration::ZERO,
        };
        let (mut socket, now) = (self.dial()?, Instant::now());
        let session = Handshake::new(Some(Lane::Bulk), now).advance(&mut socket, &settings, now)?;
        let (sealer, _) = session
            .and_then(|it| it.ciphers)
            .context("the handshake did not end")?;
        Ok(Connection(socket, sealer))
    }

    fn resident_mebibytes(&self) -> Result<usize> {
        let status = std::fs::read_to_string(self.daemons[0].proc_path("status"))?;
        let mut words = status
            .split_whitespace()
            .skip_while(|&word| word != "VmHWM:");
        Ok(words.nth(1).context("no VmHWM")?.parse::<usize>()? >> 10)
    }
}

impl Connection {
    fn record(&mut self, frames: &[u8]) -> Vec<u8> {
        let mut body = [frames, &[0; TAG_BYTES]].concat();
        self.1.seal(&mut body);
        [&(body.len() as u32).to_be_bytes(), &body[..]].concat()
    }

    fn send(&mut self, frames: &[u8]) -> io::Result<()> {
        let record = self.record(frames);
        self.0.write_all(&record)
    }
}

fn first_guest_number(daemon: &Daemon) -> Result<u32> {
    let log = daemon.log();
    let latest = log.rsplit_once("numbering guests from ");
    let number = latest.and_then(|(_, rest)| rest.lines().next());
    Ok(number.context("the log has no number")?.parse()?)
}

#[test]
fn no_guest_is_taken_for_one_of_its_daemons_predecessor() -> Result<()> {
    let peering = Peering::new()?;
    let mut daemon = peering.start(0, &[""], &["--log-level=debug"])?;
    daemon.await_log("numbering guests")?;
    let before = first_guest_number(&daemon)?;
    daemon.restart(Signal::SIGTERM)?;
    wait_for("other numbers", || {
        Ok(first_guest_number(&daemon)
            .ok()
            .filter(|&now| now != before))
    })?;
    Ok(())
}

#[track_caller]
fn expect_reset(mut socket: &TcpStream) {
    let error = socket
        .read_to_end(&mut Vec::new())
        .expect_err("the daemon resets it");
    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn nonsense_ends_its_own_connection_and_the_log_names_it() -> Result<()> {
    let mut fleet = Fleet::new()?;
    let unrouted = Frame::Request(read_of(Remote { addr: 0, rkey: 0 }));
    type Spoil = fn(&mut Vec<u8>);
    let cases: [(&[u8], Spoil, &str); 6] = [
        (
            &pattern(1, 1000)
                .iter()
                .map(|byte| byte | 0x40)
                .collect::<Vec<_>>(),
            |_| {},
            "a frame is malformed",
        ),
        (
            &encode(&[Frame::Data(100)])[..50],
            |_| {},
            "a frame whose lengths do not fit",
        ),
        (&encode(&[unrouted]), |_| {}, "a request with no route"),
        (&encode(&[Frame::Done(1)]), |_| {}, "a reply to nobody"),
        (
            &encode(&[Frame::Ping]),
            |record| record[4] ^= 1,
            "a record failed authentication",
        ),
        (
            &encode(&[Frame::Ping]),
            |record| record[0] = 1,
            "too long a record",
        ),
    ];
    for (frames, spoil, complaint) in cases {
        let mut connection = fleet.connect(PEER_KEY)?;
        let mut record = connection.record(frames);
        spoil(&mut record);
        connection.0.write_all(&record)?;
        expect_reset(&connection.0);
        fleet.daemons[0].await_log(complaint)?;
        fleet.expect_bystander_works()?;
    }
    assert!(fleet.connect([1; 32]).is_err());
    fleet.daemons[0].await_log("both daemons need the same key")
}

fn read_of(from: Remote) -> Slice {
    Slice {
        psn: 0,
        packets: 64,
        op: Op::Read { from },
        is_solicited: false,
        is_repeat: true,
        total: MAX_SLICE,
        offset: 0,
        len: MAX_SLICE,
    }
}

#[test]
fn a_flood_whose_replies_are_never_read_costs_bounded_memory() -> Result<()> {
    let mut fleet = Fleet::new()?;
    let (ours, theirs) = fleet
        .victim
        .pair_with(&mut fleet.culprit, |config| config)?;
    let (_, mr) = fleet
        .victim
        .registered(MAX_SLICE as usize, Placement::Adjacent)?;
    let route = Frame::Route(Route {
        requester: Addressee {
            qp: QpName {
                guest: first_guest_number(&fleet.daemons[1])?,
                handle: theirs.handle,
            },
            attempt: 0,
        },
        destination: Destination {
            gid: fleet.victim.gid,
            mac: [0; 6],
        },
        to: ours.number,
        from: theirs.number,
        is_reliable: true,
    });
    let read = Frame::Request(read_of(Remote {
        addr: mr.address,
        rkey: mr.rkey,
    }));
    let (before, mut connection) = (fleet.resident_mebibytes()?, fleet.connect(PEER_KEY)?);
    let frames = encode(&[&[route][..], &[read; 1000]].concat());
    // Together they ask for 6 GiB.
    let _ = (0..100).try_for_each(|_| connection.send(&frames));
    fleet.daemons[0].await_log("more requests than it takes replies to")?;
    let grown = fleet.resident_mebibytes()? - before;
    assert!((8..48).contains(&grown), "{grown} MiB");
    fleet.expect_bystander_works()
}

#[test]
fn others_are_served_during_a_flood() -> Result<()> {
    let mut fleet = Fleet::new()?;
    let (mut connection, frames) = (fleet.connect(PEER_KEY)?, encode(&[Frame::Probe; 50_000]));
    let socket = connection.0.try_clone()?;
    let flood = std::thread::spawn(move || while connection.send(&frames).is_ok() {});
    (0..3).try_for_each(|_| fleet.expect_bystander_works())?;
    assert!(!flood.is_finished());
    socket.shutdown(std::net::Shutdown::Both)?;
    flood.join().expect("the flood ends quietly");
    Ok(())
}

#[test]
fn connections_from_one_peer_do_not_pile_up() -> Result<()> {
    let mut fleet = Fleet::new()?;
    let mut holdings = Holdings::of(&fleet.daemons[0])?;
    let open = (0..20)
        .map(|_| fleet.connect(PEER_KEY))
        .collect::<Result<Vec<_>>>()?;
    let begin = |_| {
        let mut socket = fleet.dial()?;
        // The daemon may have hung up already.
        let _ = socket.write_all(&DATA_GREETING);
        Ok(socket)
    };
    let half_open = (0..100).map(begin).collect::<Result<Vec<_>>>()?;
    fleet.expect_bystander_works()?;
    // One of those that are open may stay, and the bystander may have dialled too.
    holdings.descriptors += 2;
    holdings.await_no_more(&fleet.daemons[0])?;
    // It is the one whose handshake the daemon ended last, which need not be our last.
    let is_reset = |Connection(socket, _): &&Connection| {
        let read =
            (socket.set_nonblocking(true)).and_then(|()| io::copy(&mut &*socket, &mut io::sink()));
        read.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionReset)
    };
    assert!(open.iter().filter(is_reset).count() >= open.len() - 1);
    drop(half_open);
    Ok(())
}
