//! RoCE addresses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An Ethernet address.
pub type Mac = [u8; 6];

/// An IPv6 address, or an IPv4 address in its `::ffff:a.b.c.d` form.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    #[inline]
    pub fn is_multicast(self) -> bool {
        self.ip().is_multicast()
    }

    /// The link-local GID that Linux binds first for a NIC.
    pub fn default_for([a, b, c, d, e, f]: Mac) -> Self {
        let mut gid = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0).octets();
        gid[8..].copy_from_slice(&[a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
        Self(gid)
    }

    /// The NIC whose default GID this is.
    pub fn mac(self) -> Option<Mac> {
        let [.., a, b, c, _, _, d, e, f] = self.0;
        Some([a ^ 2, b, c, d, e, f]).filter(|&mac| Self::default_for(mac) == self)
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
