// What the kernels can do, and how to launch them. None of this needs CUDA.
#pragma once

#include <array>

#include <unisono/cuda.hpp>

namespace unisono::internal {

inline constexpr std::array kKernelDTypes = {DType::boolean, DType::i32, DType::i64, DType::f16,
                                             DType::bf16,    DType::f32, DType::f64};
inline constexpr std::array kStrategies = {cuda::Strategy::one_shot, cuda::Strategy::two_shot,
                                           cuda::Strategy::multimem};

std::string_view name_of(cuda::Strategy strategy);

// All of these throw `invalid_argument` or `unsupported`.
void check_stage_bytes(unsigned stage_bytes);
void check_dimensions(cuda::LaunchDimensions dimensions);
void check_options(const cuda::PlanOptions& options);
void check_arguments(cuda::Strategy strategy, const cuda::AllReduceArguments& arguments);

inline bool wants_multicast(const cuda::PlanOptions& options) {
  return options.multimem || options.strategy == cuda::Strategy::multimem;
}

cuda::Strategy choose_strategy(const cuda::PlanOptions& options, int ranks, ConstBuffer in, Op op);

}  // namespace unisono::internal
