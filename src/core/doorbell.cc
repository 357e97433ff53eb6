// The futex calls behind Doorbell, and the slow path of a wait.
#include "core/doorbell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>

#include <climits>

#include "core/deadline.hpp"

namespace unisono::internal {

using namespace std::chrono_literals;

uint32_t Doorbell::arm() {
  const uint32_t token = word_.fetch_or(kArmed) | kArmed;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return token;
}

void Doorbell::sleep(uint32_t token, std::chrono::nanoseconds longest) {
  const timespec timeout{.tv_sec = longest / 1s, .tv_nsec = (longest % 1s).count()};
  syscall(SYS_futex, &word_, FUTEX_WAIT, token, &timeout, nullptr, 0);
}

void Doorbell::wake(uint32_t word) {
  // Adding one both clears kArmed and counts the ring. Of several concurrent wakers, only the one
  // whose compare-and-swap succeeds makes the system call.
  if (word_.compare_exchange_strong(word, word + 1)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

void await_slowly(Doorbell& bell, SpinPolicy* spin, FunctionRef<bool()> ready,
                  FunctionRef<void()> before_sleep, std::chrono::nanoseconds longest_nap) {
  constexpr std::chrono::nanoseconds kFirstNap = 1ms;
  // Once a wait has lasted this long, keeping the core idle matters more than noticing a death or a
  // deadline a few milliseconds sooner.
  constexpr auto kLongWait = 500ms;

  if (spin != nullptr ? spin->wait_awake(ready) : SpinPolicy().wait_awake(ready)) return;

  const auto start = Clock::now();
  const auto limit = [&] {
    return Clock::now() - start < kLongWait ? longest_nap : 3 * longest_nap;
  };
  for (auto nap = kFirstNap;; nap = std::min(nap * 2, limit())) {
    before_sleep();
    const uint32_t token = bell.arm();
    if (ready()) return;
    bell.sleep(token, nap);
    if (ready()) return;
  }
}

}  // namespace unisono::internal
