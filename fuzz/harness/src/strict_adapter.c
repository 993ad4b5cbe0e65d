/*
 * A libibverbs whose adapter works in the calls that are made to it, between the QPs of one process.
 *
 * It aborts where its user breaks a rule of verbs. Like a real one, it takes an RC message from any
 * QP, and it does not even ask for the right sequence number.
 *
 * The device "ample" has SRQs, "failing" refuses every fifth command that it can, and "plain" does
 * neither. "busy" is listed while any context is open.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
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
#define DEPTH 256
#define SGES 4
#define INLINE_BYTES 96
#define MESSAGE_BYTES (64 << 10)
#define HEADER_BYTES 40
#define PAGE 4096
/* The fuzzer's scattered regions are no longer. */
#define MOST_SCATTERED_PAGES 16
#define ENDLESS 7

#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){ __VA_ARGS__ }, sizeof(type)))
#define LOCKED __attribute__((cleanup(unlock), unused)) int guard = pthread_mutex_lock(&lock)

struct context {
	struct ibv_context context;
	unsigned int children, event_count;
	struct ibv_async_event events[OBJECTS];
};

struct pd {
	struct ibv_pd pd;
	unsigned int children;
};

/* An MR, or a window. */
struct region {
	union {
		struct ibv_mr mr;
		struct ibv_mw mw;
	};
	struct ibv_pd *pd;
	bool is_window;
	uint32_t key;
	uint64_t iova, length;
	int access;
	char *bytes, *pins;
	size_t pinned;
	unsigned int windows;
	/* Those of a window that is bound. */
	struct region *parent;
	struct qp *qp;
};

struct cq {
	struct ibv_cq cq;
	bool is_armed, has_fired;
	unsigned int users, count;
	struct ibv_wc entries[];
};

struct work {
	struct work *next;
	struct ibv_send_wr wr;
	struct ibv_sge sges[SGES];
	char bytes[INLINE_BYTES];
};

struct queue {
	struct work *first;
	unsigned int count, depth, sges;
};

struct srq {
	struct ibv_srq srq;
	struct queue receives;
	unsigned int users;
};

struct qp {
	struct ibv_qp qp;
	struct ibv_qp_attr attributes;
	struct queue sends, receives;
	unsigned int inline_bytes, windows;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Numbers are used again at once, and keys soon, which an adapter may do too. */
static struct region *regions[OBJECTS];
static struct qp *qps[OBJECTS];
static struct cq *cqs[OBJECTS];
static unsigned int contexts, commands, tags, qps_end;
static const unsigned char address[16] = { [10] = 255, 255, 192, 0, 2, 1 };

static struct ibv_device plain = { .name = "plain", .dev_name = "/dev/null" };
static struct ibv_device failing = { .name = "failing", .dev_name = "/dev/null" };
static struct ibv_device ample = { .name = "ample", .dev_name = "/dev/null" };
static struct ibv_device busy = { .name = "busy" };

static void unlock(int *guard)
{
	pthread_mutex_unlock(&lock);
}

static bool refuses(const struct ibv_context *context)
{
	errno = ENOMEM;
	return context->device == &failing && ++commands % 5 == 0;
}

static unsigned int add(void *table, unsigned int first, void *object)
{
	void **places = table;

	while (places[first]) {
		first++;
		assert(first < OBJECTS);
	}
	places[first] = object;
	return first;
}

static unsigned int *children_of(struct ibv_pd *pd)
{
	return &((struct pd *)pd)->children;
}

static void raise_event(struct qp *qp, enum ibv_event_type type)
{
	struct context *context = (struct context *)qp->qp.context;

	assert(context->event_count < OBJECTS);
	context->events[context->event_count++] = (struct ibv_async_event){ { .qp = &qp->qp }, type };
}

static void complete(struct ibv_cq *base, const struct qp *qp, struct ibv_wc entry)
{
	struct cq *cq = (struct cq *)base;

	assert(cq->count < (unsigned int)base->cqe);
	entry.qp_num = qp->qp.qp_num;
	cq->entries[cq->count++] = entry;
	cq->has_fired |= cq->is_armed;
	cq->is_armed = false;
}

static struct work *append(struct queue *queue, uint64_t id, const struct ibv_sge *sges, int count)
{
	struct work **place = &queue->first;

	assert(queue->count < queue->depth && (unsigned int)count <= queue->sges);
	queue->count++;
	while (*place)
		place = &(*place)->next;
	*place = NEW(struct work, .wr = { .wr_id = id, .num_sge = count });
	for (int i = 0; i < count; i++) {
		/* To some adapters that means 2 GiB. */
		assert(sges[i].length);
		(*place)->sges[i] = sges[i];
	}
	return *place;
}

static uint64_t remove_first(struct queue *queue)
{
	struct work *work = queue->first;
	uint64_t id = work->wr.wr_id;

	queue->first = work->next;
	queue->count--;
	free(work);
	return id;
}

/* With no CQ, the work just goes. */
static void flush(struct queue *queue, struct ibv_cq *cq, const struct qp *qp)
{
	while (queue->first) {
		uint64_t id = remove_first(queue);

		if (cq)
			complete(cq, qp, (struct ibv_wc){ .wr_id = id, .status = IBV_WC_WR_FLUSH_ERR });
	}
}

static void fail(struct qp *qp)
{
	if (qp->qp.state != IBV_QPS_ERR && qp->qp.srq)
		raise_event(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
	qp->qp.state = IBV_QPS_ERR;
}

static char *find(const struct ibv_pd *pd, const struct qp *qp, struct ibv_sge sge, int access)
{
	struct region *region = sge.lkey >> 8 < OBJECTS ? regions[sge.lkey >> 8] : NULL;

	if (!region || region->key != sge.lkey || region->pd != pd || access & ~region->access ||
	    (region->is_window && (!qp || region->qp != qp)) || sge.addr < region->iova ||
	    sge.length > region->length || sge.addr - region->iova > region->length - sge.length)
		return NULL;
	return region->bytes + (sge.addr - region->iova);
}

static uint64_t length_of(const struct work *work)
{
	uint64_t length = 0;

	for (int i = 0; i < work->wr.num_sge; i++)
		length += work->sges[i].length;
	return length;
}

static bool move_bytes(const struct ibv_pd *pd, const struct work *work, char *bytes, size_t length, bool stores)
{
	for (const struct ibv_sge *sge = work->sges; length; sge++) {
		size_t part = length < sge->length ? length : sge->length;
		char *place = find(pd, NULL, *sge, stores ? IBV_ACCESS_LOCAL_WRITE : 0);

		if (!place)
			return false;
		memcpy(stores ? place : bytes, stores ? bytes : place, part);
		bytes += part;
		length -= part;
	}
	return true;
}

static bool unbind(struct region *window)
{
	if (!window || !window->parent)
		return false;
	window->parent->windows--;
	window->qp->windows--;
	window->parent = NULL;
	window->qp = NULL;
	return true;
}

static bool invalidate(const struct qp *qp, uint32_t key)
{
	struct region *window = key >> 8 < OBJECTS ? regions[key >> 8] : NULL;

	return window && window->key == key && window->pd == qp->qp.pd && unbind(window);
}

/* The MR may have gone since the post, so its key stands in for it. */
static bool bind_window(struct qp *qp, const struct ibv_send_wr *wr)
{
	const struct ibv_mw_bind_info *range = &wr->bind_mw.bind_info;
	struct ibv_sge sge = { range->addr, range->length, (uintptr_t)range->mr };
	struct region *window = regions[wr->bind_mw.rkey >> 8];
	char *bytes = find(qp->qp.pd, NULL, sge, IBV_ACCESS_MW_BIND);

	if (!bytes || !window || !window->is_window || window->parent || window->pd != qp->qp.pd)
		return false;
	window->key = wr->bind_mw.rkey;
	window->iova = range->addr;
	window->length = range->length;
	window->access = range->mw_access_flags;
	window->bytes = bytes;
	window->parent = regions[sge.lkey >> 8];
	window->parent->windows++;
	window->qp = qp;
	qp->windows++;
	return true;
}

static struct queue *receives_of(struct qp *qp)
{
	return qp->qp.srq ? &((struct srq *)qp->qp.srq)->receives : &qp->receives;
}

static enum ibv_wc_status receive(struct qp *to, const struct qp *from, const struct ibv_send_wr *wr,
				  char *bytes, size_t length)
{
	struct work *work = receives_of(to)->first;
	struct ibv_wc entry = { .opcode = IBV_WC_RECV, .byte_len = length, .src_qp = from->qp.qp_num,
				.imm_data = wr->imm_data };

	if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		entry.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
	else if (length > length_of(work))
		entry.status = IBV_WC_LOC_LEN_ERR;
	else if (!move_bytes(to->qp.srq ? to->qp.srq->pd : to->qp.pd, work, bytes, length, true))
		entry.status = IBV_WC_LOC_PROT_ERR;
	else if (wr->opcode == IBV_WR_SEND_WITH_INV && !invalidate(to, wr->invalidate_rkey))
		entry.status = IBV_WC_REM_INV_REQ_ERR;
	if (wr->opcode != IBV_WR_SEND)
		entry.wc_flags = wr->opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV : IBV_WC_WITH_IMM;
	entry.wr_id = remove_first(receives_of(to));
	complete(to->qp.recv_cq, to, entry);
	if (entry.status)
		fail(to);
	return entry.status ? IBV_WC_REM_OP_ERR : IBV_WC_SUCCESS;
}

static enum ibv_wc_status access_memory(struct qp *to, const struct ibv_send_wr *wr, char *bytes, size_t length)
{
	bool is_atomic = wr->opcode > IBV_WR_RDMA_READ, reads = wr->opcode == IBV_WR_RDMA_READ;
	int right = is_atomic ? IBV_ACCESS_REMOTE_ATOMIC : reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
	struct ibv_sge sge = { wr->wr.rdma.remote_addr, length, is_atomic ? wr->wr.atomic.rkey : wr->wr.rdma.rkey };
	char *place = length ? find(to->qp.pd, to, sge, right) : bytes;
	uint64_t word;

	if (!place || !(to->attributes.qp_access_flags & right)) {
		raise_event(to, IBV_EVENT_QP_ACCESS_ERR);
		fail(to);
		return IBV_WC_REM_ACCESS_ERR;
	}
	if (!is_atomic) {
		memmove(reads ? bytes : place, reads ? place : bytes, length);
		return IBV_WC_SUCCESS;
	}
	assert(length == sizeof(word) && sge.addr % sizeof(word) == 0);
	memcpy(&word, memcpy(bytes, place, length), length);
	if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		word += wr->wr.atomic.compare_add;
	else if (word == wr->wr.atomic.compare_add)
		word = wr->wr.atomic.swap;
	memcpy(place, &word, length);
	return IBV_WC_SUCCESS;
}

static struct qp *responder(const struct qp *from, uint32_t number)
{
	struct qp *to = number < OBJECTS ? qps[number] : NULL;

	if (!to || to->qp.qp_type != from->qp.qp_type)
		return NULL;
	return to->qp.state >= IBV_QPS_RTR && to->qp.state != IBV_QPS_ERR ? to : NULL;
}

/* IBV_WC_RESP_TIMEOUT_ERR means that the request waits for a receive. */
static enum ibv_wc_status execute(struct qp *qp, const struct work *work)
{
	static char packet[HEADER_BYTES + MESSAGE_BYTES] = { [20] = 0x45, [32] = 192, 0, 2, 1 };
	const struct ibv_send_wr *wr = &work->wr;
	bool is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM ||
		       wr->opcode == IBV_WR_SEND_WITH_INV;
	bool takes_receive = is_send || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	bool has_result = !is_send && wr->opcode >= IBV_WR_RDMA_READ;
	char *bytes = packet + HEADER_BYTES;
	size_t length = length_of(work);
	enum ibv_wc_status status;
	struct qp *to;

	if (wr->opcode == IBV_WR_BIND_MW)
		return bind_window(qp, wr) ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
	if (wr->opcode == IBV_WR_LOCAL_INV)
		return invalidate(qp, wr->invalidate_rkey) ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
	assert(length <= MESSAGE_BYTES);
	if (wr->send_flags & IBV_SEND_INLINE)
		memcpy(bytes, work->bytes, length);
	else if (!has_result && !move_bytes(qp->qp.pd, work, bytes, length, false))
		return IBV_WC_LOC_PROT_ERR;
	if (qp->qp.qp_type == IBV_QPT_UD) {
		assert(is_send && length <= 1024);
		to = responder(qp, wr->wr.ud.remote_qpn);
		if (to && to->attributes.qkey == wr->wr.ud.remote_qkey && receives_of(to)->first)
			receive(to, qp, wr, packet, HEADER_BYTES + length);
		return IBV_WC_SUCCESS;
	}
	to = responder(qp, qp->attributes.dest_qp_num);
	if (!to)
		return IBV_WC_RETRY_EXC_ERR;
	if (takes_receive && !receives_of(to)->first)
		return qp->attributes.rnr_retry == ENDLESS ? IBV_WC_RESP_TIMEOUT_ERR : IBV_WC_RNR_RETRY_EXC_ERR;
	status = is_send ? IBV_WC_SUCCESS : access_memory(to, wr, bytes, length);
	if (!status && has_result && !move_bytes(qp->qp.pd, work, bytes, length, true))
		return IBV_WC_LOC_PROT_ERR;
	return !status && takes_receive ? receive(to, qp, wr, bytes, length) : status;
}

static void run_all(void)
{
	for (struct qp **place = qps; place < qps + qps_end; place++) {
		for (struct qp *qp = *place; qp && qp->qp.state == IBV_QPS_RTS && qp->sends.first;) {
			enum ibv_wc_status status = execute(qp, qp->sends.first);
			bool is_signalled = qp->sends.first->wr.send_flags & IBV_SEND_SIGNALED;

			if (status == IBV_WC_RESP_TIMEOUT_ERR)
				break;
			struct ibv_wc entry = { .wr_id = remove_first(&qp->sends), .status = status };
			if (status || is_signalled)
				complete(qp->qp.send_cq, qp, entry);
			if (status && qp->qp.qp_type == IBV_QPT_UD)
				qp->qp.state = IBV_QPS_SQE;
			else if (status)
				fail(qp);
		}
	}
	for (struct qp **place = qps; place < qps + qps_end; place++) {
		if (*place && (*place)->qp.state >= IBV_QPS_SQE)
			flush(&(*place)->sends, (*place)->qp.send_cq, *place);
		if (*place && (*place)->qp.state == IBV_QPS_ERR)
			flush(&(*place)->receives, (*place)->qp.recv_cq, *place);
	}
}

static int post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = (struct qp *)base;
	LOCKED;

	assert(base->state >= IBV_QPS_RTS);
	for (; wr; wr = wr->next) {
		struct work *work = append(&qp->sends, wr->wr_id, wr->sg_list, wr->num_sge);

		work->wr = *wr;
		if (wr->opcode == IBV_WR_BIND_MW)
			work->wr.bind_mw.bind_info.mr = (void *)(uintptr_t)wr->bind_mw.bind_info.mr->lkey;
		if (wr->send_flags & IBV_SEND_INLINE) {
			assert(wr->num_sge == 1 && wr->sg_list->length <= qp->inline_bytes);
			memcpy(work->bytes, (void *)wr->sg_list->addr, wr->sg_list->length);
		}
	}
	run_all();
	return 0;
}

static int post_receives(struct queue *queue, struct ibv_recv_wr *wr)
{
	for (; wr; wr = wr->next)
		append(queue, wr->wr_id, wr->sg_list, wr->num_sge);
	run_all();
	return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	LOCKED;
	assert(qp->state != IBV_QPS_RESET && !qp->srq);
	return post_receives(&((struct qp *)qp)->receives, wr);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	LOCKED;
	return post_receives(&((struct srq *)srq)->receives, wr);
}

static int poll_cq(struct ibv_cq *base, int most, struct ibv_wc *found)
{
	struct cq *cq = (struct cq *)base;
	LOCKED;
	unsigned int count = cq->count < (unsigned int)most ? cq->count : most;

	cq->count -= count;
	memcpy(found, cq->entries, count * sizeof(*found));
	memmove(cq->entries, cq->entries + count, cq->count * sizeof(*found));
	return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	LOCKED;
	((struct cq *)cq)->is_armed = true;
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **fired, void **token)
{
	LOCKED;
	for (unsigned int seen = 0, i = 0; seen < (unsigned int)channel->refcnt; i++) {
		if (!cqs[i] || cqs[i]->cq.channel != channel)
			continue;
		if (cqs[i]->has_fired) {
			cqs[i]->has_fired = false;
			*fired = &cqs[i]->cq;
			*token = cqs[i]->cq.cq_context;
			return 0;
		}
		seen++;
	}
	return -1;
}

int ibv_get_async_event(struct ibv_context *base, struct ibv_async_event *event)
{
	struct context *context = (struct context *)base;
	LOCKED;

	if (!context->event_count)
		return -1;
	*event = context->events[0];
	memmove(context->events, context->events + 1, --context->event_count * sizeof(*event));
	/* The QP must outlive the event until that is acknowledged. */
	event->element.qp->events_completed++;
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	LOCKED;
	event->element.qp->events_completed--;
}

static struct region *new_region(struct ibv_pd *pd)
{
	struct region *region = NEW(struct region, .pd = pd);

	region->key = add(regions, 1, region) << 8 | tags++ % 256;
	++*children_of(pd);
	return region;
}

static int free_region(struct region *region)
{
	assert(!region->windows);
	if (region->pins)
		munmap(region->pins, region->pinned);
	regions[region->key >> 8] = NULL;
	--*children_of(region->pd);
	free(region);
	return 0;
}

/* A second mapping stands for the pins, since the caller's goes away. Private pages cannot have one. */
struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, int access)
{
	size_t ahead = (uintptr_t)start % PAGE, size = (ahead + length + PAGE - 1) / PAGE * PAGE;
	char *first = (char *)start - ahead;
	LOCKED;

	assert(length && iova % PAGE == ahead);
	if (length > PAGE && refuses(pd->context))
		return NULL;
	struct region *region = new_region(pd);
	char *pins = mremap(first, 0, size, MREMAP_MAYMOVE);

	if (pins != MAP_FAILED) {
		region->pins = pins;
		region->pinned = size;
		for (size_t at = PAGE; at < size && size <= MOST_SCATTERED_PAGES * PAGE; at += PAGE)
			mremap(first + at, 0, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, pins + at);
	}
	region->bytes = (region->pins ?: first) + ahead;
	region->iova = iova;
	region->length = length;
	region->access = access;
	region->mr = (struct ibv_mr){ .context = pd->context, .lkey = region->key, .rkey = region->key };
	return &region->mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	LOCKED;
	return free_region((struct region *)mr);
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	LOCKED;
	if (refuses(pd->context))
		return NULL;
	struct region *window = new_region(pd);

	window->is_window = true;
	window->mw = (struct ibv_mw){ .context = pd->context, .rkey = window->key };
	return &window->mw;
}

static int dealloc_mw(struct ibv_mw *mw)
{
	LOCKED;
	unbind((struct region *)mw);
	return free_region((struct region *)mw);
}

struct ibv_device **ibv_get_device_list(int *count)
{
	static struct ibv_device *list[] = { &plain, &failing, &ample, &busy };
	LOCKED;

	*count = contexts ? 4 : 3;
	return list;
}

const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct context *context = malloc(sizeof(*context));
	LOCKED;

	if (!contexts++)
		commands = tags = qps_end = 0;
	context->children = context->event_count = 0;
	context->context = (struct ibv_context){
		.device = device, .async_fd = eventfd(0, 0),
		.ops = { .post_send = post_send, .post_recv = post_recv, .post_srq_recv = post_srq_recv,
			 .poll_cq = poll_cq, .req_notify_cq = req_notify_cq,
			 .alloc_mw = alloc_mw, .dealloc_mw = dealloc_mw },
	};
	return &context->context;
}

int ibv_close_device(struct ibv_context *context)
{
	LOCKED;
	assert(!((struct context *)context)->children);
	close(context->async_fd);
	free(context);
	contexts--;
	return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *found)
{
	*found = (struct ibv_device_attr){
		.phys_port_cnt = 1, .max_pd = OBJECTS, .max_mr = OBJECTS, .max_cq = OBJECTS,
		.max_qp = OBJECTS, .max_qp_wr = DEPTH, .max_cqe = 2 * DEPTH, .max_sge = SGES,
		.max_sge_rd = SGES, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16,
		.max_srq = context->device == &ample ? OBJECTS : 0, .max_srq_wr = DEPTH,
		.max_srq_sge = SGES, .atomic_cap = IBV_ATOMIC_HCA,
		.device_cap_flags = IBV_DEVICE_MEM_WINDOW_TYPE_2B,
	};
	return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *found)
{
	*(struct ibv_port_attr *)found = (struct ibv_port_attr){
		.state = IBV_PORT_ACTIVE, .link_layer = IBV_LINK_LAYER_ETHERNET,
		.active_mtu = IBV_MTU_1024, .max_msg_sz = MESSAGE_BYTES, .gid_tbl_len = 1,
	};
	return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
		      struct ibv_gid_entry *found, uint32_t flags, size_t size)
{
	*found = (struct ibv_gid_entry){ .gid_type = IBV_GID_TYPE_ROCE_V2 };
	memcpy(found->gid.raw, address, sizeof(address));
	return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	LOCKED;
	((struct context *)context)->children++;
	return NEW(struct ibv_comp_channel, .context = context, .fd = context->async_fd);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	LOCKED;
	assert(!channel->refcnt);
	((struct context *)channel->context)->children--;
	free(channel);
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	LOCKED;
	((struct context *)context)->children++;
	return &NEW(struct pd, .pd.context = context)->pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	LOCKED;
	assert(!*children_of(pd));
	((struct context *)pd->context)->children--;
	free(pd);
	return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *path)
{
	LOCKED;
	assert(!memcmp(path->grh.dgid.raw, address, sizeof(address)) && !path->grh.traffic_class);
	if (refuses(pd->context))
		return NULL;
	++*children_of(pd);
	return NEW(struct ibv_ah, .pd = pd);
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	LOCKED;
	--*children_of(ah->pd);
	free(ah);
	return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *token,
			     struct ibv_comp_channel *channel, int vector)
{
	struct cq *cq = malloc(sizeof(*cq) + entries * sizeof(*cq->entries));
	LOCKED;

	assert(entries > 0 && entries <= 2 * DEPTH);
	*cq = (struct cq){ .cq = { .context = context, .channel = channel, .cqe = entries } };
	cq->cq.handle = add(cqs, 0, cq);
	channel->refcnt++;
	return &cq->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	LOCKED;
	assert(!((struct cq *)cq)->users);
	cqs[cq->handle] = NULL;
	cq->channel->refcnt--;
	free(cq);
	return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *request)
{
	LOCKED;
	assert(pd->context->device == &ample && request->attr.max_wr <= DEPTH && request->attr.max_sge <= SGES);
	++*children_of(pd);
	return &NEW(struct srq, .srq = { .context = pd->context, .pd = pd },
		    .receives = { .depth = request->attr.max_wr, .sges = request->attr.max_sge })->srq;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	LOCKED;
	assert(!((struct srq *)srq)->users);
	flush(&((struct srq *)srq)->receives, NULL, NULL);
	--*children_of(srq->pd);
	free(srq);
	return 0;
}

static void count_users(const struct ibv_qp *qp, int change)
{
	*children_of(qp->pd) += change;
	((struct cq *)qp->send_cq)->users += change;
	((struct cq *)qp->recv_cq)->users += change;
	if (qp->srq)
		((struct srq *)qp->srq)->users += change;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *request)
{
	const struct ibv_qp_cap *sizes = &request->cap;
	LOCKED;

	assert(sizes->max_send_wr <= DEPTH && sizes->max_recv_wr <= DEPTH);
	assert(sizes->max_send_sge <= SGES && sizes->max_recv_sge <= SGES);
	errno = EINVAL;
	if (sizes->max_inline_data > INLINE_BYTES)
		return NULL;
	/* The fuzzer's own QPs have two SGEs. */
	if (sizes->max_send_sge == 2 && refuses(pd->context)) {
		errno = commands % 2 ? EINVAL : ENOMEM;
		return NULL;
	}
	struct qp *qp = NEW(struct qp, .inline_bytes = sizes->max_inline_data,
			    .qp = { .context = pd->context, .pd = pd, .srq = request->srq, .qp_type = request->qp_type,
				    .send_cq = request->send_cq, .recv_cq = request->recv_cq },
			    .sends = { .depth = sizes->max_send_wr, .sges = sizes->max_send_sge },
			    .receives = { .depth = sizes->max_recv_wr, .sges = sizes->max_recv_sge });

	qp->qp.qp_num = add(qps, 2, qp);
	if (qps_end <= qp->qp.qp_num)
		qps_end = qp->qp.qp_num + 1;
	count_users(&qp->qp, 1);
	return &qp->qp;
}

/* Providers drop a QP's completions along with its work. */
static void clear(struct qp *qp)
{
	struct cq *both[] = { (struct cq *)qp->qp.send_cq, (struct cq *)qp->qp.recv_cq };

	flush(&qp->sends, NULL, NULL);
	flush(&qp->receives, NULL, NULL);
	for (int i = 0; i < 2; i++) {
		unsigned int count = both[i]->count;

		both[i]->count = 0;
		for (unsigned int j = 0; j < count; j++)
			if (both[i]->entries[j].qp_num != qp->qp.qp_num)
				both[i]->entries[both[i]->count++] = both[i]->entries[j];
	}
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct context *context = (struct context *)qp->context;
	LOCKED;
	unsigned int count = context->event_count;

	assert(!((struct qp *)qp)->windows && !qp->events_completed);
	context->event_count = 0;
	for (unsigned int i = 0; i < count; i++)
		if (context->events[i].element.qp != qp)
			context->events[context->event_count++] = context->events[i];
	clear((struct qp *)qp);
	count_users(qp, -1);
	qps[qp->qp_num] = NULL;
	free(qp);
	return 0;
}

int ibv_modify_qp(struct ibv_qp *base, struct ibv_qp_attr *wanted, int mask)
{
	struct qp *qp = (struct qp *)base;
	enum ibv_qp_state to = wanted->qp_state;
	LOCKED;

	if (to == IBV_QPS_ERR) {
		fail(qp);
		run_all();
		return 0;
	}
	if (to != IBV_QPS_RESET && to != base->state && to != base->state + 1 &&
	    !(to == IBV_QPS_RTS && base->state == IBV_QPS_SQE))
		return EINVAL;
	if (to != IBV_QPS_RESET && qp->sends.sges == 2 && refuses(base->context))
		return ENOMEM;
	if (to == IBV_QPS_RESET)
		clear(qp);
	if (mask & IBV_QP_AV)
		assert(!memcmp(wanted->ah_attr.grh.dgid.raw, address, sizeof(address)) &&
		       !wanted->ah_attr.grh.traffic_class);
	if (mask & IBV_QP_PATH_MTU)
		assert(wanted->path_mtu <= IBV_MTU_1024);
	if (mask & IBV_QP_DEST_QPN)
		qp->attributes.dest_qp_num = wanted->dest_qp_num;
	if (mask & IBV_QP_ACCESS_FLAGS)
		qp->attributes.qp_access_flags = wanted->qp_access_flags;
	if (mask & IBV_QP_QKEY)
		qp->attributes.qkey = wanted->qkey;
	if (mask & IBV_QP_RNR_RETRY)
		qp->attributes.rnr_retry = wanted->rnr_retry;
	base->state = to;
	return 0;
}
