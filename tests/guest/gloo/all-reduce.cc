// Usage: all-reduce RANK DEVICE, with standard input and output connected to the other rank's.
// Sums vectors of up to 4 MiB by three of Gloo's algorithms, and checks each element.
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/ibverbs/device.h>

#include <iostream>
#include <map>

// Its macros need this.
using namespace gloo;

// The ranks tell each other their addresses through this.
class PipedStore : public rendezvous::Store {
	std::map<std::string, std::vector<char>> known;

public:
	void set(const std::string &key, const std::vector<char> &value) override
	{
		known[key] = value;
		std::cout << key << ' ' << value.size() << ' ';
		std::cout.write(value.data(), value.size()).flush();
	}

	std::vector<char> get(const std::string &wanted) override
	{
		while (!known.count(wanted)) {
			std::string key;
			size_t size;

			(std::cin >> key >> size).ignore();
			known[key].resize(size);
			std::cin.read(known[key].data(), size);
		}
		return known[wanted];
	}

	void wait(const std::vector<std::string> &keys) override
	{
		for (const auto &key : keys)
			get(key);
	}
};

template <typename Algorithm> static void sum_and_check(std::shared_ptr<Context> context, int count)
{
	// An algorithm does not wait for its last send, and aborts if it is destroyed before that ends.
	auto numbers = new int[count];
	auto algorithm = new Algorithm(context, { numbers }, count);

	for (int round = 1; round <= 3; round++) {
		for (int i = 0; i < count; i++)
			numbers[i] = (context->rank + 1) * (i + round);
		algorithm->run();
		for (int i = 0; i < count; i++)
			GLOO_ENFORCE_EQ(numbers[i], 3 * (i + round));
	}
}

int main(int argc, char **argv)
{
	GLOO_ENFORCE_EQ(argc, 3);
	auto device = transport::ibverbs::CreateDevice({ argv[2], 1, 1 });
	auto context = std::make_shared<rendezvous::Context>(atoi(argv[1]), 2);
	PipedStore store;

	std::cin.exceptions(std::ios::failbit);
	context->connectFullMesh(store, device);
	for (int count = 4; count <= 1 << 20; count *= 64) {
		sum_and_check<AllreduceRing<int>>(context, count);
		sum_and_check<AllreduceRingChunked<int>>(context, count);
		sum_and_check<AllreduceHalvingDoubling<int>>(context, count);
	}
	store.set("done" + std::to_string(context->rank), {});
	store.wait({ "done0", "done1" });
	std::cerr << "all-reduce: 2 ranks agree\n";
	std::_Exit(0);
}
