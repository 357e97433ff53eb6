// The library's clock, and deadlines on it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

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

// The deadline of a wait. Time in which the waiter was stopped does not count: a job that is
// suspended and resumed has no late rank. A process cannot ask whether it was stopped, but a waiter
// calls has_expired() many times a second, so a long gap between two calls shows it.
class WaitDeadline {
 public:
  explicit WaitDeadline(Millis length) : length_(length) {}

  // Counts the time since the last call. If the gaps stay long, the waiter is slow rather than
  // stopped, so a gap also counts up to twice the length of the one before it.
  bool has_expired() {
    constexpr Clock::duration kUsualGap = Millis(200);
    const Clock::time_point now = Clock::now();
    const Clock::duration gap = now - std::exchange(last_, now);
    waited_ += std::min(gap, std::max(kUsualGap + std::exchange(expected_, {}), 2 * last_gap_));
    last_gap_ = gap;
    return waited() >= length_;
  }

  // Forgets the waiting before `moment`, which is from ticks().
  void restart_from(int64_t moment) {
    waited_ = std::min<Clock::duration>(waited_, Millis(ticks() - moment));
  }

  // Announces that the waiter will be busy for up to `length`, which must count as waiting.
  void expect_gap(Millis length) { expected_ += length; }

  // As of the last has_expired().
  Millis waited() const { return std::chrono::duration_cast<Millis>(waited_); }
  Millis left() const { return std::max(length_ - waited(), Millis(0)); }

 private:
  Millis length_;
  Clock::time_point last_ = Clock::now();
  Clock::duration waited_{};
  Clock::duration last_gap_{};
  Clock::duration expected_{};
};

}  // namespace unisono::internal
