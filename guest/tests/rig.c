// SPDX-License-Identifier: MIT OR GPL-2.0-only

#include "rig.h"

#include <poll.h>
#include <time.h>

#define PORT 1
#define GID_INDEX 1
#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

struct rig rig;

void open_rig(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	check(devices && devices[0]);
	check(rig.context = ibv_open_device(devices[0]));
	ibv_free_device_list(devices);
	check(rig.pd = ibv_alloc_pd(rig.context));
	check(rig.mr = ibv_reg_mr(rig.pd, &rig, sizeof(rig), ACCESS));
}

int number_argument(int argc, char **argv, int fallback)
{
	int number = argc > 1 ? atoi(argv[1]) : fallback;

	if (argc > 2 || number <= 0) {
		fprintf(stderr, "usage: %s [POSITIVE-NUMBER]\n", argv[0]);
		exit(2);
	}
	return number;
}

double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

void announce(const char *line)
{
	puts(line);
	fflush(stdout);
}

struct ibv_cq *make_cq(int entries, struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq = ibv_create_cq(rig.context, entries, NULL, channel, 0);

	check(cq);
	return cq;
}

struct ibv_qp *make_qp(struct ibv_cq *send_cq, struct ibv_cq *recv_cq,
		       uint32_t *max_inline)
{
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC,
		.send_cq = send_cq,
		.recv_cq = recv_cq,
		.cap = {
			.max_send_wr = QUEUE_DEPTH,
			.max_recv_wr = QUEUE_DEPTH,
			.max_send_sge = 2,
			.max_recv_sge = 2,
			.max_inline_data = max_inline ? *max_inline : 0,
		},
	};
	struct ibv_qp *qp = ibv_create_qp(rig.pd, &init);

	check(qp);
	if (max_inline)
		*max_inline = init.cap.max_inline_data;
	return qp;
}

void set_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };

	check(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
}

void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = {
		.port_num = PORT,
		.qp_access_flags = ACCESS,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_num,
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
		.ah_attr = {
			.is_global = 1,
			.port_num = PORT,
			.grh = { .sgid_index = GID_INDEX, .hop_limit = 1 },
		},
	};

	check(!ibv_query_gid(rig.context, PORT, GID_INDEX, &attr.ah_attr.grh.dgid));
	attr.qp_state = IBV_QPS_INIT;
	check(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX |
			     IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	check(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
			     IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	check(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT |
			     IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
			     IBV_QP_MAX_QP_RD_ATOMIC));
}

void connect_pair(struct pair pair)
{
	connect_to(pair.sender, pair.receiver);
	connect_to(pair.receiver, pair.sender);
}

struct pair make_pair(struct ibv_cq *send_cq, struct ibv_cq *recv_cq)
{
	struct pair pair = {
		make_qp(send_cq, recv_cq, NULL),
		make_qp(send_cq, recv_cq, NULL),
	};

	connect_pair(pair);
	return pair;
}

void post_recv(struct ibv_qp *qp, uint64_t wr_id)
{
	struct ibv_sge sge = { (uintptr_t)rig.inbox, sizeof(rig.inbox), rig.mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 }, *bad;

	check(!ibv_post_recv(qp, &wr, &bad));
}

void post_send(struct ibv_qp *qp, uint64_t wr_id, unsigned int flags)
{
	struct ibv_sge sge = { (uintptr_t)rig.outbox, 8, rig.mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = wr_id,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED | flags,
	};

	check(!ibv_post_send(qp, &wr, &bad));
}

struct ibv_wc expect_status(struct ibv_cq *cq, uint64_t wr_id,
			    enum ibv_wc_status status)
{
	double deadline = seconds() + PATIENCE_SECONDS;
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)) && seconds() < deadline)
		;
	if (count == 1 && wc.wr_id == wr_id && wc.status == status)
		return wc;

	fprintf(stderr, "expected request %llu to end in \"%s\", but ",
		(unsigned long long)wr_id, ibv_wc_status_str(status));
	if (count == 1)
		fprintf(stderr, "request %llu ended in \"%s\"\n",
			(unsigned long long)wc.wr_id, ibv_wc_status_str(wc.status));
	else
		fprintf(stderr, "polling returned %d\n", count);
	exit(1);
}

struct ibv_wc expect(struct ibv_cq *cq, uint64_t wr_id)
{
	return expect_status(cq, wr_id, IBV_WC_SUCCESS);
}

void expect_empty(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	check(ibv_poll_cq(cq, 1, &wc) == 0);
}

bool readable_within(int fd, int milliseconds)
{
	struct pollfd wanted = { .fd = fd, .events = POLLIN };

	return poll(&wanted, 1, milliseconds) == 1;
}

struct ibv_cq *expect_event(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *context;

	check(readable_within(channel->fd, PATIENCE_SECONDS * 1000));
	check(!ibv_get_cq_event(channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
	return cq;
}
