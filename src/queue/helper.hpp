// A thread that does the work that nobody else attends to.
//
// To wake a thread costs more than a small call, and takes the core from a caller who may be about
// to wait. So while work keeps coming, the helper only looks now and then. Once a look finds that
// nothing has come since the last, it sleeps until it is told.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "core/doorbell.hpp"

namespace unisono::internal {

// Thread-safe.
class Helper {
 public:
  Helper() = default;
  Helper(const Helper&) = delete;
  Helper& operator=(const Helper&) = delete;

  bool has_started() const { return has_started_; }
  // `work` returns whether it found any. It must keep the Helper alive.
  void start(const char* name, std::function<bool()> work);
  // Waits for the thread to end, unless that is the caller.
  void stop();

  // Makes the helper look for work within 200 µs.
  void tell() {
    ++told_;
    bell_.ring();
  }
  // Makes it look now.
  void hurry();

 private:
  void serve(const std::function<bool()>& work);
  void nap(std::chrono::microseconds length);

  std::atomic<uint64_t> told_{0};
  Doorbell bell_;
  Doorbell alarm_;  // ends a nap
  std::atomic<bool> is_hurried_{false};
  std::atomic<bool> is_stopping_{false};
  std::atomic<bool> has_started_{false};
  std::mutex start_mutex_;
  std::thread thread_;
};

}  // namespace unisono::internal
