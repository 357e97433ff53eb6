// Which kernel runs a call, and whether NCCL should instead. These are pure functions of what all
// ranks agree on.
#pragma once

#include <unisono/cuda.hpp>

#include "core/call.hpp"

namespace unisono::internal {

struct GpuTopology {
  bool nvlink;  // between each two GPUs of the group. Otherwise some pair has only PCIe
  unsigned multiprocessors;  // the fewest that a rank has to itself
};

struct KernelChoice {
  // Whether any of our kernels runs the call.
  static bool has_kernel(int ranks, const Call& call);

  // For a call that has a kernel. `symmetric` is whether it can skip the staging.
  Algorithm choose(const Call& call, bool symmetric) const;
  bool beats_nccl(const Call& call, bool symmetric) const;
  cuda::LaunchDimensions dimensions(const Call& call, Algorithm algorithm) const;

  int ranks;
  bool nvlink;
  unsigned blocks;  // the most that can be resident, and that the caller allows
  unsigned stage_bytes;
  bool multimem;
  Algorithm preferred;  // for every call that it can run
};

// With Algorithm::automatic, the plan's strategy is the preferred algorithm.
KernelChoice choice_for(int ranks, GpuTopology topology, const cuda::PlanOptions& plan,
                        Algorithm preferred = Algorithm::automatic);

}  // namespace unisono::internal
