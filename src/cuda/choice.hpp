// Chooses the kernel for a call, and whether NCCL should run the call instead. The choice depends
// only on values that all ranks share, so all ranks choose alike.
#pragma once

#include <unisono/cuda.hpp>

#include "core/call.hpp"

namespace unisono::internal {

struct GpuTopology {
  bool nvlink;  // whether NVLink joins every pair of GPUs; if not, some pair has only PCIe
  unsigned multiprocessors;  // the smallest share of a GPU's multiprocessors that any rank has
};

struct KernelChoice {
  // Whether any of our kernels runs the call.
  static bool has_kernel(int ranks, const Call& call);

  // The call must satisfy has_kernel(). `symmetric` says that its buffers are in symmetric memory,
  // so that the direct kernel can run it without staging.
  Algorithm choose(const Call& call, bool symmetric) const;
  bool beats_nccl(const Call& call, bool symmetric) const;
  cuda::LaunchDimensions dimensions(const Call& call, Algorithm algorithm) const;

  int ranks;
  bool nvlink;
  unsigned blocks;  // the most that can be resident, and that the caller allows
  unsigned stage_bytes;
  bool multimem;
  size_t vendor_above;  // as in Options
  Algorithm preferred;  // overrides the automatic choice for every call that it can run
};

// If the plan names a strategy, that takes the place of `preferred`.
KernelChoice choice_for(int ranks, GpuTopology topology, const cuda::PlanOptions& plan,
                        size_t vendor_above, Algorithm preferred = Algorithm::automatic);

}  // namespace unisono::internal
