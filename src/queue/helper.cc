// When a Helper looks for work. In a virtual machine, setting its timer took 6 µs, and a look 22.
#include "queue/helper.hpp"

#include <poll.h>
#include <sys/timerfd.h>

#include "core/errors.hpp"
#include "os/process.hpp"

namespace unisono::internal {
namespace {

constexpr int64_t kUsualDelay = 60'000;
// For calls in quick succession, among which the cost of setting the timer is shared.
constexpr int64_t kLongestDelay = 170'000;
constexpr int64_t kSlowPace = 128'000;

int64_t monotonic_nanos() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void Helper::start(const char* name, std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  if (has_started_) return;
  for (Fd& timer : timers_) {
    timer = Fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
    if (!timer) throw os_error("cannot create a timer for async calls");
  }
  thread_ = start_thread(name, [this, work = std::move(work)] {
    std::array<pollfd, 2> watched{{{timers_[0].get(), POLLIN, 0}, {timers_[1].get(), POLLIN, 0}}};
    while (!is_stopping_) {
      poll(watched.data(), watched.size(), -1);
      set_timer(0);
      work();
    }
  });
  has_started_ = true;
}

void Helper::stop() {
  is_stopping_ = true;
  hurry();
  if (thread_.get_id() == std::this_thread::get_id()) thread_.detach();
  if (thread_.joinable()) thread_.join();
}

void Helper::set_timer(Nanos due) {
  constexpr Nanos kSecond = 1'000'000'000;
  const std::scoped_lock lock(mutex_);
  if (!has_started_) return;
  const auto set = [&](const Fd& timer, Nanos when) {
    const itimerspec setting{{}, {when / kSecond, when % kSecond}};
    timerfd_settime(timer.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
  };
  if (is_stopping_) due = 1;
  const Fd& old = timers_.at(std::exchange(current_, 1 - current_));
  if (due != 0) set(timers_.at(current_), due);
  if (due_.exchange(due) != 0) set(old, 0);
}

void Helper::tell() {
  if (due_ == 0) set_timer(monotonic_nanos() + kUsualDelay);
}

void Helper::tell_afresh() {
  // To read the clock would take a fifth of the smallest calls' time.
  constexpr Nanos kBetweenReadings = 4000;
  constexpr int kMostBetweenReadings = 16;
  constexpr Nanos kLeastMargin = 16'000;
  // Ranks that put off their looks at the same moments hold each other up only once.
  constexpr Nanos kGrid = 140'000;
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const int count = since_reading_.load(kRelaxed) + 1;
  const bool is_soon =
      count < kMostBetweenReadings && count * pace_.load(kRelaxed) < kBetweenReadings;
  since_reading_.store(is_soon ? count : 0, kRelaxed);
  if (is_soon) return tell();
  const Nanos now = monotonic_nanos();
  const Nanos pace = (now - last_reading_.exchange(now, kRelaxed)) / count;
  pace_.store(pace, kRelaxed);
  if (pace > kSlowPace) return set_timer(now + kUsualDelay);
  const Nanos earliest = now + kLeastMargin + (pace * 9 / 8);
  if (due_ < earliest) set_timer(std::min(now + kLongestDelay, ((earliest / kGrid) + 1) * kGrid));
}

void Helper::hurry() { set_timer(1); }

void Helper::excuse() {
  if (pace_.load(std::memory_order_relaxed) > kSlowPace && due_ != 0) set_timer(0);
}

}  // namespace unisono::internal
