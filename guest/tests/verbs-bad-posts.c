// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* A refused request is named in bad_wr, and those before it still run. */

#include "rig.h"

#define LIST_LENGTH (QUEUE_DEPTH + 1)

static struct ibv_send_wr sends[LIST_LENGTH], *bad_send;
static struct ibv_recv_wr recvs[LIST_LENGTH], *bad_recv;
static struct ibv_cq *send_cq, *recv_cq;

/* Empty messages, one more than a queue holds */
static void make_lists(void)
{
	for (int i = 0; i < LIST_LENGTH; i++) {
		bool last = i == LIST_LENGTH - 1;

		sends[i] = (struct ibv_send_wr){
			.wr_id = i,
			.next = last ? NULL : &sends[i + 1],
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED,
		};
		recvs[i] = (struct ibv_recv_wr){
			.wr_id = i,
			.next = last ? NULL : &recvs[i + 1],
		};
	}
}

static void expect_transfers(int count)
{
	for (int id = 0; id < count; id++) {
		expect(send_cq, id);
		expect(recv_cq, id);
	}
	expect_empty(send_cq);
	expect_empty(recv_cq);
}

static void in_reset(void)
{
	struct ibv_qp *qp = make_qp(send_cq, recv_cq, NULL);

	make_lists();
	check(ibv_post_send(qp, sends, &bad_send) == EINVAL && bad_send == sends);
	check(ibv_post_recv(qp, recvs, &bad_recv) == EINVAL && bad_recv == recvs);
}

static void malformed(struct pair pair)
{
	static struct ibv_sge too_many[3];

	make_lists();
	recvs[2].sg_list = sends[1].sg_list = too_many;
	recvs[2].num_sge = sends[1].num_sge = 3;
	check(ibv_post_recv(pair.receiver, recvs, &bad_recv) == EINVAL);
	check(ibv_post_send(pair.sender, sends, &bad_send) == EINVAL);
	check(bad_recv == &recvs[2] && bad_send == &sends[1]);

	make_lists();
	sends[2].opcode = IBV_WR_TSO;
	check(ibv_post_send(pair.sender, &sends[1], &bad_send) == EINVAL);
	check(bad_send == &sends[2]);
	expect_transfers(2);
}

static void full(struct pair pair)
{
	struct pair idle = make_pair(send_cq, recv_cq);

	make_lists();
	check(ibv_post_recv(idle.receiver, recvs, &bad_recv) == ENOMEM);
	check(bad_recv == &recvs[QUEUE_DEPTH]);

	/* With no receive posted, no send can leave its queue. */
	check(ibv_post_send(pair.sender, sends, &bad_send) == ENOMEM);
	check(bad_send == &sends[QUEUE_DEPTH]);
	recvs[QUEUE_DEPTH - 1].next = NULL;
	check(!ibv_post_recv(pair.receiver, recvs, &bad_recv));
	expect_transfers(QUEUE_DEPTH);
}

int main(void)
{
	struct pair pair;

	open_rig();
	send_cq = make_cq(LIST_LENGTH, NULL);
	recv_cq = make_cq(LIST_LENGTH, NULL);
	pair = make_pair(send_cq, recv_cq);

	in_reset();
	malformed(pair);
	full(pair);
	return 0;
}
