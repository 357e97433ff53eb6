// What the kernels can do, and how to launch them. None of this needs CUDA.
#pragma once

#include <unisono/cuda.hpp>
#include <unisono/options.hpp>

namespace unisono::internal {

// One pack of each of `slices` for each thread, as far as the blocks go.
cuda::LaunchDimensions spread(size_t count, DType dtype, int slices, unsigned most_threads);

// All of these throw `invalid_argument` or `unsupported`.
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
