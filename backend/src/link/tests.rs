//! Daemons' links on the loopback interface, each at an address of its own.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pvrdma_device::{Address, AddressChange, Destination};
use pvrdma_ring::abi::Gid;
use socket2::{Domain, Socket, Type};

use super::channel::{Error, MESSAGES_PER_FRAME, Sender};
use super::peer::Peer;
use super::*;
use crate::directory::{
    Change, Claim, Datagram, Directory, Member, Message, Outbox, Partner, PeerId, Route, Source,
};

const KEY: [u8; 32] = [7; 32];

fn gid(last: u8) -> Gid {
    IpAddr::from([198, 18, 0, last]).into()
}

/// A free port, at an address that no other test of this process has.
fn address() -> SocketAddr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let ip = IpAddr::from([127, 0, 7, NEXT.fetch_add(1, Ordering::Relaxed)]);
    TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap()
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never held");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Behind a router, whose MAC is no guest's.
fn routed(gid: Gid) -> Destination {
    Destination { gid, mac: [9; 6] }
}

fn claim(address: Address) -> AddressChange {
    let is_granted = false;
    AddressChange::Claim {
        address,
        is_granted,
    }
}

fn late_claim(address: Address) -> Change {
    let (first, last) = (u64::MAX, u64::MAX);
    Change::Claims(
        address,
        Some(Claim {
            first,
            last,
            ..Claim::default()
        }),
    )
}

/// What a peer says when its guest binds `gid`, after all of ours.
fn announce(gid: Gid) -> [Change; 2] {
    [Change::Bind(gid), late_claim(Address::Gid(gid))]
}

fn guest(directory: &Arc<Directory>, network: &str, host: Gid, own: Gid) -> Member {
    let mut member = Member::join(directory, "guest".into(), network, host);
    member.change_address(claim(Address::Gid(own)));
    member
}

fn datagram(source: Gid, destination: Gid, number: u32) -> Datagram {
    Datagram {
        source,
        destination,
        payload: number.to_le_bytes().into(),
        ..Datagram::default()
    }
}

fn next_datagram(member: &Member) -> Datagram {
    let mut datagram = None;
    eventually(|| {
        datagram = member.take_datagram();
        datagram.is_some()
    });
    datagram.unwrap()
}

struct Host {
    directory: Arc<Directory>,
    gid: Gid,
    link: Arc<Link>,
    data_connections: mpsc::Receiver<(PeerId, TcpStream)>,
    thread: Option<JoinHandle<()>>,
}

impl Host {
    fn start(own: SocketAddr, peer: impl Into<PeerAddress> + Clone) -> Self {
        let directory = Arc::default();
        let listener = TcpListener::bind(own).unwrap();
        let mut link = Link::new(&directory, listener, &[peer], &Key::new(KEY));
        let (arrived, data_connections) = mpsc::channel();
        link.on_data_connection(move |peer, stream| arrived.send((peer, stream)).unwrap());
        let link = Arc::new(link);
        let running = link.clone();
        Self {
            directory,
            gid: own.ip().into(),
            link,
            data_connections,
            thread: Some(thread::spawn(move || running.run().unwrap())),
        }
    }

    fn pair() -> (Self, Self) {
        let (first, second) = (address(), address());
        (Self::start(first, second), Self::start(second, first))
    }

    fn guest(&self, network: &str, own: Gid) -> Member {
        guest(&self.directory, network, self.gid, own)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.link.stop();
        self.thread.take().unwrap().join().unwrap();
    }
}

fn connect(from: SocketAddr, to: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(from.ip(), 0).into()).unwrap();
    socket.connect(&to.into()).unwrap();
    socket.into()
}

/// A host, and a connection to it from its peer, on which a test says what it likes.
fn host_and_script() -> (Host, Sender) {
    let (own, peer) = (address(), address());
    let host = Host::start(own, peer);
    (
        host,
        Sender::open(connect(peer, own), &Key::new(KEY)).unwrap(),
    )
}

fn join(id: u32, network: &str, host: Gid) -> Message {
    let network = network.into();
    Message::Change(id, Change::Join { network, host })
}

#[test]
fn first_claimant_holds_a_gid_until_its_device_is_removed() {
    let directory = Arc::default();
    let [mut first, mut second] = [(); 2].map(|()| guest(&directory, "red", gid(100), gid(1)));
    let mut apart = guest(&directory, "blue", gid(100), gid(1));
    first.change_address(AddressChange::Suspend(Address::Gid(gid(1))));
    assert!(!second.may_send_as(gid(1)));
    first.change_address(claim(Address::Gid(gid(1))));
    assert!(first.may_send_as(gid(1)) && !second.may_send_as(gid(1)) && apart.may_send_as(gid(1)));
    assert!(!second.send_datagram(datagram(gid(1), gid(1), 0)));
    drop(first);
    assert!(second.may_send_as(gid(1)));
}

#[test]
fn floating_address_goes_where_the_sender_resolved_it_on_either_host() {
    let (a, b) = Host::pair();
    let mut client = a.guest("red", gid(2));
    let mut servers = [&a, &b, &b].map(|host| host.guest("red", gid(1)));
    for (number, server) in (1..).zip(&mut servers) {
        server.change_address(claim(Address::Mac([number; 6])));
        server.add_qp(10 + u32::from(number));
    }
    for (number, (server, host)) in (1..).zip(servers.iter_mut().zip([&a, &b, &b])) {
        let (qp, destination_mac) = (10 + u32::from(number), [number; 6]);
        let destination = Destination {
            gid: gid(1),
            mac: destination_mac,
        };
        eventually(|| client.route(destination, qp) == Route::Qp(host.gid));
        eventually(|| server.route(routed(gid(2)), 0) != Route::Unowned);
        assert!(client.send_datagram(Datagram {
            destination_mac,
            ..datagram(gid(2), gid(1), qp)
        }));
        assert_eq!(next_datagram(server).payload, qp.to_le_bytes());
        assert!(server.send_datagram(datagram(gid(1), gid(2), qp)));
        assert_eq!(next_datagram(&client), datagram(gid(1), gid(2), qp));
    }
    assert_eq!(
        servers[0].clashes()[0].others,
        ["a guest of another host"; 2]
    );
}

#[test]
fn qps_are_reached_only_through_their_own_guest() {
    let (a, b) = Host::pair();
    let (mut ours, theirs, foreign) = (
        a.guest("red", gid(1)),
        b.guest("red", gid(2)),
        b.guest("blue", gid(3)),
    );
    foreign.add_qp(30);
    theirs.add_qp(20);
    eventually(|| ours.route(routed(gid(2)), 20) == Route::Qp(b.gid));
    assert_eq!(ours.route(routed(gid(2)), 30), Route::NoQp(b.gid));
    assert_eq!(ours.route(routed(gid(3)), 30), Route::Unowned);
    assert_eq!(ours.source(b.gid, 20), Source::Guest(gid(2)));
    assert_eq!(ours.source(b.gid, 30), Source::Foreign);
    assert_eq!(ours.source(b.gid, 40), Source::Unknown);
    assert!(ours.is_host(b.gid) && !ours.is_host(gid(2)));
    assert!(!ours.send_datagram(datagram(gid(1), gid(3), 0)));
    let [own, far, apart] = [1, 2, 3].map(|last| ours.remote_recipient(routed(gid(last))));
    let address = a.directory.peer_address(far.unwrap()).unwrap();
    assert_eq!((own, Gid::from(address.ip()), apart), (None, b.gid, None));

    theirs.remove_qp(20);
    eventually(|| ours.route(routed(gid(2)), 20) == Route::NoQp(b.gid));
    drop(theirs);
    eventually(|| ours.route(routed(gid(2)), 20) == Route::Unowned);
}

#[test]
fn datagram_qp_shows_the_gid_that_it_sends_as() {
    let (a, b) = Host::pair();
    let (mut ours, mut theirs) = (a.guest("red", gid(1)), b.guest("red", gid(2)));
    theirs.change_address(claim(Address::Gid(gid(3))));
    theirs.add_qp(20);
    theirs.set_source(20, gid(3));
    eventually(|| ours.source(b.gid, 20) == Source::Guest(gid(3)));
    theirs.set_source(20, gid(1));
    eventually(|| ours.source(b.gid, 20) == Source::Foreign);
}

#[test]
fn qp_is_known_before_a_datagram_that_names_it() {
    let (a, b) = Host::pair();
    let (mut client, mut server) = (a.guest("red", gid(1)), b.guest("red", gid(2)));
    eventually(|| client.route(routed(gid(2)), 0) != Route::Unowned);
    eventually(|| server.route(routed(gid(1)), 0) != Route::Unowned);
    for number in 2..200 {
        client.add_qp(number);
        assert!(client.send_datagram(datagram(gid(1), gid(2), number)));
        assert_eq!(next_datagram(&server), datagram(gid(1), gid(2), number));
        assert_eq!(server.route(routed(gid(1)), number), Route::Qp(a.gid));
    }
}

#[test]
fn either_daemon_may_start_late_or_again() {
    let (first, second) = (address(), address());
    let steady = Host::start(first, second);
    let mut ours = steady.guest("red", gid(1));
    ours.add_qp(10);
    for life in [2, 3, 4] {
        let restarted = Host::start(second, first);
        let mut theirs = restarted.guest("red", gid(life));
        eventually(|| theirs.route(routed(gid(1)), 10) == Route::Qp(steady.gid));
        eventually(|| ours.route(routed(gid(life)), 0) == Route::NoQp(restarted.gid));
        assert!(life == 2 || ours.route(routed(gid(life - 1)), 0) == Route::Unowned);
        assert!(ours.send_datagram(datagram(gid(1), gid(life), 0)));
        assert_eq!(next_datagram(&theirs).source, gid(1));
        // As in a crash, the guest has no time to leave.
        drop(restarted);
    }
}

#[test]
fn silent_peer_is_remembered_for_a_while() {
    let (own, far, directory) = (address(), address(), Arc::<Directory>::default());
    let mut ours = guest(&directory, "red", gid(100), gid(1));
    let (peer, listener) = (
        Peer::new(far, directory, Key::new(KEY)),
        TcpListener::bind(own).unwrap(),
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut stream = listener.accept().unwrap().0;
            stream.read_exact(&mut [0; 8]).unwrap();
            let mut inbound = peer.accept(stream).unwrap();
            eventually(|| matches!(peer.receive(&mut inbound), Err(Error::Closed)));
        });
        let mut sender = Sender::open(connect(far, own), &Key::new(KEY)).unwrap();
        let [bind, hold] = announce(gid(2)).map(|change| Message::Change(0, change));
        sender
            .send(&[join(0, "red", gid(200)), bind, hold])
            .unwrap();
    });
    peer.forget_if_silent(Instant::now());
    assert_eq!(ours.route(routed(gid(2)), 0), Route::NoQp(gid(200)));
    peer.forget_if_silent(Instant::now() + Duration::from_secs(31));
    assert_eq!(ours.route(routed(gid(2)), 0), Route::Unowned);
}

/// Which error a hang-up gives depends on how much was sent and unread at that moment.
fn is_hang_up<T>(outcome: Result<T, Error>) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
    match outcome {
        Ok(_) => false,
        Err(Error::Handshake | Error::Closed) => true,
        Err(Error::Io(error)) if matches!(error.kind(), BrokenPipe | ConnectionReset) => true,
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn only_a_named_peer_with_the_key_gets_in() {
    let (own, peer, stranger) = (address(), address(), address());
    let _host = Host::start(own, peer);
    let open = |from, key| Sender::open(connect(from, own), &Key::new(key));
    assert!(matches!(open(peer, [8; 32]), Err(Error::Handshake)));
    // A stranger is hung up on before it has said anything.
    assert_eq!(connect(stranger, own).read(&mut [0]).unwrap(), 0);
    assert!(is_hang_up(open(stranger, KEY)));
    let mut noise = connect(peer, own);
    noise.write_all(b"GET / HT").unwrap();
    assert_eq!(noise.read(&mut [0]).unwrap(), 0);
    assert!(open(peer, KEY).is_ok());
}

#[test]
fn stalled_handshakes_hold_up_no_other_and_are_limited() {
    let (own, peer) = (address(), address());
    let _host = Host::start(own, peer);
    let stall = |_| {
        let mut stream = connect(peer, own);
        stream.write_all(b"pvrdmadL\0\x04\0\x01\0\x01").unwrap();
        stream.read_exact(&mut [0; 6]).unwrap();
        stream
    };
    let mut stalled = Vec::from_iter((0..7).map(stall));
    let open = || Sender::open(connect(peer, own), &Key::new(KEY));
    let _eighth = open().unwrap();
    assert!(is_hang_up(open()));
    stalled.pop();
    eventually(|| open().is_ok());
}

#[test]
fn peer_cannot_take_our_qps_nor_with_a_later_claim_our_addresses() {
    let (host, mut script) = host_and_script();
    let (mut ours, neighbour) = (host.guest("red", gid(1)), host.guest("red", gid(2)));
    let foreign = host.guest("blue", gid(3));
    neighbour.add_qp(20);
    foreign.add_qp(30);
    let changes = [
        announce(gid(2)),
        announce(gid(9)),
        [20, 30].map(Change::AddQp),
    ]
    .concat();
    let mut messages = vec![join(0, "red", host.gid)];
    messages.extend(changes.into_iter().map(|change| Message::Change(0, change)));
    let mut too_long = datagram(gid(9), gid(1), 0);
    too_long.payload.resize(Datagram::MAX_BYTES + 1, 0);
    let (forged, astray) = (datagram(gid(2), gid(1), 1), datagram(gid(9), gid(3), 2));
    let honest = datagram(gid(9), gid(1), 3);
    let datagrams = [too_long, forged, astray, honest.clone()];
    messages.extend(datagrams.map(|datagram| Message::Datagram(0, datagram)));
    script.send(&messages).unwrap();

    assert_eq!(next_datagram(&ours), honest);
    assert!(foreign.take_datagram().is_none());
    assert_eq!(ours.source(host.gid, 20), Source::Guest(gid(2)));
    assert_eq!(ours.route(routed(gid(9)), 30), Route::NoQp(host.gid));
    assert!(ours.send_datagram(datagram(gid(1), gid(2), 4)) && neighbour.take_datagram().is_some());
}

#[test]
fn qp_of_another_host_welcomes_only_the_one_that_it_is_connected_to() {
    let (host, mut script) = host_and_script();
    let (mut ours, mut neighbour) = (host.guest("red", gid(1)), host.guest("red", gid(2)));
    let (far, mac) = (routed(gid(9)), [9; 6]);
    let mut tell = |changes: &[Change]| {
        let messages = changes.iter().map(|it| Message::Change(0, it.clone()));
        script.send(&Vec::from_iter(messages)).unwrap();
    };
    assert_eq!(ours.is_partner(far, 30, 20), None);
    let (network, host) = ("red".into(), gid(99));
    tell(&[Change::Join { network, host }, Change::AddQp(30)]);
    tell(&announce(far.gid));
    eventually(|| ours.is_partner(far, 30, 20) == Some(false));

    let (gid, qp) = (gid(1), 20);
    tell(&[Change::Connect(30, Some(Partner { gid, mac, qp }))]);
    eventually(|| ours.is_partner(far, 30, 20) == Some(true));
    assert_eq!(ours.is_partner(far, 30, 21), Some(false));
    assert_eq!(neighbour.is_partner(far, 30, 20), Some(false));
    tell(&[Change::Connect(30, None)]);
    eventually(|| ours.is_partner(far, 30, 20) == Some(false));
}

#[test]
fn nonsense_and_excess_end_the_connection() {
    let encode = |messages: Vec<Message>| {
        let frames = messages
            .chunks(1024)
            .map(|frame| postcard::to_stdvec(frame).unwrap());
        frames.collect::<Vec<_>>()
    };
    let claim = |number: u32| Change::Bind(IpAddr::from(number.to_be_bytes()).into());
    let claims = (0..300).map(|number| Message::Change(0, claim(number)));
    let hold = |number: u64| {
        late_claim(Address::Mac(std::array::from_fn(|at| {
            number.to_le_bytes()[at]
        })))
    };
    let holds = (0..2000).map(|number| Message::Change(0, hold(number)));
    let scripts = [
        vec![vec![0xff; 100]],
        encode(
            [join(0, "red", gid(200))]
                .into_iter()
                .chain(holds)
                .collect(),
        ),
        encode(vec![join(0, &"n".repeat(65), gid(200))]),
        encode((0..5000).map(|id| join(id, "red", gid(200))).collect()),
        encode(
            [join(0, "red", gid(200))]
                .into_iter()
                .chain(claims)
                .collect(),
        ),
    ];
    for frames in scripts {
        let (_host, mut script) = host_and_script();
        for frame in frames {
            let _ = script.send_bytes(&frame);
        }
        eventually(|| is_hang_up(script.send(&[])));
    }
}

#[test]
fn frame_holds_the_largest_messages() {
    let (_host, mut script) = host_and_script();
    let datagram = Datagram {
        source_qp: u32::MAX,
        class_and_flow: u32::MAX,
        vlan: Some(u16::MAX),
        payload: vec![0xff; Datagram::MAX_BYTES],
        ..Datagram::default()
    };
    let frame = vec![Message::Datagram(u32::MAX, datagram); MESSAGES_PER_FRAME];
    script.send(&frame).unwrap();
}

#[test]
fn outbox_of_a_slow_peer_stays_bounded() {
    let outbox = Outbox::default();
    outbox.connect();
    let put = |message: Message| (0..100_000).filter(|_| outbox.put(message.clone())).count();
    assert_eq!(put(Message::Datagram(0, Datagram::default())), 32768);
    assert_eq!(outbox.take(Duration::ZERO).unwrap().len(), 32768);
    assert_eq!(put(Message::Change(0, Change::AddQp(2))), 16384);
    assert!(outbox.take(Duration::ZERO).is_none());
}

#[test]
fn a_named_peer_is_found_late_followed_when_it_moves_and_kept_without_its_name() {
    let (own, places) = (address(), [address(), address()]);
    let unknown = || Err("unknown name".to_owned());
    let answer = Arc::new(parking_lot::Mutex::new(unknown()));
    let asked = answer.clone();
    let named = Host::start(
        own,
        PeerAddress::named("far".into(), move |_| asked.lock().clone()),
    );
    let state = || named.link.peers().next().unwrap();
    eventually(|| state().problem.as_deref() == Some("unknown name"));
    for (place, found) in [
        (places[0], Ok(Some(places[0]))),
        (places[1], Ok(Some(places[1]))),
        (places[1], unknown()),
    ] {
        *answer.lock() = found;
        let far = Host::start(place, own);
        eventually(|| far.link.peers().all(|peer| peer.problem.is_none()));
        eventually(|| state().problem.is_none() && state().address == Some(place));
    }
}

#[test]
fn daemons_agree_on_the_highest_version_that_both_speak() {
    let (own, peer) = (address(), address());
    let _host = Host::start(own, peer);
    let open = |oldest, newest| {
        Sender::open_speaking(
            Versions { oldest, newest },
            connect(peer, own),
            &Key::new(KEY),
        )
    };
    let ours = Versions::OURS.newest;
    assert_eq!(open(ours, ours + 2).unwrap().version, ours);
    let refusal = open(ours + 1, ours + 2).err().unwrap().to_string();
    assert!(
        refusal.contains(&format!("speaks versions {}", Versions::OURS)),
        "{refusal}"
    );
}

#[test]
fn the_first_release_is_recognised() {
    let (own, peer) = (address(), address());
    let host = Host::start(own, peer);
    connect(peer, own)
        .write_all(&[&[0, 48][..], &[5; 48]].concat())
        .unwrap();
    eventually(|| {
        host.link
            .peers()
            .all(|it| it.problem.unwrap().contains("0.1.0"))
    });
}

#[test]
fn a_peers_connection_for_payloads_is_handed_over_after_its_greeting() {
    let (own, peer) = (address(), address());
    let host = Host::start(own, peer);
    let mut theirs = connect(peer, own);
    theirs.write_all(b"pvrdmadTrest").unwrap();
    let (id, mut ours) = host.data_connections.recv().unwrap();
    assert_eq!(host.directory.peer_address(id), Some(peer));
    let mut rest = Vec::new();
    let error = ours.read_to_end(&mut rest).unwrap_err();
    assert_eq!(
        (error.kind(), &rest[..]),
        (std::io::ErrorKind::WouldBlock, &b"rest"[..])
    );
}

/// The rule is tested with the address book. This is that it holds across hosts, on each of them.
#[test]
fn both_hosts_agree_on_who_holds_an_address() {
    use AddressChange::{Release, Suspend, VmmLeft};
    let (a, b) = Host::pair();
    let hosts = [&a, &b];
    let mut rivals = [0, 1].map(|host| hosts[host].guest("red", gid(1 + host as u8)));
    let mut clients = [0, 1].map(|host| hosts[host].guest("red", gid(3 + host as u8)));
    let (contested, mac) = (Address::Gid(gid(9)), Address::Mac([2; 6]));
    let granted = AddressChange::Claim {
        address: contested,
        is_granted: true,
    };
    let (by_gid, by_mac) = (
        routed(gid(9)),
        Destination {
            gid: gid(9),
            mac: [2; 6],
        },
    );
    for (step, (rival, change, destination, holder)) in (100..).zip([
        (1, claim(contested), by_gid, Some(1)),
        (0, claim(contested), by_gid, Some(1)),
        (1, Suspend(contested), by_gid, None),
        (1, Release(contested), by_gid, Some(0)),
        (1, claim(contested), by_gid, Some(1)),
        (0, granted, by_gid, Some(0)),
        (1, granted, by_gid, Some(1)),
        (0, claim(mac), by_mac, Some(0)),
        (1, claim(mac), by_mac, Some(0)),
        (0, Suspend(mac), by_mac, Some(0)),
        (0, granted, by_gid, Some(0)),
        // The other lay in wait, so the MAC is nobody's and the GID decides.
        (0, VmmLeft, by_mac, Some(0)),
        (1, claim(mac), by_mac, Some(1)),
    ]) {
        rivals[rival].change_address(change);
        rivals[rival].add_qp(step);
        for client in &mut clients {
            eventually(|| {
                matches!(
                    client.route(routed(gid(1 + rival as u8)), step),
                    Route::Qp(_)
                )
            });
            let expected =
                holder.map_or(Route::Unowned, |host: usize| Route::NoQp(hosts[host].gid));
            assert_eq!(client.route(destination, 0), expected, "in step {step}");
        }
    }
}
