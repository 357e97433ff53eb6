// Exponential back-off for polling loops.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace unisono::internal {

// Sleeps between tries, for a condition that offers nothing to block on.
class Backoff {
 public:
  void pause(std::chrono::microseconds most = kLongest) {
    std::this_thread::sleep_for(std::min(next_, most));
    next_ = std::min(next_ * 2, kLongest);
  }

 private:
  static constexpr std::chrono::microseconds kLongest{20'000};

  std::chrono::microseconds next_{100};
};

}  // namespace unisono::internal
