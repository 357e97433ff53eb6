#pragma once

#include <chrono>

#include "bench/workload.hpp"

namespace unisono::tools {

struct Row {
  size_t bytes;
  size_t count;
  double seconds;  // per call, on the slowest rank, in the median burst
  uint64_t wrong;  // wrong elements, summed over all ranks
  Algorithm algorithm;
};

// Times `calls` calls in a row. A collective: every rank gets the slowest rank's seconds, so that
// all choose the same number of calls next.
double time_burst(Communicator& comm, Workload& workload, size_t calls);

// Measures and checks one size. A collective that takes about `budget`, or three calls if those
// take longer.
Row measure(Communicator& comm, const Task& task, size_t bytes, std::chrono::milliseconds budget);

}  // namespace unisono::tools
