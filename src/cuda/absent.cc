// In place of driver/, in a build without nvcc.
#include "cuda/rank.hpp"

namespace unisono {
namespace {

[[noreturn]] void lack_cuda() {
  throw Error(Code::unsupported,
              "this Unisono was built without CUDA. Build it with nvcc on the PATH");
}

}  // namespace

void cuda::load_kernels() { lack_cuda(); }

void cuda::run_all_reduce(Stream /*stream*/, LaunchDimensions /*dimensions*/, Strategy /*strategy*/,
                          const AllReduceArguments& /*arguments*/) {
  lack_cuda();
}

std::unique_ptr<internal::KernelRank> internal::start_kernel_rank(
    Backend& /*control*/, const Options& /*options*/, const cuda::PlanOptions& /*plan*/) {
  lack_cuda();
}

}  // namespace unisono
