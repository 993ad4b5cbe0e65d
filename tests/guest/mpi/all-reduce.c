/* Sums a vector over all ranks, at sizes from one element to 1 MiB, and checks each element. */
#include <mpi.h>
#include <stdio.h>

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

int main(int argc, char **argv)
{
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int elements = 1; elements <= MAX_ELEMENTS; elements *= 8)
		for (int round = 1; round <= ROUNDS; round++)
			reduce_and_check(rank, ranks, elements, round);
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("all-reduce: %d ranks agree\n", ranks);
	return MPI_Finalize();
}
