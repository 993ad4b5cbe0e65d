//! The fleet's etcd, as the command line describes it.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};

use super::Mistake;
use super::values::is_name_character;

const CLIENT: &str = "pvrdmad-etcd";
const DEFAULT_PORT: u16 = 2379;
const DEFAULT_PREFIX: &str = "/pvrdmad/";
const DEFAULT_LEASE_SECONDS: u16 = 30;

#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
pub struct Etcd {
    /// Find other daemons in this etcd, such as https://etcd1:2379,https://etcd2:2379
    #[arg(long = "etcd", value_name = "ENDPOINTS", value_delimiter = ',', value_parser = parse_endpoint)]
    endpoints: Vec<Endpoint>,
    /// The authority that etcd's certificate must come from [default: those of the system]
    #[arg(long, value_name = "FILE")]
    etcd_cacert: Option<PathBuf>,
    /// The certificate to show to etcd
    #[arg(long, value_name = "FILE")]
    etcd_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE")]
    etcd_key: Option<PathBuf>,
    /// What the fleet's keys start with [default: /pvrdmad/]
    #[arg(long, value_name = "PREFIX", value_parser = parse_prefix)]
    etcd_prefix: Option<String>,
    /// How long etcd keeps a silent daemon's addresses [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u16).range(2..))]
    etcd_lease: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Endpoint {
    /// Without a scheme, as for `etcdctl`, TLS is used if a file for it is given.
    is_tls: Option<bool>,
    /// `host:port`
    authority: String,
}

fn parse_endpoint(text: &str) -> Result<Endpoint> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let (is_tls, rest) = match text.split_once("://") {
        Some(("https", rest)) => (Some(true), rest),
        Some(("http", rest)) => (Some(false), rest),
        _ => (None, &*text),
    };
    let (host, port) = match rest.rsplit_once(':').filter(|_| !rest.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()),
        None => (rest, Some(DEFAULT_PORT)),
    };
    let is_host = match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.chars().all(is_name_character),
    };
    let port = port
        .filter(|_| is_host)
        .context("write it like https://etcd1:2379 or http://192.0.2.1:2379")?;
    let authority = format!("{host}:{port}");
    Ok(Endpoint { is_tls, authority })
}

fn parse_prefix(text: &str) -> Result<String> {
    ensure!(!text.is_empty(), "write it like {DEFAULT_PREFIX}");
    Ok(format!("{}/", text.trim_end_matches('/')))
}

impl Etcd {
    pub fn is_used(&self) -> bool {
        !self.endpoints.is_empty()
    }

    /// Each with its key.
    fn files(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let files = [
            ("etcd-cacert", &self.etcd_cacert),
            ("etcd-cert", &self.etcd_cert),
            ("etcd-key", &self.etcd_key),
        ];
        files
            .into_iter()
            .filter_map(|(key, path)| Some((key, path.as_ref()?)))
    }

    pub fn check(&self) -> Result<(), Mistake> {
        let file = self.files().next().map(|(key, _)| key);
        let prefix = self.etcd_prefix.as_ref().map(|_| "etcd-prefix");
        let option = file.or(prefix).or(self.etcd_lease.map(|_| "etcd-lease"));
        let is_plain = self.endpoints.iter().any(|it| it.is_tls == Some(false));
        let (key, needed) = match (option, file, &self.etcd_cert, &self.etcd_key) {
            (Some(option), ..) if !self.is_used() => (option, "--etcd"),
            (_, Some(file), ..) if is_plain => (file, "endpoints that start with https://"),
            (.., Some(_), None) => ("etcd-cert", "--etcd-key"),
            (.., None, Some(_)) => ("etcd-key", "--etcd-cert"),
            _ => return Ok(()),
        };
        Err(Mistake::new(key, format!("--{key} needs {needed}")))
    }

    /// Finds a file or the client missing now, which would otherwise only keep the daemon trying.
    pub fn check_files(&self) -> Result<(), Mistake> {
        for (key, path) in self.files() {
            let wrong =
                |error| Mistake::new(key, format!("cannot read the {key} {path:?}: {error}"));
            std::fs::File::open(path).map_err(wrong)?;
        }
        match client_program() {
            program if !self.is_used() || program.is_file() => Ok(()),
            program => Err(Mistake::new(
                "etcd",
                format!("--etcd needs the program {program:?}"),
            )),
        }
    }

    /// The client for the attempt with this number. The endpoints take turns.
    pub fn client(&self, attempt: usize, is_sandboxed: bool) -> Result<Command> {
        ensure!(self.is_used(), "there is no --etcd");
        let Endpoint { is_tls, authority } = &self.endpoints[attempt % self.endpoints.len()];
        let is_tls = is_tls.unwrap_or(self.files().next().is_some());
        let scheme = if is_tls { "https" } else { "http" };
        let prefix = self.etcd_prefix.as_deref().unwrap_or(DEFAULT_PREFIX);
        let mut command = Command::new(client_program());
        command.args([
            format!("--endpoint={scheme}://{authority}"),
            format!("--prefix={prefix}"),
            format!(
                "--lease-seconds={}",
                self.etcd_lease.unwrap_or(DEFAULT_LEASE_SECONDS)
            ),
        ]);
        command.args(is_sandboxed.then_some("--sandbox"));
        for (key, path) in self.files() {
            command.arg(key.replace("etcd", "-")).arg(path);
        }
        Ok(command)
    }
}

/// It lies beside the daemon's own program.
fn client_program() -> PathBuf {
    std::env::current_exe()
        .unwrap_or_default()
        .with_file_name(CLIENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_are_taken_as_people_write_them() {
        for (text, is_tls, authority) in [
            (" HTTPS://Etcd1:2379/", Some(true), "etcd1:2379"),
            ("http://[2001:db8::1]", Some(false), "[2001:db8::1]:2379"),
            ("192.0.2.1:9", None, "192.0.2.1:9"),
        ] {
            let authority = authority.into();
            assert_eq!(
                parse_endpoint(text).unwrap(),
                Endpoint { is_tls, authority }
            );
        }
        for text in ["", "unix://a", "a:http", "2001:db8::1", "http://a/b", "a b"] {
            assert!(parse_endpoint(text).is_err(), "{text}");
        }
    }
}
