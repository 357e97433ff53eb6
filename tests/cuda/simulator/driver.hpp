// A stand-in for libcuda.so.1, with 16 devices. It enforces the preconditions that cuda.h states
// for the calls that we make. These variables, read at each use, change the machine:
//
//   SIMULATOR_SEED    seeds the scheduling
//   SIMULATOR_DEFECT  any of no_driver, no_peer_access, dropped_writes, no_multicast and
//                     out_of_memory, with commas between
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <atomic>
#include <cstdlib>
#include <functional>
#include <string_view>

struct CUctx_st {
  int device;
  std::atomic<unsigned> peers;  // a bit for each device whose memory it may use
  std::atomic<bool> crashed{false};
};

namespace simulator {

inline constexpr int kDevices = 16;

[[gnu::visibility("default")]] bool has_defect(std::string_view defect);

// Null if the thread has none.
[[gnu::visibility("default")]] CUcontext current_context();

// Whether this thread is capturing a stream, and so must neither allocate nor wait.
bool is_capturing();

// Waits for all streams of a context.
void synchronize(CUcontext context);

// Adds work to a stream of the current context, or to the graph that the stream is capturing.
[[gnu::visibility("default")]] CUresult enqueue(CUstream stream, std::function<void()> work);

// Whether a kernel in the current context may use this address.
bool is_accessible(const void* address);

}  // namespace simulator

// For calls that allocate, free or wait.
#define REQUIRE_IDLE_CONTEXT()                                                    \
  if (simulator::current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT; \
  if (simulator::is_capturing()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
