// One rank's workspace, and the launches of its kernels.
#pragma once

#include "cuda/choice.hpp"
#include "cuda/driver/launch.hpp"
#include "cuda/driver/symmetric_arrays.hpp"

namespace unisono::internal {

// It keeps no order among its calls, and has no thread. Thread-safe.
class KernelRank {
 public:
  // A collective on `control`, which must outlive the rank. `preferred` is as in choice_for().
  KernelRank(Backend& control, const Options& options, cuda::PlanOptions plan,
             Algorithm preferred = Algorithm::automatic);
  KernelRank(const KernelRank&) = delete;
  KernelRank& operator=(const KernelRank&) = delete;
  // Its kernels must have ended, but for those of graphs that share memory().
  ~KernelRank();

  const Device& device() const { return device_; }
  // Everything that a running kernel uses.
  std::shared_ptr<void> memory() const { return memory_; }

  // Both take a checked call that satisfies KernelChoice::has_kernel(). launch() needs the device's
  // context, and returns the algorithm of its kernel: `automatic` for a caller's.
  bool beats_nccl(const Call& call) const {
    return choice_.beats_nccl(call, arrays_.find(call).has_value());
  }
  Algorithm launch(const Call& call, CUstream stream) const;

  // A collective that allocates a symmetric array. Calls on that array can skip the staging.
  std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) {
    return arrays_.allocate(steps, device_, bytes);
  }

  // Fails the group if the device has crashed.
  void check_device();

  // These three never call the driver. The first passes the kernels' faults to the control plane.
  void report_faults();
  // Tells the kernels which ranks will never come.
  void note_gone(std::span<const int> ranks);
  // Ends every wait of the kernels.
  void abort();

 private:
  struct Memory;
  struct MappedPage;

  void require_same_plan(const Steps& steps) const;
  void open(int ordinal, GpuTopology topology);
  void probe(Millis timeout);
  cuda::AllReduceArguments group_for(const Call& call) const;
  void launch_as(Algorithm algorithm, const Call& call, CUstream stream,
                 const SymmetricBuffers& symmetric) const;
  void launch_custom(const Call& call, CUstream stream) const;

  Backend& control_;
  cuda::PlanOptions plan_;
  KernelChoice choice_{};
  Device device_{};
  std::shared_ptr<Memory> memory_;
  MappedPage* page_ = nullptr;
  KernelTable kernels_{};
  CUfunction custom_ = nullptr;
  CUstream idle_stream_ = nullptr;
  bool holds_ = false;  // see kernels::Arguments::release
  cuda::AllReduceArguments group_;
  std::array<cuda::kernels::PacketArea*, cuda::max_ranks> packets_{};
  SymmetricArrays arrays_;
};

}  // namespace unisono::internal
