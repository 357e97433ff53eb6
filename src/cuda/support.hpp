// What our kernels support, their launch dimensions, and checks of their arguments. None of this
// needs CUDA.
#pragma once

#include <unisono/cuda.hpp>
#include <unisono/options.hpp>

namespace unisono::internal {

// Launch dimensions that give each thread one pack of each of `slices` equal slices, up to the
// limits on threads and blocks.
cuda::LaunchDimensions spread(size_t count, DType dtype, int slices, unsigned most_threads);

// On bad input, these functions throw `invalid_argument` or `unsupported`.
Algorithm algorithm_of(cuda::Strategy strategy);
void require_kernel(int ranks, DType dtype, Op op, cuda::Strategy strategy);
void check_stage_bytes(unsigned stage_bytes);
void check_dimensions(cuda::LaunchDimensions dimensions);
void check_options(const cuda::PlanOptions& options);
void check_arguments(cuda::Strategy strategy, const cuda::AllReduceArguments& arguments);

inline bool wants_multicast(const cuda::PlanOptions& options) {
  return options.multimem || options.strategy == cuda::Strategy::multimem;
}

}  // namespace unisono::internal
