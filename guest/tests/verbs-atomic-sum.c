// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Usage: verbs-atomic-sum [SERVER]
 * A client adds 1 to a word of the server's, several additions at a time, until
 * it gets SIGTERM. Each must return the count of those before it, and the
 * server's word must end at their total. So one that is lost or repeated shows.
 */

#include <arpa/inet.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "rig.h"

#define TCP_PORT 18600
#define GID_INDEX 1
#define AT_A_TIME 8

struct end {
	union ibv_gid gid;
	uint64_t address;
	uint32_t qp_num, rkey;
};

static uint64_t words[AT_A_TIME];
static volatile sig_atomic_t is_over;

static void finish(int signal)
{
	(void)signal;
	is_over = 1;
}

static int meet(const char *server)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(TCP_PORT) };
	int fd = socket(AF_INET, SOCK_STREAM, 0), yes = 1;

	if (server) {
		check(inet_pton(AF_INET, server, &address.sin_addr) == 1);
		check(!connect(fd, (struct sockaddr *)&address, sizeof(address)));
		return fd;
	}
	check(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)));
	check(!bind(fd, (struct sockaddr *)&address, sizeof(address)) && !listen(fd, 1));
	yes = accept(fd, NULL, NULL);
	close(fd);
	return yes;
}

static void exchange(int fd, const void *ours, void *theirs, size_t size)
{
	check(write(fd, ours, size) == (ssize_t)size);
	check(recv(fd, theirs, size, MSG_WAITALL) == (ssize_t)size);
}

/* With the timers that programs usually choose, which give up after half a second. */
static void bring_up(struct ibv_qp *qp, const struct end *peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = IBV_ACCESS_REMOTE_ATOMIC,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_num,
		.max_dest_rd_atomic = AT_A_TIME,
		.max_rd_atomic = AT_A_TIME,
		.timeout = 14,
		.retry_cnt = 7,
		.ah_attr = {
			.is_global = 1,
			.port_num = 1,
			.grh = { .dgid = peer->gid, .sgid_index = GID_INDEX, .hop_limit = 1 },
		},
	};

	check(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
					IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	check(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
					IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	check(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
					IBV_QP_MAX_QP_RD_ATOMIC));
}

static uint64_t add_until_told(struct ibv_qp *qp, struct ibv_mr *mr, const struct end *peer)
{
	double longest = 0, last = seconds();
	uint64_t total = 0;

	signal(SIGTERM, finish);
	while (!is_over) {
		for (int i = 0; i < AT_A_TIME; i++) {
			struct ibv_sge sge = { (uintptr_t)&words[i], sizeof(*words), mr->lkey };
			struct ibv_send_wr *bad, wr = {
				.wr_id = total + i,
				.sg_list = &sge,
				.num_sge = 1,
				.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
				.send_flags = IBV_SEND_SIGNALED,
				.wr.atomic = { peer->address, 1, 0, peer->rkey },
			};

			check(!ibv_post_send(qp, &wr, &bad));
		}
		usleep(2000);
		for (int i = 0; i < AT_A_TIME; i++, total++) {
			expect(qp->send_cq, total);
			check(words[i] == total);
		}
		if (seconds() - last > longest)
			longest = seconds() - last;
		last = seconds();
		if (total == AT_A_TIME)
			announce("adding");
	}
	printf("the longest gap was %.0f ms\n", 1000 * longest);
	return total;
}

int main(int argc, char **argv)
{
	const char *server = argc > 1 ? argv[1] : NULL;
	uint64_t total = 0, theirs;
	struct end ours = {}, peer;
	uint32_t no_inline = 0;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	int fd;

	open_rig();
	cq = make_cq(QUEUE_DEPTH, NULL);
	qp = make_qp(cq, cq, &no_inline);
	mr = ibv_reg_mr(rig.pd, words, sizeof(words),
			IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
	check(mr && !ibv_query_gid(rig.context, 1, GID_INDEX, &ours.gid));
	ours.address = (uintptr_t)words;
	ours.qp_num = qp->qp_num;
	ours.rkey = mr->rkey;

	fd = meet(server);
	exchange(fd, &ours, &peer, sizeof(peer));
	bring_up(qp, &peer);
	exchange(fd, &total, &theirs, sizeof(theirs));
	if (server)
		total = add_until_told(qp, mr, &peer);
	exchange(fd, &total, &theirs, sizeof(theirs));
	if (!server) {
		check(theirs > 0 && *(volatile uint64_t *)words == theirs);
		printf("the sum is %llu, as it should be\n", (unsigned long long)theirs);
	}
	return 0;
}
