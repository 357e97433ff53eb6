// When a Helper looks for work. tests/models/handover.pml models it.
#include "queue/helper.hpp"

#include <sys/prctl.h>

#include "os/process.hpp"

namespace unisono::internal {

void Helper::start(const char* name, std::function<bool()> work) {
  const std::scoped_lock lock(start_mutex_);
  if (!has_started_) thread_ = start_thread(name, [this, work = std::move(work)] { serve(work); });
  has_started_ = true;
}

void Helper::stop() {
  is_stopping_ = true;
  hurry();
  if (thread_.get_id() == std::this_thread::get_id()) thread_.detach();
  if (thread_.joinable()) thread_.join();
}

void Helper::hurry() {
  is_hurried_ = true;
  tell();
  alarm_.ring();
}

void Helper::nap(std::chrono::microseconds length) {
  const uint32_t token = alarm_.arm();
  if (!is_hurried_) alarm_.sleep(token, length);
  is_hurried_ = false;
}

void Helper::serve(const std::function<bool()>& work) {
  constexpr std::chrono::microseconds kBetweenLooks{150};
  // Time for the caller who has woken the helper to begin its wait.
  constexpr std::chrono::microseconds kAfterWaking{40};
  prctl(PR_SET_TIMERSLACK, 1000);  // the default of 50 µs would be added to each nap
  for (uint64_t seen = 0; !is_stopping_;) {
    const uint64_t before = std::exchange(seen, told_);
    while (work()) continue;
    if (seen != before) {
      nap(kBetweenLooks);
      continue;
    }
    for (uint32_t token = bell_.arm(); told_ == seen && !is_stopping_; token = bell_.arm())
      bell_.sleep(token, std::chrono::hours(1));
    nap(kAfterWaking);
  }
}

}  // namespace unisono::internal
