// A worker thread with a queue of tasks.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace unisono::internal {

// Runs tasks one at a time, in the order posted, on a thread that starts when first needed.
// Thread-safe. Tasks must not throw.
class SerialThread {
 public:
  explicit SerialThread(const char* name) : name_(name) {}
  SerialThread(const SerialThread&) = delete;
  SerialThread& operator=(const SerialThread&) = delete;

  // Lets the posted tasks finish. A task may itself destroy the SerialThread.
  ~SerialThread();

  // Starts the thread ahead of the first post(). Starting the thread is the step that can fail.
  void start();

  void post(std::function<void()> task);

  // Waits until no task is left, or returns at once if called from a task. Returns the number of
  // tasks ever posted.
  uint64_t drain();

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> tasks;
    uint64_t posted = 0;
    uint64_t finished = 0;
    bool closing = false;
  };

  static void serve(Queue& queue);
  bool is_current() const { return thread_.get_id() == std::this_thread::get_id(); }

  const char* name_;
  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace unisono::internal
