// A thread that calls a function periodically.
#pragma once

#include <functional>
#include <future>
#include <thread>

#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "os/process.hpp"

namespace unisono::internal {

// Calls `tick` once per `period`, on a thread of its own, until the Ticker is destroyed. Exceptions
// from `tick` are ignored.
class Ticker {
 public:
  Ticker(const char* name, Millis period, std::function<void()> tick)
      : thread_(
            start_thread(name, [period, tick = std::move(tick), stop = stop_.get_future().share()] {
              while (stop.wait_for(period) == std::future_status::timeout) caught(tick);
            })) {}
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;
  ~Ticker() {
    stop_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> stop_;
  std::thread thread_;
};

}  // namespace unisono::internal
