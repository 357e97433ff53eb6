// When a Helper looks for work. In a virtual machine, setting its timer took 5 µs, and a look 22.
#include "queue/helper.hpp"

#include <sys/timerfd.h>
#include <unistd.h>

#include "core/errors.hpp"
#include "os/process.hpp"

namespace unisono::internal {
namespace {

constexpr int64_t kNanosUntilLook = 160'000;

int64_t monotonic_nanos() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void Helper::start(const char* name, std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  if (has_started_) return;
  timer_ = Fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
  if (!timer_) throw os_error("cannot create a timer for async calls");
  thread_ = start_thread(name, [this, work = std::move(work)] {
    for (uint64_t expiries = 0; !is_stopping_;) {
      std::ignore = read(timer_.get(), &expiries, sizeof(expiries));
      if (const std::scoped_lock held(mutex_); !is_stopping_) due_ = 0;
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
  if (!timer_) return;
  due_ = is_stopping_ ? 1 : due;
  const itimerspec setting{{}, {due_ / kSecond, due_ % kSecond}};
  timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

void Helper::tell() {
  if (due_ == 0) set_timer(monotonic_nanos() + kNanosUntilLook);
}

void Helper::tell_afresh() {
  // To read the clock would take a fifth of the smallest calls' time.
  constexpr Nanos kBetweenReadings = 4000;
  constexpr int kMostBetweenReadings = 16;
  constexpr Nanos kLeastMargin = 20'000;
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const int count = since_reading_.load(kRelaxed) + 1;
  const bool is_soon = count < kMostBetweenReadings && count * pace_.load(kRelaxed) < kBetweenReadings;
  since_reading_.store(is_soon ? count : 0, kRelaxed);
  if (is_soon) return tell();
  const Nanos now = monotonic_nanos();
  const Nanos pace = (now - last_reading_.exchange(now, kRelaxed)) / count;
  pace_.store(pace, kRelaxed);
  if (due_ - now < kLeastMargin + (2 * pace)) set_timer(now + kNanosUntilLook);
}

void Helper::hurry() { set_timer(1); }

void Helper::excuse() {
  if (pace_.load(std::memory_order_relaxed) > kNanosUntilLook * 3 / 4 && due_ != 0) set_timer(0);
}

}  // namespace unisono::internal
