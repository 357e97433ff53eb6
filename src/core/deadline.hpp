// The library's clock, and deadlines on it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace unisono::internal {

using Clock = std::chrono::steady_clock;
using Millis = std::chrono::milliseconds;

// The time in milliseconds, on a clock that all processes of a host share. Never 0.
inline int64_t ticks() {
  return std::chrono::duration_cast<Millis>(Clock::now().time_since_epoch()).count() + 1;
}

// A span of time that starts at construction. Any length is safe, Millis::max() included.
class Deadline {
 public:
  explicit Deadline(Millis length) : length_(std::max(length, Millis(0))) {}

  Millis elapsed() const { return std::chrono::duration_cast<Millis>(Clock::now() - start_); }
  bool expired() const { return elapsed() >= length_; }

  // The time left, capped at `most`.
  Millis left(Millis most) const { return std::clamp(length_ - elapsed(), Millis(0), most); }

  void restart() { start_ = Clock::now(); }

 private:
  Clock::time_point start_ = Clock::now();
  Millis length_;
};

}  // namespace unisono::internal
