// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* An MR can have no bytes, and then grants none. */

#include "rig.h"

int main(void)
{
	struct ibv_sge sge = { (uintptr_t)rig.outbox, 1 };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };
	struct ibv_cq *cq;
	struct ibv_mr *mr;

	open_rig();
	cq = make_cq(4, NULL);
	check(mr = ibv_reg_mr(rig.pd, rig.outbox, 0, IBV_ACCESS_LOCAL_WRITE));
	sge.lkey = mr->lkey;
	check(!ibv_post_send(make_pair(cq, cq).sender, &wr, &bad));
	expect_status(cq, 0, IBV_WC_LOC_PROT_ERR);
	check(!ibv_dereg_mr(mr));
	return 0;
}
