// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * verbs-cq-spin [SECONDS]: posts 5 receives, completes 2, and spins on the CQ.
 * The daemon's watchdog should report 3 missing CQEs.
 */

#include "rig.h"

#define POSTED 5
#define COMPLETED 2

int main(int argc, char **argv)
{
	int duration = number_argument(argc, argv, 2);
	struct ibv_comp_channel *channel;
	struct ibv_cq *send_cq, *recv_cq;
	struct pair pair;

	open_rig();
	check(channel = ibv_create_comp_channel(rig.context));
	send_cq = make_cq(POSTED, NULL);
	recv_cq = make_cq(POSTED, channel);
	pair = make_pair(send_cq, recv_cq);

	for (int id = 0; id < POSTED; id++)
		post_recv(pair.receiver, id);
	/* Sleep rather than poll here, so that the spin is the only one. */
	for (int id = 0; id < COMPLETED; id++) {
		check(!ibv_req_notify_cq(recv_cq, 0));
		post_send(pair.sender, id, 0);
		expect_event(channel);
		expect(recv_cq, id);
	}

	for (double end = seconds() + duration; seconds() < end;)
		for (int i = 0; i < 1000; i++)
			expect_empty(recv_cq);
	return 0;
}
