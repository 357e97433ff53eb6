// Says which calls our kernels support, sizes their launches, and checks a caller's arguments.
#include "cuda/support.hpp"

#include <algorithm>

#include "core/checker.hpp"
#include "core/errors.hpp"
#include "cuda/kernel_call.hpp"

namespace unisono {

bool cuda::is_supported(int ranks, DType dtype, Op op, Strategy strategy) noexcept {
  constexpr std::array kDTypes = {DType::boolean, DType::i32,      DType::i64,
                                  DType::f16,     DType::bf16,     DType::f32,
                                  DType::f64,     DType::f8e4m3fn, DType::f8e5m2};
  if (ranks < 2 || ranks > max_ranks || op > Op::avg || !unisono::is_supported(dtype, op) ||
      std::ranges::count(kDTypes, dtype) == 0) {
    return false;
  }
  if (strategy != Strategy::multimem)
    return strategy == Strategy::one_shot || strategy == Strategy::two_shot;
  if (dtype == DType::f8e4m3fn || dtype == DType::f8e5m2) return false;
  if (dtype == DType::boolean || op == Op::sum) return true;
  return (op == Op::min || op == Op::max) && dtype != DType::f32 && dtype != DType::f64;
}

cuda::LaunchDimensions cuda::launch_dimensions(size_t count, DType dtype, int ranks,
                                               Strategy strategy) noexcept {
  return internal::spread(count, dtype, strategy == Strategy::one_shot ? 1 : std::max(ranks, 1),
                          max_threads);
}

namespace internal {

cuda::LaunchDimensions spread(size_t count, DType dtype, int slices, unsigned most_threads) {
  constexpr size_t kWarp = 32;
  const auto divide_up = [](size_t a, size_t b) { return (a / b) + (a % b != 0 ? 1 : 0); };
  const size_t packs =
      divide_up(count, cuda::kernels::kPackBytes / std::max<size_t>(size_of(dtype), 1));
  const size_t pass = divide_up(packs, slices);
  const size_t threads =
      std::clamp<size_t>(divide_up(pass, kWarp), 1, most_threads / kWarp) * kWarp;
  return {static_cast<unsigned>(std::clamp<size_t>(divide_up(pass, threads), 1, cuda::max_blocks)),
          static_cast<unsigned>(threads)};
}

Algorithm algorithm_of(cuda::Strategy strategy) {
  const auto index = static_cast<size_t>(strategy);
  if (strategy < cuda::Strategy::one_shot || strategy > cuda::Strategy::multimem)
    reject("the strategy {} is unknown", static_cast<int>(strategy));
  return kKernels[index];
}

void require_kernel(int ranks, DType dtype, Op op, cuda::Strategy strategy) {
  if (cuda::is_supported(ranks, dtype, op, strategy)) return;
  const bool is_known =
      strategy >= cuda::Strategy::one_shot && strategy <= cuda::Strategy::multimem;
  throw Error(Code::unsupported, fmt::format("there is no {} kernel for {} of {} on {} ranks",
                                             is_known ? to_string(algorithm_of(strategy)) : "such",
                                             to_string(op), to_string(dtype), ranks));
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
  if (options.stage_bytes != 0) check_stage_bytes(options.stage_bytes);
  check_dimensions({options.max_blocks, cuda::max_threads});
  if (options.strategy) algorithm_of(*options.strategy);
  if (!options.kernel) return;
  check_dimensions(options.kernel->dimensions);
  if (options.kernel->ptx.empty() || options.kernel->name.empty())
    reject("a custom kernel needs its PTX and its name");
}

void check_arguments(cuda::Strategy strategy, const cuda::AllReduceArguments& arguments) {
  if (arguments.version != cuda::AllReduceArguments().version)
    reject("the arguments have the unknown version {}", arguments.version);
  require_kernel(static_cast<int>(arguments.ranks), arguments.dtype, arguments.op, strategy);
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

}  // namespace internal
}  // namespace unisono
