// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* A CQ and an SRQ change their sizes while another thread uses them, and lose nothing. */

#include "rig.h"

#include <pthread.h>

#define RESIZES 60

static struct ibv_comp_channel *channel;
static struct ibv_cq *send_cq, *recv_cq;
static struct ibv_srq *srq;
static struct pair pair;
static uint64_t posted, received;
static bool resizing_is_over;

static void post_shared_recv(uint64_t wr_id)
{
	struct ibv_sge sge = { (uintptr_t)rig.inbox, sizeof(rig.inbox), rig.mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 }, *bad;

	check(!ibv_post_srq_recv(srq, &wr, &bad));
}

static int resize_srq(uint32_t entries)
{
	struct ibv_srq_attr attr = { .max_wr = entries };

	return ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR);
}

static void post_receives(int count)
{
	while (count--)
		post_shared_recv(posted++);
}

static void send_messages(int count)
{
	for (int i = 0; i < count; i++)
		post_send(pair.sender, i, 0);
	for (int i = 0; i < count; i++)
		expect(send_cq, i);
}

static void take_messages(int count)
{
	while (count--)
		expect(recv_cq, received++);
}

static void with_entries_waiting(void)
{
	post_receives(4);
	check(resize_srq(3) == EINVAL && !resize_srq(200));
	post_receives(130);
	send_messages(4);
	check(ibv_resize_cq(recv_cq, 3) == EINVAL);
	check(!ibv_req_notify_cq(recv_cq, 0));
	check(!ibv_resize_cq(recv_cq, 200) && recv_cq->cqe >= 200);
	for (int i = 0; i < 13; i++)
		send_messages(10);
	check(expect_event(channel) == recv_cq);
	take_messages(134);
	expect_empty(recv_cq);
}

static void *keep_resizing(void *unused)
{
	for (int i = 0; i < RESIZES; i++) {
		int entries = QUEUE_DEPTH << i % 7;

		check(!ibv_resize_cq(recv_cq, entries) && !resize_srq(entries));
	}
	__atomic_store_n(&resizing_is_over, true, __ATOMIC_RELEASE);
	return NULL;
}

static void under_traffic(void)
{
	pthread_t thread;

	check(!pthread_create(&thread, NULL, keep_resizing, NULL));
	while (!__atomic_load_n(&resizing_is_over, __ATOMIC_ACQUIRE)) {
		post_receives(13);
		send_messages(13);
		take_messages(13);
	}
	pthread_join(thread, NULL);
	expect_empty(recv_cq);
}

int main(void)
{
	struct ibv_srq_init_attr shared = { .attr = { .max_wr = 4, .max_sge = 1 } };
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { .max_send_wr = 1 } };

	open_rig();
	check(channel = ibv_create_comp_channel(rig.context));
	send_cq = make_cq(QUEUE_DEPTH, NULL);
	init.send_cq = init.recv_cq = recv_cq = make_cq(4, channel);
	check(init.srq = srq = ibv_create_srq(rig.pd, &shared));
	pair.sender = make_qp(send_cq, send_cq, NULL);
	check(pair.receiver = ibv_create_qp(rig.pd, &init));
	connect_pair(pair);

	with_entries_waiting();
	under_traffic();
	return 0;
}
