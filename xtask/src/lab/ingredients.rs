//! All that a lab needs to have built.

use std::path::PathBuf;

use anyhow::Result;

use super::{Lab, Rxe, kit};
use crate::tree::Tree;
use crate::{parts, workspace};

pub struct Ingredients {
    pub tree: Tree,
    pub initramfs: PathBuf,
    pub layers: Vec<Vec<PathBuf>>,
    pub daemon: Option<PathBuf>,
}

impl Ingredients {
    pub fn build(lab: &Lab) -> Result<Self> {
        let base = lab.kernel.tree()?;
        let packages = lab.packages.iter().map(String::as_str);
        let packages: Vec<_> = packages.chain(lab.vmm.packages().iter().copied()).collect();
        let tree = base.with(&packages)?;
        let initramfs = parts::initramfs(&base)?;
        let layers = lab
            .guest_transports()
            .map(|transport| kit::layers(&base, transport.filter(|_| !lab.clean)));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let daemon = match (&lab.daemon, lab.rxe) {
            (_, Rxe::Instead) => None,
            (Some(program), _) => Some(program.clone()),
            (None, _) => Some(workspace::release_daemon()?),
        };
        Ok(Self {
            tree,
            initramfs,
            layers,
            daemon,
        })
    }
}
