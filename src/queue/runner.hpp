// Checks a rank's collectives, and runs them on its backend. For whoever holds the Turn.
#pragma once

#include <array>
#include <vector>

#include "core/backend.hpp"
#include "core/checker.hpp"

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

class Runner {
 public:
  Runner(Backend& backend, Millis default_timeout);

  Backend& backend() const { return backend_; }
  // Its checks of transfers are for any thread.
  Checker& checker() { return checker_; }

  // Passes the checked call to `run`. If the check fails, the rank still takes part, with a call
  // that carries the cause.
  void check_and_run(Call& call, const Lists& lists, FunctionRef<void(const Call&)> run);
  void run(Call& call, const Lists& lists = {}) {
    check_and_run(call, lists, [&](const Call& checked) { backend_.run(checked); });
  }

  // Runs a collective without lists or a label, by a Plan once its shape has been seen.
  [[gnu::always_inline]] void run_by_plan(Collective collective, const ConstBuffer& in,
                                          const Buffer& out, Op op, int root, Millis timeout) {
    const CallShape shape(collective, in, out, op, root);
    Plan& plan = plans_[shape.hash() >> (64 - kPlanBits)];
    if (plan.shape != shape || !plan.suits(in.data(), out.data()) || timeout <= Millis(0))
        [[unlikely]] {
      return make_plan_and_run(plan, collective, in, out, op, root, timeout);
    }
    plan.call.timeout = timeout;
    plan.run(plan, in.data(), out.data());
  }

 private:
  void make_plan_and_run(Plan& plan, Collective collective, const ConstBuffer& in,
                         const Buffer& out, Op op, int root, Millis timeout);

  static constexpr int kPlanBits = 5;

  Backend& backend_;
  Millis default_timeout_;
  Checker checker_;
  ListStorage lists_;
  std::array<Plan, 1 << kPlanBits> plans_;  // a new shape replaces one of equal hash
};

}  // namespace unisono::internal
