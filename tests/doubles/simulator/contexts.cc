// The simulated driver's devices and contexts.
#include <unistd.h>

#include <array>
#include <cstdio>
#include <string>
#include <utility>
#include <vector>

#include "driver.hpp"

using namespace simulator;

namespace {

constinit auto contexts = []<int... Device>(std::integer_sequence<int, Device...>) {
  return std::array{CUctx_st{Device}...};
}(std::make_integer_sequence<int, kDevices>());
thread_local std::vector<CUcontext> context_stack;

}  // namespace

bool simulator::has_defect(std::string_view defect) {
  const char* list = std::getenv("SIMULATOR_DEFECT");
  return list != nullptr &&
         (',' + std::string(list) + ',').find(',' + std::string(defect) + ',') != std::string::npos;
}

unsigned simulator::setting(const char* variable, unsigned otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::stoul(text) : otherwise;
}

CUcontext simulator::current_context() {
  return context_stack.empty() ? nullptr : context_stack.back();
}

CUresult cuInit(unsigned /*flags*/) {
  static const pid_t starter = getpid();
  if (starter != getpid()) return CUDA_ERROR_NOT_INITIALIZED;  // in a forked child
  return has_defect("no_driver") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* driverVersion) {
  return *driverVersion = has_defect("cuda_12") ? 12000 : CUDA_VERSION, CUDA_SUCCESS;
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

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice dev) {
  return *uuid = {{'G', 'P', 'U', static_cast<char>(dev)}}, CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* pciBusId, int len, CUdevice dev) {
  return std::snprintf(pciBusId, len, "0000:%02X:00.0", dev), CUDA_SUCCESS;
}

// Reports little memory, because the library sizes some scratch memory by this value.
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*dev*/) {
  return *bytes = 256 << 20, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice /*dev*/) {
  switch (attrib) {
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
      if (has_defect("cuda_12")) return CUDA_ERROR_INVALID_VALUE;
      return *pi = has_defect("no_multicast") || architecture() < 90 ? 0 : 1, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return *pi = 1, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return *pi = static_cast<int>(multiprocessors()), CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *pi = static_cast<int>(architecture() / 10), CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return *pi = static_cast<int>(architecture() % 10), CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDeviceCanAccessPeer(int* canAccessPeer, CUdevice dev, CUdevice peerDev) {
  return *canAccessPeer = dev != peerDev && !has_defect("no_peer_access") ? 1 : 0, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  contexts.at(dev).is_active = true;
  return *pctx = &contexts.at(dev), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned* flags, int* active) {
  return *flags = 0, *active = contexts.at(dev).is_active ? 1 : 0, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) { return context_stack.push_back(ctx), CUDA_SUCCESS; }

CUresult cuCtxSetCurrent(CUcontext ctx) {
  if (!context_stack.empty()) context_stack.pop_back();
  return ctx != nullptr ? cuCtxPushCurrent(ctx) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* pctx) { return *pctx = current_context(), CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice* device) {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return *device = current_context()->device, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *pctx = context_stack.back();
  return context_stack.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long* ctxId) {
  if (ctx == nullptr) ctx = current_context();
  if (ctx == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return *ctxId = ctx->device + 1, CUDA_SUCCESS;
}
