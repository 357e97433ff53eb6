// Reads the CPU affinity, the cache sizes and the processor family.
#include "os/cpu.hpp"

#include <sched.h>

#include <array>
#include <bit>
#include <fstream>
#include <string>

#include <fmt/format.h>

#include "core/errors.hpp"

namespace unisono::internal {
namespace {

// The bits set in a mask such as "00ff,000000ff".
size_t count_cpus(const std::string& mask) {
  size_t count = 0;
  for (const char digit : mask) {
    const size_t value = std::string_view("0123456789abcdef").find(digit);
    if (value != std::string_view::npos) count += std::popcount(value);
  }
  return count;
}

Caches read_caches() {
  Caches found;
  for (int index = 0;; ++index) {
    const auto folder = fmt::format("/sys/devices/system/cpu/cpu0/cache/index{}/", index);
    int level = 0;
    size_t kibibytes = 0;
    std::string mask;
    std::ifstream(folder + "level") >> level;
    std::ifstream(folder + "size") >> kibibytes;
    std::ifstream(folder + "shared_cpu_map") >> mask;
    if (level == 0) return found;
    if (kibibytes == 0) continue;
    if (level == 2) found.level2_bytes = kibibytes << 10;
    if (level > 2) {
      found.last_level_index = index;
      found.last_level_bytes = kibibytes << 10;
      found.last_level_cpus = std::max<size_t>(count_cpus(mask), 1);
    }
  }
}

Quirks find_quirks() noexcept {
  Quirks found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  found.slow_to_regain_lines = __builtin_cpu_is("amd");
  found.slow_to_stream_copies = __builtin_cpu_is("skylake-avx512");
#endif
  return found;
}

}  // namespace

Quirks quirks = find_quirks();

std::vector<int> allowed_cpus() {
  std::array<cpu_set_t, 8> sets{};  // 8,192 CPUs, the most that Linux supports
  if (sched_getaffinity(0, sizeof(sets), sets.data()) != 0) {
    throw os_error("cannot read the CPU affinity");
  }
  std::vector<int> cpus;
  for (int cpu = 0; cpu < static_cast<int>(sets.size()) * CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(sets), sets.data())) cpus.push_back(cpu);
  }
  return cpus;
}

int (*described_cache_of)(int) = nullptr;

// A cache is identified by the first CPU that uses it.
std::optional<int> shared_cache_of(std::span<const int> cpus, int local_rank) {
  if (described_cache_of != nullptr) return described_cache_of(local_rank);
  if (cpus.size() > caches().last_level_cpus) return std::nullopt;
  std::optional<int> shared;
  for (const int cpu : cpus) {
    int first = -1;
    std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/cache/index{}/shared_cpu_list", cpu,
                              caches().last_level_index)) >>
        first;
    if (first < 0 || shared.value_or(first) != first) return std::nullopt;
    shared = first;
  }
  return shared;
}

const Caches& caches() {
  static const Caches found = read_caches();
  return found;
}

}  // namespace unisono::internal
