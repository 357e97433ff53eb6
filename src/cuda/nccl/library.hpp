// NCCL 2.18 or later, loaded at run time. Its binary interface is stable, and is restated here so
// that the build needs no NCCL. tests/cuda/vendors_test.cc checks this file against nccl.h.
#pragma once

#include <cuda.h>

#include <array>
#include <string>

#include <climits>

namespace unisono::internal::nccl {

inline constexpr int kOldestVersion = 21800;
// Before this version, NCCL keeps a non-blocking call's state in the calling thread. Other threads
// race with that thread when they poll or abort.
inline constexpr int kOldestNonBlocking = 22700;
inline constexpr int kNoColor = -1;
inline constexpr int kSymmetricWindow = 1;

using Comm = struct Opaque*;

struct UniqueId {
  std::array<char, 128> bytes;
};

enum class Result : int { success = 0, invalid_usage = 5, in_progress = 7 };
enum class Operator : int { sum, prod, max, min, avg };
enum class Type : int { i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3fn, f8e5m2 };

// ncclConfig_t as of NCCL 2.18. Later versions only add fields, and give them defaults.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = 0;
  int cluster_size = INT_MIN;  // INT_MIN leaves a setting to NCCL
  int min_blocks = INT_MIN;
  int max_blocks = INT_MIN;
  const char* network = nullptr;
  int split_share = INT_MIN;
  int padding = INT_MIN;  // a later version's field lies here
};

struct Functions {
  std::string title;
  int version;
  Result (*ncclGetVersion)(int*);
  Result (*ncclGetUniqueId)(UniqueId*);
  Result (*ncclCommInitRankConfig)(Comm*, int ranks, UniqueId, int rank, Config*);
  Result (*ncclCommSplit)(Comm, int color, int key, Comm*, Config*);
  Result (*ncclCommGetAsyncError)(Comm, Result*);
  Result (*ncclCommDestroy)(Comm);
  Result (*ncclCommAbort)(Comm);
  const char* (*ncclGetErrorString)(Result);
  const char* (*ncclGetLastError)(Comm);
  Result (*ncclGroupStart)();
  Result (*ncclGroupEnd)();
  Result (*ncclAllReduce)(const void*, void*, size_t, Type, Operator, Comm, CUstream);
  Result (*ncclReduce)(const void*, void*, size_t, Type, Operator, int root, Comm, CUstream);
  Result (*ncclReduceScatter)(const void*, void*, size_t, Type, Operator, Comm, CUstream);
  Result (*ncclAllGather)(const void*, void*, size_t, Type, Comm, CUstream);
  Result (*ncclBroadcast)(const void*, void*, size_t, Type, int root, Comm, CUstream);
  Result (*ncclSend)(const void*, size_t, Type, int peer, Comm, CUstream);
  Result (*ncclRecv)(void*, size_t, Type, int peer, Comm, CUstream);
  // These four are null before 2.19.
  Result (*ncclMemAlloc)(void**, size_t);
  Result (*ncclMemFree)(void*);
  Result (*ncclCommRegister)(Comm, void*, size_t, void** handle);
  Result (*ncclCommDeregister)(Comm, void* handle);
  // These two are null before 2.27.
  Result (*ncclCommWindowRegister)(Comm, void*, size_t, void** window, int flags);
  Result (*ncclCommWindowDeregister)(Comm, void* window);
};

// Loads NCCL at first use. On failure it throws `unsupported`, and the next call tries again.
const Functions& library();

// Returns true for `success` and false for `in_progress`. Throws for any other result.
bool check(Result result, const char* function);

}  // namespace unisono::internal::nccl

#define UNISONO_NCCL(function, ...)                                                            \
  ::unisono::internal::nccl::check(::unisono::internal::nccl::library().function(__VA_ARGS__), \
                                   #function)
