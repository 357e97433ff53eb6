// Waiting for a condition in memory: spin, then yield, then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "core/function_ref.hpp"
#include "core/spin.hpp"

namespace unisono::internal {

// A futex that wakes sleeping waiters, and costs no system call when none sleeps. A Doorbell may
// live in shared memory, where all-zero bytes are a valid initial state.
//
// A sleeper arms the bell, rechecks its condition and sleeps. A waker makes the condition true and
// then rings the bell. Both put a seq_cst fence between their first two steps, so either the
// sleeper sees the condition or the waker sees that the bell is armed.
class Doorbell {
 public:
  void ring() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    // Relaxed: ordered by the fence, which pairs with the one in arm().
    const uint32_t word = word_.load(std::memory_order_relaxed);
    if ((word & kArmed) != 0) [[unlikely]] {
      wake(word);
    }
  }

  // Whether a thread may be asleep. A waker may call this in place of ring().
  bool is_armed() const {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    // Relaxed: ordered by the fence, which pairs with the one in arm().
    return (word_.load(std::memory_order_relaxed) & kArmed) != 0;
  }

  uint32_t arm();

  // Returns once the bell has been rung since arm() returned `token`, or after `longest`. It may
  // also return spuriously.
  void sleep(uint32_t token, std::chrono::nanoseconds longest);

 private:
  static constexpr uint32_t kArmed = 1;  // the other bits count the rings that found this bit set

  void wake(uint32_t word);

  std::atomic<uint32_t> word_{0};
};

// The longest single sleep of a wait. Nobody rings the bell when a peer dies or a deadline passes,
// so this bounds how late a waiter notices either. The bound triples after half a second of
// waiting.
inline constexpr std::chrono::milliseconds kLongestNap{7};

// The slow path of a wait: returns once `ready()` is true. Whoever makes the condition true must
// ring `bell`. This function has no deadline, so waits for another rank use it through a
// SupervisedWait. With a null `spin`, it only yields before it sleeps.
void await_slowly(Doorbell& bell, SpinPolicy* spin, FunctionRef<bool()> ready,
                  FunctionRef<void()> before_sleep,
                  std::chrono::nanoseconds longest_nap = kLongestNap);

// Waits for another thread of this rank. No deadline is needed, because that thread has its own.
template <class Ready, class BeforeSleep>
void await(Doorbell& bell, const Ready& ready, const BeforeSleep& before_sleep) {
  if (!ready()) await_slowly(bell, nullptr, ready, before_sleep);
}

}  // namespace unisono::internal
