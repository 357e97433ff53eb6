// The transport of the `cuda` backend: our kernels for the calls that they suit, and NCCL for the
// rest. If only one of the two can start, the transport runs with that one alone.
#include "cuda/backend/device_transport.hpp"
#include "cuda/driver/kernel_rank.hpp"

namespace unisono::internal {
namespace {

// Runs `start`. Returns its error if that means "cannot run on this machine", and throws any other
// error. `start` is made of Steps, so all ranks get the same answer.
template <class Start>
std::optional<Error> try_start_transport(const GpuRankInfo& info, const Start& start) {
  std::optional<Error> cause = caught(start);
  // NCCL has no single code for an unsuitable machine. A missing network interface or too small a
  // /dev/shm is ncclSystemError, and an unusable topology ncclInternalError. Both arrive here as
  // Code::system.
  const bool declined =
      cause && (cause->code() == Code::unsupported ||
                (cause->code() == Code::system && !info.control.health().failure()));
  if (cause && !declined) throw Error(*cause);
  return cause;
}

class KernelTransport final : public DeviceTransport {
 public:
  KernelTransport(const GpuRankInfo& info, std::unique_ptr<DeviceTransport> nccl,
                  std::optional<Error> no_nccl)
      : info_(info), nccl_(std::move(nccl)), no_nccl_(std::move(no_nccl)) {
    const Options& options = info.options;
    cuda::PlanOptions plan;
    // All ranks must launch the same number of blocks, so the lowest limit holds for all.
    for (const int limit : info.steps().gather([&] { return options.max_channels; })) {
      if (limit > 0) plan.max_blocks = std::min<unsigned>(plan.max_blocks, limit);
    }
    const int ranks = info.control.size();
    if (ranks == 1 || (options.abort_vendor && options.algorithm == Algorithm::vendor)) return;
    const auto start = [&] {
      if (ranks > cuda::max_ranks)
        throw Error(Code::unsupported, "our kernels are for up to 8 ranks");
      kernels_ = std::make_unique<KernelRank>(info.control, options, plan, options.algorithm);
    };
    plan.multimem = options.multimem || options.algorithm == Algorithm::multimem;
    if (plan.multimem) no_multimem_ = try_start_transport(info, start);
    plan.multimem = false;
    if (!kernels_) no_kernels_ = try_start_transport(info, start);
    if (no_kernels_ && no_nccl_ && !options.abort_vendor) {
      throw Error(Code::unsupported,
                  fmt::format("{}; and {}", no_kernels_->what(), no_nccl_->what()),
                  {no_kernels_->ranks().begin(), no_kernels_->ranks().end()});
    }
  }

  Algorithm run(const Call& call, CUstream stream) override {
    if (info_.control.size() == 1) return run_alone(call, stream);
    return suits_kernels(call) ? kernels_->launch(call, stream) : nccl().run(call, stream);
  }

  void run(std::span<const Transfer> transfers, CUstream stream) override {
    nccl().run(transfers, stream);
  }

  std::unique_ptr<DeviceTransport> split(int color, const GpuRankInfo* part) override {
    std::unique_ptr<DeviceTransport> nccl = nccl_ ? nccl_->split(color, part) : nullptr;
    std::unique_ptr<DeviceTransport> transport;
    info_.steps().together([&] {
      if (part != nullptr)
        transport = std::make_unique<KernelTransport>(*part, std::move(nccl), no_nccl_);
    });
    return transport;
  }

  std::unique_ptr<Allocation> allocate(const Steps& steps, size_t bytes) override {
    if (kernels_) return kernels_->allocate(steps, bytes);
    if (nccl_) return nccl_->allocate(steps, bytes);
    return allocate_without_peer_access(steps, info_.device, bytes, [&](size_t size) {
      return allocate_device_memory(size, info_.device);
    });
  }

  void register_memory(const std::shared_ptr<void>& memory, size_t bytes) override {
    if (nccl_) nccl_->register_memory(memory, bytes);
  }

  bool suits_kernels(const Call& call) const override {
    if (!kernels_ || !KernelChoice::has_kernel(info_.control.size(), call)) return false;
    return (!nccl_ && !info_.options.abort_vendor) ||
           (info_.options.reproducible && call.shape().reduces) || kernels_->beats_nccl(call);
  }

  uint64_t place_of(const Call& call) const override { return nccl_ ? nccl_->place_of(call) : 0; }
  std::shared_ptr<void> memory() const override { return kernels_ ? kernels_->memory() : nullptr; }

  void check_device() override {
    if (kernels_) kernels_->check_device();
  }

  void report_faults() override {
    if (kernels_) kernels_->report_faults();
    if (nccl_) nccl_->report_faults();
  }

  void note_gone(std::span<const int> ranks) override {
    if (kernels_) kernels_->note_gone(ranks);
  }

  void abort() override {
    if (kernels_) kernels_->abort();
    if (nccl_) nccl_->abort();
  }

  std::string describe() const override {
    if (no_kernels_) return fmt::format("cuda, with NCCL alone since {},", no_kernels_->what());
    std::string text = nccl_ || info_.options.abort_vendor
                           ? "cuda"
                           : fmt::format("cuda without NCCL, since {},", no_nccl_->what());
    if (no_multimem_) text += fmt::format(" without multimem, since {},", no_multimem_->what());
    return text;
  }

 private:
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

  GpuRankInfo info_;
  std::unique_ptr<KernelRank> kernels_;
  std::optional<Error> no_kernels_;
  std::optional<Error> no_multimem_;
  std::unique_ptr<DeviceTransport> nccl_;
  std::optional<Error> no_nccl_;
};

}  // namespace

std::unique_ptr<DeviceTransport> start_kernel_transport(const GpuRankInfo& info) {
  std::unique_ptr<DeviceTransport> nccl;
  std::optional<Error> no_nccl =
      info.options.abort_vendor
          ? Error(Code::unsupported, "Options::abort_vendor is set")
          : try_start_transport(info, [&] { nccl = start_nccl_transport(info); });
  return std::make_unique<KernelTransport>(info, std::move(nccl), std::move(no_nccl));
}

}  // namespace unisono::internal
