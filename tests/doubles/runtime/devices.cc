// The runtime double's devices and errors.
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "runtime.hpp"

using namespace runtime;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  return result_of(cuDriverGetVersion(driverVersion));
}

cudaError_t cudaGetDeviceCount(int* count) {
  const CUresult started = cuInit(0);
  return result_of(started != CUDA_SUCCESS ? started : cuDeviceGetCount(count));
}

cudaError_t cudaSetDevice(int device) {
  CUdevice known = 0;
  if (const CUresult result = cuDeviceGet(&known, device)) return result_of(result);
  CUcontext context = nullptr;
  cuDevicePrimaryCtxRetain(&context, known);
  return result_of(cuCtxSetCurrent(context));
}

cudaError_t cudaGetDevice(int* device) {
  CUcontext context = simulator::current_context();
  return *device = context != nullptr ? context->device : 0, cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return DRIVER(cuCtxSynchronize()); }
cudaError_t cudaDeviceReset() { return cudaDeviceSynchronize(); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  if (cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attr), device) != CUDA_SUCCESS)
    *value = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  *prop = {};
  std::strcpy(prop->name, "Simulated GPU");
  cuDeviceGetUuid_v2(&prop->uuid, device);
  cudaDeviceGetAttribute(&prop->major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&prop->minor, cudaDevAttrComputeCapabilityMinor, device);
  cudaDeviceGetAttribute(&prop->multiProcessorCount, cudaDevAttrMultiProcessorCount, device);
  prop->totalGlobalMem = size_t{16} << 30;
  prop->pciBusID = device;
  prop->warpSize = 32;
  prop->maxThreadsPerBlock = 1024;
  prop->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  return result_of(cuDeviceGetPCIBusId(pciBusId, len, device));
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  return result_of(cuDeviceCanAccessPeer(canAccessPeer, device, peerDevice));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned /*cudaVersion*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* driverStatus) {
  *funcPtr = dlsym(RTLD_DEFAULT, symbol);
  if (driverStatus != nullptr)
    *driverStatus =
        *funcPtr != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
