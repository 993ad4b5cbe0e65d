//! The link to the daemons of other hosts, as the command line describes it.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use pvrdma_backend::link::{Key, Link};
use pvrdma_backend::verbs::VerbsFabric;

use crate::config::Mistake;

#[derive(Args, Clone, Debug, Default)]
pub struct Peers {
    /// Link to the daemon of another host, for --backend verbs; repeat for more
    #[arg(long = "peer", value_name = "IP[:PORT]", value_parser = parse_address)]
    addresses: Vec<SocketAddr>,
    /// The 32 secret bytes that linked daemons share
    #[arg(long = "peer-key", value_name = "FILE")]
    key: Option<PathBuf>,
    /// The address by which peers know this daemon [default: that of its GID, port 7820]
    #[arg(long = "peer-listen", value_name = "IP[:PORT]", value_parser = parse_address)]
    listen: Option<SocketAddr>,
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    let with_default_port = |ip: IpAddr| SocketAddr::new(ip, Link::DEFAULT_PORT);
    let address = text
        .parse()
        .or_else(|_| text.parse().map(with_default_port));
    address.map_err(|_| anyhow!("write it like 192.0.2.1, 192.0.2.1:7820 or [2001:db8::1]:7820"))
}

impl Peers {
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    /// Not left to the parser of flags, which sees the file's settings one by one.
    pub fn check(&self) -> Result<(), Mistake> {
        let (key, needed) = match (self.is_empty(), &self.key, self.listen) {
            (false, None, _) => ("peer", "peer-key"),
            (true, Some(_), _) => ("peer-key", "peer"),
            (true, _, Some(_)) => ("peer-listen", "peer"),
            _ => return Ok(()),
        };
        Err(Mistake::new(key, format!("--{key} needs --{needed}")))
    }

    /// Reads the key and listens, if there are peers.
    pub fn open(&self, fabric: &VerbsFabric) -> Result<Option<Link>> {
        let Some(path) = &self.key else {
            return Ok(None);
        };
        let key = Key::read(path).with_context(|| format!("cannot use the key file {path:?}"))?;
        let usual = SocketAddr::new(fabric.host_gid().ip(), Link::DEFAULT_PORT);
        let own = self.listen.unwrap_or(usual);
        let peers = self.other_than(own)?;
        let listener = TcpListener::bind(own)
            .with_context(|| format!("cannot listen for peers at {own}; see --peer-listen"))?;
        Ok(Some(Link::new(fabric.directory(), listener, &peers, &key)))
    }

    /// A daemon passes over its own address, so that all hosts can be given one list.
    fn other_than(&self, own: SocketAddr) -> Result<Vec<SocketAddr>> {
        let mut peers = self.addresses.clone();
        peers.retain(|&peer| peer != own);
        let mut seen = HashSet::new();
        for peer in &peers {
            ensure!(
                seen.insert(peer.ip()),
                "two peers have the address {}, by which they are told apart",
                peer.ip()
            );
            ensure!(
                peer.is_ipv4() == own.is_ipv4(),
                "the peer {peer} cannot be reached from {own}; see --peer-listen"
            );
        }
        Ok(peers)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn others(own: &str, all: &[&str]) -> Result<Vec<String>> {
        let addresses = all.iter().map(|text| parse_address(text));
        let peers = Peers {
            addresses: addresses.collect::<Result<_>>()?,
            ..Peers::default()
        };
        let others = peers.other_than(parse_address(own)?)?;
        Ok(others.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn every_host_can_have_the_same_list() {
        let all = ["192.0.2.1", "192.0.2.2", "192.0.2.3:9"];
        let expected = ["192.0.2.2:7820", "192.0.2.3:9"];
        assert_eq!(others("192.0.2.1", &all).unwrap(), expected);
    }

    #[test]
    fn a_mistake_in_the_list_is_named() {
        for (all, message) in [
            (&["host2"][..], "write it like"),
            (&["192.0.2.2", "192.0.2.2:9"], "two peers have"),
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
