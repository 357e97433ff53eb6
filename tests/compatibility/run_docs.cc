// Runs the C++ in 0.1.0's docs on two ranks. Each function gives a code block the names that it
// takes for granted, and checks what it did.
#undef NDEBUG
#include <cassert>
#include <chrono>
#include <iostream>
#include <thread>
#include <vector>

#include <unisono/unisono.hpp>

namespace {

using namespace std::chrono_literals;
using unisono::Communicator;
using unisono::Compare;
using unisono::SignalOp;
using unisono::Transfer;
using Floats = std::vector<float>;

void buffers(Communicator& comm) {
  Floats values(64, 1);
  float loss = comm.rank();
  unisono::bf16 narrow(2);
  void* const pointer = &narrow;
  const size_t count = 1;
#include "0.1.0/docs/guide-1.cc"
  assert(values[15] == 2 && values[16] == 4 && values[47] == 4 && values[48] == 2);
  assert(loss == 0.5F && narrow == 4);
}

void lists(Communicator& comm) {
  const Floats mine(comm.rank() + 1, comm.rank() + 5);
  Floats from_rank_0(1);
  Floats from_rank_1(2);
#include "0.1.0/docs/guide-2.cc"
  assert(from_rank_0 == Floats(1, 5) && from_rank_1 == Floats(2, 6));
}

// The block is rank 0's part, and rank 1 answers it.
void transfers(Communicator& comm) {
  const int next = 1 - comm.rank();
  const int previous = next;
  Floats data{3};
  const Floats out(1, comm.rank());
  Floats in{-1};
  if (comm.rank() == 0) {
#include "0.1.0/docs/guide-3.cc"
    assert(sender == 1 && data[0] == 4);
  } else {
    comm.recv(data, 0, 7);
    ++data[0];
    comm.send(data, 0, 7);
    comm.group({Transfer::send(out, next), Transfer::recv(in, previous)});
  }
  assert(in[0] == previous);
}

void overlap(Communicator& comm) {
  Floats gradients(1000, 1);
  const auto compute_next_layer = [] {};
#include "0.1.0/docs/guide-4.cc"
  assert(gradients == Floats(1000, 2));
}

void symmetric_memory(Communicator& comm) {
  const size_t count = 10'000;
#include "0.1.0/docs/symmetric-memory-1.cc"
  assert(activations.size() == count && unisono::Buffer(raw).count() == count);
  assert(comm.last_algorithm() == unisono::Algorithm::direct);
}

void signals(Communicator& comm) {
  const int next = 1 - comm.rank();
  const int previous = next;
  const size_t n = 2;
  const uint64_t step = 1;
  const Floats message(n, comm.rank() + 1);
  auto inbox = comm.allocate<float>(n);
  auto flags = comm.allocate<uint64_t>(1);
#include "0.1.0/docs/symmetric-memory-2.cc"
  assert(inbox[1] == previous + 1);
  comm.barrier();
}

// Two nodes, with two devices each. check.sh cuts runtimes-1.cc before its last line, which each
// device runs.
void cliques(int id, const std::shared_ptr<unisono::Store>& store) {
#include "clique-once.inc"
  std::vector<std::jthread> threads;
  for (const int device : {2 * id, (2 * id) + 1}) {
    threads.emplace_back([&, device] {
      Floats values(1, device);
#include "clique-on-each-device.inc"
      assert(values[0] == (4 * id) + 1);
    });
  }
}

void recovery(Communicator& comm) {
  if (comm.rank() == 0) return void(comm = {});
  Floats gradients(1);
  std::vector<int> survivors;
  const auto reassign_work = [&](auto ranks) { survivors.assign(ranks.begin(), ranks.end()); };
#include "0.1.0/docs/failures-1.cc"
  assert(comm.size() == 1 && survivors == std::vector{1});
}

}  // namespace

int main() {
  auto group = unisono::in_process(2, {.timeout = 60s});
  const auto store = unisono::memory_store();
  const auto run_rank = [&](int rank) {
    for (const auto block : {buffers, lists, transfers, overlap, symmetric_memory, signals})
      block(group[rank]);
    cliques(rank, store);
    recovery(group[rank]);
  };
  std::thread other(run_rank, 1);
  run_rank(0);
  other.join();
  std::cout << "right\n";
}
