// All-reduce among the GPUs of one host. The CUDA driver is loaded at first use; without it, or in
// a build without nvcc, whatever needs it throws `unsupported` and says what is missing.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include <unisono/buffer.hpp>
#include <unisono/clique_cache.hpp>
#include <unisono/cuda_arguments.hpp>
#include <unisono/export.h>

namespace unisono::cuda::inline abi3 {

/// A cudaStream_t or a CUstream.
using Stream = void*;

/// one_shot and two_shot give the same bits as the CPU. multimem reduces in the NVLink switch, so
/// its bits may differ.
enum class Strategy { one_shot, two_shot, multimem };

struct LaunchDimensions {
  unsigned blocks;   ///< 1 to max_blocks, the same on all ranks.
  unsigned threads;  ///< max_ranks to max_threads.
};

/// Whether there is a kernel for this combination. A kernel takes any element count.
UNISONO_API bool is_supported(int ranks, DType dtype, Op op, Strategy strategy) noexcept;

UNISONO_API LaunchDimensions launch_dimensions(std::size_t count, DType dtype, int ranks,
                                               Strategy strategy) noexcept;

/// The bytes of one rank's Workspace and of the staging buffers (stages) that follow it.
constexpr std::size_t workspace_bytes(std::size_t stage_bytes) noexcept {
  return sizeof(Workspace) + (stage_bytes * 2 * max_blocks);
}

/// Loads the kernels into the current context, once. run_all_reduce loads them too, but loading can
/// wait for running kernels. So call this first if a device has several ranks, or if run_all_reduce
/// will be called during a stream capture.
UNISONO_API void load_kernels();

/// Enqueues this rank's kernel, in the current context. This is for callers that manage workspaces
/// themselves; others use AllReducePlan. All blocks must be resident at once, and each takes a
/// multiprocessor. Launches on one workspace must not overlap: find_fault reports it if they do.
/// Throws `invalid_argument`, `unsupported` or `system`. Thread-safe.
UNISONO_API void run_all_reduce(Stream stream, LaunchDimensions dimensions, Strategy strategy,
                                const AllReduceArguments& arguments);

/// The error that a kernel of a group of `ranks` has reported, if any. Kernels may be running.
UNISONO_API std::optional<Error> find_fault(const Status& status, int ranks);

/// A kernel of your own, whose one parameter is an AllReduceArguments.
struct CustomKernel {
  std::string ptx;
  std::string name;
  LaunchDimensions dimensions = {max_blocks, max_threads};
  unsigned shared_bytes = 0;  ///< Bytes of dynamic shared memory.
};

/// The settings of an AllReducePlan. They must be the same on all ranks.
struct PlanOptions {
  /// If empty, each call takes the strategy that suits its size.
  std::optional<Strategy> strategy = {};

  /// Sets up multicast, and uses it for the large calls that it supports. Strategy::multimem
  /// implies this option.
  bool multimem = false;

  /// Runs on a stream of the plan's own, beside the caller's: see AllReducePlan::join.
  bool async = false;

  /// A kernel to run in place of the library's.
  std::optional<CustomKernel> kernel = {};

  /// As in AllReduceArguments. Longer messages take more rounds. 0 lets the library choose.
  unsigned stage_bytes = 0;

  /// The most blocks in a launch. A launch is also limited to what can be resident beside the
  /// clique's other ranks on the same GPU. Lower this to leave room for other kernels that wait for
  /// peers.
  unsigned max_blocks = cuda::max_blocks;

  /// If false, is_supported and suits return false, so that a runtime which asks uses its fallback.
  bool enabled = true;
};

/// Holds the resources for all-reduces in one clique, for each of the clique's devices in this
/// process. Call prepare, then initialize for each device, and then execute as often as you like.
/// After prepare, the plan is thread-safe.
///
/// A fault on any rank ends the kernels of all ranks, and fails the clique. health() and the next
/// execute then report the fault, and outputs are unspecified.
class UNISONO_API AllReducePlan {
 public:
  /// Throws `invalid_argument` for bad options.
  explicit AllReducePlan(CliqueKey key, PlanOptions options = {});
  AllReducePlan(const AllReducePlan&) = delete;
  AllReducePlan& operator=(const AllReducePlan&) = delete;

  /// Waits for the plan's calls, and may wait for the device as it frees memory. Graphs that
  /// captured the plan's calls must not run afterwards.
  ~AllReducePlan();

  const CliqueKey& key() const noexcept;
  const PlanOptions& options() const noexcept;

  /// Whether there is a kernel for `dtype` and `op`, on a clique of this size.
  bool is_supported(DType dtype, Op op) const noexcept;

  /// Whether the `cuda` backend would give such a call to its kernels rather than to NCCL. That
  /// depends on the clique's GPUs and their links, and on its Options::vendor_above.
  /// execute accepts any size regardless. All ranks get the same answer, and nothing is allocated
  /// on a GPU.
  ///
  /// Call prepare first. If the clique spans processes, the first query for which there is a kernel
  /// is a blocking collective on the clique. Each process makes that query once for all its
  /// devices, while none of them is in initialize.
  bool suits(std::size_t count, DType dtype, Op op);

  /// Acquires the clique from `cliques`, and waits for no rank. The clique's options give the
  /// time-out.
  void prepare(CliqueCache& cliques) { prepare(cliques.acquire(key())); }

  /// Prepares with a clique that you have made for key(). A second prepare has no effect. The
  /// communicators must stay in the clique while the plan lives.
  void prepare(std::shared_ptr<Clique> clique);

  /// Allocates, exchanges addresses and loads kernels, once. This is a blocking collective on the
  /// clique, so each device needs its own thread. If one rank fails, all throw its cause and may
  /// try again. The error is `unsupported` if writes to a peer do not work, or if multimem is asked
  /// for and there is no multicast.
  void initialize(DeviceId device);

  /// Enqueues an all-reduce of device memory, and allocates nothing. The call can be captured in a
  /// graph. One device's calls and replays run in the order issued, whatever their streams. Bad
  /// arguments fail the clique, since the peers' kernels would otherwise wait for this rank's.
  void execute(DeviceId device, ConstBuffer in, Buffer out, Op op, Stream stream);

  /// With PlanOptions::async, makes `stream` wait for the device's calls since the last join.
  /// Without that option, does nothing.
  void join(DeviceId device, Stream stream);

  /// Why the clique has failed, if it has. Once a stream has been synchronised, the result covers
  /// the calls on that stream.
  Health health(DeviceId device) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace unisono::cuda::inline abi3
