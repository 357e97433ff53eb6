#include "run/binding.hpp"

#include <fstream>
#include <map>

#include <fmt/format.h>

#include "os/cpu.hpp"

namespace unisono::tools {
namespace {

// Identifies a core by the number of its first hardware thread.
int core_of(int cpu) {
  std::ifstream file(
      fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
  int first = 0;
  return file >> first ? first : cpu;
}

}  // namespace

std::vector<CpuSet> share_cpus(int ranks) {
  std::map<int, std::vector<int>> cores;
  for (const int cpu : internal::allowed_cpus()) cores[core_of(cpu)].push_back(cpu);

  const auto count = static_cast<size_t>(ranks);
  std::vector<std::vector<int>> units;
  for (const auto& [core, cpus] : cores) {
    if (cores.size() >= count) {
      units.push_back(cpus);
    } else {
      for (const int cpu : cpus) units.push_back({cpu});
    }
  }
  if (units.size() < count) return {};

  std::vector<CpuSet> shares(count);
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (const int cpu : units[unit]) shares[unit * count / units.size()].add(cpu);
  }
  return shares;
}

}  // namespace unisono::tools
