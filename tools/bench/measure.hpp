#pragma once

#include <chrono>

#include "bench/workload.hpp"

namespace unisono::tools {

struct Row {
  size_t bytes;
  size_t count;
  double seconds;  // a call, on the slowest rank, in the median burst
  uint64_t wrong;  // elements, over all ranks
  Algorithm algorithm;
};

// Collective. Every rank gets the seconds of the slowest, so all go on to make as many calls.
double time_burst(Communicator& comm, Workload& workload, size_t calls);

// Collective. It takes about `budget`, or three calls if those take longer.
Row measure(Communicator& comm, const Task& task, size_t bytes, std::chrono::milliseconds budget);

}  // namespace unisono::tools
