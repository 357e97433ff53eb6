// A c10d::Work: one collective, one send or receive, or a coalesced batch of other Works.
#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "group.hpp"
#include "staging.hpp"

namespace unisono::pytorch {

// Thread-safe once it has been returned to PyTorch.
class Work final : public c10d::Work {
  using Millis = std::chrono::milliseconds;

 public:
  Work(std::shared_ptr<Group> group, int rank, c10d::OpType type, const char* title,
       const std::vector<at::Tensor>& inputs, std::vector<at::Tensor> outputs)
      : c10d::Work(rank, type, title, inputs),
        group_(std::move(group)),
        outputs_(std::move(outputs)) {}

  // Whether this thread is one that runs the callbacks of torch Futures for a group.
  static bool& in_callback() {
    thread_local bool inside = false;
    return inside;
  }

  Staging& staging() { return staging_; }
  const std::vector<at::Tensor>& outputs() const { return outputs_; }

  // Writes back the staged outputs, wakes the waiters and runs the callbacks. Only the first call
  // has an effect.
  void complete(std::exception_ptr failure) {
    if (is_claimed_.exchange(true)) return;
    try {
      staging_.finish(!failure);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    std::unique_lock lock(future_mutex_);
    finish(failure);
    const auto future = future_;
    lock.unlock();
    if (future) resolve(*future);
  }

  // Like complete(), with the outcome of a send or receive that has ended.
  void complete_transfer(const Future& call) {
    try {
      source_ = call.source();
    } catch (const Error& error) {
      return complete(to_torch(error));
    }
    complete(nullptr);
  }

  // Completes `work` when its send or receive ends. `pending` counts it until its callbacks return.
  static void follow(const c10::intrusive_ptr<Work>& work, Future call, std::atomic<int>& pending) {
    if (call.ready()) return work->complete_transfer(call);
    work->transfer_ = std::move(call);
    ++pending;
    work->transfer_->on_done([work, &pending](const Error* /*error*/) {
      in_callback() = true;
      work->complete_transfer(work->transfer_.value());
      --pending;
    });
  }

  // Completes `batch` when all of `parts` have completed.
  static void follow(const c10::intrusive_ptr<Work>& batch,
                     std::vector<c10::intrusive_ptr<Work>> parts) {
    batch->parts_ = std::move(parts);
    const auto left = std::make_shared<std::atomic<size_t>>(batch->parts_.size() + 1);
    const auto count_down = [batch, left] {
      if (--*left != 0) return;
      std::exception_ptr failure;
      for (const auto& part : batch->parts_) failure = failure ? failure : part->exception();
      batch->complete(failure);
    };
    for (const auto& part : batch->parts_)
      part->getFuture()->addCallback([=](c10::ivalue::Future& /*done*/) { count_down(); });
    count_down();
  }

  bool wait(Millis timeout) override {
    if (!isCompleted()) {
      python::Signals::refuse_in_handler();
      try {
        const python::WithoutGil released;
        await_end(timeout);
      } catch (const Error& error) {
        answer_signals();
        std::rethrow_exception(to_torch(error));
      }
    }
    answer_signals();
    c10d::Work::wait(kNoTimeout);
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
  // Returns once the Work has completed, or is being completed by another thread.
  void await_end(Millis timeout) {
    if (transfer_) return await_transfer(*transfer_, timeout);
    for (const auto& part : parts_) part->await_end(timeout);
    if (parts_.empty()) await_collective(timeout);
  }

  // A transfer has no time-out until somebody waits for it, as in Gloo.
  void await_transfer(const Future& call, Millis timeout) {
    try {
      call.wait_for(timeout == kNoTimeout ? group_->timeout.load() : timeout);
    } catch (const Error& error) {
      if (!call.ready() && timeout != kNoTimeout) throw timed_out(error);
      // The group's time-out is fatal: a receive that stayed pending would take a later message.
      if (!call.ready()) group_->abort(error);
    }
    complete_transfer(call);
  }

  void await_collective(Millis timeout) {
    constexpr std::chrono::microseconds kYieldFor{200};
    // A callback that waits for a later collective must run it, since the callback has the turn.
    CallOrder& order = *group_->order;
    while (!isCompleted() && order.is_held_by_this_thread() && order.run_ahead()) continue;
    for (const auto until = std::chrono::steady_clock::now() + kYieldFor;
         !isCompleted() && std::chrono::steady_clock::now() < until;)
      std::this_thread::yield();

    std::optional<Counted> timed;
    if (timeout != kNoTimeout) timed.emplace(group_->timed_waits);
    for (Millis waited{0}, idle{0}; !isCompleted();) {
      if (timed && waited >= timeout) throw timed_out(name_late_ranks());
      const Millis nap = timed ? std::min(Group::kNap, timeout - waited) : Group::kNap;
      if (std::unique_lock lock(mutex_); cv_.wait_for(lock, nap, [&] { return completed_; })) break;
      waited += nap;
      group_->check_wait(rank_, idle);
    }
  }

  Error name_late_ranks() const {
    const auto comm = group_->communicator();
    const std::vector<int> late = comm ? comm->late_ranks() : std::vector<int>();
    const std::string whom =
        late.empty() ? "its collective"
                     : c10::str(late.size() == 1 ? "rank " : "ranks ", c10::Join(", ", late));
    return {Code::timeout, c10::str("rank ", rank_, " is still waiting for ", whom), late};
  }

  static Error timed_out(const Error& detail) {
    return {Code::timeout, std::string("Work.wait timed out: ") + detail.what()};
  }

  void resolve(c10::ivalue::Future& future) const {
    const std::exception_ptr failure = exception();
    failure ? future.setError(failure) : future.markCompleted(outputs_);
  }

  std::shared_ptr<Group> group_;
  std::vector<at::Tensor> outputs_;
  Staging staging_;
  std::optional<Future> transfer_;
  std::vector<c10::intrusive_ptr<Work>> parts_;
  std::atomic<bool> is_claimed_{false};
  std::atomic<int> source_{-1};
  std::mutex future_mutex_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // made on demand
};

}  // namespace unisono::pytorch
