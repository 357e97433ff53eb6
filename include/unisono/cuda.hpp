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

namespace unisono::cuda::inline abi2 {

/// A cudaStream_t or a CUstream.
using Stream = void*;

/// The first two give the CPU's bits. Multimem reduces in the switch, in its own way.
enum class Strategy { one_shot, two_shot, multimem };

struct LaunchDimensions {
  unsigned blocks;   ///< 1 to max_blocks, the same on all ranks.
  unsigned threads;  ///< max_ranks to max_threads.
};

/// Whether there is a kernel for this. Any count will do.
UNISONO_API bool is_supported(int ranks, DType dtype, Op op, Strategy strategy) noexcept;

UNISONO_API LaunchDimensions launch_dimensions(std::size_t count, DType dtype, int ranks,
                                               Strategy strategy) noexcept;

/// The size of a workspace with its stages.
constexpr std::size_t workspace_bytes(std::size_t stage_bytes) noexcept {
  return sizeof(Workspace) + (stage_bytes * 2 * max_blocks);
}

/// Loads the kernels into the current context, once. run_all_reduce does so too, but loading can
/// wait for running kernels, so call this first if a device has several ranks or a capture is open.
UNISONO_API void load_kernels();

/// Enqueues this rank's kernel, in the current context. For those who manage workspaces themselves;
/// others use AllReducePlan. All blocks must be resident at once, and each takes a multiprocessor.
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
  unsigned shared_bytes = 0;  ///< Of dynamic shared memory.
};

/// The same on all ranks.
struct PlanOptions {
  /// If empty, each call takes the one that suits its size.
  std::optional<Strategy> strategy = {};

  /// Sets up multicast, and uses it for large calls that it supports. Strategy::multimem implies
  /// it.
  bool multimem = false;

  /// Runs on a stream of the plan's own, beside the caller's: see AllReducePlan::join.
  bool async = false;

  /// Runs in place of ours.
  std::optional<CustomKernel> kernel = {};

  /// As in AllReduceArguments. Longer messages take more rounds. While it has this default, our
  /// own kernels get 192 KiB.
  unsigned stage_bytes = 64 << 10;

  /// Launches also keep to what can be resident beside the clique's other ranks on the same GPU.
  /// Lower this to leave room for other kernels that wait for peers.
  unsigned max_blocks = cuda::max_blocks;

  /// If false, the plan supports nothing, so that a runtime which asks takes its other path.
  bool enabled = true;
};

/// What all-reduces among one clique need, for each of its devices in this process. Call prepare,
/// then initialize for each device, and then execute as often as you like. After prepare, it is
/// thread-safe.
///
/// A fault on any rank ends the kernels of all, and fails the clique. It then shows in health() and
/// the next execute, and outputs are unspecified.
class UNISONO_API AllReducePlan {
 public:
  /// Throws `invalid_argument` for bad options.
  explicit AllReducePlan(CliqueKey key, PlanOptions options = {});
  AllReducePlan(const AllReducePlan&) = delete;
  AllReducePlan& operator=(const AllReducePlan&) = delete;

  /// Waits for its own calls, and freeing may wait for the device. Graphs that captured its calls
  /// must not run afterwards.
  ~AllReducePlan();

  const CliqueKey& key() const noexcept;
  const PlanOptions& options() const noexcept;

  /// Whether there is a kernel for this, on a clique of this size.
  bool is_supported(DType dtype, Op op) const noexcept;

  /// Whether to give the plan such a call, and not NCCL: there is a kernel, the clique's GPUs can
  /// run it and reach each other, and it suits that size on their links. execute takes any size all
  /// the same. All ranks get one answer, and nothing is allocated on a GPU.
  ///
  /// It needs prepare. If the clique spans processes, the first call that has a kernel is a
  /// blocking collective on it: each process makes it, for all its devices at once, while none of
  /// them is in initialize.
  bool is_supported(std::size_t count, DType dtype, Op op);

  /// Requests the clique, and waits for nobody. Its options give the time-out.
  void prepare(CliqueCache& cliques) { prepare(cliques.acquire(key())); }

  /// The same, with a clique that you have made for key(). A second prepare has no effect. Its
  /// communicators must stay in it while the plan lives.
  void prepare(std::shared_ptr<Clique> clique);

  /// A blocking collective on the clique, so each device needs a thread. It allocates, exchanges
  /// addresses and loads kernels, once. If one rank fails, all throw its cause and may try again;
  /// that is `unsupported` if writes to a peer do not work, or there is no multicast for multimem.
  void initialize(DeviceId device);

  /// Enqueues an all-reduce of device memory, and allocates nothing. It can be captured in a graph.
  /// One device's calls must not overlap on the GPU, so use one stream, or events. Bad arguments
  /// fail the clique, since the peers' kernels would wait for this one.
  void execute(DeviceId device, ConstBuffer in, Buffer out, Op op, Stream stream);

  /// With PlanOptions::async, makes `stream` wait for the device's calls since the last join.
  /// Otherwise nothing.
  void join(DeviceId device, Stream stream);

  /// Why the clique has failed, if it has. After a stream has been synchronised, this covers it.
  Health health(DeviceId device) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace unisono::cuda::inline abi2
