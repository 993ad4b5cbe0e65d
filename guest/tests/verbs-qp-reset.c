// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* A reset drops a QP's posted work and unread completions, and it works again. */

#include "rig.h"

#define STALE 1000

int main(void)
{
	struct ibv_cq *send_cq, *recv_cq;
	struct pair pair;

	open_rig();
	send_cq = make_cq(2 * QUEUE_DEPTH, NULL);
	recv_cq = make_cq(2 * QUEUE_DEPTH, NULL);
	pair = make_pair(send_cq, recv_cq);

	/* Enough rounds for each ring to be reset at many different slots */
	for (int round = 0; round < 2 * QUEUE_DEPTH; round++) {
		/* The whole depth is free again, and the first receive is ours. */
		post_recv(pair.receiver, round);
		for (int i = 1; i < QUEUE_DEPTH; i++)
			post_recv(pair.receiver, STALE);
		post_send(pair.sender, round, 0);
		expect(send_cq, round);
		expect(recv_cq, round);

		/* Leave an unread completion, and sends that find no receive. */
		post_send(pair.sender, STALE, 0);
		expect(send_cq, STALE);
		for (int i = 0; i < round % 4; i++)
			post_send(pair.receiver, STALE, 0);
		if (round % 2)
			set_state(pair.receiver, IBV_QPS_ERR);

		set_state(pair.receiver, IBV_QPS_RESET);
		set_state(pair.sender, IBV_QPS_RESET);
		expect_empty(send_cq);
		expect_empty(recv_cq);
		connect_pair(pair);
	}
	return 0;
}
