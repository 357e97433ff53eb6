// What a process group shares with its Works, which may outlive it.
#pragma once

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <unisono/unisono.hpp>

#include "../interpreter.hpp"
#include "context.hpp"

namespace unisono::pytorch {

inline std::exception_ptr to_torch(const Error& error) {
  const std::string text =
      "Unisono " + std::string(to_string(error.code())) + " error: " + error.what();
  return std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, text));
}

// Call this after a wait. It throws any exception that a Python signal handler raised meanwhile.
inline void answer_signals() {
  if (!python::Signals::have_raised()) return;
  const pybind11::gil_scoped_acquire gil;
  python::Signals::restore();
  throw pybind11::error_already_set();
}

// Counts the threads that are in some state.
class Counted {
 public:
  explicit Counted(std::atomic<int>& count) : count_(count) { ++count_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  std::atomic<int>& count_;
};

// Thread-safe.
class WorkList {
 public:
  using Entry = c10::intrusive_ptr<c10d::Work>;

  void add(Entry work) {
    const std::scoped_lock lock(mutex_);
    works_.push_back(std::move(work));
  }

  Entry newest() {
    const std::scoped_lock lock(mutex_);
    return works_.empty() ? Entry() : works_.back();
  }

  // Returns whether it was listed.
  bool remove(const c10d::Work* work) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(works_, work, &Entry::get);
    return found != works_.end() && (works_.erase(found), true);
  }

  // Removes the oldest, if there are more than `keep`.
  Entry take(size_t keep = 0) {
    const std::scoped_lock lock(mutex_);
    if (works_.size() <= keep) return {};
    Entry oldest = std::move(works_.front());
    works_.pop_front();
    return oldest;
  }

 private:
  std::mutex mutex_;
  std::deque<Entry> works_;
};

// Thread-safe.
class Group {
 public:
  // Waits count their naps instead of reading a clock, so that time in which the process was
  // stopped does not count.
  static constexpr std::chrono::milliseconds kNap{10};

  std::shared_ptr<Communicator> communicator() {
    const std::scoped_lock lock(mutex_);
    return comm_;
  }

  std::shared_ptr<Communicator> exchange_communicator(std::shared_ptr<Communicator> comm) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(comm_, std::move(comm));
  }

  void abort(const Error& cause) {
    if (const auto comm = communicator()) comm->abort(cause);
  }

  // Whether this thread may run the queued collectives. Not if that would run their callbacks,
  // which may be waiting for it.
  bool may_run_here() const { return awaiting_callbacks == 0 || Context::current().turn == this; }
  bool is_held_by_callback() const { return in_callbacks != 0 && running == 0; }

  std::atomic<std::chrono::milliseconds> timeout;
  std::atomic<int> queued{0};              // collectives, until their callbacks have returned
  std::atomic<int> awaiting_callbacks{0};  // those of them that have a torch Future
  std::atomic<int> in_callbacks{0};
  std::atomic<int> running{0};
  // Waits with a time-out of their own, which wins over the group's.
  std::atomic<int> timed_waits{0};
  std::atomic<uint64_t> last_issued{0};  // see Context::number
  std::atomic<int> pending_sends{0};
  std::atomic<int> pending_receives{0};
  WorkList pending;    // collectives
  WorkList unwatched;  // transfers that complete only once somebody asks

 private:
  std::mutex mutex_;
  std::shared_ptr<Communicator> comm_;
};

}  // namespace unisono::pytorch
