// NVSHMEM 3.4 or later, loaded at run time. The part of its binary interface that we use is
// restated here, so that the build needs no NVSHMEM. tests/cuda/vendors_test.cc checks this file
// against NVSHMEM's headers.
#pragma once

#include <cuda.h>

#include <array>
#include <map>
#include <string>

#include <unisono/types.hpp>

namespace unisono::internal::nvshmem {

using Team = int32_t;

inline constexpr Team kNoTeam = -1;
inline constexpr unsigned kStartWithUniqueId = 1 << 3;
inline constexpr long kTeamHasUniqueId = 2;

enum class Status : int { not_started, bootstrapped, started, gpus_shared, gpus_shared_with_mps };
enum class Change : int { set = 9, add = 10 };
enum class Test : int { eq, ne, gt, le, lt, ge };

// Each of these structs starts with a word that holds its version and its size.
struct UniqueId {
  int version = (1 << 16) + sizeof(UniqueId);
  std::array<char, 124> bytes{};
};

struct Attributes {
  int version = (1 << 16) + sizeof(Attributes);
  void* mpi_communicator = nullptr;
  int arguments_version = (1 << 16) + 128;
  alignas(8) int id_version = (1 << 16) + 24;
  UniqueId* id = nullptr;
  int rank = -1;
  int ranks = -1;
  std::array<char, 96> reserved{};
};

struct TeamConfig {
  int version = (2 << 16) + sizeof(TeamConfig);
  int contexts = -1;
  uint64_t id = 0;
  std::array<char, 48> reserved{};
};

using TeamCall = int (*)(Team, void* to, const void* from, size_t count, CUstream);

struct Reducers {
  TeamCall reduce;
  TeamCall reduce_scatter;
};

struct Functions {
  std::string title;
  std::map<std::pair<DType, Op>, Reducers> reducers;
  void (*nvshmemx_vendor_get_version_info)(int*, int*, int*);
  int (*nvshmemx_get_uniqueid)(UniqueId*);
  int (*nvshmemx_set_attr_uniqueid_args)(int rank, int ranks, const UniqueId*, Attributes*);
  int (*nvshmemx_hostlib_init_attr)(unsigned flags, Attributes*);
  Status (*nvshmemx_init_status)();
  void (*nvshmemx_hostlib_finalize)();
  void* (*nvshmem_align)(size_t alignment, size_t bytes);
  void (*nvshmem_free)(void*);
  void* (*nvshmem_ptr)(const void*, int pe);
  int (*nvshmemx_team_get_uniqueid)(uint64_t*);
  int (*nvshmemx_team_init)(Team*, TeamConfig*, long mask, int ranks, int rank);
  void (*nvshmem_team_destroy)(Team);
  int (*nvshmemx_team_sync_on_stream)(Team, CUstream);
  int (*nvshmemx_barrier_on_stream)(Team, CUstream);
  int (*nvshmemx_broadcastmem_on_stream)(Team, void* to, const void* from, size_t, int root,
                                         CUstream);
  TeamCall nvshmemx_fcollectmem_on_stream;
  TeamCall nvshmemx_alltoallmem_on_stream;
  void (*nvshmemx_putmem_on_stream)(void* to, const void* from, size_t, int pe, CUstream);
  void (*nvshmemx_putmem_signal_on_stream)(void* to, const void* from, size_t, uint64_t* signal,
                                           uint64_t value, Change, int pe, CUstream);
  void (*nvshmemx_signal_op_on_stream)(uint64_t* signal, uint64_t value, Change, int pe, CUstream);
  void (*nvshmemx_getmem_on_stream)(void* to, const void* from, size_t, int pe, CUstream);
  void (*nvshmemx_signal_wait_until_on_stream)(uint64_t* signal, Test, uint64_t value, CUstream);
  void (*nvshmemx_quiet_on_stream)(CUstream);
};

// Loads NVSHMEM at first use. On failure it throws `unsupported`, and the next call tries again.
const Functions& library();

// Throws `system` unless `status` is 0.
void check(int status, const char* function);

}  // namespace unisono::internal::nvshmem

#define UNISONO_NVSHMEM(function, ...) \
  ::unisono::internal::nvshmem::check( \
      ::unisono::internal::nvshmem::library().function(__VA_ARGS__), #function)
