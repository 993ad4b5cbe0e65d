//! Both ends of a transfer, locked. They may be one device.

use super::routes::Route;
use crate::Objects;

pub(super) struct Ends<'a> {
    pub local: &'a mut Objects,
    /// `None` on loopback, and where the route leads nowhere.
    other: Option<&'a mut Objects>,
    reachable: bool,
}

impl Ends<'_> {
    /// Runs `transfer` with the end of `route` locked, unless another thread is busy with it.
    #[inline]
    pub fn with<T>(
        local: &mut Objects,
        route: Route<'_>,
        transfer: impl FnOnce(&mut Ends<'_>) -> T,
    ) -> Option<T> {
        let mut guard = match route {
            Route::To { own, peer } => Some(peer.lock_beside(own)?),
            Route::Loopback | Route::Nowhere => None,
        };
        let other = guard.as_mut().map(|guard| guard.as_mut());
        // The route was looked up before the lock was taken, and a fence must hold at once.
        let is_up = other.as_ref().is_none_or(|other| other.is_link_up);
        let mut ends = Ends {
            local,
            other,
            reachable: is_up && !matches!(route, Route::Nowhere),
        };
        let result = transfer(&mut ends);
        if let Some(other) = ends.other {
            other.notify();
        }
        Some(result)
    }

    /// Unless this holds, `remote` is not the destination.
    #[inline]
    pub fn is_reachable(&self) -> bool {
        self.reachable
    }

    /// The local and the remote end, unless they are one device.
    #[inline]
    pub fn apart(&mut self) -> Option<(&mut Objects, &mut Objects)> {
        Some((self.local, self.other.as_deref_mut()?))
    }

    #[inline]
    pub fn remote(&self) -> &Objects {
        self.other.as_deref().unwrap_or(self.local)
    }

    #[inline]
    pub fn remote_mut(&mut self) -> &mut Objects {
        self.other.as_deref_mut().unwrap_or(self.local)
    }
}
