// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Memory windows. To the device they are MRs, which processes bind by work requests. */

#include "driver.h"

static int alloc_mw(struct ib_mw *ib, struct ib_udata *udata)
{
	struct pvrdmad_create_mr request = {
		.pd_handle = to_pd(ib->pd)->handle,
		.flags = ib->type == IB_MW_TYPE_1 ? PVRDMAD_MR_WINDOW_1 : PVRDMAD_MR_WINDOW_2,
	};
	struct pvrdmad_create_mr_response response;
	int err = vpr_ask(to_dev(ib->device), PVRDMAD_CMD_CREATE_MR, &request, &response);

	if (err)
		return err;
	to_mw(ib)->handle = response.mr_handle;
	ib->rkey = response.rkey;
	return 0;
}

static int dealloc_mw(struct ib_mw *ib)
{
	vpr_destroy(to_dev(ib->device), PVRDMAD_CMD_DESTROY_MR, to_mw(ib)->handle);
	return 0;
}

const struct ib_device_ops vpr_window_ops = {
	.alloc_mw = alloc_mw,
	.dealloc_mw = dealloc_mw,

	INIT_RDMA_OBJ_SIZE(ib_mw, vpr_mw, ib),
};
