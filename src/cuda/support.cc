#include "cuda/support.hpp"

#include <algorithm>

#include "base/checker.hpp"
#include "base/errors.hpp"

namespace unisono {

bool cuda::is_supported(int ranks, DType dtype, Op op, Strategy strategy) noexcept {
  if (ranks < 2 || ranks > max_ranks || op > Op::avg || !unisono::is_supported(dtype, op) ||
      std::ranges::count(internal::kKernelDTypes, dtype) == 0) {
    return false;
  }
  if (strategy != Strategy::multimem)
    return strategy == Strategy::one_shot || strategy == Strategy::two_shot;
  if (dtype == DType::boolean || op == Op::sum) return true;
  return (op == Op::min || op == Op::max) && dtype != DType::f32 && dtype != DType::f64;
}

// One pack for each thread in each pass, as far as the blocks go.
cuda::LaunchDimensions cuda::launch_dimensions(size_t count, DType dtype, int ranks,
                                               Strategy strategy) noexcept {
  constexpr size_t kPackBytes = 16;
  constexpr size_t kWarp = 32;
  const auto divide_up = [](size_t a, size_t b) { return (a / b) + (a % b != 0 ? 1 : 0); };
  const size_t packs = divide_up(count, kPackBytes / std::max<size_t>(size_of(dtype), 1));
  const size_t pass = divide_up(packs, strategy == Strategy::one_shot ? 1 : std::max(ranks, 1));
  const size_t threads = std::clamp<size_t>(divide_up(pass, kWarp), 1, max_threads / kWarp) * kWarp;
  return {static_cast<unsigned>(std::clamp<size_t>(divide_up(pass, threads), 1, max_blocks)),
          static_cast<unsigned>(threads)};
}

namespace internal {

std::string_view name_of(cuda::Strategy strategy) {
  if (strategy == cuda::Strategy::one_shot) return "one-shot";
  if (strategy == cuda::Strategy::two_shot) return "two-shot";
  return strategy == cuda::Strategy::multimem ? "multimem" : "unknown";
}

void check_stage_bytes(unsigned stage_bytes) {
  if (stage_bytes == 0 || stage_bytes % 128 != 0)
    reject("stage_bytes is {}, and must be a positive multiple of 128", stage_bytes);
}

void check_dimensions(cuda::LaunchDimensions dimensions) {
  const auto [blocks, threads] = dimensions;
  if (blocks < 1 || blocks > cuda::max_blocks || threads < cuda::max_ranks ||
      threads > cuda::max_threads) {
    reject("a launch has 1 to {} blocks of {} to {} threads, not {} of {}", cuda::max_blocks,
           cuda::max_ranks, cuda::max_threads, blocks, threads);
  }
}

void check_options(const cuda::PlanOptions& options) {
  check_stage_bytes(options.stage_bytes);
  check_dimensions({options.max_blocks, cuda::max_threads});
  if (options.strategy && std::ranges::count(kStrategies, *options.strategy) == 0) {
    reject("the strategy {} is unknown", static_cast<int>(*options.strategy));
  }
  if (!options.kernel) return;
  check_dimensions(options.kernel->dimensions);
  if (options.kernel->ptx.empty() || options.kernel->name.empty())
    reject("a custom kernel needs its PTX and its name");
}

void check_arguments(cuda::Strategy strategy, const cuda::AllReduceArguments& arguments) {
  if (arguments.version != cuda::AllReduceArguments().version)
    reject("the arguments have the unknown version {}", arguments.version);
  if (!cuda::is_supported(static_cast<int>(arguments.ranks), arguments.dtype, arguments.op,
                          strategy)) {
    throw Error(Code::unsupported,
                fmt::format("there is no {} kernel for {} of {} on {} ranks", name_of(strategy),
                            to_string(arguments.op), to_string(arguments.dtype), arguments.ranks));
  }
  check_stage_bytes(arguments.stage_bytes);
  if (arguments.rank >= arguments.ranks)
    reject("the rank is {}, of {}", arguments.rank, arguments.ranks);
  if (arguments.timeout_ns == 0) reject("the time-out is 0, and must be positive");
  if (arguments.status == nullptr ||
      std::count(arguments.workspaces, arguments.workspaces + arguments.ranks, nullptr) != 0) {
    reject("the status or a workspace is null");
  }
  if (strategy == cuda::Strategy::multimem &&
      (arguments.bound_stages == nullptr || arguments.multicast_stages == nullptr)) {
    reject("multimem needs bound_stages and multicast_stages");
  }
  check_in_and_out({arguments.in, arguments.count, arguments.dtype},
                   {arguments.out, arguments.count, arguments.dtype});
}

// With two ranks, two-shot sends as much as one-shot. With more, the thresholds are those that XLA
// and vLLM have found; they have not been measured for these kernels.
cuda::Strategy choose_strategy(const cuda::PlanOptions& options, int ranks, ConstBuffer in, Op op) {
  using enum cuda::Strategy;
  if (options.strategy) return *options.strategy;
  if (ranks == 2 || in.bytes() <= (ranks <= 4 ? 512U : 256U) << 10) return one_shot;
  return options.multimem && cuda::is_supported(ranks, in.dtype(), op, multimem) ? multimem
                                                                                 : two_shot;
}

}  // namespace internal
}  // namespace unisono
