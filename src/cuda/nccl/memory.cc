// Memory that NCCL can register. The memory must stay allocated until it is deregistered, which
// only its communicator can do. So the caller's pointer and each registration share the allocation.
#include "cuda/nccl/handle.hpp"
#include "cuda/platform.hpp"

namespace unisono::internal {
namespace nccl {
namespace {

struct SharedAllocationDeleter {
  void operator()(void* /*data*/) { allocation.reset(); }

  std::shared_ptr<void> allocation;
};

}  // namespace

std::shared_ptr<void> allocate_memory(size_t bytes, const Device& device) {
  if (library().ncclMemAlloc == nullptr) return allocate_device_memory(bytes, device);
  const ScopedCudaContext in_context(device);
  const auto owner = std::make_shared<Resources>(device);
  void* data = nullptr;
  // NCCL has no result code for a lack of memory, so any failure here counts as one.
  if (const auto cause = caught([&] { UNISONO_NCCL(ncclMemAlloc, &data, bytes); })) {
    throw Error(Code::out_of_memory, fmt::format("cannot allocate {} on GPU {}: {}",
                                                 format_size(bytes), device.handle, cause->what()));
  }
  owner->release_with(library().ncclMemFree, data);
  return {data, SharedAllocationDeleter{owner}};
}

std::shared_ptr<void> allocation_behind(const std::shared_ptr<void>& memory) {
  const SharedAllocationDeleter* deleter = std::get_deleter<SharedAllocationDeleter>(memory);
  return deleter != nullptr ? deleter->allocation : nullptr;
}

}  // namespace nccl

std::shared_ptr<void> allocate_for_nccl(size_t bytes, int device) {
  return nccl::allocate_memory(bytes, Device::open(device));
}

}  // namespace unisono::internal
