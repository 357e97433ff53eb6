// Compares the CPUs and the quota that the ranks of a host have published.
#include "shm/cpu_share.hpp"

#include <algorithm>
#include <bit>

#include "os/cpu.hpp"
#include "os/process.hpp"

namespace unisono::internal {
namespace {

// How many of this process's groups have more ranks than their CPU quota. The quota is shared, so
// the process's smaller groups must spare it too.
std::atomic<int>& groups_over_quota() {
  struct Count {
    std::atomic<int> value{0};
  };
  return per_process<Count>().value;
}

}  // namespace

CpuShare::~CpuShare() {
  if (is_over_quota_) --groups_over_quota();
}

void CpuShare::publish(Segment& segment, int local_rank) {
  RankState& state = segment.state_of(local_rank);
  const std::vector<int> cpus = allowed_cpus();
  for (const int cpu : cpus) segment.header().cpus.at(cpu / 64) |= uint64_t{1} << (cpu % 64);
  own_cores_ = static_cast<int>(cpus.size());
  if (segment.size() > kMostInSmallTeam)
    state.cache = shared_cache_of(cpus, local_rank).value_or(-1);
  if (quota_) state.quota_owner = quota_->owner;
}

void CpuShare::settle(const Segment& segment, SpinPolicy& spin) {
  int cpus = 0;
  for (const auto& word : segment.header().cpus) cpus += std::popcount(word.load());
  int sharing_quota = 0;
  for (int local = 0; quota_ && local < segment.size(); ++local)
    sharing_quota += segment.state_of(local).quota_owner == quota_->owner ? 1 : 0;
  is_over_quota_ = quota_ && std::min(sharing_quota, cpus) > quota_->cpus;
  if (is_over_quota_) ++groups_over_quota();
  own_cores_ = std::min(own_cores_, cpus / segment.size());
  if (quota_) own_cores_ = std::min(own_cores_, static_cast<int>(quota_->cpus / sharing_quota));
  spin.configure(segment.size() > cpus, &groups_over_quota());
}

}  // namespace unisono::internal
