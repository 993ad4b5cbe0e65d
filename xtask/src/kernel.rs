//! The kernels that a guest can boot.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::tree::Tree;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum Kernel {
    Debian12,
    #[default]
    Debian13,
    Backports,
}

impl Kernel {
    /// The Debian 13 tree, with this kernel and its headers.
    pub fn tree(self) -> Result<Tree> {
        let release = match self {
            Self::Debian12 => "bookworm",
            Self::Debian13 => return Tree::base(),
            Self::Backports => "trixie-backports",
        };
        Tree::base()?.with_from(release, &["linux-headers-amd64", "linux-image-amd64"])
    }
}
