// In place of the folders beside it, in a build without nvcc.
#include "cuda/gpu_stream.hpp"
#include "cuda/platform.hpp"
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

namespace internal {

std::string probe_cuda() { lack_cuda(); }
std::string probe_nccl() { lack_cuda(); }
std::string probe_nvshmem() { lack_cuda(); }

std::unique_ptr<Backend> build_cuda(std::unique_ptr<Backend> /*host*/, const Options& /*options*/) {
  lack_cuda();
}
std::unique_ptr<Backend> build_nccl(std::unique_ptr<Backend> /*host*/, const Options& /*options*/) {
  lack_cuda();
}
std::unique_ptr<Backend> build_nvshmem(std::unique_ptr<Backend> /*host*/,
                                       const Options& /*options*/) {
  lack_cuda();
}

std::shared_ptr<void> allocate_on_gpu(size_t /*bytes*/, int /*device*/) { lack_cuda(); }
int count_gpus() { lack_cuda(); }
std::unique_ptr<GpuStream> GpuStream::create(int /*device*/) { lack_cuda(); }
void finalize_nvshmem(Millis /*timeout*/) { lack_cuda(); }

}  // namespace internal
}  // namespace unisono
