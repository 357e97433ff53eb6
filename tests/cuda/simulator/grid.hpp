#pragma once

#include <functional>
#include <random>

namespace simulator {

// Runs `kernel` once for each thread of a grid, as fibers of the calling thread. They switch at
// barriers and sleeps, in an order and with pauses that `random` decides.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel,
              std::mt19937& random);

}  // namespace simulator
