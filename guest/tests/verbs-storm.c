// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Usage: verbs-storm [PROCESSES]
 * As the user nobody, runs so many processes, a few at a time, each seeded with
 * its number. They make valid and invalid verbs calls, spoil what the library
 * tells the kernel, scribble on their rings, and are killed at any moment. They
 * know the QP and the key of a bystander, whose messages must all arrive whole.
 */

#define _GNU_SOURCE
#include <fcntl.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

#define NOBODY 65534
#define AT_A_TIME 3
#define STEPS 400
#define SLOTS 4
#define PAGE 4096
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static volatile struct {
	uint64_t address, messages, calls, refusals;
	uint32_t qp_num, rkey, lkey;
	bool is_ready, is_over;
} *shared;

static struct ibv_pd *pds[SLOTS];
static struct ibv_mr *mrs[SLOTS];
static struct ibv_mw *mws[SLOTS];
static struct ibv_cq *cqs[SLOTS];
static struct ibv_srq *srqs[SLOTS];
static struct ibv_qp *qps[SLOTS];
static struct ibv_ah *ahs[SLOTS];
static struct ibv_comp_channel *channel;
static char *rings[2 * SLOTS], *arena;
static bool is_storming;
static int pipe_ends[2];

static uint32_t below(uint32_t bound)
{
	return random() % bound;
}

#define any(array) ((array)[below(COUNT(array))])

/* Mostly `valid`, and else a value near it, at an edge, or anywhere */
static uint32_t mostly(uint32_t valid)
{
	static const uint32_t edges[] = { 0, 1, 2, 255, 4096, 1 << 24, 1u << 31, ~0u };

	switch (below(32)) {
	case 0:
		return any(edges);
	case 1:
		return valid + below(5) - 2;
	case 2:
		return random();
	default:
		return valid;
	}
}

/* Through the kernel, since the memory may be gone. */
static void scribble(char *address)
{
	uint32_t word = below(2) ? below(8) : (uint32_t)random() << below(2);

	check(write(pipe_ends[1], &word, sizeof(word)) == sizeof(word));
	if (read(pipe_ends[0], address, sizeof(word)) < 0)
		check(read(pipe_ends[0], &word, sizeof(word)) == sizeof(word));
}

static void spoil(struct ib_uverbs_attr *attr)
{
	if (attr->len > sizeof(attr->data) && below(4))
		scribble((char *)(uintptr_t)attr->data + 4 * below(attr->len / 4));
	else if (below(4))
		attr->data ^= below(2) ? below(8) : 1ull << below(64);
	else
		attr->len = below(2 * attr->len + 2);
}

/* Takes the place of the C library's, for libibverbs too. */
int ioctl(int fd, unsigned long request, ...)
{
	struct ib_uverbs_ioctl_hdr *call;
	va_list arguments;
	int result;

	va_start(arguments, request);
	call = va_arg(arguments, void *);
	va_end(arguments);
	if (!is_storming || request != RDMA_VERBS_IOCTL || !call->num_attrs)
		return syscall(SYS_ioctl, fd, request, call);

	/* Only the address of a ring is passed to the driver in this way. */
	for (int i = 0; i < call->num_attrs; i++)
		if (call->attrs[i].attr_id == UVERBS_ATTR_UHW_IN && call->attrs[i].len == 8)
			any(rings) = (char *)(uintptr_t)call->attrs[i].data;
	if (!below(12))
		spoil(&call->attrs[below(call->num_attrs)]);
	result = syscall(SYS_ioctl, fd, request, call);
	shared->calls++;
	shared->refusals += result != 0;
	return result;
}

/* Commands that the provider never sends, such as a post or a poll in the kernel */
static void write_command(void)
{
	static char response[PAGE];
	uint32_t words[2 + 32] = { below(IB_USER_VERBS_CMD_THRESHOLD) };

	words[1] = COUNT(words) | (sizeof(response) / 4) << 16;
	for (size_t i = 2; i < COUNT(words); i++)
		words[i] = mostly(below(4) ? below(3) : below(64));
	if (below(2))
		memcpy(&words[2], &(uint64_t){ (uintptr_t)response }, 8);
	shared->calls++;
	shared->refusals += write(rig.context->cmd_fd, words, sizeof(words)) < 0;
}

static struct ibv_pd *any_pd(void)
{
	return (below(4) ? NULL : any(pds)) ?: rig.pd;
}

static struct ibv_ah_attr own_address(void)
{
	struct ibv_ah_attr path = {
		.is_global = 1,
		.port_num = mostly(1),
		.grh = { .sgid_index = mostly(1), .hop_limit = 1 },
	};

	ibv_query_gid(rig.context, 1, 1, &path.grh.dgid);
	return path;
}

static struct ibv_qp *create_qp(void)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };
	struct ibv_qp_init_attr init = {
		.qp_type = mostly(any(types)),
		.send_cq = any(cqs),
		.recv_cq = any(cqs),
		.srq = below(3) ? NULL : any(srqs),
		.cap = { mostly(8), mostly(8), mostly(2), mostly(2), mostly(32) },
	};

	return init.send_cq && init.recv_cq ? ibv_create_qp(any_pd(), &init) : NULL;
}

#define RENEW(array, destroy, create) do {			\
	typeof(*array) *slot = &any(array);			\
	if (!*slot)						\
		*slot = (create);				\
	else if (!below(3) && !destroy(*slot))			\
		*slot = NULL;					\
} while (0)

static void create_or_destroy(void)
{
	struct ibv_srq_init_attr srq = { .attr = { mostly(8), mostly(2), mostly(0) } };
	struct ibv_ah_attr path;

	switch (below(10)) {
	case 0:
		RENEW(pds, ibv_dealloc_pd, ibv_alloc_pd(rig.context));
		break;
	case 1:
		RENEW(mrs, ibv_dereg_mr, ibv_reg_mr(any_pd(), arena + mostly(0),
						    mostly(64 * PAGE), mostly(0x1f)));
		break;
	case 2:
		RENEW(mws, ibv_dealloc_mw, ibv_alloc_mw(any_pd(), mostly(1 + below(2))));
		break;
	case 3:
		RENEW(srqs, ibv_destroy_srq, ibv_create_srq(any_pd(), &srq));
		break;
	case 4:
		path = own_address();
		RENEW(ahs, ibv_destroy_ah, ibv_create_ah(any_pd(), &path));
		break;
	case 5:
	case 6:
		RENEW(cqs, ibv_destroy_cq, ibv_create_cq(rig.context, mostly(16), NULL,
							 below(2) ? channel : NULL, mostly(0)));
		break;
	default:
		RENEW(qps, ibv_destroy_qp, create_qp());
	}
}

static uint32_t any_qp_num(struct ibv_qp *own)
{
	return below(4) ? ((below(2) ? any(qps) : NULL) ?: own)->qp_num : shared->qp_num;
}

/* To RTS by the usual steps, or anywhere */
static void modify_qp(struct ibv_qp *qp)
{
	bool is_rc = qp->qp_type == IBV_QPT_RC, is_ud = qp->qp_type == IBV_QPT_UD;
	int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | (is_ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
		(is_ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
			(is_rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
		IBV_QP_SQ_PSN | (is_rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
					 IBV_QP_MAX_QP_RD_ATOMIC : 0),
	};
	struct ibv_qp_attr attr = {
		.qp_state = below(4) ? IBV_QPS_RESET : below(8),
		.port_num = mostly(1),
		.qp_access_flags = mostly(0xe),
		.path_mtu = mostly(IBV_MTU_1024),
		.dest_qp_num = any_qp_num(qp),
		.max_rd_atomic = mostly(1),
		.max_dest_rd_atomic = mostly(1),
		.timeout = below(16),
		.rnr_retry = below(8),
		.ah_attr = own_address(),
	};

	ibv_modify_qp(qp, &attr, mostly(IBV_QP_STATE));
	for (size_t step = 0; step < COUNT(masks) && attr.qp_state == step; step++) {
		attr.qp_state = step + 1;
		ibv_modify_qp(qp, &attr, mostly(IBV_QP_STATE | masks[step]));
	}
}

static void post(struct ibv_qp *qp)
{
	struct ibv_mr *mr = any(mrs) ?: rig.mr;
	bool at_bystander = !below(4);
	struct ibv_sge sge = {
		at_bystander ? shared->address : (uintptr_t)mr->addr,
		mostly(below(2) ? 8 : below(PAGE)),
		at_bystander && below(2) ? shared->lkey : mostly(mr->lkey),
	};
	uint32_t rkey = at_bystander ? shared->rkey : mostly(mr->rkey);
	struct ibv_recv_wr *bad_recv, recv = { .sg_list = &sge, .num_sge = 1 };
	struct ibv_send_wr *bad_send, send = {
		.sg_list = &sge,
		.num_sge = below(2),
		.opcode = below(IBV_WR_SEND_WITH_INV + 1),
		.send_flags = below(8),
		.invalidate_rkey = rkey,
		.wr.rdma = { sge.addr, rkey },
		.bind_mw = { any(mws), rkey, { mr, sge.addr, sge.length, mostly(0xe) } },
	};

	if (qp->qp_type == IBV_QPT_UD) {
		send.opcode = IBV_WR_SEND;
		send.wr.ud = (typeof(send.wr.ud)){ any(ahs), any_qp_num(qp), 0 };
	}
	if (qp->srq)
		ibv_post_srq_recv(qp->srq, &recv, &bad_recv);
	else
		ibv_post_recv(qp, &recv, &bad_recv);
	ibv_post_send(qp, &send, &bad_send);
}

static void use_others(struct ibv_qp *qp)
{
	struct ibv_srq_attr srq = { mostly(16), 0, mostly(2) };
	union ibv_gid group = { .raw = { 0xff, 0x0e, [15] = below(2) } };
	struct ibv_mr *mr = any(mrs);
	struct ibv_async_event event;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	switch (below(6)) {
	case 0:
		ibv_resize_cq(qp->send_cq, mostly(32));
		break;
	case 1:
		if (qp->srq)
			ibv_modify_srq(qp->srq, &srq, below(4));
		break;
	case 2:
		if (mr)
			ibv_rereg_mr(mr, 1 + below(7), any_pd(), arena, mostly(PAGE), mostly(0xf));
		break;
	case 3:
		(below(2) ? ibv_attach_mcast : ibv_detach_mcast)(qp, &group, 0);
		break;
	case 4:
		if (!ibv_get_async_event(rig.context, &event))
			ibv_ack_async_event(&event);
		break;
	default:
		ibv_query_qp(qp, &attr, random(), &init);
	}
}

static void step(void)
{
	struct ibv_qp *qp = any(qps);
	uint32_t choice = below(32);
	char *ring = any(rings);
	struct ibv_wc wc[4];

	if (choice < 1) {
		write_command();
	} else if (choice < 3 && ring) {
		scribble(ring + PAGE * below(2) + 4 * below(96));
	} else if (choice < 4 && ring && !below(8)) {
		madvise(ring, PAGE, MADV_DONTNEED);
	} else if (choice < 12 || !qp) {
		create_or_destroy();
	} else if (choice < 15 || qp->state != IBV_QPS_RTS) {
		modify_qp(qp);
	} else if (choice < 18) {
		use_others(qp);
	} else if (choice < 22) {
		ibv_req_notify_cq(qp->recv_cq, below(2));
		ibv_poll_cq(below(2) ? qp->send_cq : qp->recv_cq, COUNT(wc), wc);
	} else {
		post(qp);
	}
}

/* It may crash or hang over what it has done to itself, so the timer ends it in any case. */
static void storm(int seed)
{
	struct rlimit pinned = { 16 << 20, 16 << 20 }, all = { 1 << 30, 1 << 30 };
	struct sigevent end = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL };
	struct itimerspec life = {};
	timer_t timer;

	srandom(seed);
	check(!setrlimit(RLIMIT_MEMLOCK, &pinned) && !setrlimit(RLIMIT_AS, &all));
	check(!pipe(pipe_ends) && freopen("/dev/null", "w", stdout));
	open_rig();
	check(arena = calloc(64, PAGE));
	check(channel = ibv_create_comp_channel(rig.context));
	check(!fcntl(rig.context->async_fd, F_SETFL, O_NONBLOCK));
	life.it_value = (struct timespec){ below(2), 1 + below(999999999) };
	check(!timer_create(CLOCK_MONOTONIC, &end, &timer) && !timer_settime(timer, 0, &life, NULL));
	check(freopen("/dev/null", "w", stderr));

	is_storming = true;
	for (int i = 0; i < STEPS; i++)
		step();
	_exit(0);
}

static void stand_by(void)
{
	struct ibv_cq *send_cq, *recv_cq;
	char expected[sizeof(rig.inbox)] = {};
	struct pair pair;

	open_rig();
	send_cq = make_cq(QUEUE_DEPTH, NULL);
	recv_cq = make_cq(QUEUE_DEPTH, NULL);
	pair = make_pair(send_cq, recv_cq);
	shared->address = (uintptr_t)rig.inbox;
	shared->qp_num = pair.receiver->qp_num;
	shared->rkey = rig.mr->rkey;
	shared->lkey = rig.mr->lkey;
	shared->is_ready = true;

	for (uint64_t number = 1; !shared->is_over; shared->messages = number++) {
		memcpy(rig.outbox, &number, sizeof(number));
		memcpy(expected, &number, sizeof(number));
		post_recv(pair.receiver, number);
		post_send(pair.sender, number, 0);
		usleep(10000);
		expect(send_cq, number);
		expect(recv_cq, number);
		check(!memcmp(rig.inbox, expected, sizeof(expected)));
	}
	check(!readable_within(rig.context->async_fd, 0));
	exit(0);
}

int main(int argc, char **argv)
{
	int processes = number_argument(argc, argv, 100), status;
	pid_t bystander;

	check(!setgid(NOBODY) && !setuid(NOBODY));
	shared = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	check(shared != MAP_FAILED && (bystander = fork()) >= 0);
	if (!bystander)
		stand_by();
	while (!shared->is_ready)
		check(!waitpid(bystander, NULL, WNOHANG) && !usleep(1000));

	for (int seed = 0; seed < processes + AT_A_TIME; seed++) {
		if (seed >= AT_A_TIME)
			check(wait(NULL) != bystander);
		if (seed < processes && !fork())
			storm(seed);
	}
	shared->is_over = true;
	check(wait(&status) == bystander && status == 0);
	check(shared->refusals > 0 && shared->calls > 2 * shared->refusals && shared->messages > 0);
	printf("%llu calls, %llu refused; the bystander got %llu messages\n",
	       (unsigned long long)shared->calls, (unsigned long long)shared->refusals,
	       (unsigned long long)shared->messages);
	return 0;
}
