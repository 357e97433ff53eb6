// The runtime double's memory.
#include <array>

#include "runtime.hpp"

using namespace runtime;

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  *devPtr = nullptr;
  return size == 0 ? cudaSuccess : DRIVER(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(devPtr), size));
}

cudaError_t cudaFree(void* devPtr) {
  return DRIVER(devPtr != nullptr ? cuMemFree(address_of(devPtr)) : CUDA_SUCCESS);
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned flags) {
  return DRIVER(cuMemHostAlloc(pHost, size, flags));
}

cudaError_t cudaFreeHost(void* ptr) { return cudaFree(ptr); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = size_t{16} << 30, cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  *attributes = {};
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 2> values{&attributes->type, &attributes->device};
  attributes->devicePointer = const_cast<void*>(ptr);
  return result_of(
      cuPointerGetAttributes(names.size(), names.data(), values.data(), address_of(ptr)));
}

// Pageable memory is read, or written, before the call returns.
cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const auto is_pageable = [](const void* pointer) {
    cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, pointer),
           attributes.type == cudaMemoryTypeUnregistered;
  };
  if (const cudaError_t error =
          DRIVER(cuMemcpyAsync(address_of(dst), address_of(src), count, stream)))
    return error;
  return is_pageable(dst) || is_pageable(src) ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(dst, src, count, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return DRIVER(cuMemsetD8Async(address_of(devPtr), value, count, stream));
}

cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return cudaMemsetAsync(devPtr, value, count, nullptr);
}
