// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * A process's send with invalidate reaches the responder. Ours has no key that
 * can be invalidated and refuses it, unless the provider is the stock one, which
 * drops the key and so makes it a plain send.
 */

#include "rig.h"

int main(void)
{
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_SEND_WITH_INV,
		.send_flags = IBV_SEND_SIGNALED,
	};
	struct ibv_cq *send_cq, *recv_cq;
	struct pair pair;

	open_rig();
	send_cq = make_cq(4, NULL);
	recv_cq = make_cq(4, NULL);
	pair = make_pair(send_cq, recv_cq);
	post_recv(pair.receiver, 1);
	wr.invalidate_rkey = rig.mr->rkey;
	check(!ibv_post_send(pair.sender, &wr, &bad));
	if (strstr(ibv_get_device_name(rig.context->device), "vmw_pvrdma")) {
		expect(send_cq, 0);
		check(!(expect(recv_cq, 1).wc_flags & IBV_WC_WITH_INV));
	} else {
		expect_status(send_cq, 0, IBV_WC_REM_ACCESS_ERR);
	}
	return 0;
}
