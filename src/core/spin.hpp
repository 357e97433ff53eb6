// The part of a wait before it sleeps: spinning, and then yielding the core.
#pragma once

#include <atomic>

#include "core/deadline.hpp"
#include "core/function_ref.hpp"

namespace unisono::internal {

inline void cpu_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");  // `yield` does nothing on most cores
#endif
}

// Decides whether one rank's waits spin. That pays only while the rank has a core to itself. Ranks
// of other groups or jobs may share the core, and nobody can count those. So the policy watches
// whether a yield lets another thread run. Thread-safe.
class SpinPolicy {
 public:
  // Call this before other threads use the policy. `is_crowded` says that the group's own ranks
  // outnumber their cores. While `*over_quota` is nonzero, the ranks outnumber the CPUs that their
  // container may use, so even yielding wastes time that they need.
  void configure(bool is_crowded, const std::atomic<int>* over_quota) {
    is_crowded_ = is_crowded;
    over_quota_ = over_quota;
    yielding_waits_ = is_crowded ? kYieldingWaits : 0;
  }

  // The fast path of a wait: inlined, and without reading the clock. Returns whether `ready()`
  // became true.
  template <class Ready>
  bool spin_briefly(const Ready& ready) const {
    constexpr int kSpins = 128;
    for (int spins = yielding_waits() == 0 ? kSpins : 0; !ready(); --spins) {
      if (spins == 0) return false;
      cpu_pause();
    }
    return true;
  }

  // Polls `ready` until it is true, or until it is time to sleep. Returns which.
  bool wait_awake(FunctionRef<bool()> ready);

 private:
  static constexpr int kYieldingWaits = 64;

  // Relaxed: the count guards no memory, and a lost update only delays a change of mode.
  int yielding_waits() const { return yielding_waits_.load(std::memory_order_relaxed); }
  void set_yielding_waits(int count) { yielding_waits_.store(count, std::memory_order_relaxed); }

  void note_long_yield(Clock::time_point start);

  bool is_crowded_ = true;
  const std::atomic<int>* over_quota_ = nullptr;
  // How many more waits skip the spin, before the policy looks again at whether the core is shared.
  std::atomic<int> yielding_waits_{kYieldingWaits};
  // Until then waits do not yield, or else the end of the latest long yield.
  std::atomic<Clock::time_point> busy_until_{};
};

}  // namespace unisono::internal
