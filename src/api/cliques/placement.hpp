// Maps each device of a job to its node.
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

  // The members of `key` that are on this node. Throws `invalid_argument` if `key` names a device
  // that the job does not have.
  std::vector<DeviceRank> local_ranks(const CliqueKey& key) const;

 private:
  Topology topology_;
  std::map<DeviceId, int> ordinals_;  // of this node's devices, if the topology lists them
};

}  // namespace unisono::internal
