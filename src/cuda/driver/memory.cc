// Allocates and zeroes ordinary device memory.
#include <cstring>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "cuda/driver/driver.hpp"
#include "cuda/platform.hpp"

namespace unisono::internal {

void check_allocation(CUresult result, const char* function, size_t bytes, const Device& device) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    throw Error(Code::out_of_memory,
                fmt::format("cannot allocate {} on GPU {}", format_size(bytes), device.handle));
  }
  check_cuda(result, function);
}

std::shared_ptr<void> allocate_device_memory(size_t bytes, const Device& device) {
  const ScopedCudaContext in_context(device);
  const auto owner = std::make_shared<Resources>(device);
  CUdeviceptr address = 0;
  check_allocation(driver().cuMemAlloc(&address, bytes), "cuMemAlloc", bytes, device);
  owner->release_with(driver().cuMemFree, address);
  return {owner, reinterpret_cast<void*>(address)};
}

std::shared_ptr<void> allocate_on_gpu(size_t bytes, int device) {
  return allocate_device_memory(bytes, Device::open(device));
}

void* allocate_mapped(size_t bytes, Resources& owner) {
  void* memory = nullptr;
  UNISONO_CUDA(cuMemHostAlloc, &memory, bytes,
               CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
  owner.release_with(driver().cuMemFreeHost, memory);
  return std::memset(memory, 0, bytes);
}

void clear_now(const Device& device, Bytes bytes) {
  const ScopedCudaContext in_context(device);
  Resources owner(device);
  CUstream stream = create_stream(owner);
  clear_on(stream, bytes);
  UNISONO_CUDA(cuStreamSynchronize, stream);
}

}  // namespace unisono::internal
