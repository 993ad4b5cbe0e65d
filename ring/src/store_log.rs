//! Being told of every store to guest RAM, as a VMM must be while it migrates its guest.

/// See [`GuestRam::with_store_log`](crate::GuestRam::with_store_log). Addresses are the guest's.
pub trait StoreLog: Send + Sync {
    /// These bytes may change before the next [`Self::stores_have_ended`].
    fn before_store(&self, address: u64, len: u64);

    /// The device's lock is being released.
    fn stores_have_ended(&self);
}

impl std::fmt::Debug for dyn StoreLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("StoreLog")
    }
}
