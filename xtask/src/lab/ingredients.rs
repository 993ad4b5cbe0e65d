//! All that a lab needs to have built.

use std::path::PathBuf;

use anyhow::Result;

use super::board::BootFiles;
use super::{Lab, Rxe, Vmm, disks, kit};
use crate::tree::{Release, Tree};
use crate::{parts, workspace};

pub struct Ingredients {
    pub tree: Tree,
    /// Where the VMM and its helpers are installed.
    pub vmm_tree: Tree,
    pub initramfs: PathBuf,
    pub tree_disk: Option<PathBuf>,
    pub boot_files: Option<BootFiles>,
    pub layers: Vec<Vec<PathBuf>>,
    pub daemon: Option<PathBuf>,
}

impl Ingredients {
    pub fn build(lab: &Lab) -> Result<Self> {
        let base = match lab.release {
            Release::Debian12 => Tree::of(lab.release)?,
            Release::Debian13 => lab.kernel.tree()?,
        };
        let tree = base.with(&lab.packages)?;
        let vmm_tree = match lab.vmm {
            Vmm::Qemu => lab.qemu().tree()?,
            other => Tree::base()?.with(other.packages())?,
        };
        let initramfs = parts::initramfs(&base)?;
        let boot_files = (lab.board.disks).map(|_| BootFiles::build(lab, &base, &initramfs));
        let boot_files = boot_files.transpose()?;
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
            tree_disk: lab
                .can_migrate()
                .then(|| disks::of_tree(&tree))
                .transpose()?,
            tree,
            vmm_tree,
            initramfs,
            boot_files,
            layers,
            daemon,
        })
    }
}
