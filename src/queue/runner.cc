// Checking a call, and making its Plan.
#include "queue/runner.hpp"

#include "core/errors.hpp"

namespace unisono::internal {
namespace {

template <class List, class B>
std::span<const B> copy_list(const List& list, std::vector<B>& storage) {
  storage.clear();
  for (size_t i = 0; i < list.size(); ++i) storage.push_back(list[i]);
  return storage;
}

}  // namespace

void ListStorage::reserve(size_t ranks) {
  in_.reserve(ranks);
  out_.reserve(ranks);
}

void ListStorage::adopt(Call& call, const Lists& lists) {
  if (lists.in != nullptr) call.in.list = copy_list(*lists.in, in_);
  if (lists.out != nullptr) call.out.list = copy_list(*lists.out, out_);
}

Runner::Runner(Backend& backend, Millis default_timeout)
    : backend_(backend),
      default_timeout_(default_timeout),
      checker_(backend.rank(), backend.size()) {
  lists_.reserve(backend.size());
}

void Runner::check_and_run(Call& call, const Lists& lists, FunctionRef<void(const Call&)> run) {
  const std::optional<Error> refusal = caught([&] {
    if (call.refusal != nullptr) throw Error(*call.refusal);
    lists_.adopt(call, lists);
    checker_.check(call);
  });
  if (!refusal) [[likely]] {
    return run(call);
  }
  Call refused(call.collective);
  refused.timeout = call.timeout > Millis(0) ? call.timeout : default_timeout_;
  refused.refusal = &*refusal;
  run(refused);
}

void Runner::make_plan_and_run(Plan& plan, Collective collective, const ConstBuffer& in,
                               const Buffer& out, Op op, int root, Millis timeout) {
  Call call(collective, in, out, op, root);
  call.timeout = timeout;
  const std::shared_ptr<const CustomOp> custom = find_custom_op(op);
  call.custom = custom.get();
  check_and_run(call, {}, [&](const Call& checked) {
    if (checked.refusal != nullptr || custom) return backend_.run(checked);
    plan.adopt({collective, in, out, op, root}, checked, in.data(), out.data());
    backend_.prepare(plan);
    plan.run(plan, in.data(), out.data());
  });
}

}  // namespace unisono::internal
