// A thread that does the work that nobody else attends to.
//
// To wake a thread costs more than a small call, and takes the core from a caller who may be about
// to wait. So the helper sleeps on a timer, which the caller puts off for as long as it does the
// work itself. tests/models/handover.pml models this.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "os/handles.hpp"

namespace unisono::internal {

// Thread-safe.
class Helper {
 public:
  bool has_started() const { return has_started_; }
  // `work` runs at each look. It must keep the Helper alive.
  void start(const char* name, std::function<void()> work);
  // Waits for the thread to end, unless that is the caller.
  void stop();

  // Makes the helper look for work within 200 µs.
  void tell();
  // The same, for a caller who knows that no earlier work is left, so that a look can be put off.
  void tell_afresh();
  // Makes it look now.
  void hurry();
  // Calls off a look that is likely to interrupt the caller, who must tell() of what it leaves.
  void excuse();

 private:
  using Nanos = int64_t;

  void set_timer(Nanos due);

  std::atomic<Nanos> due_{0};  // 0 unless a look is sure to come
  // Relaxed, all three: they only tune when a look is put off.
  std::atomic<Nanos> last_reading_{0};
  std::atomic<Nanos> pace_{0};  // the time from one tell_afresh() to the next
  std::atomic<int> since_reading_{0};
  std::atomic<bool> is_stopping_{false};
  std::atomic<bool> has_started_{false};
  std::mutex mutex_;
  // To move a timer, the kernel sets the processor's twice. To start a second and then stop the
  // first, it does so once.
  std::array<Fd, 2> timers_;
  size_t current_ = 0;
  std::thread thread_;
};

}  // namespace unisono::internal
