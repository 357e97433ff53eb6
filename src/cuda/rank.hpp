// One rank's part in the kernels of a group. This is all that other layers see of CUDA.
#pragma once

#include <memory>

#include <unisono/cuda.hpp>

#include "core/steps.hpp"
#include "cuda/choice.hpp"

namespace unisono::internal {

// Thread-safe. Destroying it waits for its own calls, and for no other work on its device.
class KernelRank {
 public:
  KernelRank() = default;
  KernelRank(const KernelRank&) = delete;
  KernelRank& operator=(const KernelRank&) = delete;
  virtual ~KernelRank() = default;

  // For a checked call that has a kernel. run() enqueues it, and returns what it chose.
  virtual bool beats_nccl(const Call& call) const = 0;
  virtual Algorithm run(const Call& call, cuda::Stream stream) = 0;
  // As in AllReducePlan.
  virtual void join(cuda::Stream stream) = 0;

  // A collective. Calls on the result skip the staging.
  virtual std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) = 0;

  // Fails the group if the device has crashed. The thread below does this too.
  virtual void check_device() = 0;

  // Passes the kernels' faults to the control plane, and its news to the kernels. A thread does so
  // every few milliseconds. Returns the group's failure, if any.
  virtual std::optional<Error> poll() = 0;
  // The first half of that, which is cheap.
  virtual std::optional<Error> failure() = 0;
};

// These are collectives on `control`, whose turn the caller holds.

// Allocates nothing on any GPU. Throws `unsupported` if our kernels cannot run on them.
GpuTopology survey_gpus(Backend& control, const Options& options, bool needs_multicast);

// `control` must outlive the result. `preferred` is as in choice_for().
std::unique_ptr<KernelRank> start_kernel_rank(Backend& control, const Options& options,
                                              const cuda::PlanOptions& plan,
                                              Algorithm preferred = Algorithm::automatic);

}  // namespace unisono::internal
