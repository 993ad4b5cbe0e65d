// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Each size that the device advertises can be had, and the next one cannot. */

#define _GNU_SOURCE
#include "rig.h"

#include <sys/mman.h>
#include <unistd.h>

#define PIECE (2 << 20)
#define WRITABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

static struct ibv_device_attr limits;
static struct ibv_cq *cq;

/* A guest has less RAM than the largest MR, so the same pages appear again and again. */
static char *map_repeatedly(size_t size)
{
	char *start = mmap(NULL, size + PIECE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int file = memfd_create("piece", 0);

	check(start != MAP_FAILED && file >= 0 && !ftruncate(file, PIECE));
	for (size_t offset = 0; offset < size; offset += PIECE)
		check(mmap(start + offset, PIECE, PROT_READ | PROT_WRITE,
			   MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED);
	return start;
}

static void largest_mr(void)
{
	char *start = map_repeatedly(limits.max_mr_size + PIECE) + 16;
	char *last_bytes = start + limits.max_mr_size - 8;
	struct ibv_mr *mr = ibv_reg_mr(rig.pd, start, limits.max_mr_size, WRITABLE);
	struct ibv_sge sge = { (uintptr_t)rig.outbox, 8, rig.mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
	};

	check(mr);
	strcpy(rig.outbox, "the end");
	wr.wr.rdma.remote_addr = (uintptr_t)last_bytes;
	wr.wr.rdma.rkey = mr->rkey;
	check(!ibv_post_send(make_pair(cq, cq).sender, &wr, &bad));
	expect(cq, 0);
	check(!strcmp(last_bytes, rig.outbox));
	check(!ibv_dereg_mr(mr));
	/* Our own driver takes more than it promises, up to the device's quota. */
	if (!strcmp(getenv("TRANSPORT") ?: "", "vfio-user"))
		check(!ibv_reg_mr(rig.pd, start, limits.max_mr_size + 1, WRITABLE));
}

static void largest_qp(void)
{
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { limits.max_qp_wr, limits.max_qp_wr, limits.max_sge, limits.max_sge },
	};
	struct ibv_qp *qp = ibv_create_qp(rig.pd, &init);

	check(qp && !ibv_destroy_qp(qp));
	init.cap = (struct ibv_qp_cap){ limits.max_qp_wr + 1, 1, 1, 1 };
	check(!ibv_create_qp(rig.pd, &init));
}

static void largest_srq(void)
{
	struct ibv_srq_init_attr init = { .attr = { limits.max_srq_wr, limits.max_srq_sge } };
	struct ibv_srq *srq = ibv_create_srq(rig.pd, &init);

	check(srq && !ibv_destroy_srq(srq));
	init.attr = (struct ibv_srq_attr){ limits.max_srq_wr + 1, 1 };
	check(!ibv_create_srq(rig.pd, &init));
}

int main(void)
{
	open_rig();
	check(!ibv_query_device(rig.context, &limits));
	cq = make_cq(4, NULL);
	largest_mr();
	largest_qp();
	largest_srq();
	check(!ibv_destroy_cq(make_cq(limits.max_cqe, NULL)));
	check(!ibv_create_cq(rig.context, limits.max_cqe + 1, NULL, NULL, 0));
	return 0;
}
