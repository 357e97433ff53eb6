#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace unisono::internal {

using Clock = std::chrono::steady_clock;
using Millis = std::chrono::milliseconds;

// Milliseconds, on a clock that a host's processes share. Never 0.
inline int64_t ticks() {
  return std::chrono::duration_cast<Millis>(Clock::now().time_since_epoch()).count() + 1;
}

// A span of time that starts at construction. Any length is safe, Millis::max() included.
class Deadline {
 public:
  explicit Deadline(Millis length) : length_(std::max(length, Millis(0))) {}

  Millis elapsed() const { return std::chrono::duration_cast<Millis>(Clock::now() - start_); }
  bool expired() const { return elapsed() >= length_; }

  // What is left, but no more than `most`.
  Millis left(Millis most) const { return std::clamp(length_ - elapsed(), Millis(0), most); }

  void restart() { start_ = Clock::now(); }

 private:
  Clock::time_point start_ = Clock::now();
  Millis length_;
};

}  // namespace unisono::internal
