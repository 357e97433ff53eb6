// One piece of work on a thread of its own.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <thread>

#include "core/deadline.hpp"
#include "os/process.hpp"

namespace unisono::internal {

// A Task that is destroyed without join() leaves its thread running, so that a call which hangs
// inside a vendor's library cannot hang the caller too. Such work must own everything that it
// touches.
class Task {
 public:
  explicit Task(std::function<void()> work) {
    const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
    result_ = task->get_future();
    thread_ = start_thread("unisono-task", [task] { (*task)(); });
  }
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task() {
    if (thread_.joinable()) thread_.detach();
  }

  // Returns whether the work ends within `longest`. Rethrows the work's exception, if any.
  bool ends_within(Millis longest) const {
    if (result_.wait_for(longest) != std::future_status::ready) return false;
    result_.get();
    return true;
  }

  // Waits without a limit, so the work needs its own deadline. Rethrows the work's exception.
  void join() {
    thread_.join();
    result_.get();
  }

 private:
  std::shared_future<void> result_;
  std::thread thread_;
};

}  // namespace unisono::internal
