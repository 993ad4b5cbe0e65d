// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * verbs-doorbell-burst [QPS]: prints "ready", waits for a line or the end of its
 * input, posts one send on each of many idle QPs, and prints "posted". All must
 * complete. Stopping the daemon between the two lines fills the wake virtqueue.
 */

#include "rig.h"

int main(int argc, char **argv)
{
	int count = number_argument(argc, argv, 300);
	struct ibv_qp **qps = calloc(count, sizeof(*qps));
	struct ibv_cq *send_cq, *recv_cq;

	check(qps);
	open_rig();
	send_cq = make_cq(count, NULL);
	recv_cq = make_cq(count, NULL);
	for (int i = 0; i < count; i++) {
		qps[i] = make_qp(send_cq, recv_cq, NULL);
		connect_to(qps[i], qps[i]);
		post_recv(qps[i], 0);
	}
	announce("ready");
	getchar();

	for (int i = 0; i < count; i++)
		post_send(qps[i], 0, 0);
	announce("posted");
	for (int i = 0; i < count; i++) {
		expect(send_cq, 0);
		expect(recv_cq, 0);
	}
	return 0;
}
