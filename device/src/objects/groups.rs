//! Which of a guest's QPs are attached to which multicast groups.

use std::collections::{BTreeSet, HashMap};

use pvrdma_ring::abi::Gid;

use super::QpId;
use crate::error::{Error, Result};
use crate::limits::{MAX_ATTACHMENTS, MAX_GROUP_QPS, MAX_GROUPS};

#[derive(Default)]
pub(crate) struct Groups {
    /// No list is empty.
    members: HashMap<Gid, Vec<QpId>>,
    by_qp: BTreeSet<(QpId, [u8; 16])>,
}

impl Groups {
    /// Returns whether the guest is new to the group. A second attachment changes nothing.
    pub fn attach(&mut self, group: Gid, qp: QpId) -> Result<bool> {
        let members = self.members(group).len();
        if self.by_qp.contains(&(qp, group.0)) {
            return Ok(false);
        } else if members == 0 && self.members.len() == MAX_GROUPS as usize {
            return Err(Error::Exhausted("multicast groups"));
        } else if members == MAX_GROUP_QPS as usize {
            return Err(Error::Exhausted("QPs in one multicast group"));
        } else if self.by_qp.len() == MAX_ATTACHMENTS as usize {
            return Err(Error::Exhausted("attachments to multicast groups"));
        }
        self.by_qp.insert((qp, group.0));
        self.members.entry(group).or_default().push(qp);
        Ok(members == 0)
    }

    /// Returns whether the guest has left the group with that.
    pub fn detach(&mut self, group: Gid, qp: QpId) -> Result<bool> {
        let members = self.members.get_mut(&group);
        let members = members.filter(|_| self.by_qp.remove(&(qp, group.0)));
        let members = members.ok_or(Error::Invalid("the QP is not attached to that group"))?;
        members.retain(|&member| member != qp);
        Ok(members.is_empty() && self.members.remove(&group).is_some())
    }

    pub fn members(&self, group: Gid) -> &[QpId] {
        self.members.get(&group).map_or(&[], Vec::as_slice)
    }

    pub fn of_qp(&self, qp: QpId) -> impl Iterator<Item = Gid> {
        let attachments = self.by_qp.range((qp, [0; 16])..=(qp, [u8::MAX; 16]));
        attachments.map(|&(_, group)| Gid(group))
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }
}
