// What CUDA source needs in order to compile for the host, and run on the simulator.
#pragma once

#include <cuda_fp16.h>
#include <vector_types.h>

#define SIMULATOR_API __attribute__((visibility("default")))

namespace simulator {

struct Thread {
  uint3 thread_index;
  uint3 block_index;
  uint3 block_size;
  uint3 grid_size;
};

SIMULATOR_API const Thread& current_thread();
SIMULATOR_API int block_barrier(int vote);
SIMULATOR_API void give_way();

// The place in each device's memory that a multicast address stands for. Returns how many.
SIMULATOR_API int resolve_multicast(const void* address, void** places);

}  // namespace simulator

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef __shared__
#define __shared__ thread_local
#undef __global__
#undef __launch_bounds__
#undef __grid_constant__
#undef __forceinline__
#define __global__ SIMULATOR_API
#define __launch_bounds__(threads, blocks)
#define __grid_constant__
#define __forceinline__ inline
#define threadIdx (::simulator::current_thread().thread_index)
#define blockIdx (::simulator::current_thread().block_index)
#define blockDim (::simulator::current_thread().block_size)
#define gridDim (::simulator::current_thread().grid_size)

inline int __syncthreads_or(int vote) { return simulator::block_barrier(vote); }
inline void __syncthreads() { simulator::block_barrier(0); }
inline void __nanosleep(unsigned /*nanoseconds*/) { simulator::give_way(); }
// NOLINTEND(bugprone-reserved-identifier)
