// One rank's part in the kernels of a group. This is all that other layers see of CUDA.
#pragma once

#include <memory>

#include <unisono/cuda.hpp>

#include "base/backend.hpp"

namespace unisono::internal {

// Thread-safe. Destroying it waits for the work on its device.
class KernelRank {
 public:
  KernelRank() = default;
  KernelRank(const KernelRank&) = delete;
  KernelRank& operator=(const KernelRank&) = delete;
  virtual ~KernelRank() = default;

  // These are as in AllReducePlan. The buffers have been checked.
  virtual void all_reduce(ConstBuffer in, Buffer out, Op op, When when) = 0;
  virtual void join(cuda::Stream stream) = 0;

  // Fails the group if the device has crashed. The thread below does this too.
  virtual void check_device() = 0;

  // Passes the kernels' faults to the control plane, and its news to the kernels. A thread does so
  // every few milliseconds. Returns the group's failure, if any.
  virtual std::optional<Error> poll() = 0;
  // The first half of that, which is cheap.
  virtual std::optional<Error> failure() = 0;
};

// A collective on `control`, which must outlive the result, and whose turn the caller holds.
std::unique_ptr<KernelRank> start_kernel_rank(Backend& control, const Options& options,
                                              const cuda::PlanOptions& plan);

}  // namespace unisono::internal
