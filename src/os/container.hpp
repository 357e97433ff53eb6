// The limits that control groups, of version 1 or 2, put on this process's CPU time and memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace unisono::internal {

struct CpuQuota {
  double cpus;
  uint64_t owner;  // equal in all processes that share the quota
};

// The tightest quota of this process's control group and its ancestors, if any has one.
std::optional<CpuQuota> cpu_quota();

// Throws `out_of_memory` if using `bytes` more would pass a control group's limit. The kernel would
// then kill a process rather than fail a call.
void require_memory(size_t bytes);

}  // namespace unisono::internal
