// The implementation behind a Communicator: its backend, the order of its calls, and the threads
// that run its async calls.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include <unisono/communicator.hpp>

#include "api/future_state.hpp"
#include "api/turns.hpp"
#include "core/backend.hpp"
#include "core/checker.hpp"
#include "core/errors.hpp"
#include "core/naming.hpp"
#include "os/serial_thread.hpp"

namespace unisono::internal {

// The per-rank buffer lists of an uneven collective, as the user passed them.
struct Lists {
  const ConstBufferList* in = nullptr;
  const BufferList* out = nullptr;
};

// Owns a copy of a call's Lists, for the Call to point into.
class ListStorage {
 public:
  void reserve(size_t ranks);
  void adopt(Call& call, const Lists& lists);

 private:
  std::vector<ConstBuffer> in_;
  std::vector<Buffer> out_;
};

// Thread-safe.
class Engine {
 public:
  Engine(std::unique_ptr<Backend> backend, const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  const ForkGuard& guard() const { return guard_; }
  const Options& options() const { return options_; }
  Backend& backend() const { return *backend_; }

  Future submit(Call& call, const Executor& executor, const Lists& lists = {});

  // Runs a blocking collective without lists or a label, by a Plan once its shape has been seen.
  [[gnu::always_inline]] void run_by_plan(Collective collective, const ConstBuffer& in,
                                          const Buffer& out, Op op, int root, Millis timeout) {
    const Turn turn(turns_, turns_.take_ticket(), [this] { context_->poll_interrupt(); });
    const CallShape shape(collective, in, out, op, root);
    Plan& plan = plans_[shape.hash() >> (64 - kPlanBits)];
    if (plan.shape != shape || !plan.suits(in.data(), out.data()) || timeout <= Millis(0))
        [[unlikely]] {
      return make_plan_and_run(plan, collective, in, out, op, root, timeout);
    }
    plan.call.timeout = timeout;
    plan.run(*backend_, plan, in.data(), out.data());
  }

  // Submits a collective whose arguments are too malformed to build a Call from. The rank still
  // takes part, so that all ranks get the error `why`.
  Future refuse(Collective collective, const std::string& why, const Executor& executor = {});

  // With `reports_source`, `transfers` must be a single receive, and the Future reports its sender.
  Future submit(std::span<const Transfer> transfers, const Executor& executor,
                bool reports_source = false);

  SymmetricBuffer allocate(size_t count, DType dtype, bool on_device);

  When when(const Executor& executor) const;
  // Throws unless `executor` suits the backend's symmetric memory.
  OneSided& one_sided(std::string_view call, const Executor& executor) const;

  // Runs `body` in the order of collectives: after all that were issued before it, and before any
  // later one.
  template <class Body>
  auto in_turn(const Body& body) {
    return with_ticket(turns_.take_ticket(), body);
  }

  // Validates a point-to-point or one-sided call by running `body` with the Checker. An error is
  // thrown on this rank only, since no other rank is involved yet.
  template <class Body>
  void check(std::string_view call, const Body& body) {
    if (const auto cause = caught([&] { body(checker_); }))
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
  template <class Body>
  auto with_ticket(uint64_t ticket, const Body& body) {
    const Turn turn(turns_, ticket, [&] { context_->poll_interrupt(); });
    return body();
  }

  template <class Prepare, class Run>
  void check_and_run(Call& call, const Prepare& prepare, const Run& run);
  Future submit_on_stream(Call& call, const Executor& executor, const Lists& lists);
  Future submit_on_stream(std::span<const Transfer> transfers, const Executor& executor,
                          int source);
  Future enqueue(std::string_view name, const Executor& executor, int source,
                 FunctionRef<void(Streams*, Streams::Done)> body);

  Future submit_async(const Call& call, const Lists& lists, std::shared_ptr<const CustomOp> custom);
  Future submit_async(std::span<const Transfer> transfers, const Executor& executor,
                      bool reports_source);
  void post(std::span<const Transfer> transfers, const Executor& executor, int* source,
            Completion& completion);
  void check_transfers(std::span<const Transfer> transfers, const Executor& executor);
  void wait_for_calls();
  void make_plan_and_run(Plan& plan, Collective collective, const ConstBuffer& in,
                         const Buffer& out, Op op, int root, Millis timeout);

  static constexpr int kPlanBits = 5;

  ForkGuard guard_;
  std::vector<int> parent_ranks_;
  std::atomic<bool> has_shrunk_{false};
  std::unique_ptr<Backend> backend_;
  Options options_;
  Checker checker_;
  Turns turns_;
  ListStorage lists_;                       // used by the blocking call that holds the Turn
  std::array<Plan, 1 << kPlanBits> plans_;  // likewise; a new shape replaces one of equal hash
  std::shared_ptr<FutureContext> context_;
  std::atomic<Streams*> used_streams_{nullptr};
  std::mutex async_mutex_;
  std::atomic<size_t> async_batches_{0};
  std::once_flag watches_exit_;
  SerialThread collectives_{"unisono-calls"};
  SerialThread transfers_{"unisono-mail"};
};

}  // namespace unisono::internal
