// Finds the functions of NCCL and of the driver.
#include "real.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>

namespace unisono::nccl {
namespace {

Dlsym libc_dlsym = nullptr;
void* real_nccl = nullptr;

// Without a driver this does nothing, and NCCL will report that. No two of the functions have
// the same type, so each has its own `function`.
template <class Function, class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  static void* const function = driver != nullptr ? libc_dlsym(driver, name) : nullptr;
  if (function != nullptr) reinterpret_cast<Function>(function)(arguments...);
}

}  // namespace

// If the program has loaded an NCCL, from wherever, its name finds that one.
bool load_real(Dlsym dlsym) {
  libc_dlsym = dlsym;
  real_nccl = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (real_nccl == nullptr) std::fprintf(stderr, "unisono nccl: %s\n", dlerror());
  return real_nccl != nullptr;
}

void* find_real(const char* name) { return libc_dlsym(real_nccl, name); }

ncclResult_t enqueue_real(const Call& call) {
  const auto [kind, in, out, count, type, op, peer, comm, stream] = call;
  switch (kind) {
    case Kind::all_reduce:
      return UNISONO_REAL(ncclAllReduce, in, out, count, type, op, comm, stream);
    case Kind::reduce:
      return UNISONO_REAL(ncclReduce, in, out, count, type, op, peer, comm, stream);
    case Kind::reduce_scatter:
      return UNISONO_REAL(ncclReduceScatter, in, out, count, type, op, comm, stream);
    case Kind::all_gather:
      return UNISONO_REAL(ncclAllGather, in, out, count, type, comm, stream);
    case Kind::all_to_all:
      return UNISONO_REAL(ncclAlltoAll, in, out, count, type, comm, stream);
    case Kind::broadcast:
      return UNISONO_REAL(ncclBroadcast, in, out, count, type, peer, comm, stream);
    case Kind::gather:
      return UNISONO_REAL(ncclGather, in, out, count, type, peer, comm, stream);
    case Kind::scatter:
      return UNISONO_REAL(ncclScatter, in, out, count, type, peer, comm, stream);
    case Kind::send:
      return UNISONO_REAL(ncclSend, in, count, type, peer, comm, stream);
    case Kind::receive:
      return UNISONO_REAL(ncclRecv, out, count, type, peer, comm, stream);
  }
  return ncclInternalError;
}

const char* real_last_error(ncclComm_t comm) {
  return reinterpret_cast<decltype(&ncclGetLastError)>(find_real("ncclGetLastError"))(comm);
}

void* current_context() {
  CUcontext context = nullptr;
  call_driver<decltype(&cuCtxGetCurrent)>("cuCtxGetCurrent", &context);
  return context;
}

void make_current(void* context) {
  call_driver<decltype(&cuCtxSetCurrent)>("cuCtxSetCurrent", static_cast<CUcontext>(context));
}

bool is_capturing(cudaStream_t stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  call_driver<decltype(&cuStreamIsCapturing)>("cuStreamIsCapturing", stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void order_streams(cudaStream_t earlier, cudaStream_t later) {
  void* const callers = current_context();
  auto* context = static_cast<CUcontext>(callers);
  call_driver<decltype(&cuStreamGetCtx)>("cuStreamGetCtx", earlier, &context);
  make_current(context);
  CUevent event = nullptr;
  call_driver<decltype(&cuEventCreate)>("cuEventCreate", &event, CU_EVENT_DISABLE_TIMING);
  call_driver<decltype(&cuEventRecord)>("cuEventRecord", event, earlier);
  call_driver<decltype(&cuStreamWaitEvent)>("cuStreamWaitEvent", later, event, 0U);
  call_driver<decltype(&cuEventDestroy)>("cuEventDestroy_v2", event);
  make_current(callers);
}

}  // namespace unisono::nccl
