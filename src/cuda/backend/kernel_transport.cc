// The transport of the `cuda` backend: our kernels for the calls that they suit, and NCCL for the
// rest. It makes do with either if the other is not to be had.
#include "cuda/backend/device_transport.hpp"
#include "cuda/rank.hpp"

namespace unisono::internal {
namespace {

// Returns why `start` has turned this machine down, if it has. Its steps give all ranks the same
// answer.
template <class Start>
std::optional<Error> obstacle_in(const GpuContext& context, const Start& start) {
  std::optional<Error> cause = caught(start);
  // NCCL has no one code for that: a missing interface or too small a /dev/shm is a system error,
  // and a topology that it cannot use an internal one.
  const bool declined =
      cause && (cause->code() == Code::unsupported ||
                (cause->code() == Code::system && !context.control.health().failure()));
  if (cause && !declined) throw Error(*cause);
  return cause;
}

class KernelTransport final : public DeviceTransport {
 public:
  KernelTransport(const GpuContext& context, std::unique_ptr<DeviceTransport> nccl,
                  std::optional<Error> no_nccl)
      : context_(context), nccl_(std::move(nccl)), no_nccl_(std::move(no_nccl)) {
    const Options& options = context.options;
    cuda::PlanOptions plan;
    // Ranks must launch alike, so the lowest limit holds for all.
    for (const int limit : context.steps().gather([&] { return options.max_channels; })) {
      if (limit > 0) plan.max_blocks = std::min<unsigned>(plan.max_blocks, limit);
    }
    const int ranks = context.control.size();
    if (ranks == 1) return;
    const auto start = [&] {
      if (ranks > cuda::max_ranks)
        throw Error(Code::unsupported, "our kernels are for up to 8 ranks");
      kernels_ = start_kernel_rank(context.control, options, plan, options.algorithm);
    };
    plan.multimem = options.multimem || options.algorithm == Algorithm::multimem;
    if (plan.multimem) no_multimem_ = obstacle_in(context, start);
    plan.multimem = false;
    if (!kernels_) no_kernels_ = obstacle_in(context, start);
    if (no_kernels_ && no_nccl_) {
      throw Error(Code::unsupported,
                  fmt::format("{}; and {}", no_kernels_->what(), no_nccl_->what()),
                  {no_kernels_->ranks().begin(), no_kernels_->ranks().end()});
    }
  }

  Algorithm run(const Call& call, CUstream stream) override {
    if (context_.control.size() == 1) return run_alone(call, stream);
    return suits_kernels(call) ? kernels_->run(call, stream) : nccl().run(call, stream);
  }

  void run(std::span<const Transfer> transfers, CUstream stream) override {
    nccl().run(transfers, stream);
  }

  std::unique_ptr<DeviceTransport> split(int color, const GpuContext* part) override {
    std::unique_ptr<DeviceTransport> nccl = nccl_ ? nccl_->split(color, part) : nullptr;
    std::unique_ptr<DeviceTransport> transport;
    context_.steps().together([&] {
      if (part != nullptr)
        transport = std::make_unique<KernelTransport>(*part, std::move(nccl), no_nccl_);
    });
    return transport;
  }

  std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) override {
    if (kernels_) return kernels_->allocate(steps, bytes);
    if (nccl_) return nccl_->allocate(steps, bytes);
    return allocate_apart(steps, context_.device, bytes,
                          [&](size_t size) { return allocate_plainly(size, context_.device); });
  }

  void register_memory(const std::shared_ptr<void>& memory, size_t bytes) override {
    if (nccl_) nccl_->register_memory(memory, bytes);
  }

  void report_faults() override {
    if (kernels_) kernels_->failure();
    if (nccl_) nccl_->report_faults();
  }

  void abort() override {
    if (kernels_) kernels_->poll();
    if (nccl_) nccl_->abort();
  }

  std::string describe() const override {
    if (no_kernels_) return fmt::format("cuda, with NCCL alone since {},", no_kernels_->what());
    std::string text =
        nccl_ ? "cuda" : fmt::format("cuda without NCCL, since {},", no_nccl_->what());
    if (no_multimem_) text += fmt::format(" without multimem, since {},", no_multimem_->what());
    return text;
  }

 private:
  bool suits_kernels(const Call& call) const {
    if (!kernels_ || !KernelChoice::has_kernel(context_.control.size(), call)) return false;
    return !nccl_ || (context_.options.reproducible && call.shape().reduces) ||
           kernels_->beats_nccl(call);
  }

  static Algorithm run_alone(const Call& call, CUstream stream) {
    const Bytes out = call.out.block(0);
    if (call.collective == Collective::permute && !call.source) {
      clear_on(stream, out);
    } else {
      copy_on(stream, call.outgoing(0), out.data());
    }
    return Algorithm::direct;
  }

  DeviceTransport& nccl() const {
    if (nccl_) return *nccl_;
    throw Error(Code::unsupported,
                fmt::format("this call needs NCCL: {}", no_nccl_.value().what()));
  }

  GpuContext context_;
  std::unique_ptr<KernelRank> kernels_;
  std::optional<Error> no_kernels_;
  std::optional<Error> no_multimem_;
  std::unique_ptr<DeviceTransport> nccl_;
  std::optional<Error> no_nccl_;
};

}  // namespace

std::unique_ptr<DeviceTransport> start_kernel_transport(const GpuContext& context) {
  std::unique_ptr<DeviceTransport> nccl;
  std::optional<Error> no_nccl =
      obstacle_in(context, [&] { nccl = start_nccl_transport(context); });
  return std::make_unique<KernelTransport>(context, std::move(nccl), std::move(no_nccl));
}

}  // namespace unisono::internal
