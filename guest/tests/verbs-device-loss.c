// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * verbs-device-loss [SECONDS]: prints "ready" and waits that long for the daemon
 * to be killed or the module to be unloaded. Then all work must be flushed.
 */

#include "rig.h"

#define RECEIVES 3

static struct ibv_comp_channel *channel;
static struct ibv_cq *send_cq, *recv_cq;

/* An unloaded driver closes the channel instead of sending an event. */
static bool woken_by_event(void)
{
	struct ibv_cq *cq;
	void *context;

	check(readable_within(channel->fd, PATIENCE_SECONDS * 1000));
	if (ibv_get_cq_event(channel, &cq, &context))
		return false;
	ibv_ack_cq_events(cq, 1);
	check(cq == recv_cq);
	return true;
}

static void expect_flush(struct ibv_cq *cq, struct ibv_qp *qp, uint64_t id)
{
	check(expect_status(cq, id, IBV_WC_WR_FLUSH_ERR).qp_num == qp->qp_num);
}

int main(int argc, char **argv)
{
	int patience = number_argument(argc, argv, 120);
	struct ibv_async_event event;
	bool driver_remains;
	struct pair pair;

	/* Has libibverbs count destroying what the kernel took away as success. */
	setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1);
	open_rig();
	check(channel = ibv_create_comp_channel(rig.context));
	send_cq = make_cq(QUEUE_DEPTH, NULL);
	recv_cq = make_cq(QUEUE_DEPTH, channel);
	pair = make_pair(send_cq, recv_cq);

	/* One unread success, receives that stay unused, and a send that waits */
	for (int id = 0; id <= RECEIVES; id++)
		post_recv(pair.receiver, id);
	post_send(pair.sender, 0, 0);
	expect(send_cq, 0);
	post_send(pair.receiver, 1, 0);
	check(!ibv_req_notify_cq(recv_cq, 1));
	announce("ready");

	check(readable_within(rig.context->async_fd, patience * 1000));
	check(!ibv_get_async_event(rig.context, &event));
	check(event.event_type == IBV_EVENT_DEVICE_FATAL);
	ibv_ack_async_event(&event);

	driver_remains = woken_by_event();
	expect(recv_cq, 0);
	for (int id = 1; id <= RECEIVES; id++)
		expect_flush(recv_cq, pair.receiver, id);
	expect_flush(send_cq, pair.receiver, 1);
	expect_empty(recv_cq);
	expect_empty(send_cq);

	/* Later work fails too, and wakes a sleeper. */
	check(!ibv_req_notify_cq(recv_cq, 0));
	post_recv(pair.sender, 9);
	check(woken_by_event() == driver_remains);
	expect_flush(recv_cq, pair.sender, 9);

	check(!ibv_destroy_qp(pair.sender) && !ibv_destroy_qp(pair.receiver));
	check(!ibv_destroy_cq(send_cq) && !ibv_destroy_cq(recv_cq));
	check(!ibv_dereg_mr(rig.mr) && !ibv_dealloc_pd(rig.pd));
	check(!ibv_close_device(rig.context));
	return 0;
}
