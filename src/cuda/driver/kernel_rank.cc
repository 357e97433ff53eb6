// Sets up one rank's workspace, launches its kernels and reports their faults.
#include "cuda/driver/kernel_rank.hpp"

#include <algorithm>
#include <atomic>

#include "cuda/driver/multicast.hpp"
#include "cuda/driver/peer_memory.hpp"
#include "cuda/rank.hpp"
#include "cuda/support.hpp"

namespace unisono::internal {

struct KernelRank::MappedPage {
  cuda::Status status;
  uint32_t release;  // see kernels::Arguments
  alignas(16) std::array<int32_t, 4> probe;
};

struct KernelRank::Memory {
  explicit Memory(const Device& device) : resources(device) {}

  Resources resources;
  std::optional<PeerMemory> workspaces;
  std::optional<Multicast> multicast;
};

KernelRank::KernelRank(Backend& control, const Options& options, cuda::PlanOptions plan,
                       Algorithm preferred)
    : control_(control), plan_(std::move(plan)) {
  const Steps steps(control, options.timeout);
  require_same_plan(steps);
  const GpuTopology topology = survey_gpus(control, options, wants_multicast(plan_));
  choice_ = choice_for(control.size(), topology, plan_, options.vendor_above, preferred);
  steps.together([&] { open(options.device, topology); });

  const ScopedCudaContext in_context(device_);
  const size_t public_bytes = cuda::workspace_bytes(choice_.stage_bytes);
  const PeerMemory& workspaces =
      memory_->workspaces.emplace(steps, device_, public_bytes + sizeof(cuda::kernels::PacketArea));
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
  // The probe gets at most half the time-out, so that a rank whose probe fails can report that
  // before the other ranks time out on it.
  steps.together([&] { probe(std::clamp(options.timeout / 2, Millis(1), kLongestProbe)); });
  holds_ = options.abort_vendor != nullptr;
}

KernelRank::~KernelRank() {
  std::atomic_ref(page_->release) = 1;
  caught([&] {
    report_faults();
    if (control_.health().failure() && memory_->multicast) memory_->multicast->leak();
  });
}

// A kernel that crashes reports nothing, but from then on every driver call in its context fails.
void KernelRank::check_device() {
  const auto cause = caught([&] {
    const ScopedCudaContext in_context(device_);
    const CUresult result = driver().cuStreamQuery(idle_stream_);
    if (result != CUDA_ERROR_NOT_READY) check_cuda(result, "its GPU has failed: cuStreamQuery");
  });
  if (cause && !has_driver_ended)
    control_.health().fail(blame("a collective on the GPU", control_.rank(), *cause));
}

void KernelRank::report_faults() {
  if (const auto fault = cuda::find_fault(page_->status, control_.size()))
    control_.health().fail(*fault);
}

void KernelRank::note_gone(std::span<const int> ranks) {
  for (const int rank : ranks) std::atomic_ref(page_->status.gone) |= 1U << rank;
}

void KernelRank::abort() {
  std::atomic_ref(page_->status.abort) = 1;
  std::atomic_ref(page_->release) = 1;
}

void KernelRank::require_same_plan(const Steps& steps) const {
  steps.require_equal(plan_.stage_bytes,
                      [](uint64_t bytes) { return fmt::format("passed stage_bytes {}", bytes); });
  steps.require_equal(plan_.kernel ? 1 : 0, [](uint64_t custom) {
    return custom != 0 ? "passed a kernel of its own" : "passed no kernel of its own";
  });
  steps.require_equal(wants_multicast(plan_) ? 1 : 0, [](uint64_t wanted) {
    return wanted != 0 ? "asked for multimem" : "did not ask for multimem";
  });
}

void KernelRank::open(int ordinal, GpuTopology topology) {
  device_ = Device::open(ordinal);
  const ScopedCudaContext in_context(device_);
  memory_ = std::make_shared<Memory>(device_);
  Resources& owner = memory_->resources;
  kernels_ = load_kernel_table();
  if (plan_.kernel) custom_ = load_custom_kernel(*plan_.kernel, topology.multiprocessors, owner);
  page_ = new (allocate_mapped(sizeof(MappedPage), owner)) MappedPage();
  idle_stream_ = create_stream(owner);
}

// Runs one small all-reduce and checks the sum, because a driver can report peer access on a
// machine that drops peer writes.
void KernelRank::probe(Millis timeout) {
  const int ranks = control_.size();
  page_->probe.fill(1 << control_.rank());
  launch_as(Algorithm::one_shot, all_reduce_call(page_->probe, page_->probe, Op::sum, timeout),
            idle_stream_, {});
  UNISONO_CUDA(cuStreamSynchronize, idle_stream_);
  const auto fault = cuda::find_fault(page_->status, ranks);
  if (fault || std::ranges::count(page_->probe, (1 << ranks) - 1) != std::ssize(page_->probe)) {
    throw Error(
        Code::unsupported,
        fmt::format("its peers' writes do not reach its GPU, though the driver allows them ({})",
                    fault ? fault->what() : "a trial sum was wrong"));
  }
}

cuda::AllReduceArguments KernelRank::group_for(const Call& call) const {
  constexpr Millis kForEver = std::chrono::years(100);
  cuda::AllReduceArguments group = group_;
  group.timeout_ns = std::chrono::nanoseconds(std::min(call.timeout, kForEver)).count();
  return group;
}

Algorithm KernelRank::launch(const Call& call, CUstream stream) const {
  if (plan_.kernel) return launch_custom(call, stream), Algorithm::automatic;
  const std::optional<SymmetricBuffers> symmetric = arrays_.find(call);
  const Algorithm algorithm = choice_.choose(call, symmetric.has_value());
  launch_as(algorithm, call, stream,
            algorithm == Algorithm::direct ? *symmetric : SymmetricBuffers());
  return algorithm;
}

void KernelRank::launch_as(Algorithm algorithm, const Call& call, CUstream stream,
                           const SymmetricBuffers& symmetric) const {
  const cuda::LaunchDimensions dimensions = choice_.dimensions(call, algorithm);
  cuda::kernels::Arguments arguments =
      kernel_arguments(group_for(call), call, algorithm, dimensions.blocks, symmetric);
  std::ranges::copy(packets_, arguments.packets);
  arguments.release = holds_ ? &page_->release : nullptr;
  launch_kernel(kernels_[index_of_kernel(algorithm)], dimensions, 0, stream, &arguments);
}

void KernelRank::launch_custom(const Call& call, CUstream stream) const {
  cuda::AllReduceArguments arguments = group_for(call);
  arguments.dtype = call.dtype;
  arguments.op = call.op;
  arguments.in = call.in.whole.data();
  arguments.out = call.out.whole.data();
  arguments.count = call.count;
  launch_kernel(custom_, plan_.kernel->dimensions, plan_.kernel->shared_bytes, stream, &arguments);
}

}  // namespace unisono::internal
