// The CUDA driver API, loaded at run time, and RAII helpers for its contexts and resources.
#pragma once

#include <cuda.h>

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "core/call.hpp"

// Drivers before 12.3 have only these versions, which the cuda.h of 13 no longer declares.
extern "C" {
// NOLINTNEXTLINE(readability-redundant-declaration)
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** nodes, size_t* count);
CUresult cuGraphAddDependencies_v1(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   size_t count);
}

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
  X(cuThreadExchangeStreamCaptureMode) X(cuStreamIsCapturing) X(cuStreamGetCaptureInfo_v2) \
  X(cuGraphAddEventRecordNode) X(cuGraphAddDependencies_v1) X(cuStreamWriteValue32) \
  X(cuDriverGetVersion) X(cuCtxGetDevice) X(cuStreamGetCtx) X(cuPointerGetAttributes) \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphInstantiate) X(cuGraphLaunch) \
  X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuUserObjectCreate) X(cuGraphRetainUserObject)
// clang-format on

// Calls a driver function, and throws `out_of_memory`, `unsupported` or `system` if it fails.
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
// call tries again. A function that the driver lacks gives CUDA_ERROR_NOT_SUPPORTED.
const Driver& driver();

// The newest CUDA that the driver is for, as 1000 * major + 10 * minor.
int driver_version();

// Set once the process is exiting, and has shut the driver down. Its errors are then no faults.
inline std::atomic<bool> has_driver_ended{false};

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

// Both throw `invalid_argument`, naming both GPUs, for what belongs to another than `device`, whose
// context must be current. Host memory and managed memory go with any.
void require_on(const Device& device, CUstream stream);
void require_on(const Device& device, ConstBuffer buffer);

// Zeroed host memory, which the GPU reads and writes at the same address.
void* allocate_mapped(size_t bytes, Resources& owner);

// Zeroes device memory, and waits until that is done.
void clear_now(const Device& device, Bytes bytes);

// Allocates with cuMemAlloc, and frees with the last copy of the pointer.
std::shared_ptr<void> allocate_device_memory(size_t bytes, const Device& device);
// Like check_cuda(), but an out-of-memory error names the size and the GPU.
void check_allocation(CUresult result, const char* function, size_t bytes, const Device& device);

// The `unsupported` error for a rank whose GPU cannot access the memory of `rank`.
Error unreachable(int rank, std::string_view why);

}  // namespace unisono::internal
