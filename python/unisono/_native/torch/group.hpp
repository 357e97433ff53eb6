// What a process group shares with its Works, which may outlive it.
#pragma once

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>

#include <unisono/unisono.hpp>

#include "../interpreter.hpp"
#include "order.hpp"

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
    if (const auto comm = communicator()) comm->abort_with(cause);
  }

  // After an abort: ends the calls that are queued behind a callback, which may be waiting for
  // them.
  void fail_queued_calls() const {
    while (running == 0 && order->run_ahead()) continue;
  }

  // For a wait that is behind other collectives: call this after each nap. Those have time-outs,
  // but their callbacks do not, so `idle` counts the time for which no collective has been running.
  void check_wait(int rank, std::chrono::milliseconds& idle) {
    const std::string own = "rank " + std::to_string(rank);
    const bool is_interrupted = python::Signals::poll_ctrl_c();
    idle = running != 0 ? std::chrono::milliseconds(0) : idle + kNap;
    if (!is_interrupted && (idle <= timeout.load() || timed_waits != 0)) return;
    const Error cause = is_interrupted ? Error(Code::aborted, own + " was interrupted", {rank})
                                       : Error(Code::timeout,
                                               own +
                                                   " is stuck in a callback of an earlier "
                                                   "collective, for longer than the time-out",
                                               {rank});
    abort(cause);
    // An aborted collective ends at once, and must end before its tensors are released.
    if (running != 0) return;
    fail_queued_calls();
    throw Error(cause);
  }

  std::atomic<std::chrono::milliseconds> timeout;
  const std::shared_ptr<CallOrder> order = std::make_shared<CallOrder>();
  std::atomic<int> running{0};  // collectives
  // Waits with a time-out of their own, which wins over the group's.
  std::atomic<int> timed_waits{0};
  std::atomic<uint64_t> last_issued{0};  // see Session::issued_in_process
  std::atomic<int> pending_sends{0};
  std::atomic<int> pending_receives{0};

 private:
  std::mutex mutex_;
  std::shared_ptr<Communicator> comm_;
};

}  // namespace unisono::pytorch
