// The order of a process group's collectives.
//
// A callback of a torch Future may make collectives, as DDP's PowerSGD hook does, while the main
// thread makes more. How the two would interleave depends on timing, and so differs between ranks.
// So a collective keeps its turn until its callbacks have returned, and their collectives run at
// once, within that turn.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace unisono::pytorch {

// Thread-safe.
class CallOrder : public std::enable_shared_from_this<CallOrder> {
 public:
  // Queues `task` for the group's own thread, which starts at the first call.
  void post(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    queue(issued_, std::move(task));
    ++issued_;
  }

  // Runs `body` on this thread, in its turn. Until then, `check` runs once for each `nap`, and may
  // throw to give up the turn.
  template <class Body, class Check>
  void run(const Body& body, std::chrono::milliseconds nap, const Check& check) {
    if (is_held_by_this_thread()) return body();
    std::unique_lock lock(mutex_);
    const uint64_t ticket = issued_++;
    while (finished_ != ticket) {
      if (changed_.wait_for(lock, nap, [&] { return finished_ == ticket; })) break;
      lock.unlock();
      try {
        check();
      } catch (...) {
        lock.lock();
        queue(ticket, nullptr);
        throw;
      }
      lock.lock();
    }
    take_turn(lock, body);
  }

  // Runs the next queued task now, out of turn. Returns false if there is none. The caller must
  // know that no collective is running.
  bool run_ahead() {
    std::function<void()> next;
    {
      const std::scoped_lock lock(mutex_);
      for (auto task = tasks_.lower_bound(ahead_); task != tasks_.end() && !next; ++task) {
        next = std::exchange(task->second, nullptr);
        ahead_ = task->first;
      }
    }
    if (next) next();
    return next != nullptr;
  }

  bool is_held_by_this_thread() const { return holder_ == std::this_thread::get_id(); }

  bool is_idle() {
    const std::scoped_lock lock(mutex_);
    return finished_ == issued_;
  }

  // Lets the thread end, once no task is left.
  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

 private:
  void queue(uint64_t ticket, std::function<void()> task) {
    if (!has_thread_) std::thread([self = shared_from_this()] { self->serve(); }).detach();
    has_thread_ = true;
    tasks_.emplace(ticket, std::move(task));
    changed_.notify_all();
  }

  // `body` must not throw.
  template <class Body>
  void take_turn(std::unique_lock<std::mutex>& lock, const Body& body) {
    holder_ = std::this_thread::get_id();
    lock.unlock();
    body();
    lock.lock();
    holder_ = std::thread::id();
    if (++finished_ != issued_ || is_closed_) changed_.notify_all();
  }

  void serve() {
    pthread_setname_np(pthread_self(), "unisono-torch");
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);

    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return tasks_.empty() ? is_closed_ : tasks_.contains(finished_); });
      if (tasks_.empty()) break;
      // The task is destroyed within its turn, because freeing its tensors may need the
      // interpreter.
      std::function<void()> next = std::move(tasks_.extract(finished_).mapped());
      take_turn(lock, [&] {
        if (const auto task = std::exchange(next, nullptr)) task();
      });
    }
    has_thread_ = false;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  // By ticket. An empty task only passes the turn on.
  std::map<uint64_t, std::function<void()>> tasks_;
  uint64_t issued_ = 0;
  uint64_t finished_ = 0;
  uint64_t ahead_ = 0;  // run_ahead() has emptied all earlier tasks
  std::atomic<std::thread::id> holder_;
  bool has_thread_ = false;
  bool is_closed_ = false;
};

}  // namespace unisono::pytorch
