/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What the test programs share: the first RDMA device, one registered buffer,
 * and RC QPs that are connected within this guest. Any failure ends the program.
 */
#ifndef RIG_H
#define RIG_H

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define check(condition) do {						\
	if (!(condition)) {						\
		fprintf(stderr, "%s:%d: failed: %s (errno %d)\n",	\
			__FILE__, __LINE__, #condition, errno);		\
		exit(1);						\
	}								\
} while (0)

/* How long anything may take, on an emulated and overloaded machine */
#define PATIENCE_SECONDS 30
#define QUEUE_DEPTH 16

struct rig {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	char outbox[4096];
	char inbox[4096];
};

struct pair {
	struct ibv_qp *sender, *receiver;
};

extern struct rig rig;

void open_rig(void);
/* The only argument, a positive number, or else the fallback */
int number_argument(int argc, char **argv, int fallback);
double seconds(void);
/* Prints a line at once, for a script that waits for it. */
void announce(const char *line);

struct ibv_cq *make_cq(int entries, struct ibv_comp_channel *channel);
/* It holds QUEUE_DEPTH requests of 2 SGEs each way; *max_inline is updated. */
struct ibv_qp *make_qp(struct ibv_cq *send_cq, struct ibv_cq *recv_cq,
		       uint32_t *max_inline);
void set_state(struct ibv_qp *qp, enum ibv_qp_state state);
/* These take QPs from RESET to RTS. */
void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer);
void connect_pair(struct pair pair);
struct pair make_pair(struct ibv_cq *send_cq, struct ibv_cq *recv_cq);

/* A receive into the inbox, and a signalled send of 8 bytes from the outbox */
void post_recv(struct ibv_qp *qp, uint64_t wr_id);
void post_send(struct ibv_qp *qp, uint64_t wr_id, unsigned int flags);

struct ibv_wc expect_status(struct ibv_cq *cq, uint64_t wr_id,
			    enum ibv_wc_status status);
struct ibv_wc expect(struct ibv_cq *cq, uint64_t wr_id);
void expect_empty(struct ibv_cq *cq);
bool readable_within(int fd, int milliseconds);
/* Waits for a completion event, acknowledges it and returns its CQ. */
struct ibv_cq *expect_event(struct ibv_comp_channel *channel);

#endif
