// Waiting for a condition in memory: spin, then yield, then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "core/function_ref.hpp"

namespace unisono::internal {

// Wakes sleepers, and costs no system call when there are none. It may live in shared memory, where
// zero bytes are a valid state.
//
// A sleeper arms, rechecks its condition and sleeps. A waker makes the condition true and rings.
// Both put a seq_cst fence between their two steps, so at least one sees what the other did.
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

  uint32_t arm();

  // Returns when rung since arm() gave `token`, after `longest`, or for no reason.
  void sleep(uint32_t token, std::chrono::nanoseconds longest);

 private:
  static constexpr uint32_t kArmed = 1;  // the other bits count the rings that found it set

  void wake(uint32_t word);

  std::atomic<uint32_t> word_{0};
};

// Spinning pays only while the awaited rank has a core of its own.
enum class Spin : bool { no, yes };

inline void cpu_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");  // `yield` does nothing on most cores
#endif
}

// Nobody rings for a death or a deadline, so the longest nap bounds how late those are noticed. It
// triples once a wait has lasted half a second.
inline constexpr std::chrono::milliseconds kLongestNap{7};

// The start of a wait, inlined and with no look at the clock. Returns whether `ready()` came true.
template <class Ready>
bool spin_briefly(Spin spin, const Ready& ready) {
  constexpr int kSpins = 128;
  for (int spins = spin == Spin::yes ? kSpins : 0; !ready(); --spins) {
    if (spins == 0) return false;
    cpu_pause();
  }
  return true;
}

// The rest of a wait: returns once `ready()`. Whoever makes that true must ring `bell`. It has no
// deadline of its own, so a wait for another rank uses it through a SupervisedWait.
void await_slowly(Doorbell& bell, Spin spin, FunctionRef<bool()> ready,
                  FunctionRef<void()> before_sleep,
                  std::chrono::nanoseconds longest_nap = kLongestNap);

// For a wait on another thread of this rank, which has a deadline of its own.
template <class Ready, class BeforeSleep>
void await(Doorbell& bell, const Ready& ready, const BeforeSleep& before_sleep) {
  if (!ready()) await_slowly(bell, Spin::no, ready, before_sleep);
}

}  // namespace unisono::internal
