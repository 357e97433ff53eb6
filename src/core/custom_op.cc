// The table of custom ops, and the public class Reduction.
#include "core/custom_op.hpp"

#include <map>
#include <mutex>

#include <climits>

#include "core/call.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "core/token.hpp"

namespace unisono {
namespace internal {
namespace {

struct CustomOps {
  std::mutex mutex;
  std::map<Op, std::shared_ptr<const CustomOp>> by_op;
  int next = kFirstCustomOp;
};

// Never destroyed, so that a static Reduction may outlive it. A forked child keeps the table.
CustomOps& custom_ops() {
  static auto* const table = new CustomOps();
  return *table;
}

}  // namespace

Op add_custom_op(CustomOp custom) {
  if (trim(custom.name).empty()) reject("a reduction needs a name, for the ranks to compare");
  if (!custom.combine) reject("the reduction {} has no function", quote(custom.name, 80));
  if (custom.element_bytes == 0 || custom.element_bytes > Reduction::max_element_bytes) {
    reject("the reduction {} has elements of {} bytes, and they must have 1 to {}",
           quote(custom.name, 80), custom.element_bytes, Reduction::max_element_bytes);
  }
  custom.hash = scramble(hash_label(custom.name) + custom.element_bytes);
  const auto shared = std::make_shared<const CustomOp>(std::move(custom));
  CustomOps& table = custom_ops();
  const std::scoped_lock lock(table.mutex);
  if (table.next == INT_MAX) throw Error(Code::out_of_memory, "too many reductions have been made");
  return table.by_op.emplace(static_cast<Op>(table.next++), shared).first->first;
}

// The user's function is destroyed outside the lock.
void remove_custom_op(Op op) noexcept {
  if (!is_custom(op)) return;
  CustomOps& table = custom_ops();
  const auto removed = (std::scoped_lock(table.mutex), table.by_op.extract(op));
}

std::shared_ptr<const CustomOp> find_custom_op(Op op) {
  if (!is_custom(op)) return nullptr;
  CustomOps& table = custom_ops();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.by_op.find(op);
  return found != table.by_op.end() ? found->second : nullptr;
}

}  // namespace internal

Reduction::Reduction(std::string name, size_t element_bytes, Combine combine,
                     std::optional<DType> dtype)
    : op_(internal::add_custom_op({std::move(name), element_bytes, std::move(combine), dtype})) {}

Reduction::~Reduction() { internal::remove_custom_op(op_); }

}  // namespace unisono
