//! Attaching QPs to multicast groups, and detaching them.

use pvrdma_ring::abi::extension::GroupAttachment;
use pvrdma_ring::abi::{Gid, QpType};

use crate::device::Device;
use crate::error::{Result, require};
use crate::objects::QpId;

impl Device {
    pub(crate) fn attach_to_group(&mut self, request: GroupAttachment) -> Result<()> {
        let (qp, group) = (self.objects.qps.find(request.qp_handle)?, request.gid);
        let is_ud = self.objects.qps[qp].kind == QpType::UD;
        require(is_ud, "only a UD QP can be in a multicast group")?;
        require(group.is_multicast(), "the GID is not a multicast address")?;
        if self.objects.groups.attach(group, qp)? {
            self.backend.change_group(group, true);
        }
        Ok(())
    }

    pub(super) fn detach_from_group(&mut self, request: GroupAttachment) -> Result<()> {
        self.detach(request.gid, self.objects.qps.find(request.qp_handle)?)
    }

    pub(super) fn detach_from_all_groups(&mut self, qp: QpId) {
        for group in Vec::from_iter(self.objects.groups.of_qp(qp)) {
            // It was just found to be attached.
            let _ = self.detach(group, qp);
        }
    }

    fn detach(&mut self, group: Gid, qp: QpId) -> Result<()> {
        if self.objects.groups.detach(group, qp)? {
            self.backend.change_group(group, false);
        }
        Ok(())
    }
}
