// Loading and launching kernels through the CUDA driver.
#pragma once

#include <unisono/cuda.hpp>

#include "cuda/driver/driver.hpp"
#include "cuda/kernel_call.hpp"

namespace unisono::internal {

// Our kernels in the current CUDA context, in the order of kKernels. The first call in each context
// loads them.
using KernelTable = std::array<CUfunction, kKernels.size()>;
const KernelTable& load_kernel_table();

// JIT-compiles a caller's PTX in the current CUDA context. Throws `unsupported` unless all the
// kernel's blocks can be resident at once on `multiprocessors` multiprocessors.
CUfunction load_custom_kernel(const cuda::CustomKernel& kernel, unsigned multiprocessors,
                              Resources& owner);

void launch_kernel(CUfunction kernel, cuda::LaunchDimensions dimensions, unsigned shared_bytes,
                   cuda::Stream stream, const void* argument);

}  // namespace unisono::internal
