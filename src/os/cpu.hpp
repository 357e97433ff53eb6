// The CPUs and caches of this machine, and the processor quirks that affect speed.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

namespace unisono::internal {

inline constexpr size_t kCacheLine = 64;

// The least distance between data that different ranks write. It is two cache lines, because cores
// fetch lines in pairs.
inline constexpr size_t kLinePair = 128;

// The CPUs that the calling thread may run on, ascending.
std::vector<int> allowed_cpus();

struct Caches {
  size_t level2_bytes = size_t{512} << 10;
  size_t last_level_bytes = size_t{16} << 20;
  int last_level_index = -1;   // in sysfs
  size_t last_level_cpus = 8;  // how many CPUs share one last-level cache
};

// Read from sysfs. A value that sysfs lacks keeps the typical default in Caches.
const Caches& caches();

// Identifies the last-level cache that all of `cpus` share, if they share one.
std::optional<int> shared_cache_of(std::span<const int> cpus, int local_rank);

// If set, this gives the result of shared_cache_of(). Tests describe other machines with it.
extern int (*described_cache_of)(int local_rank);

// Behaviour measured on particular processor families. Quirks affect only speed, never results.
struct Quirks {
  // On AMD processors, rewriting cache lines that another core has only read is up to ten times as
  // slow as writing them with streaming stores, or as rewriting lines that the other core has also
  // written.
  bool slow_to_regain_lines = false;

  // On Skylake servers, a plain copy to memory is up to a sixth slower with streaming stores.
  bool slow_to_stream_copies = false;
};

// The quirks of this processor. Tests overwrite them to run the code paths of other processors.
extern Quirks quirks;

// Overwrites part of each cache line of a buffer that this core has just read, if that speeds up
// the other core which will fill it next.
inline void hand_back_lines(std::span<std::byte> buffer) {
  if (!quirks.slow_to_regain_lines) return;
  for (size_t at = 0; at < buffer.size(); at += kCacheLine) buffer[at] = std::byte{0};
}

// Prefetches a cache line for writing. On x86, GCC's builtin would prefetch for reading unless the
// build targets a newer processor.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace unisono::internal
