//! The link to the daemons of other hosts, as the command line describes it.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use parking_lot::Mutex;
use pvrdma_backend::directory::Directory;
use pvrdma_backend::link::{Key, Link, PeerAddress};
use socket2::{Domain, Socket, Type};

use super::Mistake;
use super::etcd::Etcd;

#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
pub struct Peers {
    /// Link to the daemon of another host; repeat for more
    #[arg(long = "peer", value_name = "HOST[:PORT]", value_parser = parse_peer)]
    peers: Vec<PeerSetting>,
    /// The 32 secret bytes that linked daemons share
    #[arg(long = "peer-key", value_name = "FILE")]
    key: Option<PathBuf>,
    /// The address by which peers know this daemon [default: any, or on the verbs backend that of its
    /// GID; port 7820]
    #[arg(long = "peer-listen", value_name = "IP[:PORT]", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Encrypt and authenticate payloads; off, for trusted links, holds where the peer has it too
    /// [default: on]
    #[arg(long = "peer-encryption", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    encryption: Option<bool>,
    #[command(flatten)]
    pub etcd: Etcd,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum PeerSetting {
    Address(SocketAddr),
    /// `host:port`
    Name(String),
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    let with_default_port = |ip: IpAddr| SocketAddr::new(ip, Link::DEFAULT_PORT);
    let address = text
        .parse()
        .or_else(|_| text.parse().map(with_default_port));
    address.map_err(|_| anyhow!("write it like 192.0.2.1, 192.0.2.1:7820 or [2001:db8::1]:7820"))
}

fn parse_peer(text: &str) -> Result<PeerSetting> {
    if let Ok(address) = parse_address(text) {
        return Ok(PeerSetting::Address(address));
    }
    let (host, port) = match text.split_once(':') {
        Some((host, port)) => (host, port.parse().ok().map(NonZeroU16::get)),
        None => (text, Some(Link::DEFAULT_PORT)),
    };
    let is_label = |label: &str| {
        !label.is_empty() && (label.chars()).all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let mut labels = host.strip_suffix('.').unwrap_or(host).split('.');
    // What ends in a number is an address with a slip in it.
    let is_name = labels.clone().all(is_label)
        && labels
            .next_back()
            .is_some_and(|it| it.parse::<u64>().is_err());
    let port = port
        .filter(|_| is_name)
        .context("write it like host2, host2:7820, 192.0.2.1 or [2001:db8::1]:7820")?;
    Ok(PeerSetting::Name(format!(
        "{}:{port}",
        host.to_ascii_lowercase()
    )))
}

/// The address that stands for all of this host's, in both families unless it lacks IPv6.
fn any_ip() -> IpAddr {
    match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(_) => Ipv6Addr::UNSPECIFIED.into(),
        Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}

fn listen(own: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(own), Type::STREAM, None)?;
    if own.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&own.into())?;
    socket.listen(libc::SOMAXCONN)?;
    Ok(socket.into())
}

/// Records which peer has which address, because the link tells peers apart by address.
#[derive(Clone)]
struct AddressChooser {
    own: SocketAddr,
    holders: Arc<Mutex<HashMap<IpAddr, usize>>>,
}

impl AddressChooser {
    /// Picks one of a peer's `addresses`. A daemon passes over its own, so that all hosts can be
    /// given one list.
    fn choose(&self, peer: usize, addresses: &[SocketAddr]) -> Result<Option<SocketAddr>> {
        let own = self.own;
        if addresses.contains(&own) {
            return Ok(None);
        }
        let first = addresses.first().context("it has no address")?;
        let reachable = addresses
            .iter()
            .find(|it| it.is_ipv4() == own.is_ipv4() || own.ip() == Ipv6Addr::UNSPECIFIED);
        let address = reachable.with_context(|| {
            format!("the peer {first} cannot be reached from {own}; see --peer-listen")
        })?;
        let mut holders = self.holders.lock();
        holders.retain(|_, holder| *holder != peer);
        ensure!(
            *holders.entry(address.ip()).or_insert(peer) == peer,
            "two peers have the address {}, by which they are told apart",
            address.ip()
        );
        Ok(Some(*address))
    }

    /// Debian gives a host's own name a loopback address.
    fn choose_by_name(&self, peer: usize, addresses: &[SocketAddr]) -> Result<Option<SocketAddr>> {
        let is_loopback = |it: &SocketAddr| it.ip().is_loopback() && it.port() == self.own.port();
        match !self.own.ip().is_loopback() && addresses.iter().any(is_loopback) {
            true => Ok(None),
            false => self.choose(peer, addresses),
        }
    }
}

impl Peers {
    pub fn is_empty(&self) -> bool {
        self.peers.is_empty() && !self.etcd.is_used()
    }

    pub fn allows_plain_text(&self) -> bool {
        self.encryption == Some(false)
    }

    /// None with etcd, where a peer may name any port.
    pub fn ports(&self) -> Option<Vec<u16>> {
        let port = |peer: &PeerSetting| match peer {
            PeerSetting::Address(address) => Some(address.port()),
            PeerSetting::Name(name) => name.rsplit_once(':')?.1.parse().ok(),
        };
        (!self.etcd.is_used()).then(|| self.peers.iter().filter_map(port).collect())
    }

    /// Those that need looking up, as `host:port`.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.peers.iter().filter_map(|peer| match peer {
            PeerSetting::Name(name) => Some(name.as_str()),
            PeerSetting::Address(_) => None,
        })
    }

    /// Not left to the parser of flags, which sees the file's settings one by one.
    pub fn check(&self, has_usual_ip: bool) -> Result<(), Mistake> {
        let is_own_ip_known = self
            .listen
            .map_or(has_usual_ip, |it| !it.ip().is_unspecified());
        let is_fleet = self.etcd.is_used();
        let (key, needed) = match (self.is_empty(), &self.key, self.listen) {
            (false, None, _) => (if is_fleet { "etcd" } else { "peer" }, "--peer-key"),
            (true, Some(_), _) => ("peer-key", "--peer or --etcd"),
            (true, _, Some(_)) => ("peer-listen", "--peer or --etcd"),
            _ if is_fleet && !is_own_ip_known => (
                "etcd",
                "--peer-listen, with the address by which other hosts reach this one",
            ),
            _ if is_fleet && self.names().next().is_some() => {
                ("etcd", "each --peer to be an IP address")
            }
            _ => return self.etcd.check(),
        };
        Err(Mistake::new(key, format!("--{key} needs {needed}")))
    }

    pub fn read_key(&self) -> Result<Option<Key>> {
        let read = |path: &PathBuf| {
            Key::read(path).with_context(|| format!("cannot use the key file {path:?}"))
        };
        self.key.as_ref().map(read).transpose()
    }

    /// Reads the key and listens, if there are peers. Names go to `look_up` later, and again and
    /// again, so a name server that is down keeps no daemon from starting.
    pub fn open(
        &self,
        directory: &Arc<Directory>,
        usual_ip: Option<IpAddr>,
        look_up: impl Fn(&str) -> Result<Vec<SocketAddr>> + Clone + Send + Sync + 'static,
    ) -> Result<Option<Link>> {
        let Some(key) = self.read_key()? else {
            return Ok(None);
        };
        let usual = || SocketAddr::new(usual_ip.unwrap_or_else(any_ip), Link::DEFAULT_PORT);
        let own = self.listen.unwrap_or_else(usual);
        let peers = self.other_than(own, look_up)?;
        let listener = listen(own)
            .with_context(|| format!("cannot listen for peers at {own}; see --peer-listen"))?;
        Ok(Some(Link::new(directory, listener, &peers, &key)))
    }

    fn other_than(
        &self,
        own: SocketAddr,
        look_up: impl Fn(&str) -> Result<Vec<SocketAddr>> + Clone + Send + Sync + 'static,
    ) -> Result<Vec<PeerAddress>> {
        let holders = Arc::default();
        let (chooser, mut others) = (AddressChooser { own, holders }, Vec::new());
        for (number, peer) in self.peers.iter().cloned().enumerate() {
            match peer {
                PeerSetting::Address(address) => {
                    others.extend(chooser.choose(number, &[address])?.map(PeerAddress::from));
                }
                PeerSetting::Name(name) => {
                    let (chooser, look_up) = (chooser.clone(), look_up.clone());
                    others.push(PeerAddress::named(name, move |name| {
                        let chosen =
                            look_up(name).and_then(|all| chooser.choose_by_name(number, &all));
                        chosen.map_err(|error| format!("{error:#}"))
                    }));
                }
            }
        }
        Ok(others)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// The addresses of the peers that are not this daemon.
    fn others(own: &str, all: &[&str]) -> Result<Vec<String>> {
        let peers = Peers {
            peers: all
                .iter()
                .map(|text| parse_peer(text))
                .collect::<Result<_>>()?,
            ..Peers::default()
        };
        let look_up = |name: &str| {
            let addresses: &[_] = match name {
                "one:7820" => &["192.0.2.1:7820"],
                "debian:7820" => &["127.0.1.1:7820"],
                "two.example:9" => &["[2001:db8::2]:9", "192.0.2.2:9"],
                _ => return Err(anyhow!("unknown name")),
            };
            addresses.iter().map(|text| parse_address(text)).collect()
        };
        let mut others = Vec::new();
        for peer in peers.other_than(parse_address(own)?, look_up)? {
            others.extend(peer.find().map_err(|error| anyhow!(error))?);
        }
        Ok(others.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn every_host_can_have_the_same_list() {
        let all = ["192.0.2.1", "192.0.2.2", "192.0.2.3:9"];
        let expected = ["192.0.2.2:7820", "192.0.2.3:9"];
        assert_eq!(others("192.0.2.1", &all).unwrap(), expected);
        let all = ["one", "debian", "Two.example:9"];
        assert_eq!(others("192.0.2.1", &all).unwrap(), ["192.0.2.2:9"]);
    }

    #[test]
    fn a_mistake_in_the_list_is_named() {
        for (all, message) in [
            (&["192.0.2"][..], "write it like"),
            (&["192.0.2.256"], "write it like"),
            (&["one:http"], "write it like"),
            (&["one two"], "write it like"),
            (&["three"], "unknown name"),
            (&["192.0.2.2", "192.0.2.2:9"], "two peers have"),
            (&["two.example:9", "192.0.2.2"], "two peers have"),
            (&["2001:db8::2"], "cannot be reached from"),
        ] {
            let error = others("192.0.2.1", all).unwrap_err().to_string();
            assert!(error.contains(message), "{all:?}: {error}");
        }
    }

    #[test]
    fn a_key_has_32_bytes_and_is_private() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let complaint = |len, mode| {
            fs::write(&file, vec![1; len]).unwrap();
            fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
            Key::read(file.path()).err().map(|error| error.to_string())
        };
        assert_eq!(complaint(32, 0o640), None);
        assert!(complaint(33, 0o600).unwrap().contains("exactly 32 bytes"));
        assert!(complaint(0, 0o600).unwrap().contains("exactly 32 bytes"));
        assert!(complaint(32, 0o644).unwrap().contains("chmod"));
    }
}
