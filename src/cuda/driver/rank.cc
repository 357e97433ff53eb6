#include "cuda/rank.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/ticker.hpp"
#include "cuda/driver/launch.hpp"
#include "cuda/driver/multicast.hpp"
#include "cuda/driver/workspaces.hpp"
#include "cuda/support.hpp"

namespace unisono::internal {

// Host memory that kernels read and write. With unified addressing it has one address for both.
struct MappedPage {
  cuda::Status status;
  std::array<int32_t, 4> probe;
};

class GpuRank final : public KernelRank {
 public:
  GpuRank(Backend& control, const Options& options, cuda::PlanOptions plan)
      : control_(control), plan_(std::move(plan)) {
    const Steps steps(control, options.timeout);
    require_same_plan(steps);
    steps.together([&] { open(options.device); });

    const InContext in_context(device_);
    const size_t bytes = cuda::workspace_bytes(plan_.stage_bytes);
    workspaces_.emplace(steps, device_, bytes, stream_);
    if (wants_multicast(plan_)) multicast_.emplace(steps, device_, bytes - sizeof(cuda::Workspace));

    arguments_.rank = control.rank();
    arguments_.ranks = control.size();
    arguments_.stage_bytes = plan_.stage_bytes;
    arguments_.status = &page_->status;
    for (int rank = 0; rank < control.size(); ++rank)
      arguments_.workspaces[rank] = workspaces_->of(rank);
    arguments_.bound_stages = multicast_ ? multicast_->own() : nullptr;
    arguments_.multicast_stages = multicast_ ? multicast_->all() : nullptr;

    constexpr Millis kLongestProbe{10'000};
    constexpr Millis kPollEvery{5};
    // A rank whose probe fails must say so before the others tire of waiting for it.
    steps.together([&] { probe(std::clamp(options.timeout / 2, Millis(1), kLongestProbe)); });
    steps.together([&] {
      watchdog_.emplace("unisono-gpu", kPollEvery, [this] {
        check_device();
        poll();
      });
    });
  }

  // The watchdog still runs meanwhile, so a kernel that waits in vain is ended.
  ~GpuRank() override {
    caught([&] {
      const InContext in_context(device_);
      UNISONO_CUDA(cuCtxSynchronize);
    });
    caught([&] {
      if (poll() && multicast_) multicast_->keep_for_good();
    });
  }

  void all_reduce(ConstBuffer in, Buffer out, Op op, When when) override {
    const InContext in_context(device_);
    const std::scoped_lock lock(launch_mutex_);
    if (!plan_.async) return launch(in, out, op, when);
    UNISONO_CUDA(cuEventRecord, started_, static_cast<CUstream>(when.stream));
    UNISONO_CUDA(cuStreamWaitEvent, stream_, started_, 0);
    launch(in, out, op, {stream_, when.timeout});
    UNISONO_CUDA(cuEventRecord, ended_, stream_);
    unjoined_ = true;
  }

  void join(cuda::Stream stream) override {
    // An event that was recorded outside a capture cannot be awaited inside it, nor the reverse.
    const std::scoped_lock lock(launch_mutex_);
    if (!std::exchange(unjoined_, false)) return;
    const InContext in_context(device_);
    UNISONO_CUDA(cuStreamWaitEvent, static_cast<CUstream>(stream), ended_, 0);
  }

  // A kernel that crashes reports nothing, but from then on every call in its context fails.
  void check_device() override {
    const auto cause = caught([&] {
      const InContext in_context(device_);
      // In any other mode, the query would spoil another thread's capture.
      CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
      UNISONO_CUDA(cuThreadExchangeStreamCaptureMode, &mode);
      const CUresult result = driver().cuStreamQuery(idle_stream_);
      UNISONO_CUDA(cuThreadExchangeStreamCaptureMode, &mode);
      check_cuda(result, "its GPU has failed: cuStreamQuery");
    });
    if (cause) control_.fail(blame("all_reduce on the GPU", control_.rank(), *cause));
  }

  std::optional<Error> failure() override {
    if (const auto fault = cuda::find_fault(page_->status, control_.size())) control_.fail(*fault);
    return control_.failure();
  }

  std::optional<Error> poll() override {
    cuda::Status& status = page_->status;
    failure();
    const Standing standing = control_.standing();
    if (standing.failure) std::atomic_ref(status.abort) = 1;
    for (const int rank : standing.gone) std::atomic_ref(status.gone) |= 1U << rank;
    return standing.failure;
  }

 private:
  void require_same_plan(const Steps& steps) const {
    steps.require_equal(plan_.stage_bytes,
                        [](uint64_t bytes) { return fmt::format("passed stage_bytes {}", bytes); });
    steps.require_equal(wants_multicast(plan_) ? 1 : 0, [](uint64_t wanted) {
      return wanted != 0 ? "asked for multimem" : "did not ask for multimem";
    });
  }

  void open(int ordinal) {
    device_ = Device::open(ordinal);
    const InContext in_context(device_);
    Resources& owner = resources_.emplace(device_);
    cuda::load_kernels();
    if (plan_.kernel) custom_ = load_custom_kernel(*plan_.kernel, owner);

    void* page = nullptr;
    UNISONO_CUDA(cuMemHostAlloc, &page, sizeof(MappedPage),
                 CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
    owner.release_with(driver().cuMemFreeHost, page);
    page_ = new (page) MappedPage();

    stream_ = create_stream(owner);
    idle_stream_ = create_stream(owner);
    for (CUevent* event : {&started_, &ended_}) {
      UNISONO_CUDA(cuEventCreate, event, CU_EVENT_DISABLE_TIMING);
      owner.release_with(driver().cuEventDestroy, *event);
    }
  }

  // A driver can claim peer access that drops writes, so one real call goes first.
  void probe(Millis timeout) {
    const int ranks = control_.size();
    page_->probe.fill(1 << control_.rank());
    cuda::run_all_reduce(stream_, {1, 32}, cuda::Strategy::one_shot,
                         arguments_for(page_->probe, page_->probe, Op::sum, timeout));
    UNISONO_CUDA(cuStreamSynchronize, stream_);
    const auto fault = cuda::find_fault(page_->status, ranks);
    if (fault || std::ranges::count(page_->probe, (1 << ranks) - 1) != std::ssize(page_->probe)) {
      throw Error(
          Code::unsupported,
          fmt::format("its peers' writes do not reach its GPU, though the driver allows them ({})",
                      fault ? fault->what() : "a trial sum was wrong"));
    }
  }

  cuda::AllReduceArguments arguments_for(ConstBuffer in, Buffer out, Op op, Millis timeout) const {
    constexpr Millis kForEver = std::chrono::years(100);
    cuda::AllReduceArguments arguments = arguments_;
    arguments.timeout_ns = std::chrono::nanoseconds(std::min(timeout, kForEver)).count();
    arguments.dtype = out.dtype();
    arguments.op = op;
    arguments.in = in.data();
    arguments.out = out.data();
    arguments.count = out.count();
    return arguments;
  }

  void launch(ConstBuffer in, Buffer out, Op op, When when) const {
    const cuda::Stream stream = when.stream;
    const cuda::AllReduceArguments arguments = arguments_for(in, out, op, when.timeout);
    if (plan_.kernel)
      return launch_kernel(custom_, plan_.kernel->dimensions, plan_.kernel->shared_bytes, stream,
                           arguments);
    const cuda::Strategy strategy = choose_strategy(plan_, control_.size(), out, op);
    cuda::LaunchDimensions dimensions =
        cuda::launch_dimensions(out.count(), out.dtype(), control_.size(), strategy);
    dimensions.blocks = std::min(dimensions.blocks, plan_.max_blocks);
    cuda::run_all_reduce(stream, dimensions, strategy, arguments);
  }

  Backend& control_;
  cuda::PlanOptions plan_;
  Device device_{};
  std::optional<Resources> resources_;
  MappedPage* page_ = nullptr;
  CUfunction custom_ = nullptr;
  CUstream stream_ = nullptr;
  CUstream idle_stream_ = nullptr;
  CUevent started_ = nullptr;
  CUevent ended_ = nullptr;
  std::optional<Workspaces> workspaces_;
  std::optional<Multicast> multicast_;
  cuda::AllReduceArguments arguments_;
  std::mutex launch_mutex_;
  bool unjoined_ = false;
  std::optional<Ticker> watchdog_;
};

std::unique_ptr<KernelRank> start_kernel_rank(Backend& control, const Options& options,
                                              const cuda::PlanOptions& plan) {
  if (control.spans_hosts())
    throw Error(Code::unsupported, "our kernels are for the GPUs of one host");
  return std::make_unique<GpuRank>(control, options, plan);
}

}  // namespace unisono::internal
