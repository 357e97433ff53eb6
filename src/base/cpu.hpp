// What this machine's processors offer.
#pragma once

#include <cstddef>
#include <vector>

namespace unisono::internal {

// The CPUs that the calling thread may run on, ascending.
std::vector<int> allowed_cpus();

struct Caches {
  size_t level2_bytes = size_t{512} << 10;
  size_t last_level_bytes = size_t{16} << 20;
  size_t last_level_cpus = 8;  // how many CPUs share one last-level cache
};

// From sysfs. Where that is silent, the typical values above.
const Caches& caches();

}  // namespace unisono::internal
