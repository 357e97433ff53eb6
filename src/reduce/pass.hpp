// A pass: one sweep of a SIMD kernel over a few arrays. reduce.cc builds its tree from passes.
#pragma once

#include <cstddef>

#include "reduce/reduce.hpp"

namespace unisono::internal {

// Computes out = ((in[0] op in[1]) op (in[2] op in[3])) / divisor. Absent inputs are left out. A
// kernel does not flush its streaming stores.
struct Pass {
  static constexpr size_t kMaxInputs = 4;
  // A sum of floats takes more, in the same tree. Memory is fastest if all are read side by side.
  static constexpr size_t kMaxSummands = 16;
  static constexpr size_t kMaxOutputs = 2;

  std::span<const std::byte* const> in;
  std::span<const Destination> out;
  size_t count;
  size_t divisor = 1;
};

using Kernel = void (*)(const Pass&);

// `in` and `out` must be equal, or else one is f32 and the other a narrower float. For `avg`,
// returns the kernel of `sum`, which divides by Pass::divisor.
Kernel find_kernel(DType in, DType out, Op op);

}  // namespace unisono::internal
