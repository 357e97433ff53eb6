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

// Nobody rings for a death or a deadline, so `longest_nap` bounds how late those are noticed.
// It triples in a long wait.
void await_slowly(Doorbell& bell, Spin spin, FunctionRef<bool()> ready, FunctionRef<void()> patrol,
                  std::chrono::nanoseconds longest_nap = std::chrono::milliseconds(7));

// Returns once `ready()`. Whoever makes that true must ring `bell`. Before each sleep, so at least
// every 21 ms, it calls `patrol`, which enforces the deadline by throwing or by making it ready.
template <class Ready, class Patrol>
void await(Doorbell& bell, Spin spin, const Ready& ready, const Patrol& patrol) {
  constexpr int kSpinsWithoutClock = 128;
  for (int spins = spin == Spin::yes ? kSpinsWithoutClock : 0; !ready(); --spins) {
    if (spins == 0) return await_slowly(bell, spin, ready, patrol);
    cpu_pause();
  }
}

}  // namespace unisono::internal
