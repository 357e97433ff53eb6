// The process's table of the users' own reductions, each of which has a value of Op.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include <unisono/reduction.hpp>

namespace unisono::internal {

struct CustomOp {
  std::string name;
  size_t element_bytes;
  Reduction::Combine combine;
  std::optional<DType> dtype = {};
  uint64_t hash = 0;  // of the name and the size, for the ranks to compare
};

// The values start here, and are never reused.
inline constexpr int kFirstCustomOp = 1 << 16;
constexpr bool is_custom(Op op) { return static_cast<int>(op) >= kFirstCustomOp; }

// All three are thread-safe.
Op add_custom_op(CustomOp custom);
void remove_custom_op(Op op) noexcept;
// Null if there is none.
std::shared_ptr<const CustomOp> find_custom_op(Op op);

}  // namespace unisono::internal
