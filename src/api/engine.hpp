// The implementation behind a Communicator: its backend, and the way of each kind of call into its
// Queue.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include <unisono/communicator.hpp>

#include "core/errors.hpp"
#include "core/naming.hpp"
#include "queue/queue.hpp"

namespace unisono::internal {

// Thread-safe.
class Engine {
 public:
  Engine(std::unique_ptr<Backend> backend, const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { queue_.close(); }

  const ForkGuard& guard() const { return guard_; }
  const Options& options() const { return options_; }
  Backend& backend() const { return *backend_; }

  Future submit(Call& call, const Executor& executor, const Lists& lists = {});

  // Runs a blocking collective without lists or a label.
  [[gnu::always_inline]] void run_by_plan(Collective collective, const ConstBuffer& in,
                                          const Buffer& out, Op op, int root, Millis timeout) {
    const Queue::Turn turn(queue_);
    runner_.run_by_plan(collective, in, out, op, root, timeout);
  }

  // Submits a collective whose arguments are too malformed to build a Call from. The rank still
  // takes part, so that all ranks get the error `why`.
  Future refuse(Collective collective, const std::string& why, const Executor& executor = {});

  // With `reports_source`, `transfers` must be a single receive, and the Future reports its sender.
  Future submit(std::span<const Transfer> transfers, const Executor& executor,
                bool reports_source = false);

  Future submit(std::function<void()> task, const Executor& executor);

  Future supervise(const StreamCalls& calls, const Executor& executor, FunctionRef<void()> enqueue);

  SymmetricBuffer allocate(size_t count, DType dtype, bool on_device);

  When when(const Executor& executor) const;
  // Throws unless `executor` suits the backend's symmetric memory.
  OneSided& one_sided(std::string_view call, const Executor& executor) const;

  // Runs `body` in the order of collectives: after all that were issued before it, and before any
  // later one.
  template <class Body>
  auto in_turn(const Body& body) {
    const Queue::Turn turn(queue_);
    return body();
  }

  // Validates a point-to-point or one-sided call by running `body` with the Checker. An error is
  // thrown on this rank only, since no other rank is involved yet.
  template <class Body>
  void check(std::string_view call, const Body& body) {
    if (const auto cause = caught([&] { body(runner_.checker()); }))
      throw with_group_note(blame(call, backend_->rank(), *cause), options_, backend_->rank());
  }

  std::unique_ptr<Engine> shrink(std::vector<int> gone, Options options);
  std::span<const int> parent_ranks() const { return parent_ranks_; }

  void abort(std::string_view how);

  // Waits for every async call and callback, before the rank leaves.
  void drain();

  // Opened by the first grow() that needs it, in its turn.
  std::shared_ptr<Store> job_store;

 private:
  Future submit_on_stream(Call& given, const Executor& executor, const Lists& given_lists);
  Future submit_on_stream(std::span<const Transfer> given, const Executor& executor, int source);
  using Enqueue = std::function<void(Streams*, Streams::Done)>;
  bool defers(const Executor& executor) const;
  Future enqueue(std::string_view name, const Executor& executor, int source, Enqueue body,
                 bool is_deferred);

  const Future& sent();
  Future start(std::span<const Transfer> transfers, const Executor& executor, bool reports_source);
  void finish(std::span<const Transfer> transfers, const Executor& executor);
  Millis timeout_of_transfers(const Executor& executor) const;
  void check_transfers(std::span<const Transfer> transfers, const Executor& executor);

  ForkGuard guard_;
  std::vector<int> parent_ranks_;
  std::atomic<bool> has_shrunk_{false};
  std::unique_ptr<Backend> backend_;
  Options options_;
  Runner runner_;
  Queue& queue_;
  std::once_flag makes_sent_;
  Future sent_;
};

}  // namespace unisono::internal
