// A lock for sections that are short, and seldom contended.
#pragma once

#include <atomic>

namespace unisono::internal {

// Unlocking is a plain store, where std::mutex needs a second atomic operation. A small async call
// takes seven locks, so that is a third of its time. Nobody wakes a waiter: it spins, yields, and
// then naps.
class SpinLock {
 public:
  // Acquire: pairs with the release in unlock().
  void lock() {
    if (is_held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      lock_slowly();
    }
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  void lock_slowly();

  std::atomic<bool> is_held_{false};
};

}  // namespace unisono::internal
