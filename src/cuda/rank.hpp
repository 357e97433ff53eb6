// KernelRank runs our kernels for one rank of a group. This header needs no CUDA headers, so other
// layers can include it.
#pragma once

#include <memory>

#include <unisono/cuda.hpp>

#include "core/steps.hpp"
#include "cuda/choice.hpp"

namespace unisono::internal {

// Thread-safe. The destructor waits for this rank's own calls, and for no other work on its device.
class KernelRank {
 public:
  KernelRank() = default;
  KernelRank(const KernelRank&) = delete;
  KernelRank& operator=(const KernelRank&) = delete;
  virtual ~KernelRank() = default;

  // Both take a checked call that satisfies KernelChoice::has_kernel(). run() enqueues the call,
  // and returns the algorithm of the kernel that it launched: `automatic` for a caller's kernel.
  virtual bool beats_nccl(const Call& call) const = 0;
  virtual Algorithm run(const Call& call, cuda::Stream stream) = 0;
  // See AllReducePlan::join().
  virtual void join(cuda::Stream stream) = 0;

  // A collective that allocates a symmetric array. Calls on that array can skip the staging.
  virtual std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) = 0;

  // Fails the group if the device has crashed. A background thread calls this every few
  // milliseconds.
  virtual void check_device() = 0;

  // Passes the kernels' faults to the control plane, and the control plane's failure and lost ranks
  // to the kernels. The background thread calls this too. Returns the group's failure, if any.
  virtual std::optional<Error> poll() = 0;
  // The cheap half of poll(): passes the kernels' faults to the control plane, and returns the
  // group's failure.
  virtual std::optional<Error> failure() = 0;
};

// Both functions below are collectives on `control`. No other thread may be making one meanwhile.

// Allocates nothing on any GPU. Throws `unsupported` if our kernels cannot run on the group's GPUs.
GpuTopology survey_gpus(Backend& control, const Options& options, bool needs_multicast);

// `control` must outlive the result. `preferred` is as in choice_for().
std::unique_ptr<KernelRank> start_kernel_rank(Backend& control, const Options& options,
                                              const cuda::PlanOptions& plan,
                                              Algorithm preferred = Algorithm::automatic);

}  // namespace unisono::internal
