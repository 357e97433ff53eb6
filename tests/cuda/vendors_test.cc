// Checks what we assume of NCCL and NVSHMEM against their own headers and their real libraries.
#include <nccl.h>
#include <nvshmem_host.h>

#include <algorithm>
#include <ranges>

#include <gmock/gmock.h>

#include "core/errors.hpp"
#include "cuda/nccl/library.hpp"
#include "cuda/nvshmem/library.hpp"

namespace unisono::internal {
namespace {

template <class Ours, class... Theirs>
constexpr bool counts_up_as(Ours last, Theirs... values) {
  return std::ranges::equal(std::array{static_cast<int>(values)...},
                            std::views::iota(0, static_cast<int>(last) + 1));
}

// Whether the calling convention passes values of the two types in the same way.
template <class A, class B>
constexpr bool alike() {
  if constexpr (std::is_void_v<A> || std::is_void_v<B>) {
    return std::is_same_v<A, B>;
  } else {
    return sizeof(std::array<A, 1>) == sizeof(std::array<B, 1>) &&
           std::is_pointer_v<A> == std::is_pointer_v<B>;
  }
}

template <class R, class... As, class S, class... Bs>
constexpr bool called_alike(R (* /*ours*/)(As...), S (* /*theirs*/)(Bs...)) {
  return alike<R, S>() && (alike<As, Bs>() && ...);
}

#define SAME_CALL(vendor, name) \
  static_assert(called_alike(decltype(vendor::Functions::name)(), decltype (&(name))()))
#define SAME_PLACE(Ours, field, Theirs, their_field) \
  static_assert(offsetof(Ours, field) == offsetof(Theirs, their_field))

SAME_CALL(nccl, ncclGetVersion);
SAME_CALL(nccl, ncclGetUniqueId);
SAME_CALL(nccl, ncclCommInitRankConfig);
SAME_CALL(nccl, ncclCommSplit);
SAME_CALL(nccl, ncclCommGetAsyncError);
SAME_CALL(nccl, ncclCommDestroy);
SAME_CALL(nccl, ncclCommAbort);
SAME_CALL(nccl, ncclGetErrorString);
SAME_CALL(nccl, ncclGetLastError);
SAME_CALL(nccl, ncclGroupStart);
SAME_CALL(nccl, ncclGroupEnd);
SAME_CALL(nccl, ncclAllReduce);
SAME_CALL(nccl, ncclReduce);
SAME_CALL(nccl, ncclReduceScatter);
SAME_CALL(nccl, ncclAllGather);
SAME_CALL(nccl, ncclBroadcast);
SAME_CALL(nccl, ncclSend);
SAME_CALL(nccl, ncclRecv);
SAME_CALL(nccl, ncclMemAlloc);
SAME_CALL(nccl, ncclMemFree);
SAME_CALL(nccl, ncclCommRegister);
SAME_CALL(nccl, ncclCommDeregister);
SAME_CALL(nccl, ncclCommWindowRegister);
SAME_CALL(nccl, ncclCommWindowDeregister);
static_assert(nccl::kSymmetricWindow == NCCL_WIN_COLL_SYMMETRIC);
static_assert(counts_up_as(nccl::Operator::avg, ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg));
static_assert(counts_up_as(nccl::Type::f8e5m2, ncclInt8, ncclUint8, ncclInt32, ncclUint32,
                           ncclInt64, ncclUint64, ncclFloat16, ncclFloat32, ncclFloat64,
                           ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2));
static_assert(static_cast<int>(nccl::Result::in_progress) == ncclInProgress &&
              static_cast<int>(nccl::Result::invalid_usage) == ncclInvalidUsage &&
              nccl::kNoColor == NCCL_SPLIT_NOCOLOR);
SAME_PLACE(nccl::Config, blocking, ncclConfig_t, blocking);
SAME_PLACE(nccl::Config, min_blocks, ncclConfig_t, minCTAs);
SAME_PLACE(nccl::Config, max_blocks, ncclConfig_t, maxCTAs);
SAME_PLACE(nccl::Config, split_share, ncclConfig_t, splitShare);

SAME_CALL(nvshmem, nvshmemx_vendor_get_version_info);
SAME_CALL(nvshmem, nvshmemx_get_uniqueid);
SAME_CALL(nvshmem, nvshmemx_set_attr_uniqueid_args);
SAME_CALL(nvshmem, nvshmemx_hostlib_init_attr);
SAME_CALL(nvshmem, nvshmemx_init_status);
SAME_CALL(nvshmem, nvshmemx_hostlib_finalize);
SAME_CALL(nvshmem, nvshmem_align);
SAME_CALL(nvshmem, nvshmem_free);
SAME_CALL(nvshmem, nvshmem_ptr);
SAME_CALL(nvshmem, nvshmemx_team_get_uniqueid);
SAME_CALL(nvshmem, nvshmemx_team_init);
SAME_CALL(nvshmem, nvshmem_team_destroy);
SAME_CALL(nvshmem, nvshmemx_team_sync_on_stream);
SAME_CALL(nvshmem, nvshmemx_barrier_on_stream);
SAME_CALL(nvshmem, nvshmemx_broadcastmem_on_stream);
SAME_CALL(nvshmem, nvshmemx_fcollectmem_on_stream);
SAME_CALL(nvshmem, nvshmemx_alltoallmem_on_stream);
SAME_CALL(nvshmem, nvshmemx_putmem_on_stream);
SAME_CALL(nvshmem, nvshmemx_putmem_signal_on_stream);
SAME_CALL(nvshmem, nvshmemx_signal_op_on_stream);
SAME_CALL(nvshmem, nvshmemx_getmem_on_stream);
SAME_CALL(nvshmem, nvshmemx_signal_wait_until_on_stream);
SAME_CALL(nvshmem, nvshmemx_quiet_on_stream);
static_assert(called_alike(nvshmem::TeamCall(),
                           decltype (&nvshmemx_half_sum_reducescatter_on_stream)()));
static_assert(counts_up_as(nvshmem::Test::ge, NVSHMEM_CMP_EQ, NVSHMEM_CMP_NE, NVSHMEM_CMP_GT,
                           NVSHMEM_CMP_LE, NVSHMEM_CMP_LT, NVSHMEM_CMP_GE));
static_assert(static_cast<int>(nvshmem::Status::gpus_shared) == NVSHMEM_STATUS_LIMITED_MPG &&
              static_cast<int>(nvshmem::Change::set) == NVSHMEM_SIGNAL_SET &&
              static_cast<int>(nvshmem::Change::add) == NVSHMEM_SIGNAL_ADD);
static_assert(nvshmem::kStartWithUniqueId == NVSHMEMX_INIT_WITH_UNIQUEID &&
              nvshmem::kTeamHasUniqueId == NVSHMEM_TEAM_CONFIG_MASK_UNIQUEID);
static_assert(alike<nvshmem::UniqueId, nvshmemx_uniqueid_t>() &&
              alike<nvshmem::Attributes, nvshmemx_init_attr_t>() &&
              alike<nvshmem::TeamConfig, nvshmem_team_config_t>());
SAME_PLACE(nvshmem::Attributes, id_version, nvshmemx_init_attr_t, args.uid_args.version);
SAME_PLACE(nvshmem::Attributes, ranks, nvshmemx_init_attr_t, args.uid_args.nranks);
SAME_PLACE(nvshmem::TeamConfig, id, nvshmem_team_config_t, uniqueid);

// Loading finds every symbol that we use, or throws.
TEST(GpuVendors, TheRealNcclLoads) {
  EXPECT_THAT(nccl::library().title, testing::StartsWith("NCCL 2."));
}

TEST(GpuVendors, TheRealNvshmemLoadsFromItsPipPackage) {
  unsetenv("PYTHONPATH");
  if (const auto missing = caught(nvshmem::library)) {
    EXPECT_THAT(missing->what(), testing::HasSubstr("pip install nvidia-nvshmem"));
  }
  setenv("PYTHONPATH", UNISONO_SITE_PACKAGES, 1);
  EXPECT_THAT(nvshmem::library().title, testing::StartsWith("NVSHMEM 3."));
}

}  // namespace
}  // namespace unisono::internal
