// The carrier of the `cuda` backend: our kernels for the all-reduces that they suit, and NCCL for
// the rest. It makes do with either if the other is not to be had.
#include "cuda/backend/carrier.hpp"
#include "cuda/rank.hpp"
#include "cuda/support.hpp"

namespace unisono::internal {
namespace {

// Where XLA hands over to NCCL, whose rings move less through each link.
constexpr size_t kMostKernelBytes = 4 << 20;

// Returns why `start` is unsupported, if it is. Its steps give all ranks the same answer.
template <class Start>
std::optional<Error> obstacle_in(const Start& start) {
  std::optional<Error> cause = caught(start);
  if (cause && cause->code() != Code::unsupported) throw Error(*cause);
  return cause;
}

class KernelCarrier final : public Carrier {
 public:
  KernelCarrier(const Site& site, std::unique_ptr<Carrier> nccl, std::optional<Error> no_nccl)
      : site_(site), nccl_(std::move(nccl)), no_nccl_(std::move(no_nccl)) {
    const Algorithm preferred = site.options.algorithm;
    if (preferred == Algorithm::one_shot) plan_.strategy = cuda::Strategy::one_shot;
    if (preferred == Algorithm::two_shot) plan_.strategy = cuda::Strategy::two_shot;
    // Ranks must launch alike, so the lowest limit holds for all.
    for (const int limit : site.steps().gather([&] { return site.options.max_channels; })) {
      if (limit > 0) plan_.max_blocks = std::min<unsigned>(plan_.max_blocks, limit);
    }
    const int ranks = site.control.size();
    if (ranks == 1) return;
    no_kernels_ = obstacle_in([&] {
      if (ranks > cuda::max_ranks)
        throw Error(Code::unsupported, "our kernels are for up to 8 ranks");
      kernels_ = start_kernel_rank(site.control, site.options, plan_);
    });
    if (no_kernels_ && no_nccl_) {
      throw Error(Code::unsupported,
                  fmt::format("{}; and {}", no_kernels_->what(), no_nccl_->what()),
                  {no_kernels_->ranks().begin(), no_kernels_->ranks().end()});
    }
  }

  Algorithm run(const Call& call, CUstream stream) override {
    const int ranks = site_.control.size();
    if (ranks == 1) return run_alone(call, stream);
    if (!suits_kernels(call)) return nccl().run(call, stream);
    const ConstBuffer in(call.in.whole.data(), call.count, call.dtype);
    kernels_->all_reduce(in, {call.out.whole.data(), call.count, call.dtype}, call.op,
                         {stream, call.timeout});
    return choose_strategy(plan_, ranks, in, call.op) == cuda::Strategy::one_shot
               ? Algorithm::one_shot
               : Algorithm::two_shot;
  }

  void run(std::span<const Transfer> transfers, CUstream stream) override {
    nccl().run(transfers, stream);
  }

  std::unique_ptr<Carrier> split(int color, const Site* part) override {
    std::unique_ptr<Carrier> nccl = nccl_ ? nccl_->split(color, part) : nullptr;
    std::unique_ptr<Carrier> carrier;
    site_.steps().together([&] {
      if (part != nullptr)
        carrier = std::make_unique<KernelCarrier>(*part, std::move(nccl), no_nccl_);
    });
    return carrier;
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
    return nccl_ ? "cuda" : "cuda without NCCL";
  }

 private:
  bool suits_kernels(const Call& call) const {
    if (!kernels_ || call.collective != Collective::all_reduce ||
        !cuda::is_supported(site_.control.size(), call.dtype, call.op, cuda::Strategy::one_shot)) {
      return false;
    }
    const Options& options = site_.options;
    if (!nccl_ || options.reproducible || plan_.strategy) return true;
    return options.algorithm != Algorithm::vendor && call.block_bytes() <= kMostKernelBytes;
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

  Carrier& nccl() const {
    if (nccl_) return *nccl_;
    throw Error(Code::unsupported,
                fmt::format("this call needs NCCL: {}", no_nccl_.value().what()));
  }

  Site site_;
  cuda::PlanOptions plan_;
  std::unique_ptr<KernelRank> kernels_;
  std::optional<Error> no_kernels_;
  std::unique_ptr<Carrier> nccl_;
  std::optional<Error> no_nccl_;
};

}  // namespace

std::unique_ptr<Carrier> start_kernel_carrier(const Site& site) {
  std::unique_ptr<Carrier> nccl;
  std::optional<Error> no_nccl = obstacle_in([&] { nccl = start_nccl_carrier(site); });
  return std::make_unique<KernelCarrier>(site, std::move(nccl), std::move(no_nccl));
}

}  // namespace unisono::internal
