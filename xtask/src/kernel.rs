//! The kernels that a guest can boot.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::tree::Tree;
use crate::workspace;

/// The source is installed again, since the base tree keeps only a part of it.
const BUILD_PACKAGES: &[&str] = &["bc", "bison", "flex", "libelf-dev", "linux-source-6.12"];

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum Kernel {
    Debian12,
    #[default]
    Debian13,
    Backports,
    /// Debian 13's source, with KASAN, UBSAN and lockdep, which no kernel of Debian's has.
    Checked,
}

impl Kernel {
    /// The Debian 13 tree, with this kernel and its headers.
    pub fn tree(self) -> Result<Tree> {
        let release = match self {
            Self::Debian12 => "bookworm",
            Self::Debian13 => return Tree::base(),
            Self::Backports => "trixie-backports",
            Self::Checked => {
                let recipe = workspace::path("xtask/checked-kernel");
                let what = "a kernel with all checks, once, in about 35 minutes of one core";
                return Tree::base()?
                    .with(BUILD_PACKAGES)?
                    .changed_by(&recipe, what);
            }
        };
        Tree::base()?.with_from(release, &["linux-headers-amd64", "linux-image-amd64"])
    }
}
