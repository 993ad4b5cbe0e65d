/*
 * Preloaded into the daemon, this makes rxe behave as the adapter that $ADAPTER names does, going by
 * that adapter's source: mlx5, bnxt_re or irdma.
 *
 * If $ADAPTER_CONTROL names a folder, calls are listed in its file "trace", and the call that its
 * file "hold" names waits until that changes. While that file says "port", the port is down, and
 * while it says "receive", completions of receives are withheld for good. If it says "vendor" at the
 * start, the device does not admit to being rxe. "to N" sends datagrams to QP N instead.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define COMMAND_MICROSECONDS 1000
#define LONGEST_HOLD_MILLISECONDS 20000

static const struct profile {
	const char *name;
	int sges;
	unsigned int inline_bytes;
	/* If not 0, the most 64-byte blocks in a send queue. */
	unsigned int send_blocks;
	bool has_srqs;
	bool lacks_windows;
	bool reports_last_wqe;
	bool takes_reset_as_error;
	bool forces_remote_access;
} profiles[] = {
	{ "mlx5", 30, 828, 32768, .has_srqs = true, .reports_last_wqe = true },
	{ "bnxt_re", 6, 96, .has_srqs = true, .lacks_windows = true, .forces_remote_access = true },
	{ "irdma", 13, 101, .takes_reset_as_error = true, .forces_remote_access = true },
}, *profile;

static int trace = -1, hold = -1;

/* The files are opened now, since the daemon's sandbox would refuse that later. */
static __attribute__((constructor)) void start(void)
{
	const char *name = getenv("ADAPTER"), *control = getenv("ADAPTER_CONTROL");

	for (size_t i = 0; name && i < COUNT(profiles); i++)
		if (!strcmp(name, profiles[i].name))
			profile = &profiles[i];
	if (!profile) {
		fputs("ADAPTER names no profile\n", stderr);
		exit(1);
	}
	if (control) {
		int folder = open(control, O_PATH | O_CLOEXEC);

		trace = openat(folder, "trace", O_WRONLY | O_APPEND | O_CLOEXEC);
		hold = openat(folder, "hold", O_RDONLY | O_CLOEXEC);
		close(folder);
	}
}

#define note(...) do { if (trace >= 0) dprintf(trace, __VA_ARGS__); } while (0)

static bool is_held(const char *call)
{
	char held[32] = "";

	return hold >= 0 && pread(hold, held, sizeof(held) - 1, 0) > 0 && !strcmp(held, call);
}

static void enter(const char *call)
{
	note("%s%s\n", is_held(call) ? "held " : "", call);
	for (int waited = 0; is_held(call); waited += 10) {
		if (waited == LONGEST_HOLD_MILLISECONDS) {
			note("gave up\n");
			return;
		}
		usleep(10000);
	}
}

static void run_firmware(const char *call)
{
	enter(call);
	usleep(COMMAND_MICROSECONDS);
}

/* Declares the library's own function, and begins the one that stands in for it. */
#define WRAP(result, call, ...)				\
	static result (*real_##call)(__VA_ARGS__);	\
	static result wrap_##call(__VA_ARGS__)

#define SLOW(result, call, parameters, arguments)	\
	static result (*real_##call) parameters;	\
	static result wrap_##call parameters		\
	{						\
		run_firmware(#call);			\
		return real_##call arguments;		\
	}

SLOW(void *, alloc_pd, (void *context), (context))
SLOW(void *, reg_mr_iova, (void *pd, void *start, size_t length, uint64_t iova, int access),
     (pd, start, length, iova, access))
SLOW(void *, create_cq, (void *context, int entries, void *token, void *channel, int vector),
     (context, entries, token, channel, vector))
SLOW(void *, create_srq, (void *pd, void *request), (pd, request))
SLOW(int, dealloc_pd, (void *pd), (pd))
SLOW(int, dereg_mr, (void *mr), (mr))
SLOW(int, destroy_cq, (void *cq), (cq))
SLOW(int, destroy_srq, (void *srq), (srq))
SLOW(int, destroy_qp, (void *qp), (qp))

WRAP(int, post_send, struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	char held[32] = "";

	if (qp->qp_type == IBV_QPT_UD && pread(hold, held, sizeof(held) - 1, 0) > 0)
		sscanf(held, "to %u", &first->wr.ud.remote_qpn);
	enter(first->send_flags & IBV_SEND_INLINE ? "post_inline" : "post_send");
	return real_post_send(qp, first, bad);
}

WRAP(int, post_recv, struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	enter("post_recv");
	return real_post_recv(qp, first, bad);
}

WRAP(int, poll_cq, struct ibv_cq *cq, int most, struct ibv_wc *found)
{
	int count = real_poll_cq(cq, most, found);

	if (count == 1 && found->opcode == IBV_WC_RECV && is_held("receive")) {
		note("held receive\n");
		return 0;
	}
	return count;
}

WRAP(int, query_port, struct ibv_context *context, uint8_t port, struct ibv_port_attr *found,
     size_t size)
{
	int error = real_query_port(context, port, found, size);

	/* That of an Ethernet port with no jumbo frames. */
	found->active_mtu = IBV_MTU_1024;
	if (is_held("port")) {
		note("held port\n");
		found->state = IBV_PORT_DOWN;
	}
	return error;
}

/* Some calls go straight to the provider, by way of the context. */
WRAP(struct ibv_context *, open_device, struct ibv_device *device)
{
	struct ibv_context *context = real_open_device(device);

	if (context) {
		real_query_port = verbs_get_ctx(context)->query_port;
		verbs_get_ctx(context)->query_port = wrap_query_port;
		real_post_send = context->ops.post_send;
		real_post_recv = context->ops.post_recv;
		real_poll_cq = context->ops.poll_cq;
		context->ops.poll_cq = wrap_poll_cq;
		context->ops.post_send = wrap_post_send;
		context->ops.post_recv = wrap_post_recv;
	}
	return context;
}

WRAP(int, query_device, struct ibv_context *context, struct ibv_device_attr *found)
{
	int error = real_query_device(context, found);

	found->max_sge = found->max_sge_rd = profile->sges;
	found->max_qp_wr = 32768;
	if (is_held("vendor"))
		found->vendor_id = 1;
	if (profile->lacks_windows)
		found->device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
	if (!profile->has_srqs)
		found->max_srq = found->max_srq_wr = found->max_srq_sge = 0;
	return error;
}

/* An mlx5 send has its headers, and then the larger of its SGEs and its inline data. */
static unsigned int blocks_for(const struct ibv_qp_init_attr *request)
{
	const struct ibv_qp_cap *sizes = &request->cap;
	unsigned int headers = request->qp_type == IBV_QPT_UD ? 64 : 192;
	unsigned int body = sizes->max_send_sge * 16;

	if (sizes->max_inline_data && body < sizes->max_inline_data + 4)
		body = sizes->max_inline_data + 4;
	return sizes->max_send_wr * ((headers + body + 63) / 64);
}

WRAP(struct ibv_qp *, create_qp, struct ibv_pd *pd, struct ibv_qp_init_attr *request)
{
	const struct ibv_qp_cap *sizes = &request->cap;

	if (sizes->max_send_sge > profile->sges || sizes->max_recv_sge > profile->sges ||
	    sizes->max_inline_data > profile->inline_bytes ||
	    (profile->send_blocks && blocks_for(request) > profile->send_blocks)) {
		errno = EINVAL;
		return NULL;
	}
	run_firmware("create_qp");
	return real_create_qp(pd, request);
}

static void note_path(const struct ibv_ah_attr *path)
{
	note("class %d level %d\n", path->grh.traffic_class, path->sl);
}

WRAP(int, modify_qp, struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
	struct ibv_qp_attr given = *wanted;

	run_firmware("modify_qp");
	if (mask & IBV_QP_AV)
		note_path(&given.ah_attr);
	if (mask & IBV_QP_PATH_MTU)
		note("mtu %d\n", 128 << given.path_mtu);
	if (mask & IBV_QP_RNR_RETRY)
		note("rnr_retry %d\n", given.rnr_retry);
	if (profile->takes_reset_as_error && given.qp_state == IBV_QPS_RESET)
		given.qp_state = IBV_QPS_ERR;
	if (profile->forces_remote_access)
		given.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	return real_modify_qp(qp, &given, mask);
}

WRAP(struct ibv_ah *, create_ah, struct ibv_pd *pd, struct ibv_ah_attr *path)
{
	run_firmware("create_ah");
	note_path(path);
	return real_create_ah(pd, path);
}

static void (*real_ack_async_event)(struct ibv_async_event *event);

WRAP(int, get_async_event, struct ibv_context *context, struct ibv_async_event *event)
{
	int error;

	while (!(error = real_get_async_event(context, event)) && !profile->reports_last_wqe &&
	       event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
		real_ack_async_event(event);
	return error;
}

#define WRAPPED(call) { "ibv_" #call, (void **)&real_##call, wrap_##call }

/* The daemon loads libibverbs at run time, and so asks for each function by name. */
void *dlsym(void *library, const char *name)
{
	static const struct {
		const char *name;
		void **real, *wrapper;
	} calls[] = {
		WRAPPED(open_device), WRAPPED(query_device),
		WRAPPED(alloc_pd), WRAPPED(dealloc_pd), WRAPPED(reg_mr_iova), WRAPPED(dereg_mr),
		WRAPPED(create_cq), WRAPPED(destroy_cq), WRAPPED(create_srq), WRAPPED(destroy_srq),
		WRAPPED(create_qp), WRAPPED(modify_qp), WRAPPED(destroy_qp), WRAPPED(create_ah),
		WRAPPED(get_async_event),
		{ "ibv_ack_async_event", (void **)&real_ack_async_event, NULL },
	};
	void *(*look_up)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
	void *found = look_up(library, name);

	for (size_t i = 0; found && i < COUNT(calls); i++) {
		if (!strcmp(name, calls[i].name)) {
			*calls[i].real = found;
			return calls[i].wrapper ? calls[i].wrapper : found;
		}
	}
	return found;
}
