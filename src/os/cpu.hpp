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

// What was measured on one family of processors. These change only the speed.
struct Quirks {
  // On AMD's, a core is up to ten times as slow to rewrite lines that another has read, as it is to
  // stream to them, or to rewrite lines that the other has also written.
  bool slow_to_regain_lines = false;

  // On Skylake servers, a plain copy to memory is up to a sixth slower with streaming stores.
  bool slow_to_stream_copies = false;
};

// This processor's. Tests set them, to run another's paths.
extern Quirks quirks;

// Only a hint. GCC's builtin would fetch for reading, unless told to assume a newer processor.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace unisono::internal
