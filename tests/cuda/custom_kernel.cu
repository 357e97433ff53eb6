// A caller's kernel, for one block: rank r gets the input of rank r + 1, by way of 64 KiB of shared
// memory. That is more than a kernel gets without asking.
#include "cuda/kernels/crew.cuh"

extern __shared__ uint4 custom_scratch[];  // NOLINT(modernize-avoid-c-arrays)

extern "C" __global__ void custom_rotate(
    const __grid_constant__ unisono::cuda::AllReduceArguments call) {
  using namespace unisono::cuda::kernels;
  Crew crew(call, 0);
  const Buffers buffers(call, sizeof(float));
  Pack* theirs = crew.stage((call.rank + call.ranks - 1) % call.ranks);
  const Pack* ours = crew.stage(call.rank);
  for (unsigned i = threadIdx.x; i < buffers.packs(); i += blockDim.x) {
    custom_scratch[4095 - i] = buffers.load(i);
    theirs[i] = custom_scratch[4095 - i];
  }
  if (!crew.meet()) return;
  for (unsigned i = threadIdx.x; i < buffers.packs(); i += blockDim.x) buffers.store(i, ours[i]);
}
