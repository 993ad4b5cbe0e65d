/*
 * Usage: all-reduce [FILE]
 * Sums a vector over all ranks, at sizes from one element to 1 MiB, and checks each element. With
 * FILE, it makes FILE.ready after the first pass, and goes on until rank 0 finds FILE.
 */
#include <fcntl.h>
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { MAX_ELEMENTS = 1 << 18, ROUNDS = 10 };

static int mine[MAX_ELEMENTS], sums[MAX_ELEMENTS];

static void reduce_and_check(int rank, int ranks, int elements, int round)
{
	for (int i = 0; i < elements; i++)
		mine[i] = (rank + 1) * (i + round);
	MPI_Allreduce(mine, sums, elements, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < elements; i++) {
		if (sums[i] != ranks * (ranks + 1) / 2 * (i + round)) {
			fprintf(stderr, "rank %d: element %d of %d is wrong\n", rank, i, elements);
			MPI_Abort(MPI_COMM_WORLD, 1);
		}
	}
}

static int goes_on(int rank, const char *file)
{
	char ready[PATH_MAX];
	int answer = 0;

	if (rank == 0 && file) {
		snprintf(ready, sizeof(ready), "%s.ready", file);
		close(creat(ready, 0644));
		answer = access(file, F_OK) != 0;
	}
	MPI_Bcast(&answer, 1, MPI_INT, 0, MPI_COMM_WORLD);
	return answer;
}

int main(int argc, char **argv)
{
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	do {
		for (int elements = 1; elements <= MAX_ELEMENTS; elements *= 8)
			for (int round = 1; round <= ROUNDS; round++)
				reduce_and_check(rank, ranks, elements, round);
	} while (goes_on(rank, argv[1]));
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("all-reduce: %d ranks agree\n", ranks);
	return MPI_Finalize();
}
