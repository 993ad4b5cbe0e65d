// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* verbs-cq-events [ROUNDS]: completion events come when due, and only then. */

#include "rig.h"

#define QUIET_MILLISECONDS 200

static struct ibv_comp_channel *channel;
static struct ibv_cq *send_cq, *recv_cq;
static struct pair pair;

static void transfer(uint64_t id, unsigned int flags)
{
	post_recv(pair.receiver, id);
	post_send(pair.sender, id, flags);
	expect(send_cq, id);
	expect(recv_cq, id);
}

static void both_cqs_wake_once(void)
{
	struct ibv_cq *first;

	check(!ibv_req_notify_cq(send_cq, 0) && !ibv_req_notify_cq(recv_cq, 0));
	transfer(1, 0);
	first = expect_event(channel);
	check(expect_event(channel) == (first == send_cq ? recv_cq : send_cq));

	transfer(2, 0);
	check(!readable_within(channel->fd, QUIET_MILLISECONDS));
}

static void solicited_only_waits_for_the_flag(void)
{
	check(!ibv_req_notify_cq(recv_cq, 1));
	transfer(3, 0);
	check(!readable_within(channel->fd, QUIET_MILLISECONDS));
	transfer(4, IBV_SEND_SOLICITED);
	check(expect_event(channel) == recv_cq);
}

static void arming_again_does_not_narrow(void)
{
	check(!ibv_req_notify_cq(recv_cq, 0) && !ibv_req_notify_cq(recv_cq, 1));
	transfer(5, 0);
	check(expect_event(channel) == recv_cq);
}

/* Arms, polls once and then sleeps, so a lost wake-up times out. */
static void sleep_for_completion(struct ibv_cq *cq, uint64_t id)
{
	struct ibv_wc wc;
	int count;

	check(!ibv_req_notify_cq(cq, 0));
	while (!(count = ibv_poll_cq(cq, 1, &wc))) {
		while (expect_event(channel) != cq)
			;
		/* The event may be left from a round whose poll won the race. */
		check(!ibv_req_notify_cq(cq, 0));
	}
	check(count == 1 && wc.status == IBV_WC_SUCCESS && wc.wr_id == id);
}

/* The delay slides the arming across the moment of completion. */
static void race_arming(int rounds)
{
	for (int round = 0; round < rounds; round++) {
		post_recv(pair.receiver, round);
		post_send(pair.sender, round, 0);
		for (volatile int delay = rand() % (1 << round % 16); delay; delay--)
			;
		sleep_for_completion(round & 16 ? send_cq : recv_cq, round);
		sleep_for_completion(round & 16 ? recv_cq : send_cq, round);
	}
}

int main(int argc, char **argv)
{
	int rounds = number_argument(argc, argv, 5000);

	open_rig();
	check(channel = ibv_create_comp_channel(rig.context));
	send_cq = make_cq(4, channel);
	recv_cq = make_cq(4, channel);
	pair = make_pair(send_cq, recv_cq);

	both_cqs_wake_once();
	solicited_only_waits_for_the_flag();
	arming_again_does_not_narrow();
	race_arming(rounds);
	return 0;
}
