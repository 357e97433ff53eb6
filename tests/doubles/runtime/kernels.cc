// The kernels that a program registers as it starts. PyTorch has many thousands, so each is parsed
// only at its first launch, from the PTX of a fatbin that must not be compressed.
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "runtime.hpp"

using namespace runtime;

namespace {

struct Wrapper {
  int magic;
  int version;
  const char* fatbin;
};

struct Kernel {
  const Wrapper* wrapper;
  const char* name;
  std::map<int, CUfunction> by_device = {};
};

std::mutex kernels_mutex;

std::map<const void*, Kernel>& kernels() {
  static auto& all = *new std::map<const void*, Kernel>();
  return all;
}

// A module of this kernel alone. Empty if it has no PTX.
std::string ptx_of(const Kernel& kernel) {
  uint64_t bytes = 0;
  std::memcpy(&bytes, kernel.wrapper->fatbin + 8, sizeof(bytes));
  const std::string_view all(kernel.wrapper->fatbin, bytes + 16);
  const size_t start = all.find(std::string(".entry ") + kernel.name + '(');
  if (start == std::string_view::npos) return "";
  size_t end = all.find('{', start) + 1;
  for (int depth = 1; depth != 0; ++end) depth += all[end] == '{' ? 1 : all[end] == '}' ? -1 : 0;
  return std::string(".version 8.0\n.target sm_80\n").append(all.substr(start, end - start));
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): what nvcc's code calls
#pragma GCC visibility push(default)
extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) { return static_cast<void**>(wrapper); }
void __cudaRegisterFatBinaryEnd(void** /*wrapper*/) {}
void __cudaUnregisterFatBinary(void** /*wrapper*/) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void** wrapper, const char* stub, const char* name) {
  const std::scoped_lock lock(kernels_mutex);
  kernels()[stub] = {reinterpret_cast<Wrapper*>(wrapper), name};
}
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

cudaError_t cudaLaunchKernel(const void* func, dim3 gridDim, dim3 blockDim, void** args,
                             size_t sharedMem, cudaStream_t stream) {
  std::unique_lock lock(kernels_mutex);
  Kernel& kernel = kernels().at(func);
  CUfunction& function = kernel.by_device[enter()];
  CUmodule module = nullptr;
  if (function == nullptr &&
      (cuModuleLoadData(&module, ptx_of(kernel).c_str()) != CUDA_SUCCESS ||
       cuModuleGetFunction(&function, module, kernel.name) != CUDA_SUCCESS)) {
    std::fprintf(stderr, "Runtime double: cannot run %s\n", kernel.name);
    return result_of(CUDA_ERROR_NO_BINARY_FOR_GPU);
  }
  lock.unlock();
  return result_of(cuLaunchKernel(function, gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y,
                                  blockDim.z, sharedMem, stream, args, nullptr));
}
