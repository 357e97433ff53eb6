// Times each list that a user can make long, at a large size and at ten times that. A cost that
// grows no faster than the list gives a ratio near 10.
//
// Run it with: unisono run -n 2 build/dev/bin/unisono_lists
#include <chrono>
#include <cstdio>
#include <functional>
#include <vector>

#include <unisono/unisono.hpp>

namespace {

using namespace unisono;

// Rank 0 sends, and rank 1 receives. Rank `early` posts all of its transfers first.
void transfer(Communicator& comm, int count, int early, bool reverses_tags, int source) {
  std::vector<int> values(count);
  std::vector<Future> futures;
  if (comm.rank() != early) comm.barrier();
  for (int index = 0; index < count; ++index) {
    const Buffer value(&values[index], 1);
    if (comm.rank() == 0) futures.push_back(comm.send(value, 1, reverses_tags ? index : 0, async));
    if (comm.rank() == 1)
      futures.push_back(comm.recv(value, source, reverses_tags ? count - 1 - index : 0, async));
  }
  if (comm.rank() == early) comm.barrier();
  for (const Future& future : futures) future.wait();
}

void one_group(Communicator& comm, int count) {
  std::vector<int> values(count);
  std::vector<Transfer> transfers;
  for (int& value : values) {
    if (comm.rank() == 0) transfers.push_back(Transfer::send({&value, 1}, 1));
    if (comm.rank() == 1) transfers.push_back(Transfer::recv({&value, 1}, 0));
  }
  comm.group(transfers);
}

void collectives(Communicator& comm, int count) {
  for (int index = 0; index < count; ++index) comm.barrier(async).on_done([](const Error*) {});
}

void arrays(Communicator& comm, int count) {
  std::vector<SymmetricArray<int>> live(count);
  for (SymmetricArray<int>& array : live) array = comm.allocate<int>(1);
}

void communicators(Communicator& comm, int count) {
  std::vector<Communicator> live(count);
  for (Communicator& part : live) part = comm.split(0);
}

struct List {
  const char* name;
  int count;
  std::function<void(Communicator&, int)> make;
};

}  // namespace

int main() try {
  const auto transfers = [](int early, bool reverses_tags, int source) {
    return
        [=](Communicator& comm, int count) { transfer(comm, count, early, reverses_tags, source); };
  };
  const std::vector<List> lists{
      {"Pending sends", 10'000, transfers(0, false, 0)},
      {"Pending receives", 10'000, transfers(1, false, 0)},
      {"Sends, received in reverse", 10'000, transfers(0, true, 0)},
      {"Receives from any source", 10'000, transfers(1, true, any_source)},
      {"Transfers in one group", 10'000, one_group},
      {"Async collectives with callbacks", 10'000, collectives},
      {"Live symmetric arrays", 2000, arrays},
      {"Live communicators", 50, communicators}};
  Communicator comm = connect();
  if (comm.rank() == 0)
    std::puts("| List | Length | ms | ms at ten times | Ratio |\n|---|---|---|---|---|");
  for (const List& list : lists) {
    const auto milliseconds = [&](int count) {
      comm.barrier();
      const auto start = std::chrono::steady_clock::now();
      list.make(comm, count);
      comm.barrier();
      return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
          .count();
    };
    const double few = milliseconds(list.count);
    const double many = milliseconds(10 * list.count);
    if (comm.rank() == 0)
      std::printf("| %s | %d | %.0f | %.0f | %.0f |\n", list.name, list.count, few, many,
                  many / few);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
