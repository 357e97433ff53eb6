#include "bench/measure.hpp"

#include <algorithm>
#include <vector>

#include "core/deadline.hpp"

namespace unisono::tools {
namespace {

using Seconds = std::chrono::duration<double>;

}  // namespace

double time_burst(Communicator& comm, Workload& workload, size_t calls) {
  comm.barrier();
  const auto start = internal::Clock::now();
  for (size_t i = 0; i < calls; ++i) workload.call();
  workload.finish();
  double seconds = Seconds(internal::Clock::now() - start).count();
  comm.all_reduce({&seconds, 1}, Op::max);
  return seconds;
}

Row measure(Communicator& comm, const Task& task, size_t bytes, std::chrono::milliseconds budget) {
  constexpr size_t kFewestBursts = 3;
  constexpr double kBurstsInBudget = 30;

  Workload workload(comm, task, bytes);
  // Allocating can wait for the kernel of a peer on the same GPU, so all ranks allocate first.
  comm.barrier();
  workload.reset();
  workload.call();
  workload.finish();
  const Algorithm algorithm = comm.last_algorithm();
  uint64_t wrong = workload.count_wrong();
  workload.reset();

  const double allowed = Seconds(budget).count();
  size_t calls = 1;
  while (time_burst(comm, workload, calls) < allowed / kBurstsInBudget) calls *= 2;
  std::vector<double> times;
  double spent = 0;
  while (times.size() < kFewestBursts || spent < allowed)
    spent += times.emplace_back(time_burst(comm, workload, calls));
  std::ranges::sort(times);

  if (task.in_place) {
    workload.reset();
    workload.call();
  }
  wrong = std::max<uint64_t>(wrong, workload.count_wrong());
  comm.all_reduce({&wrong, 1});
  return {workload.bytes(), workload.block_count(),
          times[times.size() / 2] / static_cast<double>(calls), wrong, algorithm};
}

}  // namespace unisono::tools
