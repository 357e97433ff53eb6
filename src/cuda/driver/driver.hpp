// The CUDA driver, loaded at run time.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <utility>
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

// Loads and starts it at first use. Throws `unsupported`, and tries again the next time.
const Driver& driver();

void check_cuda(CUresult result, const char* function);

// These two are enqueued in the current context, and do nothing where there is nothing to do.
void copy_on(CUstream stream, ConstBytes from, void* to);
void clear_on(CUstream stream, Bytes bytes);

// A device and its primary context, which is the one that the CUDA runtime uses too. As the runtime
// does, we keep that context for the life of the process.
struct Device {
  static Device open(int ordinal);
  // Makes no context.
  static CUdevice find(int ordinal);

  CUdevice handle;
  CUcontext context;
};

// Makes a context current while it lives. It also relaxes this thread's capture mode: in any other,
// to allocate, free, wait or ask would invalidate a capture that another thread has open.
class InContext {
 public:
  explicit InContext(const Device& device) {
    UNISONO_CUDA(cuCtxPushCurrent, device.context);
    driver().cuThreadExchangeStreamCaptureMode(&mode_);
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    CUcontext ours = nullptr;
    driver().cuThreadExchangeStreamCaptureMode(&mode_);
    driver().cuCtxPopCurrent(&ours);
  }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Owns what was made on one device, and releases it in reverse order, in that device's context.
class Resources {
 public:
  explicit Resources(const Device& device) : device_(device) {}
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources() { release(); }

  // Calls `function(arguments...)` at the end.
  template <class Function, class... Arguments>
  void release_with(Function function, Arguments... arguments) {
    releases_.emplace_back([=] { function(arguments...); });
  }

  void release() noexcept;
  // Leaves all so far to the end of the process.
  void keep_for_good() { releases_.clear(); }

 private:
  Device device_;
  std::vector<std::function<void()>> releases_;
};

// A non-blocking stream in the current context.
CUstream create_stream(Resources& owner);
// An event that keeps no time, likewise.
CUevent create_event(Resources& owner);

// Whether its stream has passed an event. Throws if the GPU has failed.
bool has_passed(CUevent event);

// Returns when the memory is clear.
void clear_now(const Device& device, Bytes bytes);

// With cuMemAlloc.
std::shared_ptr<void> allocate_plainly(size_t bytes, const Device& device);
// As check_cuda, but a lack of memory says how much was wanted where.
void check_allocation(CUresult result, const char* function, size_t bytes, const Device& device);

// The `unsupported` of a rank whose GPU cannot use the memory of `rank`.
Error unreachable(int rank, std::string_view why);

}  // namespace unisono::internal
