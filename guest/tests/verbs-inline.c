// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Inline data of every length arrives, needs no key, and is copied by the post. */

#include "rig.h"

static struct ibv_cq *send_cq, *recv_cq;

static char pattern(uint32_t length, uint32_t index)
{
	return 1 + (length + 7 * index) % 251;
}

/* Posts from two pieces of unregistered memory, which it then wipes. */
static int post_inline(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t length)
{
	static char bytes[sizeof(rig.inbox)];
	struct ibv_sge pieces[] = {
		{ (uintptr_t)bytes, length / 3 },
		{ (uintptr_t)bytes + length / 3, length - length / 3 },
	};
	struct ibv_send_wr *bad, wr = {
		.wr_id = length,
		.sg_list = pieces,
		.num_sge = 2,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
		.imm_data = length,
		.wr.rdma = { (uintptr_t)rig.inbox, rig.mr->rkey },
	};
	int err;

	check(length < sizeof(bytes));
	for (uint32_t i = 0; i < length; i++)
		bytes[i] = pattern(length, i);
	err = ibv_post_send(qp, &wr, &bad);
	memset(bytes, 0, length);
	return err;
}

static void transfer(struct pair pair, enum ibv_wr_opcode opcode, uint32_t length)
{
	struct ibv_wc wc;

	memset(rig.inbox, 0, length + 1);
	/* With the receive posted late, the source is gone before any delivery. */
	check(!post_inline(pair.sender, opcode, length));
	post_recv(pair.receiver, length);
	expect(send_cq, length);
	wc = expect(recv_cq, length);

	check(wc.byte_len == length);
	check((wc.wc_flags & IBV_WC_WITH_IMM) && wc.imm_data == length);
	for (uint32_t i = 0; i < length; i++)
		check(rig.inbox[i] == pattern(length, i));
	check(!rig.inbox[length]);
}

static void try_every_length(uint32_t asked)
{
	uint32_t granted = asked;
	struct pair pair = {
		make_qp(send_cq, recv_cq, &granted),
		make_qp(send_cq, recv_cq, NULL),
	};

	check(granted >= asked && granted > 0);
	connect_pair(pair);
	for (uint32_t length = 0; length <= granted; length++) {
		transfer(pair, IBV_WR_SEND_WITH_IMM, length);
		transfer(pair, IBV_WR_RDMA_WRITE_WITH_IMM, length);
	}
	check(post_inline(pair.sender, IBV_WR_SEND, granted + 1) == EINVAL);
}

int main(void)
{
	open_rig();
	send_cq = make_cq(4, NULL);
	recv_cq = make_cq(4, NULL);
	try_every_length(0);
	try_every_length(64);
	return 0;
}
