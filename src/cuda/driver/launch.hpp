#pragma once

#include <unisono/cuda.hpp>

#include "cuda/driver/driver.hpp"

namespace unisono::internal {

void launch_kernel(CUfunction kernel, cuda::LaunchDimensions dimensions, unsigned shared_bytes,
                   cuda::Stream stream, cuda::AllReduceArguments arguments);

// Compiles it for the current context.
CUfunction load_custom_kernel(const cuda::CustomKernel& kernel, Resources& owner);

}  // namespace unisono::internal
