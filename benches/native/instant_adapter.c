/*
 * A libibverbs whose adapter completes a send in the call that posts it. It has what one benchmark
 * needs: inline sends between RC QPs of one process, into receives of one SGE that are there.
 */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr_iova

#define OBJECTS 1024
#define DEPTH 1024
#define PAGE 4096
#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){ __VA_ARGS__ }, sizeof(type)))

struct cq {
	struct ibv_cq cq;
	/* As a provider's, though it guards the receives that complete here too. */
	pthread_spinlock_t lock;
	bool is_armed, has_fired;
	unsigned int head, tail;
	struct ibv_wc entries[2 * DEPTH];
};

struct qp {
	struct ibv_qp qp;
	struct qp *peer;
	unsigned int head, tail;
	struct receive {
		uint64_t id;
		struct ibv_sge sge;
	} receives[DEPTH];
};

/* Objects are never freed, nor their numbers used again. */
static struct qp qps[OBJECTS];
static struct cq cqs[OBJECTS];
static uintptr_t offsets_by_key[OBJECTS];
static _Atomic unsigned int qp_count = 2, cq_count, key_count = 1;

static struct ibv_device device = { .name = "instant", .dev_name = "/dev/null" };

static void complete(struct cq *cq, struct ibv_wc entry)
{
	cq->entries[cq->tail++ % (2 * DEPTH)] = entry;
	if (cq->is_armed) {
		cq->is_armed = false;
		cq->has_fired = true;
		eventfd_write(cq->cq.channel->fd, 1);
	}
}

static void deliver(struct qp *to, const struct ibv_sge *from)
{
	struct cq *cq = (struct cq *)to->qp.recv_cq;

	pthread_spin_lock(&cq->lock);
	if (to->head == to->tail)
		abort();
	struct receive *into = &to->receives[to->head++ % DEPTH];
	memcpy((void *)(offsets_by_key[into->sge.lkey] + into->sge.addr), (void *)from->addr, from->length);
	complete(cq, (struct ibv_wc){ .wr_id = into->id, .opcode = IBV_WC_RECV,
				      .byte_len = from->length, .qp_num = to->qp.qp_num });
	pthread_spin_unlock(&cq->lock);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **bad)
{
	struct cq *cq = (struct cq *)qp->send_cq;

	for (; work; work = work->next) {
		if (!(work->send_flags & IBV_SEND_INLINE))
			abort();
		deliver(((struct qp *)qp)->peer, work->sg_list);
		pthread_spin_lock(&cq->lock);
		if (work->send_flags & IBV_SEND_SIGNALED)
			complete(cq, (struct ibv_wc){ .wr_id = work->wr_id, .qp_num = qp->qp_num });
		pthread_spin_unlock(&cq->lock);
	}
	return 0;
}

static int post_recv(struct ibv_qp *base, struct ibv_recv_wr *work, struct ibv_recv_wr **bad)
{
	struct qp *qp = (struct qp *)base;
	struct cq *cq = (struct cq *)base->recv_cq;

	pthread_spin_lock(&cq->lock);
	for (; work; work = work->next)
		qp->receives[qp->tail++ % DEPTH] = (struct receive){ work->wr_id, *work->sg_list };
	pthread_spin_unlock(&cq->lock);
	return 0;
}

static int poll_cq(struct ibv_cq *base, int most, struct ibv_wc *found)
{
	struct cq *cq = (struct cq *)base;
	int count = 0;

	pthread_spin_lock(&cq->lock);
	while (count < most && cq->head != cq->tail)
		found[count++] = cq->entries[cq->head++ % (2 * DEPTH)];
	pthread_spin_unlock(&cq->lock);
	return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	((struct cq *)cq)->is_armed = true;
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **fired, void **token)
{
	eventfd_t one;

	if (eventfd_read(channel->fd, &one))
		return -1;
	struct cq *cq = cqs;
	while (!cq->has_fired || cq->cq.channel != channel)
		cq++;
	cq->has_fired = false;
	*fired = &cq->cq;
	*token = cq->cq.cq_context;
	return 0;
}

struct ibv_device **ibv_get_device_list(int *count)
{
	static struct ibv_device *list[] = { &device, NULL };

	*count = 1;
	return list;
}

const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	return NEW(struct ibv_context, .device = device, .async_fd = eventfd(0, 0),
		   .ops = { .post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq,
			    .req_notify_cq = req_notify_cq });
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *found)
{
	*found = (struct ibv_device_attr){
		.phys_port_cnt = 1, .max_pd = OBJECTS, .max_mr = OBJECTS, .max_cq = OBJECTS,
		.max_qp = OBJECTS, .max_qp_wr = DEPTH, .max_cqe = 2 * DEPTH, .max_sge = 16,
		.max_sge_rd = 16, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16,
	};
	return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *found)
{
	*(struct ibv_port_attr *)found = (struct ibv_port_attr){
		.state = IBV_PORT_ACTIVE, .link_layer = IBV_LINK_LAYER_ETHERNET,
		.active_mtu = IBV_MTU_4096, .max_msg_sz = 1 << 30, .gid_tbl_len = 1,
	};
	return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
		      struct ibv_gid_entry *found, uint32_t flags, size_t size)
{
	*found = (struct ibv_gid_entry){
		.gid.raw = { [10] = 255, 255, 192, 0, 2, 1 }, .gid_type = IBV_GID_TYPE_ROCE_V2,
	};
	return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	return NEW(struct ibv_comp_channel, .context = context, .fd = eventfd(0, EFD_SEMAPHORE));
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	return NEW(struct ibv_pd, .context = context);
}

/* A second mapping stands for the pins, since the caller's goes away. */
struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, int access)
{
	size_t ahead = (uintptr_t)start % PAGE;
	unsigned int key = key_count++;
	void *pinned = mremap(start - ahead, 0, ahead + length, MREMAP_MAYMOVE);

	offsets_by_key[key] = (uintptr_t)pinned + ahead - iova;
	return NEW(struct ibv_mr, .lkey = key, .rkey = key << 8);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *token,
			     struct ibv_comp_channel *channel, int vector)
{
	struct cq *cq = &cqs[cq_count++];

	cq->cq = (struct ibv_cq){ .context = context, .channel = channel };
	pthread_spin_init(&cq->lock, PTHREAD_PROCESS_PRIVATE);
	return &cq->cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *request)
{
	unsigned int number = qp_count++;

	qps[number].qp = (struct ibv_qp){ .context = pd->context, .qp_num = number,
					  .send_cq = request->send_cq, .recv_cq = request->recv_cq };
	return &qps[number].qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
	if (mask & IBV_QP_DEST_QPN)
		((struct qp *)qp)->peer = &qps[wanted->dest_qp_num];
	return 0;
}
