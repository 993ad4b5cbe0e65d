// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* What the module and the provider add to re-registration and to memory windows. */

#define _GNU_SOURCE
#include "rig.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SIZE (4 << 20)
#define WRITABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

static struct ibv_cq *cq;

static struct ibv_wc run(struct ibv_qp *qp, struct ibv_send_wr wr, enum ibv_wc_status status)
{
	struct ibv_send_wr *bad;

	wr.send_flags = IBV_SEND_SIGNALED;
	check(!ibv_post_send(qp, &wr, &bad));
	return expect_status(cq, 0, status);
}

static void write_to(struct ibv_qp *qp, char *target, uint32_t rkey, enum ibv_wc_status status)
{
	struct ibv_sge sge = { (uintptr_t)rig.outbox, 8, rig.mr->lkey };

	strcpy(rig.outbox, "arrived");
	run(qp, (struct ibv_send_wr){
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.wr.rdma = { (uintptr_t)target, rkey },
	}, status);
	check(!strcmp(target, status == IBV_WC_SUCCESS ? rig.outbox : ""));
}

static char *map(int file, int protection)
{
	char *memory = mmap(NULL, SIZE, protection, MAP_PRIVATE, file, 0);

	check(memory != MAP_FAILED);
	return memory;
}

/* A re-registration must not let a peer write where the process itself may not. */
static void reregister(void)
{
	struct ibv_qp *qp = make_pair(cq, cq).sender;
	int file = memfd_create("zeros", 0);
	char *readable, *private;
	struct ibv_mr *mr;
	uint32_t rkey;

	check(file >= 0 && !ftruncate(file, SIZE));
	readable = map(file, PROT_READ);
	private = map(file, PROT_READ | PROT_WRITE);
	check(mr = ibv_reg_mr(rig.pd, readable, SIZE, IBV_ACCESS_REMOTE_READ));
	rkey = mr->rkey;
	check(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, WRITABLE));
	write_to(make_pair(cq, cq).sender, readable, rkey, IBV_WC_REM_ACCESS_ERR);

	check(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, private + 8, 100, 0));
	check(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, WRITABLE));
	write_to(qp, private + 8, rkey, IBV_WC_SUCCESS);
	check(!readable[8]);
	check(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, private, SIZE, 0));
	write_to(qp, private + SIZE - 8, rkey, IBV_WC_SUCCESS);
	check(!ibv_dereg_mr(mr));
}

static void windows(void)
{
	struct pair pair = make_pair(cq, cq);
	struct ibv_mw *one = ibv_alloc_mw(rig.pd, IBV_MW_TYPE_1);
	struct ibv_mw *two = ibv_alloc_mw(rig.pd, IBV_MW_TYPE_2);
	struct ibv_mw_bind bind = {
		.send_flags = IBV_SEND_SIGNALED,
		.bind_info = {
			ibv_reg_mr(rig.pd, rig.inbox, 24, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND),
			(uintptr_t)rig.inbox, 24, IBV_ACCESS_REMOTE_WRITE,
		},
	};
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_BIND_MW, .bind_mw.mw = one };

	check(one && two && bind.bind_info.mr);
	check(ibv_post_send(pair.receiver, &wr, &bad) == EINVAL);
	check(!ibv_bind_mw(pair.receiver, one, &bind));
	check(expect(cq, 0).opcode == IBV_WC_BIND_MW);
	write_to(pair.sender, rig.inbox, one->rkey, IBV_WC_SUCCESS);

	wr.bind_mw.mw = two;
	wr.bind_mw.rkey = ibv_inc_rkey(two->rkey);
	wr.bind_mw.bind_info = bind.bind_info;
	run(pair.receiver, wr, IBV_WC_SUCCESS);
	write_to(pair.sender, rig.inbox + 8, wr.bind_mw.rkey, IBV_WC_SUCCESS);
	wr.opcode = IBV_WR_LOCAL_INV;
	wr.invalidate_rkey = wr.bind_mw.rkey;
	check(run(pair.receiver, wr, IBV_WC_SUCCESS).opcode == IBV_WC_LOCAL_INV);
	write_to(pair.sender, rig.inbox + 16, wr.bind_mw.rkey, IBV_WC_REM_ACCESS_ERR);
	check(!ibv_dealloc_mw(two));
	/* The process ends with this one bound. */
	check(ibv_dereg_mr(bind.bind_info.mr) == EBUSY);
}

int main(void)
{
	open_rig();
	cq = make_cq(4, NULL);
	reregister();
	windows();
	return 0;
}
