#pragma once

#include <sched.h>

#include <array>
#include <vector>

namespace unisono::tools {

class CpuSet {
 public:
  void add(int cpu) { CPU_SET_S(cpu, sizeof(sets_), sets_.data()); }

  // Binds the calling thread, where the system allows it. Safe between fork and exec.
  void bind() const { sched_setaffinity(0, sizeof(sets_), sets_.data()); }

 private:
  std::array<cpu_set_t, 8> sets_{};
};

// An equal share of our CPUs for each rank, in whole cores if there are enough of those. Empty if
// the ranks outnumber the CPUs.
std::vector<CpuSet> share_cpus(int ranks);

}  // namespace unisono::tools
