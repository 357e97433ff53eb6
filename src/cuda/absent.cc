// Replaces the GPU code in a build without nvcc: every entry point throws `unsupported`.
#include "cuda/gpu_stream.hpp"
#include "cuda/platform.hpp"
#include "cuda/rank.hpp"

namespace unisono {
namespace {

[[noreturn]] void lack_cuda() {
  throw Error(Code::unsupported, "this Unisono was built without CUDA: " UNISONO_WHY_NO_CUDA);
}

}  // namespace

void cuda::load_kernels() { lack_cuda(); }

void cuda::run_all_reduce(Stream /*stream*/, LaunchDimensions /*dimensions*/, Strategy /*strategy*/,
                          const AllReduceArguments& /*arguments*/) {
  lack_cuda();
}

std::unique_ptr<internal::PlanRank> internal::start_plan_rank(Backend& /*control*/,
                                                              const Options& /*options*/,
                                                              const cuda::PlanOptions& /*plan*/) {
  lack_cuda();
}

namespace internal {

GpuTopology survey_gpus(Backend& /*control*/, const Options& /*options*/,
                        bool /*needs_multicast*/) {
  lack_cuda();
}

int current_gpu() { return 0; }
bool is_tied_to_thread(void* /*stream*/, int /*device*/) { lack_cuda(); }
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
std::shared_ptr<void> allocate_for_nccl(size_t /*bytes*/, int /*device*/) { lack_cuda(); }
std::unique_ptr<Allocation> allocate_on_nvshmem(Backend& /*host*/, const Options& /*options*/,
                                                size_t /*bytes*/) {
  lack_cuda();
}
bool has_nvshmem_started() { lack_cuda(); }
int count_gpus() { lack_cuda(); }
std::unique_ptr<GpuStream> GpuStream::create(int /*device*/) { lack_cuda(); }
void finalize_nvshmem(Millis /*timeout*/) { lack_cuda(); }

}  // namespace internal
}  // namespace unisono
