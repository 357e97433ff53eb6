// One sweep of a SIMD kernel over a few arrays. The tree in reduce.cc is built from these.
#pragma once

#include <array>
#include <cstddef>

#include "reduce/reduce.hpp"

namespace unisono::internal {

// out = ((in[0] op in[1]) op (in[2] op in[3])) / divisor, less the inputs that are absent.
struct Pass {
  static constexpr size_t kMaxInputs = 4;
  static constexpr size_t kMaxOutputs = 2;

  std::span<const std::byte* const> in;
  std::span<const Destination> out;
  size_t count;
  size_t divisor = 1;
};

using Kernel = void (*)(const Pass&);

// The two dtypes are equal, or one is a narrow float and the other f32. For `avg` it gives the
// kernel of `sum`, which divides.
Kernel find_kernel(DType in, DType out, Op op);

}  // namespace unisono::internal
