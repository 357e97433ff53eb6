// Which node each device of a job is on.
#pragma once

#include <map>
#include <vector>

#include <unisono/collectives.hpp>

namespace unisono::internal {

// Immutable.
class Placement {
 public:
  // Throws `invalid_argument` if the topology contradicts itself.
  explicit Placement(Topology topology);

  const Topology& topology() const { return topology_; }

  // Throws `invalid_argument` if a member is no device of the job.
  std::vector<DeviceRank> local_ranks(const CliqueKey& key) const;

 private:
  Topology topology_;
  std::map<DeviceId, int> ordinals_;  // of our own devices, if the topology lists them
};

}  // namespace unisono::internal
