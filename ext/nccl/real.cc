// Finds the functions of NCCL and of the driver.
#include "real.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>

namespace unisono::nccl {
namespace {

Dlsym libc_dlsym = nullptr;
void* real_nccl = nullptr;

// The type of `name` gives each call site its own `function`.
template <class Function, class Name, class... Arguments>
bool call_driver(Name name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  static void* const function = driver != nullptr ? libc_dlsym(driver, name()) : nullptr;
  return function != nullptr && reinterpret_cast<Function>(function)(arguments...) == CUDA_SUCCESS;
}

// Returns whether it succeeded. Without a driver it does not, and NCCL will report that.
#define UNISONO_DRIVER(function, ...) \
  call_driver<decltype(&(function))>([] { return #function; }, __VA_ARGS__)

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
  UNISONO_DRIVER(cuCtxGetCurrent, &context);
  return context;
}

void make_current(void* context) {
  UNISONO_DRIVER(cuCtxSetCurrent, static_cast<CUcontext>(context));
}

bool is_capturing(cudaStream_t stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  UNISONO_DRIVER(cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool order_streams(cudaStream_t earlier, cudaStream_t later) {
  void* const callers = current_context();
  CUcontext context = nullptr;
  if (!UNISONO_DRIVER(cuStreamGetCtx, earlier, &context)) return false;
  make_current(context);
  CUevent event = nullptr;
  const bool is_ordered = UNISONO_DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING) &&
                          UNISONO_DRIVER(cuEventRecord, event, earlier) &&
                          UNISONO_DRIVER(cuStreamWaitEvent, later, event, 0U);
  if (event != nullptr) UNISONO_DRIVER(cuEventDestroy_v2, event);
  make_current(callers);
  return is_ordered;
}

}  // namespace unisono::nccl
