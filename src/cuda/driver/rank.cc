// Implements KernelRank: sets up one rank's workspace, launches its kernels and reports their
// faults.
#include "cuda/rank.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "cuda/driver/launch.hpp"
#include "cuda/driver/multicast.hpp"
#include "cuda/driver/peer_memory.hpp"
#include "cuda/driver/symmetric_arrays.hpp"
#include "cuda/support.hpp"
#include "os/task.hpp"
#include "os/ticker.hpp"

namespace unisono::internal {

// Host memory that kernels read and write. With unified addressing, the host and the GPU use the
// same address for it.
struct MappedPage {
  cuda::Status status;
  alignas(16) std::array<int32_t, 4> probe;
};

// Everything that a running kernel uses. A graph that has captured a kernel shares ownership of
// this, because the library cannot tell when the graph's replays end.
struct KernelMemory {
  explicit KernelMemory(const Device& device) : resources(device) {}

  Resources resources;
  std::optional<PeerMemory> workspaces;
  std::optional<Multicast> multicast;
};

class GpuRank final : public KernelRank {
 public:
  GpuRank(Backend& control, const Options& options, cuda::PlanOptions plan, Algorithm preferred)
      : control_(control), plan_(std::move(plan)) {
    const Steps steps(control, options.timeout);
    require_same_plan(steps);
    const GpuTopology topology = survey_gpus(control, options, wants_multicast(plan_));
    choice_ = choice_for(control.size(), topology, plan_, preferred);
    steps.together([&] { open(options.device, topology); });

    const ScopedCudaContext in_context(device_);
    const size_t public_bytes = cuda::workspace_bytes(choice_.stage_bytes);
    const PeerMemory& workspaces = memory_->workspaces.emplace(
        steps, device_, public_bytes + sizeof(cuda::kernels::PacketArea));
    if (choice_.multimem) {
      memory_->multicast.emplace(steps, device_, public_bytes - sizeof(cuda::Workspace));
      group_.bound_stages = memory_->multicast->own();
      group_.multicast_stages = memory_->multicast->all();
    }
    group_.rank = control.rank();
    group_.ranks = control.size();
    group_.stage_bytes = choice_.stage_bytes;
    group_.status = &page_->status;
    for (int rank = 0; rank < control.size(); ++rank) {
      group_.workspaces[rank] = reinterpret_cast<cuda::Workspace*>(workspaces.of(rank));
      packets_[rank] =
          reinterpret_cast<cuda::kernels::PacketArea*>(workspaces.of(rank) + public_bytes);
    }

    constexpr Millis kLongestProbe{10'000};
    constexpr Millis kPollEvery{5};
    // The probe gets at most half the time-out, so that a rank whose probe fails can report that
    // before the other ranks time out on it.
    steps.together([&] { probe(std::clamp(options.timeout / 2, Millis(1), kLongestProbe)); });
    steps.together([&] {
      fault_poller_.emplace("unisono-faults", kPollEvery, [this] {
        check_device();
        poll();
      });
    });
  }

  // Waits for this rank's last call. The fault poller still runs meanwhile, so it ends a kernel
  // that waits for a lost peer. Synchronising the whole CUDA context instead would invalidate any
  // capture that is open in it.
  ~GpuRank() override {
    caught([&] {
      const ScopedCudaContext in_context(device_);
      UNISONO_CUDA(cuEventSynchronize, last_call_);
    });
    caught([&] {
      if (poll() && memory_->multicast) memory_->multicast->leak();
    });
  }

  bool beats_nccl(const Call& call) const override {
    return choice_.beats_nccl(call, arrays_.find(call).has_value());
  }

  Algorithm run(const Call& call, cuda::Stream caller_stream) override {
    const ScopedCudaContext in_context(device_);
    const std::scoped_lock lock(launch_mutex_);
    auto* stream = static_cast<CUstream>(caller_stream);
    const bool captured = share_memory_with_capture(stream);
    if (plan_.async) {
      UNISONO_CUDA(cuEventRecord, started_, stream);
      UNISONO_CUDA(cuStreamWaitEvent, stream = stream_, started_, 0);
    }
    const Algorithm launched =
        plan_.kernel ? launch_custom(call, stream) : launch_best(call, stream);
    if (!captured) UNISONO_CUDA(cuEventRecord, last_call_, stream);
    if (plan_.async) {
      UNISONO_CUDA(cuEventRecord, ended_, stream);
      unjoined_ = true;
    }
    return launched;
  }

  std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) override {
    return arrays_.allocate(steps, device_, bytes);
  }

  void join(cuda::Stream stream) override {
    // Wait only once for each call: an event that was recorded outside a capture cannot be awaited
    // inside one, nor the reverse.
    const std::scoped_lock lock(launch_mutex_);
    if (!std::exchange(unjoined_, false)) return;
    const ScopedCudaContext in_context(device_);
    UNISONO_CUDA(cuStreamWaitEvent, static_cast<CUstream>(stream), ended_, 0);
  }

  // A kernel that crashes reports nothing, but from then on every driver call in its context fails.
  void check_device() override {
    const auto cause = caught([&] {
      const ScopedCudaContext in_context(device_);
      check_cuda(driver().cuStreamQuery(idle_stream_), "its GPU has failed: cuStreamQuery");
    });
    if (cause) control_.health().fail(blame("a collective on the GPU", control_.rank(), *cause));
  }

  std::optional<Error> failure() override {
    if (const auto fault = cuda::find_fault(page_->status, control_.size()))
      control_.health().fail(*fault);
    return control_.health().failure();
  }

  std::optional<Error> poll() override {
    cuda::Status& status = page_->status;
    failure();
    const GroupStatus group = control_.health().status();
    if (group.failure) std::atomic_ref(status.abort) = 1;
    for (const int rank : group.gone) std::atomic_ref(status.gone) |= 1U << rank;
    return group.failure;
  }

 private:
  void require_same_plan(const Steps& steps) const {
    steps.require_equal(plan_.stage_bytes,
                        [](uint64_t bytes) { return fmt::format("passed stage_bytes {}", bytes); });
    steps.require_equal(plan_.kernel ? 1 : 0, [](uint64_t custom) {
      return custom != 0 ? "passed a kernel of its own" : "passed no kernel of its own";
    });
    steps.require_equal(wants_multicast(plan_) ? 1 : 0, [](uint64_t wanted) {
      return wanted != 0 ? "asked for multimem" : "did not ask for multimem";
    });
  }

  void open(int ordinal, GpuTopology topology) {
    device_ = Device::open(ordinal);
    const ScopedCudaContext in_context(device_);
    memory_ = std::make_shared<KernelMemory>(device_);
    Resources& owner = memory_->resources;
    kernels_ = load_kernel_table();
    if (plan_.kernel) custom_ = load_custom_kernel(*plan_.kernel, topology.multiprocessors, owner);

    void* page = nullptr;
    UNISONO_CUDA(cuMemHostAlloc, &page, sizeof(MappedPage),
                 CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
    owner.release_with(driver().cuMemFreeHost, page);
    page_ = new (page) MappedPage();

    stream_ = create_stream(owner);
    idle_stream_ = create_stream(owner);
    for (CUevent* event : {&started_, &ended_, &last_call_}) *event = create_event(owner);
  }

  // Runs one small all-reduce and checks the sum, because a driver can report peer access on a
  // machine that drops peer writes.
  void probe(Millis timeout) {
    const int ranks = control_.size();
    page_->probe.fill(1 << control_.rank());
    launch(all_reduce_call(page_->probe, page_->probe, Op::sum, timeout), Algorithm::one_shot,
           stream_, {});
    UNISONO_CUDA(cuStreamSynchronize, stream_);
    const auto fault = cuda::find_fault(page_->status, ranks);
    if (fault || std::ranges::count(page_->probe, (1 << ranks) - 1) != std::ssize(page_->probe)) {
      throw Error(
          Code::unsupported,
          fmt::format("its peers' writes do not reach its GPU, though the driver allows them ({})",
                      fault ? fault->what() : "a trial sum was wrong"));
    }
  }

  // If the stream is capturing, gives its graph a share of `memory_`. Returns whether it is
  // capturing.
  bool share_memory_with_capture(CUstream stream) {
    CUstreamCaptureStatus status{};
    cuuint64_t capture = 0;
    CUgraph graph = nullptr;
    UNISONO_CUDA(cuStreamGetCaptureInfo_v3, stream, &status, &capture, &graph, nullptr, nullptr,
                 nullptr);
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE || last_capture_ == capture)
      return status != CU_STREAM_CAPTURE_STATUS_NONE;

    using Share = std::shared_ptr<KernelMemory>;
    // The driver calls `drop` when the graph is gone, and forbids driver calls inside it. So
    // another thread frees the memory.
    const CUhostFn drop = [](void* share) {
      caught([&] { Task([share] { delete static_cast<Share*>(share); }); });
    };
    CUuserObject object = nullptr;
    auto share = std::make_unique<Share>(memory_);
    UNISONO_CUDA(cuUserObjectCreate, &object, share.get(), drop, 1,
                 CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    std::ignore = share.release();
    UNISONO_CUDA(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    last_capture_ = capture;
    return true;
  }

  cuda::AllReduceArguments group_for(const Call& call) const {
    constexpr Millis kForEver = std::chrono::years(100);
    cuda::AllReduceArguments group = group_;
    group.timeout_ns = std::chrono::nanoseconds(std::min(call.timeout, kForEver)).count();
    return group;
  }

  Algorithm launch_best(const Call& call, CUstream stream) const {
    const std::optional<SymmetricBuffers> symmetric = arrays_.find(call);
    const Algorithm algorithm = choice_.choose(call, symmetric.has_value());
    return launch(call, algorithm, stream,
                  algorithm == Algorithm::direct ? *symmetric : SymmetricBuffers());
  }

  // Returns the algorithm of the table entry that it has launched, which last_algorithm() reports.
  Algorithm launch(const Call& call, Algorithm algorithm, CUstream stream,
                   const SymmetricBuffers& symmetric) const {
    const cuda::LaunchDimensions dimensions = choice_.dimensions(call, algorithm);
    cuda::kernels::Arguments arguments =
        kernel_arguments(group_for(call), call, algorithm, dimensions.blocks, symmetric);
    std::ranges::copy(packets_, arguments.packets);
    const size_t index = index_of_kernel(algorithm);
    launch_kernel(kernels_[index], dimensions, 0, stream, &arguments);
    return kKernels[index];
  }

  Algorithm launch_custom(const Call& call, CUstream stream) const {
    cuda::AllReduceArguments arguments = group_for(call);
    arguments.dtype = call.dtype;
    arguments.op = call.op;
    arguments.in = call.in.whole.data();
    arguments.out = call.out.whole.data();
    arguments.count = call.count;
    launch_kernel(custom_, plan_.kernel->dimensions, plan_.kernel->shared_bytes, stream,
                  &arguments);
    return Algorithm::automatic;
  }

  Backend& control_;
  cuda::PlanOptions plan_;
  KernelChoice choice_{};
  Device device_{};
  std::shared_ptr<KernelMemory> memory_;
  MappedPage* page_ = nullptr;
  KernelTable kernels_{};
  CUfunction custom_ = nullptr;
  CUstream stream_ = nullptr;
  CUstream idle_stream_ = nullptr;
  CUevent started_ = nullptr;
  CUevent ended_ = nullptr;
  CUevent last_call_ = nullptr;  // recorded after the latest call that was not captured
  cuda::AllReduceArguments group_;
  std::array<cuda::kernels::PacketArea*, cuda::max_ranks> packets_{};
  SymmetricArrays arrays_;
  std::mutex launch_mutex_;
  bool unjoined_ = false;
  std::optional<cuuint64_t> last_capture_;
  std::optional<Ticker> fault_poller_;
};

std::unique_ptr<KernelRank> start_kernel_rank(Backend& control, const Options& options,
                                              const cuda::PlanOptions& plan, Algorithm preferred) {
  return std::make_unique<GpuRank>(control, options, plan, preferred);
}

}  // namespace unisono::internal
