// Devices, contexts and modules.
#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <list>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <unisono/cuda_arguments.hpp>

#include "driver.hpp"
#include "grid.hpp"

using namespace simulator;
using unisono::cuda::AllReduceArguments;

struct CUfunc_st {
  void (*body)(AllReduceArguments);
  CUcontext context;
  unsigned most_shared_bytes = 48 << 10;
};

struct CUmod_st {
  std::string ptx;  // empty for a fatbin
  CUcontext context;
  std::list<CUfunc_st> functions = {};
};

namespace {

constinit auto contexts = []<int... Device>(std::integer_sequence<int, Device...>) {
  return std::array{CUctx_st{Device, 1U << Device}...};
}(std::make_integer_sequence<int, kDevices>());
thread_local std::vector<CUcontext> context_stack;
std::mutex modules_mutex;
std::list<CUmod_st> modules;

}  // namespace

bool simulator::has_defect(std::string_view defect) {
  const char* list = std::getenv("SIMULATOR_DEFECT");
  return list != nullptr &&
         (',' + std::string(list) + ',').find(',' + std::string(defect) + ',') != std::string::npos;
}

CUcontext simulator::current_context() {
  return context_stack.empty() ? nullptr : context_stack.back();
}

CUresult cuInit(unsigned /*flags*/) {
  return has_defect("no_driver") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** pStr) {
  *pStr = error == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : nullptr;
  return *pStr != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) { return *count = kDevices, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  if (dev < 0 || dev >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
  if (len <= 0) return CUDA_ERROR_INVALID_VALUE;
  return std::snprintf(name, len, "Simulated GPU"), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice /*dev*/) {
  *pi = has_defect("no_multicast") ? 0 : 1;
  return attrib == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED ? CUDA_SUCCESS
                                                           : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceCanAccessPeer(int* canAccessPeer, CUdevice dev, CUdevice peerDev) {
  return *canAccessPeer = dev != peerDev && !has_defect("no_peer_access") ? 1 : 0, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return *pctx = &contexts.at(dev), CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) { return context_stack.push_back(ctx), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *pctx = context_stack.back();
  return context_stack.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* pctx) { return *pctx = current_context(), CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice* device) {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return *device = current_context()->device, CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long* ctxId) {
  if (ctx == nullptr) ctx = current_context();
  if (ctx == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return *ctxId = ctx->device + 1, CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  REQUIRE_IDLE_CONTEXT();
  return synchronize(current_context()), CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned /*Flags*/) {
  REQUIRE_IDLE_CONTEXT();
  if (peerContext == current_context() || has_defect("no_peer_access"))
    return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const unsigned bit = 1U << peerContext->device;
  return (current_context()->peers.fetch_or(bit) & bit) != 0
             ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
             : CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  REQUIRE_IDLE_CONTEXT();
  const bool is_fatbin = std::strncmp(static_cast<const char*>(image), "\x50\xed\x55\xba", 4) == 0;
  const std::string ptx = is_fatbin ? "" : static_cast<const char*>(image);
  if (!is_fatbin && ptx.find(".version") == std::string::npos) return CUDA_ERROR_INVALID_IMAGE;
  const std::scoped_lock lock(modules_mutex);
  return *module = &modules.emplace_back(ptx, current_context()), CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
  const std::scoped_lock lock(modules_mutex);
  return modules.remove_if([&](const CUmod_st& module) { return &module == hmod; }) == 1
             ? CUDA_SUCCESS
             : CUDA_ERROR_INVALID_VALUE;
}

// A kernel is the host function of the same name, which was compiled from the same source.
CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  void* body = dlsym(RTLD_DEFAULT, name);
  const bool declared =
      hmod->ptx.empty() || hmod->ptx.find(std::string(".entry ") + name + '(') != std::string::npos;
  if (body == nullptr || !declared) return CUDA_ERROR_NOT_FOUND;
  return *hfunc = &hmod->functions.emplace_back(
             reinterpret_cast<void (*)(AllReduceArguments)>(body), hmod->context),
         CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
  if (attrib != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value < 0 || value > 227 << 10)
    return CUDA_ERROR_INVALID_VALUE;
  return hfunc->most_shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned /*gridDimY*/,
                        unsigned /*gridDimZ*/, unsigned blockDimX, unsigned /*blockDimY*/,
                        unsigned /*blockDimZ*/, unsigned sharedMemBytes, CUstream hStream,
                        void** kernelParams, void** /*extra*/) {
  if (f->context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
  if (sharedMemBytes > f->most_shared_bytes || gridDimX == 0 || blockDimX == 0)
    return CUDA_ERROR_INVALID_VALUE;
  auto arguments = *static_cast<AllReduceArguments*>(kernelParams[0]);
  for (unsigned rank = 0; rank < arguments.ranks; ++rank) {
    if (!is_accessible(arguments.workspaces[rank])) return CUDA_ERROR_ILLEGAL_ADDRESS;
    if (rank == arguments.rank || !has_defect("dropped_writes")) continue;
    CUdeviceptr nowhere = 0;
    cuMemAlloc(&nowhere, 8 << 20);
    arguments.workspaces[rank] = reinterpret_cast<unisono::cuda::Workspace*>(nowhere);
  }
  // A real kernel would fault only once it ran, so the launch succeeds.
  constexpr uintptr_t kNeverMapped = 4096;
  if (arguments.count != 0 && reinterpret_cast<uintptr_t>(arguments.in) < kNeverMapped) {
    return f->context->crashed = true, CUDA_SUCCESS;
  }
  return enqueue(hStream, [=, body = f->body] {
    const char* seed = std::getenv("SIMULATOR_SEED");
    thread_local std::mt19937 random(
        (seed != nullptr ? std::stoul(seed) * unisono::cuda::max_ranks : 0) + arguments.rank);
    run_grid(gridDimX, blockDimX, [&] { body(arguments); }, random);
  });
}
