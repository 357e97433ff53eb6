// The CUDA driver, loaded at run time.
#pragma once

#include <cuda.h>

#include <functional>
#include <utility>
#include <vector>

#include "base/call.hpp"

// cuda.h turns some of these names into versioned ones, in the members and their uses alike.
// clang-format off
#define UNISONO_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuGetErrorName) X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceCanAccessPeer) \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxGetId) \
  X(cuCtxSynchronize) X(cuCtxEnablePeerAccess) X(cuModuleLoadData) X(cuModuleUnload) \
  X(cuModuleGetFunction) X(cuFuncSetAttribute) X(cuLaunchKernel) X(cuMemAlloc) X(cuMemFree) \
  X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemsetD8Async) X(cuIpcGetMemHandle) \
  X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle) X(cuStreamCreate) X(cuStreamDestroy) \
  X(cuStreamSynchronize) X(cuStreamWaitEvent) X(cuEventCreate) X(cuEventDestroy) \
  X(cuEventRecord) X(cuMemCreate) X(cuMemRelease) X(cuMemAddressReserve) X(cuMemAddressFree) \
  X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess) X(cuMemExportToShareableHandle) \
  X(cuMemImportFromShareableHandle) X(cuMulticastGetGranularity) X(cuMulticastCreate) \
  X(cuMulticastAddDevice) X(cuMulticastBindMem) X(cuMulticastUnbind) X(cuStreamQuery) \
  X(cuThreadExchangeStreamCaptureMode) X(cuDeviceGetCount) X(cuEventQuery) \
  X(cuStreamIsCapturing) X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuMemcpyAsync) \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphInstantiate) X(cuGraphLaunch) \
  X(cuGraphDestroy) X(cuGraphExecDestroy)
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

  CUdevice handle;
  CUcontext context;
};

// Makes a context current while it lives.
class InContext {
 public:
  explicit InContext(const Device& device) { UNISONO_CUDA(cuCtxPushCurrent, device.context); }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    CUcontext ours = nullptr;
    driver().cuCtxPopCurrent(&ours);
  }
};

// Owns what was made on one device, and releases it in reverse order, in that device's context.
class Resources {
 public:
  explicit Resources(const Device& device) : device_(device) {}
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources();

  // Calls `function(arguments...)` at the end.
  template <class Function, class... Arguments>
  void release_with(Function function, Arguments... arguments) {
    releases_.emplace_back([=] { function(arguments...); });
  }

  // Leaves all so far to the end of the process.
  void keep_for_good() { releases_.clear(); }

 private:
  Device device_;
  std::vector<std::function<void()>> releases_;
};

// A non-blocking stream in the current context.
CUstream create_stream(Resources& owner);

}  // namespace unisono::internal
