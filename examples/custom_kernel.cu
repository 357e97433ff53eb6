// A kernel of your own, for PlanOptions::kernel: rank r gets the floats of rank r + 1. It runs as
// one block, and follows the protocol in docs/gpu-kernels.md with the public header alone.
//
//   nvcc -std=c++20 -arch=compute_80 -ptx -Iinclude custom_kernel.cu
#include <cuda/atomic>
#include <cuda/std/chrono>

#include <unisono/cuda_arguments.hpp>

namespace {

using unisono::cuda::AllReduceArguments;
using unisono::cuda::Fault;
using unisono::cuda::Workspace;

template <class T>
__device__ auto atomically(T& value) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(value);
}

__device__ float* stage(const AllReduceArguments& call, unsigned rank, uint64_t round) {
  return reinterpret_cast<float*>(call.workspaces[rank] + 1) +
         (round % 2 * call.stage_bytes / sizeof(float));
}

// Raises this rank's flag on all ranks, and waits for theirs. For one thread.
__device__ bool meet(const AllReduceArguments& call, uint64_t round) {
  using Clock = cuda::std::chrono::system_clock;
  Workspace& own = *call.workspaces[call.rank];
  for (unsigned peer = 0; peer < call.ranks; ++peer)
    atomically(call.workspaces[peer]->flags[0][round % 2][call.rank].round) = round;

  const auto deadline = Clock::now() + cuda::std::chrono::nanoseconds(call.timeout_ns);
  for (unsigned peer = 0; peer < call.ranks; ++peer) {
    const auto flag = atomically(own.flags[0][round % 2][peer].round);
    while (flag != round) {
      const bool is_aborted = atomically(call.status->abort) != 0 || atomically(own.failed) != 0;
      const bool is_gone = (atomically(call.status->gone) & (1U << peer)) != 0;
      if (!is_aborted && !is_gone && Clock::now() < deadline) continue;
      if (flag == round) break;  // a peer may raise its flag and then exit
      atomically(own.failed) = 1;
      if (is_aborted) return false;
      call.status->reports[0].ranks = 1U << peer;
      atomically(call.status->reports[0].fault) = is_gone ? Fault::peer_lost : Fault::timeout;
      return false;
    }
  }
  own.rounds[0] = round;
  return true;
}

}  // namespace

extern __shared__ float scratch[];  // NOLINT(modernize-avoid-c-arrays)

// The data passes through the end of 64 KiB of shared memory. That is more than a kernel gets
// unless CustomKernel::shared_bytes asks for it. The input must fit there, and in one stage.
extern "C" __global__ void custom_rotate(const __grid_constant__ AllReduceArguments call) {
  constexpr unsigned kLast = ((64 << 10) / sizeof(float)) - 1;
  Workspace& own = *call.workspaces[call.rank];
  const uint64_t round = own.rounds[0] + 1;
  if (__syncthreads_or(atomically(own.failed) != 0) != 0) return;

  float* theirs = stage(call, (call.rank + call.ranks - 1) % call.ranks, round);
  for (unsigned i = threadIdx.x; i < call.count; i += blockDim.x) {
    scratch[kLast - i] = static_cast<const float*>(call.in)[i];
    theirs[i] = scratch[kLast - i];
  }
  __syncthreads();  // the whole block's writes come before the flags
  if (__syncthreads_or(threadIdx.x == 0 && !meet(call, round)) != 0) return;

  const float* ours = stage(call, call.rank, round);
  for (unsigned i = threadIdx.x; i < call.count; i += blockDim.x)
    static_cast<float*>(call.out)[i] = ours[i];
}
