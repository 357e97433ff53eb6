// Spins and yields, and learns from the yields whether the core is shared.
#include "core/spin.hpp"

#include <sched.h>
#include <sys/resource.h>

namespace unisono::internal {
namespace {

long involuntary_switches() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

}  // namespace

// A thread that yields to a busy program waits out that program's time slice, whereas one that
// sleeps gets the core back when it is woken. One long yield may be chance, but not two in a row.
void SpinPolicy::note_long_yield(Clock::time_point start) {
  constexpr int kSleepsPerLoss = 50;
  constexpr Clock::duration kLongestLoss = Millis(10);
  const Clock::time_point now = Clock::now();
  const Clock::duration lost = std::min(now - start, kLongestLoss);
  const bool is_repeated = start - busy_until_.load() < 2 * lost;
  busy_until_ = is_repeated ? now + (kSleepsPerLoss * lost) : now;
}

bool SpinPolicy::wait_awake(FunctionRef<bool()> ready) {
  using std::chrono::microseconds;
  // Long enough to cover a peer's page fault, timer tick or chunk of work.
  constexpr microseconds kSpinFor{100};
  constexpr microseconds kAwakeFor{500};
  // About what it costs to sleep and be woken.
  constexpr microseconds kAwakeOverQuota{10};
  // A thread that keeps the core for this long is computing, not waiting as a rank does. Yielding
  // to it in every wait would cost a time slice for each call.
  constexpr microseconds kTimeSlice{1000};

  const bool is_over_quota = over_quota_ != nullptr && *over_quota_ != 0;
  const microseconds awake_for = is_over_quota ? kAwakeOverQuota : kAwakeFor;
  const Clock::time_point start = Clock::now();
  const auto waited = [&] { return Clock::now() - start; };

  const int yielding = yielding_waits();
  while (yielding == 0 && waited() < std::min(kSpinFor, awake_for)) {
    cpu_pause();
    if (ready()) return true;
  }

  if (start < busy_until_.load()) return false;

  const bool looks_again = !is_crowded_ && yielding <= 1;
  const long switches = looks_again ? involuntary_switches() : 0;
  bool is_ready = false;
  do {
    sched_yield();
    is_ready = ready();
  } while (!is_ready && waited() < awake_for);

  if (waited() >= kTimeSlice) note_long_yield(start);
  if (is_crowded_) return is_ready;
  if (waited() >= kTimeSlice) {
    set_yielding_waits(0);
  } else if (looks_again) {
    set_yielding_waits(involuntary_switches() != switches ? kYieldingWaits : 0);
  } else {
    set_yielding_waits(yielding - 1);
  }
  return is_ready;
}

}  // namespace unisono::internal
