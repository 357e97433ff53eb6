// The NCCL that the program has loaded, and the little that the layer needs of the CUDA driver.
#pragma once

#include "layer.hpp"

// Calls NCCL's own function. That gives ncclInvalidUsage if it is too old to have it.
#define UNISONO_REAL(function, ...)                                                         \
  ::unisono::nccl::call_real<decltype(&(function))>([] { return #function; } __VA_OPT__(, ) \
                                                        __VA_ARGS__)

namespace unisono::nccl {

// Returns whether there is an NCCL.
bool load_real(Dlsym dlsym);
// Null if NCCL lacks it.
void* find_real(const char* name);

// NCCL calls some of its own exported functions, which then arrive at our entry points.
inline thread_local int depth_in_nccl = 0;

// The type of `name` gives each call site its own `function`.
template <class Function, class Name, class... Arguments>
ncclResult_t call_real(Name name, Arguments... arguments) {
  static const auto function = reinterpret_cast<Function>(find_real(name()));
  if (function == nullptr) return ncclInvalidUsage;
  ++depth_in_nccl;
  const ncclResult_t result = function(arguments...);
  --depth_in_nccl;
  return result;
}

ncclResult_t enqueue_real(const Call& call);
const char* real_last_error(ncclComm_t comm);

// The calling thread's CUDA context, which says what GPU a new communicator is for.
void* current_context();
void make_current(void* context);
bool is_capturing(cudaStream_t stream);
// What `later` is given from now on waits for all that `earlier` has been given. Returns false
// if the driver refuses.
[[nodiscard]] bool order_streams(cudaStream_t earlier, cudaStream_t later);

}  // namespace unisono::nccl
