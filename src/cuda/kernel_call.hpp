// From a call to the arguments of one of our kernels.
#pragma once

#include <span>

#include <unisono/cuda.hpp>

#include "core/call.hpp"
#include "cuda/kernels/arguments.hpp"

namespace unisono::internal {

// A kernel's place here is the strategy byte of its signature.
inline constexpr std::array kKernels = {Algorithm::one_shot, Algorithm::two_shot,
                                        Algorithm::multimem, Algorithm::inlined, Algorithm::direct};

inline size_t index_of_kernel(Algorithm algorithm) {
  return std::ranges::find(kKernels, algorithm) - kKernels.begin();
}

// Where a buffer lies in symmetric memory.
struct SymmetricPlace {
  uint64_t array;  // the same number on all ranks
  size_t offset;
  std::array<std::byte*, cuda::max_ranks> copies;  // of the buffer, by rank
};

// Those buffers of a direct call that peers read or write.
struct SymmetricBuffers {
  std::optional<SymmetricPlace> in;
  std::optional<SymmetricPlace> out;
};

// A checked all-reduce.
Call all_reduce_call(ConstBuffer in, Buffer out, Op op, Millis timeout);

// `group` has its ranks, workspaces, status and time-out. `symmetric` is for Algorithm::direct.
// The result has no packet areas.
cuda::kernels::Arguments kernel_arguments(const cuda::AllReduceArguments& group, const Call& call,
                                          Algorithm algorithm, unsigned blocks,
                                          const SymmetricBuffers& symmetric = {});

}  // namespace unisono::internal
