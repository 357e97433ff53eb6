// A ticket lock that runs a communicator's collectives in the order issued, whichever threads issue
// and run them.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/doorbell.hpp"
#include "os/cpu.hpp"

namespace unisono::internal {

class alignas(kLinePair) Turns {
 public:
  // Every ticket must be used for exactly one Turn.
  uint64_t take_ticket() { return issued_++; }

 private:
  friend class Turn;

  std::atomic<uint64_t> issued_{0};
  std::atomic<uint64_t> finished_{0};
  Doorbell bell_;
};

// Holds the lock for one collective.
class Turn {
 public:
  // Waits for the calls with earlier tickets. This needs no time-out, since each of those calls has
  // its own. `before_sleep` must not throw.
  template <class BeforeSleep>
  Turn(Turns& turns, uint64_t ticket, const BeforeSleep& before_sleep)
      : turns_(turns), ticket_(ticket) {
    if (turns.finished_ != ticket) wait(turns, ticket, before_sleep);
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  [[gnu::always_inline]] ~Turn() {
    // Release: pairs with the load of `finished_` in the next Turn's constructor.
    turns_.finished_.store(ticket_ + 1, std::memory_order_release);
    // Ringing costs a fence, so it is skipped if no later ticket is seen. Relaxed is enough: a
    // thread whose ticket this load misses yields for far longer than the store above can be
    // delayed, and after that sleeps only in short naps.
    if (turns_.issued_.load(std::memory_order_relaxed) != ticket_ + 1) turns_.bell_.ring();
  }

 private:
  template <class BeforeSleep>
  [[gnu::noinline]] static void wait(Turns& turns, uint64_t ticket, BeforeSleep before_sleep) {
    await(turns.bell_, [&] { return turns.finished_ == ticket; }, before_sleep);
  }

  Turns& turns_;
  uint64_t ticket_;
};

}  // namespace unisono::internal
