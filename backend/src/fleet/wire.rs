//! The lines of JSON between a daemon and its `pvrdmad-etcd`. Keys are without the fleet's prefix.
//!
//! The daemon sends one [`Resume`] and then [`Transaction`]s, and gets [`Report`]s. After an
//! upgrade an old daemon starts the new program, so these may only gain what that one can ignore.

use serde::{Deserialize, Serialize};

/// Where the last connection left off.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Resume {
    pub lease: Option<i64>,
    pub revision: Option<i64>,
}

/// Keys to put under the lease, or without a value to delete, all at one revision.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transaction(pub Vec<(String, Option<String>)>);

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub key: String,
    pub value: String,
    pub lease: i64,
    /// The revision at which the key was made.
    pub created: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The first report. It is a new lease if the old one has expired.
    Lease(i64),
    /// The puts up to the next `Revision` are all the keys that there are.
    BeginAll,
    Put(Entry),
    Delete(String),
    /// All changes up to this one have been reported.
    Revision(i64),
    /// The changes since the last `Revision` are lost, so `BeginAll` follows.
    Compacted,
    /// The last transaction is done.
    Written,
    /// The last report.
    Failed(String),
}
