// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Multicast groups. The daemon knows their members, so the NIC has no part in them. */

#include "driver.h"

static int change_attachment(struct ib_qp *ib, u32 cmd, const union ib_gid *gid)
{
	struct pvrdmad_group_attachment request = {
		.qp_handle = pvrdmad_qp_handle(to_qp(ib)->id),
	};

	memcpy(request.gid, gid->raw, sizeof(request.gid));
	return vpr_tell(to_dev(ib->device), cmd, &request);
}

static int attach_mcast(struct ib_qp *ib, union ib_gid *gid, u16 lid)
{
	return change_attachment(ib, PVRDMAD_CMD_ATTACH_TO_GROUP, gid);
}

static int detach_mcast(struct ib_qp *ib, union ib_gid *gid, u16 lid)
{
	int err = change_attachment(ib, PVRDMAD_CMD_DETACH_FROM_GROUP, gid);

	/* A QP that stayed attached to a dead device could never be destroyed. */
	return pvrdmad_gone(to_dev(ib->device)->status) ? 0 : err;
}

const struct ib_device_ops vpr_multicast_ops = {
	.attach_mcast = attach_mcast,
	.detach_mcast = detach_mcast,
};
