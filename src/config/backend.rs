//! What carries the traffic, as the command line describes it.

use std::ffi::OsString;

use clap::{Args, ValueEnum};
use pvrdma_backend::verbs::AdapterChoice;

use super::Mistake;

#[derive(Clone, Debug, Default, PartialEq, Eq, derive_more::Display)]
pub enum BackendConfig {
    #[default]
    #[display("local")]
    Local,
    /// For a daemon with peers, which uses an adapter towards them if it finds one.
    #[display("auto")]
    Auto(AdapterChoice),
    #[display("verbs")]
    Verbs(AdapterChoice),
}

#[derive(Args)]
pub struct BackendArgs {
    /// What carries the traffic
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    backend: BackendKind,
    /// The host's RDMA device [default: the only one]
    #[arg(long, value_name = "NAME")]
    ib_device: Option<String>,
    /// Its port [default: the only one]
    #[arg(long, value_name = "N")]
    ib_port: Option<u8>,
    /// The RoCE v2 GID that guests send from [default: the first IPv4 one, else IPv6]
    #[arg(long, value_name = "N")]
    ib_gid_index: Option<u8>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum BackendKind {
    /// One copy within this host; to others an RDMA device where both have one, and else TCP
    #[default]
    Auto,
    /// The same, but never an RDMA device
    Local,
    /// An RDMA device of the host, within this host too
    Verbs,
}

impl BackendArgs {
    /// The same choice, for another daemon's command line.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let backend = self.backend.to_possible_value();
        let arguments = [
            backend.map(|value| format!("--backend={}", value.get_name())),
            (self.ib_device.as_ref()).map(|name| format!("--ib-device={name}")),
            self.ib_port.map(|port| format!("--ib-port={port}")),
            (self.ib_gid_index).map(|index| format!("--ib-gid-index={index}")),
        ];
        arguments.into_iter().flatten().map(Into::into).collect()
    }

    pub fn into_config(self, has_peers: bool) -> Result<BackendConfig, Mistake> {
        let given = [
            ("ib-device", self.ib_device.is_some()),
            ("ib-port", self.ib_port.is_some()),
            ("ib-gid-index", self.ib_gid_index.is_some()),
        ];
        let choice = AdapterChoice {
            device: self.ib_device,
            port: self.ib_port,
            gid_index: self.ib_gid_index,
        };
        match (self.backend, given.into_iter().find(|&(_, given)| given)) {
            (BackendKind::Verbs, _) => Ok(BackendConfig::Verbs(choice)),
            (BackendKind::Auto, _) if has_peers => Ok(BackendConfig::Auto(choice)),
            (_, None) => Ok(BackendConfig::Local),
            (_, Some((key, _))) => Err(Mistake::new(
                key,
                format!("--{key} needs --backend verbs, or auto with peers"),
            )),
        }
    }
}
