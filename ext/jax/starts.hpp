// Tells the thread that has dispatched a program when a device starts it. unisono/jax/_dispatch.py
// says why.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

namespace unisono::jax {

// Thread-safe.
class Starts {
 public:
  void note(int32_t device, int64_t id) {
    (std::scoped_lock(mutex_), latest_[device] = id);
    changed_.notify_all();
  }

  // Waits a moment for a start on `device` that has not been taken yet.
  bool take(int32_t device, int64_t& id) {
    std::unique_lock lock(mutex_);
    std::optional<int64_t>& latest = latest_[device];
    changed_.wait_for(lock, std::chrono::milliseconds(10), [&] { return latest.has_value(); });
    id = latest.value_or(id);
    return std::exchange(latest, std::nullopt).has_value();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int32_t, std::optional<int64_t>> latest_;
};

}  // namespace unisono::jax
