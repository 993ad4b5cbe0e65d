// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* One MR of as many MiB as the argument says, in a mix of huge and small pages. */

#include "rig.h"

#include <string.h>
#include <sys/mman.h>

#define MIB (1ul << 20)
#define SKEW (MIB + 4096 + 24)
#define WRITABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

static struct ibv_cq *cq;
static struct ibv_qp *qp;

static void write_and_compare(struct ibv_mr *mr, size_t offset)
{
	struct ibv_sge sge = { (uintptr_t)rig.outbox, sizeof(rig.outbox), rig.mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)mr->addr + offset, mr->rkey },
	};

	for (size_t at = 0; at < sizeof(rig.outbox); at += sizeof(size_t))
		memcpy(rig.outbox + at, &(size_t){ ~(offset + at) }, sizeof(size_t));
	check(!ibv_post_send(qp, &wr, &bad));
	expect(cq, 0);
	check(!memcmp((char *)mr->addr + offset, rig.outbox, sizeof(rig.outbox)));
}

int main(int argc, char **argv)
{
	size_t size = number_argument(argc, argv, 40) * MIB;
	char *memory = mmap(NULL, size + 4 * MIB, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr;

	check(memory != MAP_FAILED);
	memory += -(uintptr_t)memory % (2 * MIB);
	check(!madvise(memory, size + 2 * MIB, MADV_HUGEPAGE));
	check(!madvise(memory + 4 * MIB, 8 * MIB, MADV_NOHUGEPAGE));
	/* Every other page first, so that neighbours lie apart. */
	for (size_t at = 6 * MIB; at < 10 * MIB; at += 8192)
		memory[at] = 1;

	open_rig();
	cq = make_cq(4, NULL);
	qp = make_pair(cq, cq).sender;
	check(mr = ibv_reg_mr(rig.pd, memory + SKEW, size, WRITABLE));
	write_and_compare(mr, 0);
	write_and_compare(mr, size - sizeof(rig.outbox));
	/* Across the end of every chunk */
	for (size_t end = 2 * MIB - SKEW; end < size; end += 2 * MIB)
		write_and_compare(mr, end - 1000);
	check(!ibv_dereg_mr(mr));
	return 0;
}
