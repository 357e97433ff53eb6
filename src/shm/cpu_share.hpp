// How much of its host's CPUs, and of its container's quota, one rank has to itself.
#pragma once

#include "core/spin.hpp"
#include "os/container.hpp"
#include "shm/segment.hpp"

namespace unisono::internal {

class CpuShare {
 public:
  CpuShare() = default;
  CpuShare(const CpuShare&) = delete;
  CpuShare& operator=(const CpuShare&) = delete;
  ~CpuShare();

  // Call this before the rank shows as joined.
  void publish(Segment& segment, int local_rank);
  // Once all ranks of the host have published: works out the share, and whether waits may spin.
  void settle(const Segment& segment, SpinPolicy& spin);
  int own_cores() const { return own_cores_; }

 private:
  std::optional<CpuQuota> quota_ = cpu_quota();
  bool is_over_quota_ = false;
  int own_cores_ = 1;
};

}  // namespace unisono::internal
