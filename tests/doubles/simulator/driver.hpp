// A stand-in for libcuda.so.1, with 16 devices. It enforces the preconditions that cuda.h states
// for the calls that we make, and interprets each kernel's PTX. These variables, read at each use,
// change the machine:
//
//   SIMULATOR_SEED             seeds the scheduling
//   SIMULATOR_ARCHITECTURE     picks among a fatbin's PTX, as a GPU would; 90 if unset
//   SIMULATOR_MULTIPROCESSORS  how many blocks can be resident on a device; 132 if unset
//   SIMULATOR_DEFECT           any of these, with commas between: no_driver, no_peer_access,
//                              no_nvlink, no_nvml, dropped_writes, no_multicast, out_of_memory,
//                              cuda_12 (a driver of 12.0, which lacks multicast and our module),
//                              and blocking_driver (queries and allocations block while a kernel
//                              runs)
//   SIMULATOR_MUTATION         PATTERN=>REPLACEMENT, a regular expression to break each line of PTX
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>

// Returns what this process's kernels have done since the last call of this function: the longest
// sequence of one-way trips between GPUs, and the bytes that GPUs have sent.
extern "C" void simulator_take_traffic(unsigned* trips, unsigned long long* bytes);

// Drivers before 12.3 have only this version, which cuda.h no longer declares.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                              cuuint64_t* id, CUgraph* graph,
                                              const CUgraphNode** nodes, size_t* count);
#pragma GCC visibility pop

#include <atomic>
#include <cstdlib>
#include <functional>
#include <string_view>

struct CUctx_st {
  int device;
  std::atomic<bool> is_active{false};
  std::atomic<bool> crashed{false};
  std::atomic<int> running{0};  // pieces of work
};

namespace simulator {

inline constexpr int kDevices = 16;

[[gnu::visibility("default")]] bool has_defect(std::string_view defect);

unsigned setting(const char* variable, unsigned otherwise);
inline unsigned architecture() { return setting("SIMULATOR_ARCHITECTURE", 90); }
inline unsigned multiprocessors() { return setting("SIMULATOR_MULTIPROCESSORS", 132); }

// Null if the thread has no current context.
[[gnu::visibility("default")]] CUcontext current_context();

// The check for a call that allocates, frees, synchronises or queries. If this thread's capture
// mode forbids such a call during an open capture, invalidates that capture and returns an error.
CUresult check_unsafe_call();
void block_if_driver_does();
// Waits for all streams of the current context.
void await_device();

// Adds work to a stream of the current context, or to the graph that the stream is capturing.
[[gnu::visibility("default")]] CUresult enqueue(CUstream stream, std::function<void()> work);

}  // namespace simulator

#define REQUIRE_NO_CAPTURE() \
  if (const CUresult refused = simulator::check_unsafe_call()) return refused
