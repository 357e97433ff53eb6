// A c10d::Work over the Futures of one or more calls.
#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "../interpreter.hpp"
#include "staging.hpp"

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

// Thread-safe after start(). Whichever thread first sees the calls end completes the Work, so
// `wait` does not depend on the thread that runs callbacks.
class Work final : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type, const char* title, const std::vector<at::Tensor>& inputs,
       std::vector<at::Tensor> outputs)
      : c10d::Work(rank, type, title, inputs), outputs_(std::move(outputs)) {}

  // Whether this thread is running the callbacks of a torch Future on behalf of a communicator.
  static bool& in_callback() {
    thread_local bool inside = false;
    return inside;
  }

  // Use staging() and add() only before start().
  Staging& staging() { return staging_; }
  void add(Future call) { calls_.push_back(std::move(call)); }
  void add(const c10::intrusive_ptr<Work>& part) {
    calls_.insert(calls_.end(), part->calls_.begin(), part->calls_.end());
    parts_.push_back(part);
  }
  void add(const Error& error) { early_error_ = early_error_.value_or(error); }

  // Completes `work` when its calls end. `on_end` runs after the callbacks of its torch Future.
  static void start(const c10::intrusive_ptr<Work>& work, std::function<void()> on_end) {
    const auto left = std::make_shared<std::atomic<size_t>>(work->calls_.size());
    for (const Future& call : work->calls_) {
      call.on_done([work, left, on_end](const Error* /*error*/) {
        if (--*left != 0) return;
        in_callback() = true;
        work->complete();
        on_end();
      });
    }
    if (!work->calls_.empty()) return;
    work->complete();
    on_end();
  }

  // Waits for the calls. The first thread to get past the wait then finishes the Work.
  void complete() {
    std::optional<Error> error = early_error_;
    int source = -1;
    for (const Future& call : calls_) {
      try {
        source = call.source();
      } catch (const Error& thrown) {
        error = error.value_or(thrown);
      }
    }
    if (is_claimed_.exchange(true)) return;
    source_ = source;
    std::exception_ptr failure = error ? to_torch(*error) : nullptr;
    try {
      for (const auto& part : parts_) part->complete(), part->c10d::Work::wait();
      staging_.finish(!error);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    std::unique_lock lock(future_mutex_);
    finish(failure);
    const auto future = future_;
    lock.unlock();
    if (future) resolve(*future);
  }

  // Returns once the outputs are written, or the Work has failed.
  void await_end() {
    if (isCompleted()) return;
    const python::WithoutGil released;
    complete();
    std::unique_lock lock(mutex_);
    cv_.wait(lock, [&] { return completed_; });
  }

  bool wait(std::chrono::milliseconds timeout) override {
    using namespace std::chrono_literals;
    if (!isCompleted()) python::Signals::refuse_in_handler();
    if (timeout == kNoTimeout) await_end();
    for (; timeout > 50ms && !isCompleted() && !python::Signals::poll_ctrl_c(); timeout -= 50ms) {
      std::unique_lock lock(mutex_);
      cv_.wait_for(lock, 50ms, [&] { return completed_; });
    }
    answer_signals();
    c10d::Work::wait(timeout);
    // The thread that completed this Work may not have resolved its torch Future yet.
    if (const auto future = (std::scoped_lock(future_mutex_), future_)) future->wait();
    return true;
  }

  int sourceRank() const override { return source_; }
  std::vector<at::Tensor> result() override { return outputs_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const std::scoped_lock lock(future_mutex_);
    if (future_) return future_;
    future_ =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    if (isCompleted()) resolve(*future_);
    return future_;
  }

 private:
  void resolve(c10::ivalue::Future& future) const {
    const std::exception_ptr failure = exception();
    failure ? future.setError(failure) : future.markCompleted(outputs_);
  }

  std::vector<at::Tensor> outputs_;
  Staging staging_;
  std::vector<Future> calls_;
  std::vector<c10::intrusive_ptr<Work>> parts_;
  std::optional<Error> early_error_;
  std::atomic<bool> is_claimed_{false};
  std::atomic<int> source_{-1};
  std::mutex future_mutex_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // made on demand
};

}  // namespace unisono::pytorch
