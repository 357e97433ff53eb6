// A c10d::Work: one collective, one send or receive, or a coalesced batch of other Works.
#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <thread>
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

  static Work& of(const WorkList::Entry& work) { return static_cast<Work&>(*work); }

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
    if (!future) return;
    const ContextScope context;
    context->in_callback = true;
    context->overtaken_at = &overtaken_at_;
    context->attached_at = future_made_at_;
    context->is_dated = false;
    std::optional<Counted> holding;
    if (awaits_callbacks_) holding.emplace(group_->in_callbacks);
    resolve(*future);
    if (awaits_callbacks_) --group_->awaiting_callbacks;
  }

  void follow_collective(Future call) { collective_ = std::move(call); }
  // True for the first caller only.
  bool start() { return !has_started_.exchange(true); }

  void overtake(uint64_t number) {
    uint64_t none = 0;
    overtaken_at_.compare_exchange_strong(none, number);
  }

  // After an abort: ends the calls that are queued behind a callback, which may be waiting for
  // them.
  static void fail_unstarted(Group& group, const Error& cause) {
    while (const auto work = group.pending.take()) {
      if (of(work).start()) of(work).complete(to_torch(cause));
    }
  }

  // Like complete(), with the outcome of a send or receive that has ended.
  void complete_transfer(const Future& call) {
    if (transfer_) group_->unwatched.remove(this);
    try {
      source_ = call.source();
    } catch (const Error& error) {
      return complete(to_torch(error));
    }
    complete(nullptr);
  }

  // Most transfers are waited for, and need no other thread to complete them. The few newest are
  // kept alive in case they are not, if that costs little memory and leaves no output unwritten.
  static void follow_transfer(const c10::intrusive_ptr<Work>& work, Future call) {
    constexpr size_t kMostUnwatched = 8;
    constexpr size_t kLargestUnwatched = 1 << 20;
    if (call.ready()) return work->complete_transfer(call);
    work->transfer_ = std::move(call);
    if (work->staging_.writes_back() || work->outputs_[0].nbytes() > kLargestUnwatched)
      return work->watch();
    work->group_->unwatched.add(work);
    watch_transfers(*work->group_, kMostUnwatched);
  }

  static void watch_transfers(Group& group, size_t keep = 0) {
    while (const auto work = group.unwatched.take(keep)) of(work).watch();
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

  bool isCompleted() override {
    if (transfer_ && !has_ended() && transfer_->ready()) complete_transfer(*transfer_);
    // Asking the queue hurries its helper.
    return has_ended() || (collective_.ready() && has_ended());
  }

  bool wait(Millis timeout) override {
    if (!has_ended()) {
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
    if (transfer_ && group_->unwatched.remove(this)) watch();
    const std::scoped_lock lock(future_mutex_);
    if (future_) return future_;
    future_ =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future_made_at_ = Context::issued;
    if (has_ended()) return resolve(*future_), future_;
    awaits_callbacks_ = !transfer_ && parts_.empty();
    group_->awaiting_callbacks += awaits_callbacks_ ? 1 : 0;
    return future_;
  }

  // Returns once the Work has completed, or is being completed by another thread.
  void await_end(Millis timeout) {
    if (transfer_) return await_transfer(*transfer_, timeout);
    for (const auto& part : parts_) part->await_end(timeout);
    if (parts_.empty()) await_collective(timeout);
  }

 private:
  bool has_ended() { return c10d::Work::isCompleted(); }

  // Completes this when its transfer ends. It counts as pending until its callbacks return.
  void watch() {
    std::atomic<int>& pending =
        opType_ == c10d::OpType::SEND ? group_->pending_sends : group_->pending_receives;
    ++pending;
    transfer_.value().on_done(
        [work = c10::intrusive_ptr<Work>::reclaim_copy(this), &pending](const Error* /*error*/) {
          work->complete_transfer(work->transfer_.value());
          --pending;
        });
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
    if (has_ended()) return;
    // A callback that waits for a later collective must run it, since the callback has the turn.
    if (Context::current().turn == group_.get() ||
        (timeout == kNoTimeout && group_->may_run_here())) {
      const ContextScope context;
      context->is_waiting = true;
      return collective_.wait();
    }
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
      // The collectives before this one have time-outs, but their callbacks do not.
      idle = group_->is_held_by_callback() ? idle + Group::kNap : Millis(0);
      const std::string own = c10::str("rank ", rank_);
      if (python::Signals::poll_ctrl_c()) {
        give_up({Code::aborted, own + " was interrupted", {rank_}});
      } else if (idle > group_->timeout.load() && group_->timed_waits == 0) {
        give_up(
            {Code::timeout,
             own + " is stuck in a callback of an earlier collective, for longer than the time-out",
             {rank_}});
      }
    }
  }

  // A collective that has started ends by itself, and must do so before its tensors are released.
  void give_up(const Error& cause) {
    group_->abort(cause);
    fail_unstarted(*group_, cause);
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
  Future collective_;
  std::optional<Future> transfer_;
  std::vector<c10::intrusive_ptr<Work>> parts_;
  std::atomic<bool> has_started_{false};
  std::atomic<bool> is_claimed_{false};
  std::atomic<int> source_{-1};
  std::mutex future_mutex_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // made on demand
  bool awaits_callbacks_ = false;
  uint64_t future_made_at_ = 0;  // as Context::attached_at, for callbacks in C++
  std::atomic<uint64_t> overtaken_at_{0};
};

}  // namespace unisono::pytorch
