/*
 * Usage: add-ueid FAMILY, the number of SMC's generic netlink family.
 * Does what `smcr ueid add LAB` does, which Debian does not package.
 */
#include <linux/genetlink.h>
#include <linux/smc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

int main(int argc, char **argv)
{
	int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_GENERIC);
	struct {
		struct nlmsghdr header;
		struct genlmsghdr command;
		struct nlattr attribute;
		char name[SMC_MAX_EID_LEN + 1];
	} request = {
		{ sizeof(request), strtol(argv[argc - 1], NULL, 0), NLM_F_REQUEST | NLM_F_ACK },
		{ SMC_NETLINK_ADD_UEID, SMC_GENL_FAMILY_VERSION },
		{ NLA_HDRLEN + sizeof(request.name), SMC_NLA_EID_TABLE_ENTRY },
	};
	struct {
		struct nlmsghdr header;
		struct nlmsgerr outcome;
	} reply = { .outcome.error = -1 };

	snprintf(request.name, sizeof(request.name), "%-*s", SMC_MAX_EID_LEN, "LAB");
	if (send(fd, &request, sizeof(request), 0) > 0)
		recv(fd, &reply, sizeof(reply), 0);
	if (reply.outcome.error)
		fprintf(stderr, "cannot add the UEID: %s\n", strerror(-reply.outcome.error));
	return !!reply.outcome.error;
}
