// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Destroying a QP takes its own completions out of a shared CQ, and no others. */

#include "rig.h"

#define MESSAGES 4

static struct ibv_cq *send_cq, *shared_cq;

static void deliver(struct pair pair, uint64_t id)
{
	post_recv(pair.receiver, id);
	post_send(pair.sender, id, 0);
	expect(send_cq, id);
}

static void destroy_pair(struct pair pair)
{
	check(!ibv_destroy_qp(pair.sender) && !ibv_destroy_qp(pair.receiver));
}

static void others_keep_their_order(struct pair kept)
{
	struct pair doomed = make_pair(send_cq, shared_cq);

	for (int id = 0; id < MESSAGES; id++) {
		deliver(doomed, 1000 + id);
		deliver(kept, id);
	}
	destroy_pair(doomed);
	for (int id = 0; id < MESSAGES; id++)
		check(expect(shared_cq, id).qp_num == kept.receiver->qp_num);
	expect_empty(shared_cq);
}

/* Without a poll between, a CQ that kept the slots would overrun. */
static void slots_come_back(struct pair kept)
{
	for (int round = 0; round < 4; round++) {
		struct pair doomed = make_pair(send_cq, shared_cq);

		for (int id = 0; id < 2 * MESSAGES; id++)
			deliver(doomed, 1000 + id);
		destroy_pair(doomed);
	}
	deliver(kept, 1);
	expect(shared_cq, 1);
}

int main(void)
{
	struct pair kept;

	open_rig();
	send_cq = make_cq(2, NULL);
	shared_cq = make_cq(2 * MESSAGES, NULL);
	kept = make_pair(send_cq, shared_cq);

	for (int round = 0; round < 3; round++) {
		others_keep_their_order(kept);
		slots_come_back(kept);
	}
	return 0;
}
