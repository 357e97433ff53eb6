// The CUDA driver API, loaded at run time, and RAII helpers for its contexts and resources.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <vector>

#include "core/call.hpp"

// cuda.h turns some of these names into versioned ones, in the members and their uses alike.
// clang-format off
#define UNISONO_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuGetErrorName) X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetAttribute) \
  X(cuDeviceGetUuid_v2) X(cuDeviceGetPCIBusId) X(cuDeviceTotalMem) X(cuDeviceCanAccessPeer) \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxGetId) \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute) \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor) X(cuLaunchKernel) \
  X(cuMemAlloc) X(cuMemFree) X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuMemHostAlloc) \
  X(cuMemFreeHost) X(cuMemsetD8Async) X(cuMemcpyAsync) \
  X(cuMemGetAllocationGranularity) X(cuMemCreate) X(cuMemRelease) X(cuMemAddressReserve) \
  X(cuMemAddressFree) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess) \
  X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle) \
  X(cuMulticastGetGranularity) X(cuMulticastCreate) X(cuMulticastAddDevice) \
  X(cuMulticastBindMem) X(cuMulticastUnbind) \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamQuery) \
  X(cuStreamWaitEvent) X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery) \
  X(cuEventSynchronize) \
  X(cuThreadExchangeStreamCaptureMode) X(cuStreamIsCapturing) X(cuStreamGetCaptureInfo_v3) \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphInstantiate) X(cuGraphLaunch) \
  X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuUserObjectCreate) X(cuGraphRetainUserObject)
// clang-format on

// Calls a driver function, and throws `out_of_memory` or `system` if it fails.
#define UNISONO_CUDA(function, ...) \
  ::unisono::internal::check_cuda(::unisono::internal::driver().function(__VA_ARGS__), #function)

namespace unisono::internal {

struct Driver {
#define UNISONO_MEMBER(function) \
  decltype(&::function) function;  // NOLINT(bugprone-macro-parentheses)
  UNISONO_DRIVER_FUNCTIONS(UNISONO_MEMBER)
#undef UNISONO_MEMBER
};

// Loads and initialises the driver at first use. On failure it throws `unsupported`, and the next
// call tries again.
const Driver& driver();

void check_cuda(CUresult result, const char* function);

// Both enqueue in the current CUDA context. They skip empty ranges, and a copy onto itself.
void copy_on(CUstream stream, ConstBytes from, void* to);
void clear_on(CUstream stream, Bytes bytes);

// A device and its primary context, which the CUDA runtime uses too. Like the runtime, we retain
// that context for the life of the process.
struct Device {
  static Device open(int ordinal);
  // Looks up the device without creating a CUDA context.
  static CUdevice find(int ordinal);

  CUdevice handle;
  CUcontext context;
};

// Makes a device's CUDA context current for a scope. It also sets this thread's capture mode to
// relaxed. In any other mode, an allocation, a free, a synchronisation or a query could invalidate
// a stream capture that another thread has open.
class ScopedCudaContext {
 public:
  explicit ScopedCudaContext(const Device& device) {
    UNISONO_CUDA(cuCtxPushCurrent, device.context);
    driver().cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ScopedCudaContext(const ScopedCudaContext&) = delete;
  ScopedCudaContext& operator=(const ScopedCudaContext&) = delete;
  ~ScopedCudaContext() {
    CUcontext ours = nullptr;
    driver().cuThreadExchangeStreamCaptureMode(&mode_);
    driver().cuCtxPopCurrent(&ours);
  }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Owns driver objects of one device, and releases them in reverse order, in that device's context.
class Resources {
 public:
  explicit Resources(const Device& device) : device_(device) {}
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources() { release(); }

  // Arranges for release() to call `function(arguments...)`.
  template <class Function, class... Arguments>
  void release_with(Function function, Arguments... arguments) {
    releases_.emplace_back([=] { function(arguments...); });
  }

  void release() noexcept;
  // Forgets everything owned so far, which then lives until the process ends.
  void leak() { releases_.clear(); }

 private:
  Device device_;
  std::vector<std::function<void()>> releases_;
};

// A non-blocking stream in the current context.
CUstream create_stream(Resources& owner);
// An event without timing, in the current context.
CUevent create_event(Resources& owner);

// Whether the event's stream has reached it. Throws if the GPU has failed.
bool has_passed(CUevent event);

// Zeroes device memory, and waits until that is done.
void clear_now(const Device& device, Bytes bytes);

// Allocates with cuMemAlloc, and frees with the last copy of the pointer.
std::shared_ptr<void> allocate_device_memory(size_t bytes, const Device& device);
// Like check_cuda(), but an out-of-memory error names the size and the GPU.
void check_allocation(CUresult result, const char* function, size_t bytes, const Device& device);

// The `unsupported` error for a rank whose GPU cannot access the memory of `rank`.
Error unreachable(int rank, std::string_view why);

}  // namespace unisono::internal
