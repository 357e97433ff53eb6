// What AllReducePlan needs of one rank's GPU. This header needs no CUDA headers, so other layers
// can include it.
#pragma once

#include <memory>

#include <unisono/cuda.hpp>

#include "core/steps.hpp"
#include "cuda/choice.hpp"

namespace unisono::internal {

// Thread-safe. The destructor waits for this rank's own calls, and for no other work on its device.
class PlanRank {
 public:
  PlanRank() = default;
  PlanRank(const PlanRank&) = delete;
  PlanRank& operator=(const PlanRank&) = delete;
  virtual ~PlanRank() = default;

  // Enqueues a checked all-reduce that the plan supports.
  virtual void run(const Call& call, cuda::Stream stream) = 0;
  // See AllReducePlan::join().
  virtual void join(cuda::Stream stream) = 0;
  // The group's failure, once the kernels' faults have been passed on. To ask the driver too costs
  // more, and finds a kernel that has crashed.
  virtual std::optional<Error> failure(bool asks_driver) = 0;
};

// Both functions below are collectives on `control`. No other thread may be making one meanwhile.

// Allocates nothing on any GPU. Throws `unsupported` if our kernels cannot run on the group's GPUs.
GpuTopology survey_gpus(Backend& control, const Options& options, bool needs_multicast);

// `control` must outlive the result.
std::unique_ptr<PlanRank> start_plan_rank(Backend& control, const Options& options,
                                          const cuda::PlanOptions& plan);

}  // namespace unisono::internal
