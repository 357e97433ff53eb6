#include "base/errors.hpp"
#include "base/text.hpp"
#include "cuda/driver/driver.hpp"
#include "cuda/platform.hpp"

namespace unisono::internal {

std::shared_ptr<void> allocate_on_gpu(size_t bytes, int device) {
  const Device opened = Device::open(device);
  const InContext in_context(opened);
  const auto owner = std::make_shared<Resources>(opened);
  CUdeviceptr address = 0;
  const CUresult result = driver().cuMemAlloc(&address, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    throw Error(Code::out_of_memory,
                fmt::format("cannot allocate {} on GPU {}", format_size(bytes), device));
  check_cuda(result, "cuMemAlloc");
  owner->release_with(driver().cuMemFree, address);
  return {owner, reinterpret_cast<void*>(address)};
}

}  // namespace unisono::internal
