#pragma once

#include <functional>
#include <future>
#include <memory>

#include "core/deadline.hpp"
#include "os/process.hpp"

namespace unisono::internal {

// Work that has no deadline of its own, on a thread that can be left behind. So it must own all
// that it touches.
class Task {
 public:
  explicit Task(std::function<void()> work) {
    const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
    result_ = task->get_future();
    start_thread("unisono-task", [task] { (*task)(); }).detach();
  }

  // Whether it ends within `longest`. Throws what it threw.
  bool ends_within(Millis longest) const {
    if (result_.wait_for(longest) != std::future_status::ready) return false;
    result_.get();
    return true;
  }

 private:
  std::shared_future<void> result_;
};

}  // namespace unisono::internal
