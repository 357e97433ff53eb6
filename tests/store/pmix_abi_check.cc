// Compares our declarations of PMIx's ABI with its own headers. pmix.sh compiles it.
#include <pmix.h>

#include <string_view>

#include "store/pmix_abi.hpp"

namespace ours = unisono::internal::pmix;

static_assert(ours::kSuccess == PMIX_SUCCESS);
static_assert(ours::kUnreachable == PMIX_ERR_UNREACH);
static_assert(ours::kNotFound == PMIX_ERR_NOT_FOUND);
static_assert(ours::kString == PMIX_STRING);
static_assert(ours::kUint32 == PMIX_UINT32);
static_assert(ours::kWholeJob == PMIX_RANK_WILDCARD);
static_assert(std::string_view(ours::kJobSize) == PMIX_JOB_SIZE);
static_assert(std::string_view(ours::kLocalSize) == PMIX_LOCAL_SIZE);
static_assert(std::string_view(ours::kNodeList) == PMIX_NODE_LIST);

static_assert(sizeof(ours::Key) == sizeof(pmix_key_t));
static_assert(sizeof(ours::Proc) == sizeof(pmix_proc_t));
static_assert(offsetof(ours::Proc, rank) == offsetof(pmix_proc_t, rank));
static_assert(sizeof(ours::Value) == sizeof(pmix_value_t));
static_assert(sizeof(ours::Value::type) == sizeof(pmix_value_t::type));
static_assert(offsetof(ours::Value, string) == offsetof(pmix_value_t, data));
static_assert(sizeof(ours::Info) == sizeof(pmix_info_t));
static_assert(offsetof(ours::Info, flags) == offsetof(pmix_info_t, flags));
static_assert(offsetof(ours::Info, value) == offsetof(pmix_info_t, value));
static_assert(sizeof(ours::Published) == sizeof(pmix_pdata_t));
static_assert(offsetof(ours::Published, key) == offsetof(pmix_pdata_t, key));
static_assert(offsetof(ours::Published, value) == offsetof(pmix_pdata_t, value));
