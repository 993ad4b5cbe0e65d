//! Why a command was refused.

use pvrdma_ring::abi::Gid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("there is no {0} {1}")]
    NoSuch(&'static str, u32),
    #[error("the limit on {0} is reached")]
    Exhausted(&'static str),
    #[error("the device's {0}= is reached")]
    OverQuota(&'static str),
    #[error("{0} is outside the device's {1}=")]
    Forbidden(Gid, &'static str),
    #[error("a memory window is bound to the MR")]
    HasWindows,
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("the driver has not started the device")]
    NotStarted,
    #[error("the pages for saved state are full")]
    NoRoomToSave,
    #[error("its state has format {0}, which needs a newer pvrdmad")]
    SavedFormat(u32),
    /// No refusal: the command is tried again once the backend's host work is done.
    #[error("the host has work to do first")]
    Deferred,
    #[error(transparent)]
    Memory(#[from] pvrdma_ring::Error),
    #[error("the host cannot {action}: {cause}")]
    Host {
        action: &'static str,
        cause: std::io::Error,
    },
}

impl Error {
    pub fn host(action: &'static str, cause: std::io::Error) -> Self {
        Self::Host { action, cause }
    }

    /// What the guest is told.
    pub fn errno(&self) -> u8 {
        (match self {
            Self::Invalid(_) | Self::NoSuch(..) => libc::EINVAL,
            Self::Exhausted(_) | Self::OverQuota(_) => libc::ENOMEM,
            Self::Forbidden(..) => libc::EACCES,
            Self::HasWindows => libc::EBUSY,
            Self::Unsupported(_) | Self::SavedFormat(_) => libc::EOPNOTSUPP,
            Self::NoRoomToSave => libc::ENOBUFS,
            Self::Deferred => libc::EAGAIN,
            Self::NotStarted => libc::ENODEV,
            Self::Memory(pvrdma_ring::Error::Unmapped(_)) => libc::EFAULT,
            Self::Memory(_) => libc::EINVAL,
            Self::Host { cause, .. } => {
                let errno = cause
                    .raw_os_error()
                    .filter(|errno| (1..256).contains(errno));
                errno.unwrap_or(libc::EIO)
            }
        }) as u8
    }
}

pub type Result<T> = std::result::Result<T, Error>;

pub(crate) fn require(condition: bool, otherwise: &'static str) -> Result<()> {
    condition.then_some(()).ok_or(Error::Invalid(otherwise))
}
