// The wait for a SpinLock that another thread holds.
#include "core/spin_lock.hpp"

#include "core/backoff.hpp"
#include "core/spin.hpp"

namespace unisono::internal {

// Each round spins, since a holder that retakes the lock constantly leaves it free only briefly.
void SpinLock::lock_slowly() {
  constexpr int kSpins = 256;
  constexpr int kYields = 4;
  Backoff backoff;
  for (int round = 0;; ++round) {
    for (int spin = 0; spin < kSpins; ++spin, cpu_pause()) {
      if (!is_held_ && !is_held_.exchange(true)) return;
    }
    round < kYields ? std::this_thread::yield() : backoff.pause(std::chrono::microseconds(500));
  }
}

}  // namespace unisono::internal
