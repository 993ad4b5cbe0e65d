/*
 * Usage: echo rds|smc OWN_ADDRESS [SERVER_ADDRESS]
 * A client sends 16 MiB, which the server returns, and compares every byte.
 */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PORT = 7000, MESSAGE = 64 << 10, ROUNDS = 256 };

static unsigned int sent[MESSAGE / 4], received[MESSAGE / 4];

static void require(int holds, const char *what)
{
	if (!holds) {
		perror(what);
		exit(1);
	}
}

static struct sockaddr_in address_of(const char *text)
{
	return (struct sockaddr_in){ AF_INET, htons(PORT), { inet_addr(text) } };
}

static void serve(int fd, int is_stream)
{
	struct sockaddr_in client;

	require(!is_stream || !listen(fd, 1), "listen");
	puts("listening");
	fflush(stdout);
	if (is_stream)
		require((fd = accept(fd, NULL, NULL)) >= 0, "accept");
	for (int round = 0; round < ROUNDS; round++) {
		socklen_t size = sizeof(client);

		require(recvfrom(fd, received, MESSAGE, is_stream ? MSG_WAITALL : 0,
				 (struct sockaddr *)&client, &size) == MESSAGE, "receive");
		require(sendto(fd, received, MESSAGE, 0, is_stream ? NULL : (struct sockaddr *)&client,
			       is_stream ? 0 : size) == MESSAGE, "send");
	}
	/* Closing would discard what has not left yet. */
	require(recv(fd, received, 1, 0) == 1, "the client's last word");
}

static void ask(int fd, int is_stream, struct sockaddr_in server)
{
	require(!connect(fd, (struct sockaddr *)&server, sizeof(server)), "connect");
	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < MESSAGE / 4; i++)
			sent[i] = (round * MESSAGE + i) * 2654435761u;
		require(send(fd, sent, MESSAGE, 0) == MESSAGE, "send");
		require(recv(fd, received, MESSAGE, is_stream ? MSG_WAITALL : 0) == MESSAGE, "receive");
		require(!memcmp(sent, received, MESSAGE), "the data differs");
	}
	require(send(fd, sent, 1, 0) == 1, "send");
	puts("every byte came back");
}

int main(int argc, char **argv)
{
	int is_stream = argc > 2 && !strcmp(argv[1], "smc");
	int fd = is_stream ? socket(AF_SMC, SOCK_STREAM, 0) : socket(AF_RDS, SOCK_SEQPACKET, 0);
	struct sockaddr_in own;

	require(argc > 2 && fd >= 0, "socket");
	own = address_of(argv[2]);
	require(!bind(fd, (struct sockaddr *)&own, sizeof(own)), "bind");
	if (argc > 3)
		ask(fd, is_stream, address_of(argv[3]));
	else
		serve(fd, is_stream);
	return 0;
}
