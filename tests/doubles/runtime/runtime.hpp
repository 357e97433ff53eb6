// A stand-in for libcudart, on the simulated driver: as much as PyTorch and nccl-tests call.
#pragma once

#include "../simulator/driver.hpp"

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

namespace runtime {

inline thread_local cudaError_t last_error = cudaSuccess;

// The two sets of codes have the same numbers.
inline cudaError_t result_of(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

// As in the real runtime, a thread with no context gets that of device 0.
inline int enter() {
  if (simulator::current_context() == nullptr) cudaSetDevice(0);
  return simulator::current_context()->device;
}

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace runtime

#define DRIVER(call) (runtime::enter(), runtime::result_of(call))
