// What this machine's processors offer.
#pragma once

#include <cstddef>
#include <vector>

namespace unisono::internal {

inline constexpr size_t kCacheLine = 64;

// What different ranks write lies this far apart, because cores fetch lines in pairs.
inline constexpr size_t kApart = 128;

// The CPUs that the calling thread may run on, ascending.
std::vector<int> allowed_cpus();

struct Caches {
  size_t level2_bytes = size_t{512} << 10;
  size_t last_level_bytes = size_t{16} << 20;
  size_t last_level_cpus = 8;  // how many CPUs share one last-level cache
};

// From sysfs. Where that is silent, the typical values above.
const Caches& caches();

// On AMD's processors, a core is up to ten times as slow to rewrite lines that another has read, as
// it is to stream to them, or to rewrite lines that the other has also written.
inline bool is_slow_to_regain_lines() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// On Skylake servers, a plain copy to memory is up to a sixth slower with streaming stores.
inline bool is_slow_to_stream_copies() {
#if defined(__x86_64__)
  return __builtin_cpu_is("skylake-avx512");
#else
  return false;
#endif
}

// Only a hint. GCC's builtin would fetch for reading, unless told to assume a newer processor.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace unisono::internal
