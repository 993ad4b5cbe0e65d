//! A guest's `rdma_cm` against programs on this host's bare device, with the host's own `ib_cm`.
//!
//! The Rust guest plays the kernel's connection manager, as far as the daemon reads its messages.

use std::net::{IpAddr, Ipv4Addr};
use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};
use pvrdma_conformance::end::{Area, End, usual};
use pvrdma_driver::abi::{GRH_SIZE, GSI_QKEY, GSI_QPN, Gid, QpType, Status};
use pvrdma_driver::{Connection, Cq, Mr, Qp, QpConfig, SendWr, wait_for};
use pvrdma_testkit::Daemon;

use super::host_limits::Check;
use super::kernel_users::kernel;
use crate::host::{NIC, run};

#[rustfmt::skip]
pub const CHECKS: &[(&str, Check)] = &[
    ("guest_calls_rping", guest_calls_rping),
    ("rping_calls_a_guest", rping_calls_a_guest),
    ("request_is_repeated_until_the_guest_answers", request_is_repeated_until_the_guest_answers),
    ("refusals_pass_both_ways", refusals_pass_both_ways),
    ("guest_speaks_only_for_its_own_qps_and_network", guest_speaks_only_for_its_own_qps_and_network),
];

/// The lab's address of this host, and those that it gets for guests.
const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const GRANTED: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 101), Ipv4Addr::new(192, 0, 2, 102)];
const PORT: u16 = 7174;

const REQUEST: u8 = 0x10;
const REJECT: u8 = 0x12;
const REPLY: u8 = 0x13;
const READY: u8 = 0x14;
const DISCONNECT: u8 = 0x15;
const DISCONNECTED: u8 = 0x16;
/// The guest's id for each of its connections.
const OWN_ID: u32 = 0x1234_5678;
const PING: usize = 64;

fn gid(ip: Ipv4Addr) -> Gid {
    IpAddr::V4(ip).into()
}

/// The host has the granted addresses while this lives.
struct Addresses;

impl Addresses {
    fn add() -> Result<Self> {
        Self::change("add").map(|()| Self)
    }

    fn change(verb: &str) -> Result<()> {
        let change = |ip| run(&["ip", "address", verb, &format!("{ip}/24"), "dev", NIC]).map(drop);
        GRANTED.into_iter().try_for_each(change)
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        let _ = Self::change("delete");
    }
}

/// The guests are in different networks.
fn start() -> Result<(Daemon, Addresses)> {
    let addresses = Addresses::add()?;
    let [a, b] = GRANTED.map(|ip| format!("host-gid={ip},host-ports={PORT},network=at-{ip}"));
    Ok((
        Daemon::with_devices(&[&a, &b], &["--backend=verbs"])?,
        addresses,
    ))
}

fn await_listener(ip: Ipv4Addr) -> Result<()> {
    let is_it = |line: &str| line.contains("LISTEN") && line.contains(&format!("{ip}:{PORT}"));
    let listens =
        || run(&["rdma", "resource", "show", "cm_id"]).is_ok_and(|it| it.lines().any(is_it));
    Ok(wait_for("a listener", || Ok(listens().then_some(())))?)
}

fn rping(role: &str, ip: Ipv4Addr) -> Result<Child> {
    let mut command = Command::new("timeout");
    command.args(["30", "rping", role, "-V", "-C", "1", "-a", &ip.to_string()]);
    command.args(["-I", &HOST.to_string()]);
    Ok(command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?)
}

fn number(bytes: &[u8]) -> u64 {
    (bytes.iter()).fold(0, |value, &byte| value << 8 | u64::from(byte))
}

struct Manager {
    end: End,
    qp1: Qp,
    cq: Cq,
    outbox: Area,
    inbox: Area,
    peer: Gid,
    /// The daemon's id for the connection.
    peer_id: u32,
}

impl Manager {
    fn new(daemon: &Daemon, device: usize) -> Result<Self> {
        let (mut end, _) = kernel(daemon, device, gid(GRANTED[device]))?;
        let cq = end.create_cq(16)?;
        let qp1 = end.datagram_qp(QpConfig::new(QpType::GSI, cq), GSI_QKEY)?;
        await_listener(GRANTED[device])?;
        Ok(Self {
            qp1,
            cq,
            outbox: end.area(256)?,
            inbox: end.area(GRH_SIZE + 256)?,
            end,
            peer: gid(HOST),
            peer_id: 0,
        })
    }

    /// `fields` have their offsets in the body.
    fn send(&mut self, kind: u8, fields: &[(usize, &[u8])]) -> Result<()> {
        let mut message = [0; 256];
        message[..4].copy_from_slice(&[1, 7, 2, 3]);
        message[17] = kind;
        let ids = [OWN_ID, self.peer_id].map(u32::to_be_bytes);
        for (offset, bytes) in [(0, ids.as_flattened())].iter().chain(fields) {
            message[24 + offset..][..bytes.len()].copy_from_slice(bytes);
        }
        self.end.store(self.outbox.address, &message)?;
        let address = self.end.address_handle(self.peer);
        let send = SendWr::send(self.outbox.sge(0, 256)).to(address, GSI_QPN, GSI_QKEY);
        self.end.post(self.qp1, send.unsignalled())
    }

    /// Returns the body.
    #[track_caller]
    fn expect(&mut self, kind: u8) -> Result<Vec<u8>> {
        self.end.receive(self.qp1, self.inbox, 0)?;
        self.end.expect_on(self.cq, 0, Status::SUCCESS);
        let message = self.end.bytes(self.inbox.address + GRH_SIZE as u64, 256);
        // The daemon repeats a request that a slow test has yet to answer.
        if message[17] == REQUEST && kind != REQUEST {
            return self.expect(kind);
        }
        assert_eq!(message[17], kind, "{message:x?}");
        let expected_id = if kind == REQUEST { 0 } else { OWN_ID };
        assert_eq!(number(&message[28..32]), u64::from(expected_id));
        self.peer_id = number(&message[24..28]) as u32;
        Ok(message[24..].into())
    }

    /// With one read in each direction, and 7 retries of both kinds.
    fn request(&mut self, qp: u32, port: u16) -> Result<()> {
        self.peer_id = 0;
        let service = (0x0106_0000 | u64::from(port)).to_be_bytes();
        let qp = (qp << 8 | 1).to_be_bytes();
        let fields: [(_, &[u8]); _] =
            [(8, &service), (32, &qp), (39, &[1]), (47, &[7]), (50, &[7])];
        self.send(REQUEST, &fields)
    }

    /// The daemon supplies the sequence numbers and the MTU.
    fn connect(&mut self, qp: Qp, peer_qp: &[u8]) -> Result<()> {
        self.end
            .connect(qp, Connection::to(self.peer, number(peer_qp) as u32))
    }

    /// rping's message, which names a buffer.
    fn advertise(&mut self, qp: Qp, buffer: Mr) -> Result<()> {
        let message = self.end.area(16)?;
        let (address, key) = (buffer.address.to_be_bytes(), buffer.rkey.to_be_bytes());
        let bytes = [&address[..], &key, &(PING as u32).to_be_bytes()].concat();
        self.end.store(message.address, &bytes)?;
        self.end
            .post(qp, SendWr::send(message.sge(0, 16)).unsignalled())
    }

    /// Waits for such a message in `inbox`.
    fn advertised(&mut self, inbox: Area) -> Mr {
        self.end.succeeds(1);
        let bytes = self.end.bytes(inbox.address, 16);
        Mr {
            address: number(&bytes[..8]),
            rkey: number(&bytes[8..12]) as u32,
            ..inbox.mr
        }
    }
}

fn guest_calls_rping(_: &str) -> Result<()> {
    let (daemon, _addresses) = start()?;
    let (mut guest, server) = (Manager::new(&daemon, 0)?, rping("-s", HOST)?);
    await_listener(HOST)?;
    let (qp, inbox) = (guest.end.qp(usual)?, guest.end.area(16)?);
    guest.request(qp.number, PORT)?;
    let reply = guest.expect(REPLY)?;
    guest.connect(qp, &reply[12..15])?;
    guest.send(READY, &[])?;

    // The server reads a string from the first buffer, and writes it to the second.
    let (ping, pong) = (guest.end.area(PING)?, guest.end.area(PING)?);
    let text = [&[b'p'; PING - 1][..], &[0]].concat();
    guest.end.store(ping.address, &text)?;
    for buffer in [ping, pong] {
        guest.end.receive(qp, inbox, 1)?;
        guest.advertise(qp, buffer.mr)?;
        guest.advertised(inbox);
    }
    guest.end.expect_bytes(pong, &[(0, &text)]);
    guest.send(DISCONNECT, &[(8, &reply[12..15])])?;
    guest.expect(DISCONNECTED)?;
    let output = server.wait_with_output()?;
    ensure!(output.status.success(), "{output:?}");
    Ok(())
}

fn rping_calls_a_guest(_: &str) -> Result<()> {
    let (daemon, _addresses) = start()?;
    let mut guest = Manager::new(&daemon, 0)?;
    let mut client = rping("-c", GRANTED[0])?;
    let request = guest.expect(REQUEST)?;
    assert_eq!(number(&request[8..16]), 0x0106_0000 | u64::from(PORT));
    assert_eq!(
        request[56..88],
        *[gid(HOST).0, gid(GRANTED[0]).0].as_flattened()
    );
    let (qp, inbox, ping) = (
        guest.end.qp(usual)?,
        guest.end.area(16)?,
        guest.end.area(PING)?,
    );
    guest.connect(qp, &request[32..35])?;
    guest.end.receive(qp, inbox, 1)?;
    let own = (qp.number << 8).to_be_bytes();
    guest.send(REPLY, &[(12, &own), (24, &[1, 1]), (27, &[7 << 5])])?;
    guest.expect(READY)?;

    for transfer in [SendWr::read, SendWr::write] {
        let buffer = guest.advertised(inbox);
        let request = transfer(ping.sge(0, PING), buffer.remote(0));
        guest.end.run(qp, request, Status::SUCCESS);
        guest.end.receive(qp, inbox, 1)?;
        guest.advertise(qp, ping.mr)?;
    }
    assert_eq!(guest.end.bytes(ping.address, 12), b"rdma-ping-0:");
    assert_eq!(guest.expect(DISCONNECT)?[8..11], own[..3]);
    // It has compared the two buffers.
    ensure!(client.wait()?.success());
    Ok(())
}

fn request_is_repeated_until_the_guest_answers(_: &str) -> Result<()> {
    let (daemon, _addresses) = start()?;
    let mut guest = Manager::new(&daemon, 0)?;
    let client = rping("-c", GRANTED[0])?;
    let dropped = guest.expect(REQUEST)?;
    assert_eq!(guest.expect(REQUEST)?, dropped);
    guest.send(REJECT, &[])?;
    expect_rejection(client)
}

fn expect_rejection(client: Child) -> Result<()> {
    let complaint = String::from_utf8(client.wait_with_output()?.stderr)?;
    ensure!(complaint.contains("REJECTED"), "{complaint}");
    Ok(())
}

fn refusals_pass_both_ways(_: &str) -> Result<()> {
    const NO_SUCH_SERVICE: u64 = 8;
    let (daemon, _addresses) = start()?;
    let mut guest = Manager::new(&daemon, 0)?;
    let qp = guest.end.qp(usual)?;
    guest.request(qp.number, PORT + 1)?;
    assert_eq!(number(&guest.expect(REJECT)?[10..12]), NO_SUCH_SERVICE);

    let client = rping("-c", GRANTED[0])?;
    guest.expect(REQUEST)?;
    guest.send(REJECT, &[])?;
    expect_rejection(client)
}

fn guest_speaks_only_for_its_own_qps_and_network(_: &str) -> Result<()> {
    let (daemon, _addresses) = start()?;
    let (mut guest, mut other) = (Manager::new(&daemon, 0)?, Manager::new(&daemon, 1)?);
    let (own, others) = (guest.end.qp(usual)?, other.end.qp(usual)?);
    guest.request(others.number, PORT)?;
    guest.expect(REJECT)?;
    daemon.await_log("the guest's QP cannot use the adapter")?;

    guest.peer = gid(GRANTED[1]);
    guest.request(own.number, PORT)?;
    guest.expect(REJECT)?;
    daemon.await_log("the peer is a guest of another network")
}
