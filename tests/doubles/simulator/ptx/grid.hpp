// Running a kernel's blocks and threads, in an order and with pauses that a seed decides.
#pragma once

#include <random>

#include "program.hpp"

namespace simulator::ptx {

struct Launch {
  const Kernel* kernel;
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes;
  std::vector<std::byte> parameters;
  int device;
  unsigned multiprocessors;  // each holds one block at a time, of any of the device's kernels
  bool drops_remote_writes;
};

// Runs a kernel to its end, on the thread of the launch's stream. Returns false if it has crashed.
bool run_grid(const Launch& launch, std::mt19937& random);

}  // namespace simulator::ptx
