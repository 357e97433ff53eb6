// Translates a Call into the arguments of one of our kernels.
#pragma once

#include <unisono/cuda.hpp>

#include "core/call.hpp"
#include "cuda/kernels/arguments.hpp"

namespace unisono::internal {

// A kernel's index in this list is the strategy byte of its signature.
inline constexpr std::array kKernels = {Algorithm::one_shot, Algorithm::two_shot,
                                        Algorithm::multimem, Algorithm::inlined,
                                        Algorithm::direct,   Algorithm::inlined_two_shot};

inline size_t index_of_kernel(Algorithm algorithm) {
  return std::ranges::find(kKernels, algorithm) - kKernels.begin();
}

// The type that a kernel computes on. A complex sum is that of its parts.
inline DType lane_type_of(const Call& call) {
  if (call.op == Op::prod) return call.dtype;
  return call.dtype == DType::c64    ? DType::f32
         : call.dtype == DType::c128 ? DType::f64
                                     : call.dtype;
}

// Where a buffer lies in symmetric memory.
struct SymmetricPlace {
  uint64_t array;  // the array's sequence number, which is the same on all ranks
  size_t offset;
  std::array<std::byte*, cuda::max_ranks> copies;  // the buffer's address in each rank's copy
};

// The buffers of a direct call that peers read or write. A buffer that no peer touches is nullopt.
struct SymmetricBuffers {
  std::optional<SymmetricPlace> in;
  std::optional<SymmetricPlace> out;
};

// Builds the Call of an all-reduce whose arguments have already been checked.
Call all_reduce_call(ConstBuffer in, Buffer out, Op op, Millis timeout);

// `group` supplies the ranks, workspaces, status and time-out. `symmetric` is used only by
// Algorithm::direct. The result's `packets` are null, for the caller to fill in.
cuda::kernels::Arguments kernel_arguments(const cuda::AllReduceArguments& group, const Call& call,
                                          Algorithm algorithm, unsigned blocks,
                                          const SymmetricBuffers& symmetric = {});

}  // namespace unisono::internal
